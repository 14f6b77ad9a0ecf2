"""fold-scales: folds per-channel factors and offsets into the layer that computes their operand.

A layer is a convolution with its filter and bias, or a norm with its gamma and beta. For both,

    layer(x, weights, bias) * factor + offset = layer(x, weights * factor, bias * factor + offset)
"""

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import Dequantize, npu
from irc.ops.norms import ChannelNorm
from irc.ops.shapes import along, channel_axis
from irc.passes.analysis.scaling import scaling_of
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.lower.lower_matmul import lower_matmul
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.passes.simplify.simplify_moves import simplify_moves
from irc.tensor import FLOAT16_LEAST_NORMAL, FLOAT16_MAX, Array, DType, Format

NORMS = (ChannelNorm, npu.AxisNorm)


def groups_of(norm: AnyNode) -> int | None:
    """Return the group count of a norm whose gamma and beta are per channel, and otherwise None."""
    if isinstance(norm.op, ChannelNorm):
        return norm.op.group_count(norm.type)
    is_stored = isinstance(norm.op, npu.AxisNorm) and norm.op.axis == min(1, norm.type.rank - 1)
    return 1 if is_stored else None


@lowering_rule(on=ops.BatchNorm)
def batch_norm(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, *parameters = rw.operands(node)
    axis, dtype = channel_axis(x.type), x.type.dtype
    if dtype is DType.HIFLOAT8 or not all(map(rw.is_constant, parameters)):
        return None
    factor, offset = node.op.affine(*(rw.graph.constant(p.name) for p in parameters))
    if axis == 1 and (folded := _folded(rw, x, factor, offset)):
        return folded
    shape = along(axis, -1, x.type.rank)
    scaled = rw.add(ops.Mul(), x, rw.const(factor.reshape(shape), dtype))
    return rw.add(ops.Add(), scaled, rw.const(offset.reshape(shape), dtype))


@lowering_rule(on=(ops.Add, ops.Sub, ops.Mul, ops.Div))
def arithmetic(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    step = scaling_of(rw.graph, node) if any(map(_is_layer, rw.operands(node))) else None
    return _folded(rw, step.x, step.factors, step.offsets) if step else None


@lowering_rule(on=ops.Add)
def two_addends(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Rewrite `(x + a) + b` as `x + (a + b)` for constants, such as attention's bias and mask."""
    inner, b = sorted(rw.operands(node), key=rw.is_constant)
    if not (isinstance(inner.op, ops.Add) and is_plain(rw, b) and rw.used_once(inner)):
        return None
    x, a = sorted(rw.operands(inner), key=rw.is_constant)
    if not (is_plain(rw, a) and node.type.dtype.is_float):
        return None
    total = rw.add(ops.Add(), a, b)
    grows = total.type.size > max(a.type.size, b.type.size)
    return None if grows or rw.ranges[total.name].peak > FLOAT16_MAX else rw.add(node.op, x, total)


def _is_layer(node: AnyNode) -> bool:
    """Whether the node ends with a weight and a bias for each channel, in floating point."""
    is_bare = isinstance(node.op, npu.Conv) and not (node.op.then or node.input_name(3))
    is_float = node.type.dtype.is_float and node.type.dtype is not DType.HIFLOAT8
    return is_float and node.type.rank > 1 and bool(is_bare or groups_of(node))


def _folded(rw: Rewriter, layer: AnyNode, factor: Array, offset: Array) -> AnyNode | None:
    """Add a layer that computes `layer * factor + offset`, unless its weights leave float16."""
    if not (_is_layer(layer) and rw.used_once(layer) and np.isfinite(factor + offset).all()):
        return None
    x, weights, bias = rw.inputs(layer)[:3]
    dtype = DType.FLOAT32 if groups_of(layer) else layer.type.dtype
    ones, scales = np.ones(layer.type.shape[1]), (np.float32(factor) != 1).any()
    if not all(map(rw.is_constant, filter(None, [bias, weights if scales else None]))):
        return None
    new_bias = ones * offset + (factor * rw.values(bias) if bias else 0)
    old = rw.values(weights) if weights and scales else ones
    factors = (ones * factor).reshape(along(0, -1, old.ndim))
    with np.errstate(over="ignore"):
        new = old * factors.astype(old.dtype)
    if not fits_float16(old, new, new_bias):
        return None
    if scales and weights and not is_plain(rw, weights):
        # Quantized weights keep their integers: `integer_weights` sees through the Mul.
        weights = rw.add(ops.Mul(), weights, rw.const(factors, weights.type.dtype))
    elif scales:
        weights = rw.const(new, dtype, weights.type.format if weights else Format.ND)
    bias = rw.const(new_bias, dtype) if new_bias.any() else None
    rw.credit(layer)
    return rw.add(layer.op, x, weights, bias)


def is_plain(rw: Rewriter, value: AnyNode) -> bool:
    """Whether the value is an unquantized constant, so that a pass may rewrite its elements."""
    while rw.is_constant(value) and value.inputs and not isinstance(value.op, Dequantize):
        value = rw.input(value)
    return rw.is_constant(value) and not value.inputs


def fits_float16(old: Array, new: Array, bias: Array) -> bool:
    """Whether the new weights and the bias fit float16, and underflow no more than the old."""
    least = min(FLOAT16_LEAST_NORMAL, _peak(old))
    return least <= _peak(new) <= FLOAT16_MAX and _peak(bias) <= FLOAT16_MAX


def _peak(values: Array) -> float:
    return float(np.abs(values).max())


fold_scales = Pass(
    "fold-scales",
    "Fold batch norms and per-channel arithmetic into convolutions and norms.",
    rewriting(batch_norm, arithmetic, two_addends),
    Accuracy.ROUNDING,
    requires=(canonicalize_formats, lower_matmul, simplify_moves, lower_convolutions),
)
