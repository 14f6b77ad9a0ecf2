"""lower-norms: expands norms into NPU operators, without any square overflowing float16.

The squares of 0.001 and of 1200 are 2^40 apart, and float16 spans only 2^30. So each group of
values is first scaled, using a bound on their magnitudes. Any scale gives the same result:

    c = x - mean(x)
    scale = 181 / max(1, bound on |c|)          then |c * scale| <= 181, whose square fits
    y = c * scale * rsqrt(mean((c * scale)^2) + epsilon * scale^2) * gamma + beta

If `place` gives a group norm to the host but its readers to the NPU, the host computes only the
statistics, and the NPU applies them.
"""

import math
from dataclasses import replace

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
    WIDEST_SPAN,
    Ladder,
    as_maps,
    broadcast_mean,
    channel_sum,
    power,
    with_number,
)
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.lower.lower_pools import block_means, pooled, with_square_planes
from irc.passes.quantization.encoding import GREATEST, LEAST, Encoding
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting
from irc.passes.simplify.fold_scales import NORMS, groups_of
from irc.tensor import FLOAT16_MAX, Array, DType

_PEAK = 181  # the square root of 2^15
# The least variance that is computed accurately. Its deviation, 0.00009, is near the least normal
# float16.
_LEAST_VARIANCE = 2.0**-27
_LEAST_FOLDED_GAIN = 2.0**-6  # Folding a smaller gamma into weights would make them subnormal.
# The largest |beta| / gamma that may be added before the scaling. Times a deviation of up to 4,000,
# it still fits float16.
_FAR_BIAS = 16
_TASKS_FOR_A_BIAS = 5  # the number of small tasks that it takes to move beta before a slope
_LEAKY = (ops.LeakyRelu, ops.PRelu)
_EXACT_SIDE = 4  # float16 holds the mean of any 4 x 4 block of int8 values exactly.


