"""lower-norms: expands norms into NPU operators, together with an activation or a Quantize.

`Statistics` standardizes the values. This pass applies gamma and beta, and whatever follows the
norm, in as few sweeps as the DPU's order of stages allows.

If `place` gives a group norm to the host but its readers to the NPU, the host computes only the
statistics, and the NPU applies them.
"""

import math

import numpy as np

from irc import ops
from irc.ir.facts import Placement
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.elementwise import Unary
from irc.ops.norms import ChannelNorm
from irc.ops.shapes import along
from irc.options import Place
from irc.passes.expand.expansion import expansion
from irc.passes.expand.parts import (
    DEEPEST_SUM,
    as_maps,
    power,
    with_number,
)
from irc.passes.expand.statistics import PEAK, Statistics
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.quantization.encoding import GREATEST, LEAST, Encoding
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting
from irc.passes.simplify.fold_scales import NORMS, groups_of
from irc.tensor import FLOAT16_MAX, Array, DType

_LEAST_FOLDED_GAIN = 2.0**-6  # Folding a smaller gamma into weights would make them subnormal.
# The largest |beta| / gamma that may be added before the scaling. Times a deviation of up to 4,000,
# it still fits float16.
_FAR_BIAS = 16
_TASKS_FOR_A_BIAS = 5  # the number of small tasks that it takes to move beta before a slope
_LEAKY = (ops.LeakyRelu, ops.PRelu)


def _statistics(rw: Rewriter, norm: AnyNode) -> Statistics | None:
    x, groups, op = rw.input(norm), groups_of(norm), norm.op
    maps = as_maps(rw, x)
    # A partial sum of more channels would be stored in float16, and might overflow.
    if not groups or maps.type.shape[1] > groups * DEEPEST_SUM:
        return None
    is_converted = isinstance(x.op, ops.Dequantize) and x.facts.side is Place.NPU
    encoding = is_converted and rw.used_once(x) and Encoding.of(x.op, rw.input(x).type.dtype)
    epsilon = op.epsilon / encoding.scale**2 if encoding else math.inf  # in int8 steps
    if not (_is_over_pixels(norm) and op.centred and epsilon <= PEAK**2):  # the ladder's span
        return Statistics(rw, maps, groups, op.epsilon, op.centred)
    # The norm cancels the zero point and the scale, so it can take the integers as they are.
    integers = rw.add(Encoding(1.0, 0).dequantize(x.type.dtype), rw.input(x))
    return Statistics(rw, as_maps(rw, integers), groups, epsilon, centred=True, holds_int8=True)


def _is_over_pixels(norm: AnyNode) -> bool:
    return isinstance(norm.op, ChannelNorm) and math.prod(norm.type.shape[2:]) > 1


def _numbers(rw: Rewriter, parameter: AnyNode | None, neutral: float) -> Array:
    """Return a parameter's values, or NaN if it is not a constant, which fails every comparison."""
    if parameter and rw.is_constant(parameter):
        return rw.values(parameter).astype(np.float64)
    return np.array([math.nan if parameter else neutral])


def _fits_factor(statistics: Statistics, gains: Array) -> bool:
    """Whether 1 / deviation still fits float16 after it is multiplied by `gains`."""
    least_deviation = max(math.sqrt(statistics.epsilon), PEAK**-2)
    return bool(2 * np.abs(gains).max() <= least_deviation * FLOAT16_MAX)


def _affine(
    rw: Rewriter, y: AnyNode, gamma: AnyNode | None, beta: AnyNode | None = None
) -> AnyNode:
    for op, parameter, neutral in ((ops.Mul(), gamma, 1), (ops.Add(), beta, 0)):
        if parameter and not rw.is_all(parameter, neutral):
            y = rw.add(op, y, _by_channel(rw, parameter, y))
    return y


def _by_channel(rw: Rewriter, vector: AnyNode, y: AnyNode) -> AnyNode:
    return rw.cast(rw.reshape(vector, along(1, vector.type.size, y.type.rank)), y.type.dtype)


