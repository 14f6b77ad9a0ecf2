"""lower-quantized: a float operator between Dequantize and Quantize becomes an integer one."""

import math
from dataclasses import replace

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.npu.links import Link
from irc.passes.lower.estimates import eventual_us
from irc.passes.quantization import costs
from irc.passes.quantization.encoding import LEAST, LEAST_SCALE, Encoding, Quantized
from irc.passes.quantization.fixed_point import representable, requantizing, tabled
from irc.passes.quantization.forms import (
    Form,
    Leaky,
    Linear,
    Pointwise,
    Tabled,
    form_of,
    keeps_sums,
)
from irc.passes.quantization.marks import gather_quantization, quantized
from irc.passes.quantization.weights import Weights, integer_weights
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Array, DType, Format, TensorType

_BIAS_ROOM = 2.0**30  # The other half of int32 is for the sum and the folded zero point.


def _operands(rw: Rewriter, node: AnyNode, form: Form | None) -> list[Quantized]:
    is_kept = node.facts.kept_in is not None
    return quantized(rw, *form.activations) if form and not is_kept else []


@lowering_rule(on=ops.Quantize)
def between_marks(rw: Rewriter, mark: AnyNode) -> AnyNode | None:
    node, y = rw.input(mark), Encoding.of(mark.op, mark.type.dtype)
    if y is None:
        return None
    if isinstance(node.op, ops.Dequantize):
        form: Form | None = Pointwise((node.name,), npu.Requantize())
    else:
        form = form_of(rw.graph, node) if rw.used_once(node) else None
        rw.credit(node)
    if not (operands := _operands(rw, node, form)):
        return None
    match form:
        case Pointwise():
            whole = [_stretched(rw, operand, node.type) for operand in operands]
            return _if_allowed(rw, _pointwise(rw, form.op, np.ones(1), y, *whole))
        case Tabled():
            x, encoding = operands[0]
            return _if_allowed(rw, rw.add(tabled(form.then, encoding, y), x))
        case Leaky():
            return _if_allowed(rw, _leaky(rw, form.slopes, y, operands[0]))
        case Linear():
            return _linear(rw, node, form, y, *operands)
    return None


def _if_allowed(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Return the node, or None if its actual zero points and multipliers need a forbidden mode."""
    return node if eventual_us(rw, node) < math.inf else None


def _stretched(rw: Rewriter, x: Quantized, type: TensorType) -> Quantized:
    if x.node.type.shape == type.shape or not rw.is_constant(x.node):
        return x
    return x._replace(node=rw.add(ops.BroadcastTo(shape=type.shape), x.node))


def _pointwise(
    rw: Rewriter,
    op: npu.Requantize,
    factors: Array,
    y: Encoding,
    x: Quantized,
    residual: Quantized | None = None,
) -> AnyNode:
    op = replace(op, x_zero_point=x.encoding.zero_point)
    op = requantizing(op, factors * x.encoding.scale, y, residual.encoding if residual else None)
    return rw.add(op, x.node, residual.node if residual else None)


def _leaky(rw: Rewriter, slopes: Array, y: Encoding, x: Quantized) -> AnyNode:
    """Compute `x + (1 - slope) * relu(-x)`, as no source has run the DPU's PReLU on integers."""
    if slopes.max() <= 1:  # Then the factor can go inside the Relu.
        return _pointwise(rw, npu.Requantize().with_links([Link(ops.Relu())]), slopes - 1, y, x, x)
    rectified = Encoding(x.encoding.scale, LEAST)
    negated = npu.Requantize(
        x_zero_point=x.encoding.zero_point, multipliers=(-1,), zero_point=LEAST
    )
    negatives = Quantized(rw.add(negated, x.node), rectified)
    return _pointwise(rw, npu.Requantize(), 1 - slopes, y, negatives, x)


def _parameters(
    rw: Rewriter, node: AnyNode, form: Linear, x: Encoding
) -> tuple[Weights, Array, Array] | None:
    """Return the integer weights, the real biases, and the real value of 1 in each kernel's sum.

    That unit is raised for a kernel of nearly all zeros, whose integer bias would otherwise
    overflow.
    """
    if form.factors:
        bias = form.factors.bias
    else:
        bias = rw.values(given) if (given := rw.inputs(node)[2]) else np.zeros(())
    weights = integer_weights(rw.graph, node, form)
    if weights is None or not np.isfinite(bias).all():
        return None
    bias = np.broadcast_to(bias.astype(np.float64), len(weights.scales))
    units = weights.scales.astype(np.float64) * x.scale
    return weights, bias, np.maximum(units, np.abs(bias) / _BIAS_ROOM)


def _convolve(
    rw: Rewriter,
    op: npu.Conv,
    form: Linear,
    x: Quantized,
    weights: Weights,
    counts: Array,
    residual: AnyNode | None = None,
) -> AnyNode:
    zero_points = tuple(weights.zero_points.tolist()) if weights.zero_points.any() else (0,)
    op = replace(op, x_zero_point=x.encoding.zero_point, filter_zero_points=zero_points)
    source = rw.reshape(x.node, form.x.shape, form.x.format)
    filter = rw.const(weights.values, DType.INT8, Format.channels_first(form.x.rank))
    return rw.add(op, source, filter, rw.const(np.rint(counts), DType.INT32), residual)


def _linear(
    rw: Rewriter,
    node: AnyNode,
    form: Linear,
    y: Encoding,
    x: Quantized,
    residual: Quantized | None = None,
) -> AnyNode | None:
    if not (parameters := _parameters(rw, node, form, x.encoding)):
        return None
    weights, bias, units = parameters
    on_npu, through_host = costs.integer_routes(node, form, rw.target, x.encoding.zero_point)
    through_host = math.inf if weights.zero_points.any() else through_host
    if costs.as_float_island(node, form, rw.target) < min(on_npu, through_host):
        return None
    units = representable(form.op, units, y)
    added, encoding = residual or (None, None)
    if on_npu <= through_host:
        form, weights = form.with_adjacent_frames(), weights.spaced_in_depth(form.depth_spacing)
        op = requantizing(replace(form.op, dtype=DType.INT8), units, y, encoding)
        result = _convolve(rw, op, form, x, weights, bias / units, added)
        if not _if_allowed(rw, result):
            return None
    else:
        plain = replace(form.op.with_links(()), dtype=DType.INT32)
        finish = npu.Requantize().with_links(form.op.links(residual is not None))
        sums = _convolve(rw, plain, form, x, weights, bias / units)
        result = rw.add(requantizing(finish, units, y, encoding), sums, added)
    return rw.reshape(result, node.type.shape, node.type.format)


@lowering_rule(on=npu.Conv)
def scores_as_sums(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    form = form_of(rw.graph, node)
    if not (isinstance(form, Linear) and keeps_sums(rw.source, rw.source[node.name], rw.target)):
        return None
    operands = _operands(rw, node, form)
    parameters = _parameters(rw, node, form, operands[0].encoding) if operands else None
    if not parameters or parameters[0].zero_points.any():
        return None
    weights, bias, units = parameters
    units = np.maximum(units, LEAST_SCALE).astype(np.float32)
    op = replace(form.op, dtype=DType.INT32)
    sums = _convolve(rw, op, form, operands[0], weights, bias / units)
    return rw.add(ops.Dequantize(scale=tuple(units.tolist()), axis=1, dtype=node.type.dtype), sums)


lower_quantized = Pass(
    "lower-quantized",
    "Turn float operators between Dequantize and Quantize into integer ones.",
    rewriting(between_marks, scores_as_sums),
    Accuracy.ROUNDING,
    requires=(gather_quantization,),
)