class _Norm:
    """Builds the expansion of one norm, whose statistics are per pixel or over all pixels."""

    def __init__(self, rw: Rewriter, node: AnyNode, groups: int) -> None:
        self._rw, self._op, self._groups = rw, node.op, groups
        self._x, (_, self._gamma, self._beta) = as_maps(rw, rw.input(node)), rw.inputs(node)
        self._channels = self._x.type.shape[1]
        self._size = self._channels // groups
        self._pixels = self._frames = 1  # how many are standardized together
        if isinstance(node.op, ChannelNorm):
            self._x = with_square_planes(rw, self._x)
            sizes = self._x.type.shape[2:]
            self._pixels, self._frames = math.prod(sizes), math.prod(sizes[:-2])
        self._epsilon = self._size * node.op.epsilon  # scaled, as it is added to a group's sum

    def expanded(self) -> AnyNode:
        if self._pixels == 1:
            return self._in_each_pixel()
        centred, factor, gamma = self._over_pixels(folds_gains=True)
        return _affine(self._rw, self._rw.add(ops.Mul(), centred, factor), gamma, self._beta)

    def with_bias_first(self, activation: AnyNode | None, gain: float) -> AnyNode | None:
        """Expand the norm, any LeakyRelu or PRelu after it, and a positive gain, in one sweep.

        The DPU can apply a slope only before its second per-channel addition. So beta is added
        first: `LeakyRelu(c * f + beta)` is `LeakyRelu(c + beta / f) * f`, as long as f is positive.
        """
        rw, gains, biases = self._rw, self._numbers(self._gamma, 1), self._numbers(self._beta, 0)
        if gains is None or biases is None or self._pixels == 1:
            return None
        is_near = np.abs(biases) < _FAR_BIAS * (gains if activation else np.abs(gains))
        least_deviation = math.sqrt(max(self._op.epsilon, _LEAST_VARIANCE))
        if not is_near.all() or 2 * gain * np.abs(gains).max() > least_deviation * FLOAT16_MAX:
            return None
        y, factor, _ = self._over_pixels(folds_gains=False)
        if biases.any():
            shift = _affine(
                rw, power(rw, factor, -1), rw.const(biases / gains, DType.FLOAT32), None
            )
            y = rw.add(ops.Add(), y, shift)
        if activation:
            slopes = (_by_channel(rw, x, y) for x in rw.inputs(activation)[1:] if x)
            y = rw.add(activation.op, y, *slopes)
        factor = _affine(rw, factor, rw.const(gain * gains, DType.FLOAT32), None)
        return rw.add(ops.Mul(), y, factor)

    def _numbers(self, parameter: AnyNode | None, neutral: float) -> Array | None:
        if parameter is None:
            return np.full(self._channels, float(neutral))
        is_known = self._rw.is_constant(parameter)
        return self._rw.values(parameter).astype(np.float64) if is_known else None

    def _in_each_pixel(self) -> AnyNode:
        """Expand a norm over each pixel's channels. Convolutions broadcast the statistics."""
        rw, centred = self._rw, self._x
        if self._op.centred:
            centred = rw.add(ops.Add(), broadcast_mean(rw, centred, self._groups, -1), centred)
        scale = self._scale(rw.add(ops.Abs(), centred))
        scaled = rw.add(ops.Mul(), scale.broadcast(rw, np.ones(self._channels)), centred)
        factor, gamma = self._factor(rw.add(ops.Square(), scaled), scale, 1)
        return _affine(rw, rw.add(ops.Mul(), factor, scaled), gamma, self._beta)

    def _over_pixels(self, folds_gains: bool) -> tuple[AnyNode, AnyNode, AnyNode | None]:
        """Return x minus its mean, each channel's factor, and gamma unless the factor includes it.

        The DPU subtracts and scales by channel as it reads, so the centred values are never stored.
        """
        rw, mul = self._rw, ops.Mul()
        mean, excess = self._mean(block_means(rw, self._x)) if self._op.centred else (None, None)
        sizes = rw.add(ops.Abs(), self._minus(mean))
        peaks = pooled(rw, sizes, averages=False, axes=range(sizes.type.rank)[-2:])
        # A mean over the frames takes far fewer tasks than a maximum.
        scale = self._scale(pooled(rw, peaks, averages=True))
        scales = scale.broadcast(rw, np.ones(self._channels))
        squares = rw.add(mul, rw.add(mul, rw.add(mul, sizes, scales), scales), sizes)
        variances = pooled(rw, squares, averages=True)
        factor, gamma = self._factor(variances, scale, _PEAK, folds_gains)
        centred = rw.add(ops.Add(), self._minus(mean), excess) if excess else self._x
        return centred, rw.add(mul, factor, scales), gamma

    def _mean(self, blocks: AnyNode, rough: AnyNode | None = None) -> tuple[AnyNode, AnyNode]:
        """Return an approximate mean, and a correction: the amount by which it is too large.

        Pools round their results and their divisors, which matters when the mean is far from 0. The
        correction is measured against the means of blocks with power-of-two sides, which divide
        exactly.
        """
        rw = self._rw

        def mean(x: AnyNode) -> AnyNode:
            means = pooled(rw, x, averages=True)
            return broadcast_mean(rw, means, self._groups) if self._size > 1 else means

        rough = rough or mean(blocks)
        return rough, mean(rw.add(ops.Sub(), rough, blocks))

    def _minus(self, mean: AnyNode | None) -> AnyNode:
        return self._rw.add(ops.Sub(), self._x, mean) if mean else self._x

    def _scale(self, peaks: AnyNode) -> Ladder:
        """Return the ladder for the scale, which is `_PEAK` over a bound on a group's magnitudes.

        The bound is the sum of every plane's largest magnitude. `peaks` is their mean over the
        frames.
        """
        frames = 1 << (self._frames - 1).bit_length()
        span = (max(1 / frames, WIDEST_SPAN[0]), min(FLOAT16_MAX * self._size, 2**26 / frames))
        offset = math.sqrt(self._epsilon) / frames
        return Ladder.of(self._rw, peaks, -1, span, self._groups, offset).times(_PEAK / frames)

    def _factor(
        self, squares: AnyNode, scale: Ladder, room: float, folds_gains: bool = True
    ) -> tuple[AnyNode, AnyNode | None]:
        """Return 1 / deviation of the scaled values, and gamma unless it was folded into that.

        The factor must still fit float16 after it is multiplied by up to `room`.
        """
        rw, groups = self._rw, self._groups
        least = self._least_sum(room)
        if self._op.epsilon > _LEAST_VARIANCE * 2**-10:
            roots = scale.broadcast(rw, np.full(groups, math.sqrt(self._epsilon)))
            sums = channel_sum(rw, squares, groups=groups) if self._size > 1 else squares
            squares = rw.add(ops.Add(), sums, rw.add(ops.Square(), roots))
        ladder = Ladder.of(rw, squares, -0.5, (least, 2.0**16), groups)
        return self._with_gains(ladder, room, folds_gains)

    def _with_gains(
        self, of_sums: Ladder, room: float, folds_gains: bool
    ) -> tuple[AnyNode, AnyNode | None]:
        """Finish `_factor`, given the ladder for the inverse root of each group's sum."""
        rw, ladder = self._rw, of_sums.times(math.sqrt(self._size))
        gains, limit = self._numbers(self._gamma, 1), FLOAT16_MAX / (room * ladder.weights.max())
        if folds_gains and gains is not None and _LEAST_FOLDED_GAIN <= np.abs(gains).max() < limit:
            return ladder.broadcast(rw, gains), None
        return ladder.broadcast(rw, np.ones(self._channels)), self._gamma

    def _least_sum(self, room: float) -> float:
        """Return the least sum of a group's scaled squares that the ladder covers, a power of 2.

        It is large enough that the resulting factor does not overflow.
        """
        unscaled = self._size * max(self._op.epsilon, _LEAST_VARIANCE)
        # The worst case is one non-zero element in each plane.
        spikes = 1 / (4 * self._pixels * self._size * self._frames)
        least = max(_PEAK**2 * min(unscaled, spikes), self._size * (room / _PEAK**2) ** 2)
        return max(2.0 ** math.floor(math.log2(least)), WIDEST_SPAN[0])