def _in_one_sweep(rw: Rewriter, last: AnyNode, gain: float = 1) -> AnyNode | None:
    """Expand `last`, times a positive gain, if it is a norm over pixels or a rectifier of one.

    The DPU can apply a slope only before its second per-channel addition. So beta is added first:
    `LeakyRelu(c * f + beta)` is `LeakyRelu(c + beta / f) * f`, as long as f is positive.
    """
    is_leaky = isinstance(last.op, _LEAKY)
    norm = rw.input(last) if is_leaky else last
    on_host = Place.HOST in (norm.facts.side, last.facts.side)
    if on_host or not (_is_over_pixels(norm) and rw.used_once(norm)):
        return None
    slopes, by_channel = rw.operands(last)[1:], along(1, norm.type.shape[1], norm.type.rank)
    if (
        isinstance(last.op, ops.PRelu)
        and last.op.slope_shape(norm.type, slopes[0].type) != by_channel
    ):
        return None
    sweep_us, task_us = (
        rw.target.estimate(ops.Relu(), norm.type.with_shape(shape))
        for shape in (norm.type.shape, (1,) * norm.type.rank)
    )
    _, gamma, beta = rw.inputs(norm)
    gains, biases = _numbers(rw, gamma, 1), _numbers(rw, beta, 0)
    is_near = (np.abs(biases) < _FAR_BIAS * (gains if is_leaky else np.abs(gains))).all()
    rw.credit(norm)
    statistics = is_near and sweep_us > _TASKS_FOR_A_BIAS * task_us and _statistics(rw, norm)
    if not (statistics and _fits_factor(statistics, gain * gains)):
        return None
    y, factor = statistics.over_pixels()
    if biases.any():
        shift = _affine(rw, power(rw, factor, -1), rw.const(biases / gains, DType.FLOAT32))
        y = rw.add(ops.Add(), y, shift)
    y = rw.add(last.op, y, *(_by_channel(rw, x, y) for x in slopes)) if is_leaky else y
    return rw.add(ops.Mul(), y, _affine(rw, factor, rw.const(gain * gains, DType.FLOAT32)))


@expansion(on=_LEAKY)
def with_slopes(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    y = _in_one_sweep(rw, node)
    return y and rw.reshape(y, node.type.shape, node.type.format)


@expansion(on=ops.Quantize)
def with_rounding(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Let a norm's last sweep also scale, saturate and round its result for int8."""
    x, encoding = rw.input(node), Encoding.of(node.op, node.type.dtype)
    may_join = node.facts.side is Place.NPU and rw.used_once(x)
    if not (encoding and may_join and (y := _in_one_sweep(rw, x, 1 / encoding.scale))):
        return None
    y = with_number(rw, ops.Add(), y, encoding.zero_point - LEAST)
    y = rw.add(ops.Clip(min=0, max=GREATEST - LEAST), y)
    y = rw.add(npu.LowByte(), with_number(rw, ops.Add(), y, npu.LowByte.CENTRE + LEAST))
    return rw.reshape(y, node.type.shape, node.type.format)


@expansion(on=NORMS)
def in_parts(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Expand a norm. Gamma joins 1 / deviation if that fits, and else follows it."""
    if not (statistics := _statistics(rw, node)):
        return None
    _, gamma, beta = rw.inputs(node)
    gains = np.broadcast_to(_numbers(rw, gamma, 1), statistics.x.type.shape[1])
    if _is_over_pixels(node):
        folds = _fits_factor(statistics, gains)
        y, factor = statistics.over_pixels()
        y = rw.add(ops.Mul(), y, _affine(rw, factor, gamma if folds else None))
    else:
        y, ladder = statistics.in_each_pixel()
        folds = _LEAST_FOLDED_GAIN <= np.abs(gains).max() < FLOAT16_MAX / ladder.weights.max()
        y = rw.add(ops.Mul(), ladder.broadcast(rw, gains if folds else np.ones_like(gains)), y)
    return rw.reshape(
        _affine(rw, y, None if folds else gamma, beta), node.type.shape, node.type.format
    )


@lowering_rule(on=ChannelNorm)
def with_statistics_from_host(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, (_, gamma, beta) = rw.input(node), rw.inputs(node)
    readers = {user.facts.side for user in rw.source.users(node.name)}
    if not (readers == {Place.NPU} and node.op.centred and rw.computes_in_float16(x.type.dtype)):
        return None
    if node.op.epsilon < FLOAT16_MAX**-2:
        return None  # The scale of a constant channel would overflow float16.
    groups = node.op.group_count(x.type)
    mean = rw.add(npu.NormMean(groups=groups), x)
    scale = rw.add(npu.NormScale(groups=groups, epsilon=node.op.epsilon), x)
    rw.inherited = rw.inherited._replace(placement=Placement(Place.NPU))
    return _affine(rw, rw.add(ops.Mul(), rw.add(ops.Sub(), x, mean), scale), gamma, beta)


@lowering_rule(on=Unary)
def before_reshape(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Move an activation before the reshape that ends a norm, so that it fuses with the norm."""
    x, was = rw.input(node), rw.source[rw.source[node.name].operands[0]]
    if not (isinstance(was.op, NORMS) and isinstance(x.op, ops.Reshape) and rw.used_once(x)):
        return None
    return rw.add(x.op, rw.add(node.op, rw.input(x)))


def _run(graph: Graph, context: PassContext) -> Graph:
    graph = rewriting(with_rounding)(graph, context)
    graph = rewriting(with_slopes)(graph, context)
    return rewriting(in_parts, with_statistics_from_host, before_reshape)(graph, context)


lower_norms = Pass(
    "lower-norms",
    "Express norms as reductions, look-ups, broadcasts and products.",
    _run,
    Accuracy.ROUNDING,
    requires=(canonicalize_formats,),
    # These come first so that no part of the expansion is rounded to int8.
    after=("assign-layouts", "fold-norms", "lower-quantized"),
)