class _Int8Norm(_Norm):
    """A centred norm over pixels whose input holds the integers from -128 to 127.

    Their products fit float16, so the norm needs no scale, and no passes to find one. The variance
    is the mean of `(x - mean) * x`, which one sweep computes without storing `x - mean`.
    """

    def _over_pixels(self, folds_gains: bool) -> tuple[AnyNode, AnyNode, AnyNode | None]:
        rw, blocks = self._rw, block_means(self._rw, self._x, _EXACT_SIDE)
        # An error in the mean enters the variance times the mean itself, so it is corrected twice.
        mean, excess = self._mean(blocks, rw.add(ops.Sub(), *self._mean(blocks)))
        for_variance, centred = (rw.add(ops.Add(), self._minus(mean), excess) for _ in range(2))
        variances = pooled(rw, rw.add(ops.Mul(), for_variance, self._x), averages=True)
        span = [end * 2 ** (self._size.bit_length() - 1) for end in WIDEST_SPAN]
        ladder = Ladder.of(rw, variances, -0.5, span, self._groups, self._epsilon)
        return centred, *self._with_gains(ladder, 1, folds_gains)


def _affine(rw: Rewriter, y: AnyNode, gamma: AnyNode | None, beta: AnyNode | None) -> AnyNode:
    for op, parameter, neutral in ((ops.Mul(), gamma, 1), (ops.Add(), beta, 0)):
        if parameter and not rw.is_all(parameter, neutral):
            y = rw.add(op, y, _by_channel(rw, parameter, y))
    return y


def _by_channel(rw: Rewriter, vector: AnyNode, y: AnyNode) -> AnyNode:
    return rw.cast(rw.reshape(vector, along(1, y.type.shape[1], y.type.rank)), y.type.dtype)


def _parts_of(rw: Rewriter, node: AnyNode) -> _Norm | None:
    x, groups = rw.input(node), groups_of(node)
    if not groups:
        return None
    if as_maps(rw, x).type.shape[1] > groups * DEEPEST_SUM:
        return None  # A partial sum would be stored in float16, and might overflow.
    is_converted = isinstance(x.op, ops.Dequantize) and x.facts.side is Place.NPU
    encoding = is_converted and rw.used_once(x) and Encoding.of(x.op, rw.input(x).type.dtype)
    over_pixels = isinstance(node.op, ChannelNorm) and math.prod(x.type.shape[2:]) > 1
    epsilon = node.op.epsilon / encoding.scale**2 if encoding else math.inf  # in int8 steps
    if not (over_pixels and node.op.centred and epsilon <= _PEAK**2):  # the ladder's span
        return _Norm(rw, node, groups)
    # The norm cancels the zero point and the scale, so it can take the integers as they are.
    integers = rw.add(Encoding(1.0, 0).dequantize(x.type.dtype), rw.input(x))
    norm = rw.add(replace(node.op, epsilon=epsilon), integers, *rw.inputs(node)[1:])
    return _Int8Norm(rw, norm, groups)


def _in_one_sweep(rw: Rewriter, last: AnyNode, gain: float = 1) -> AnyNode | None:
    """Expand `last`, times a gain, if it is a norm over pixels or a leaky rectifier of one."""
    activation = last if isinstance(last.op, _LEAKY) else None
    norm = rw.input(last) if activation else last
    on_host = Place.HOST in (norm.facts.side, last.facts.side)
    if on_host or not (isinstance(norm.op, ChannelNorm) and rw.used_once(norm)):
        return None
    if isinstance(last.op, ops.PRelu):
        slopes = last.op.slope_shape(norm.type, rw.input(last, 1).type)
        if slopes != along(1, norm.type.shape[1], norm.type.rank):
            return None
    sweep_us, task_us = (
        rw.target.estimate(ops.Relu(), norm.type.with_shape(shape))
        for shape in (norm.type.shape, (1,) * norm.type.rank)
    )
    rw.credit(norm)
    parts = _parts_of(rw, norm) if sweep_us > _TASKS_FOR_A_BIAS * task_us else None
    return parts.with_bias_first(activation, gain) if parts else None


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
    parts = _parts_of(rw, node)
    return rw.reshape(parts.expanded(), node.type.shape, node.type.format) if parts else None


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
