"""fold-scales: folds per-channel factors and offsets into the preceding layer's weights."""

import math

import numpy as np

from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import Add, BatchNorm, Dequantize, Div, MatMul, Mul, Sub, npu
from irc.ops.conv import Convolution
from irc.ops.shapes import along, channel_axis, padded
from irc.ops.transposed_conv import TransposedConvolution
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule
from irc.tensor import FLOAT16_LEAST_NORMAL, FLOAT16_MAX, Array, DType


@rule(on=BatchNorm)
def batch_norm(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, *parameters = (rw.graph[name] for name in node.operands)
    if not (x.type.has_rank and all(map(rw.is_constant, parameters))):
        return None
    factor, offset = node.op.affine(*(rw.graph.constant(p.name) for p in parameters))
    axis, dtype = channel_axis(x.type), x.type.dtype
    if x.type.shape[axis] != len(factor) or dtype is DType.HIFLOAT8:
        return None
    if _output_axis(rw, x) == axis and (folded := _folded(rw, x, factor, offset)):
        return folded
    shape = along(axis, -1, x.type.rank)
    scaled = rw.add(Mul(), x, rw.const(factor.reshape(shape), dtype))
    return rw.add(Add(), scaled, rw.const(offset.reshape(shape), dtype))


@rule(on=(Add, Sub, Mul, Div))
def arithmetic(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    position = int(rw.is_constant(rw.input(node)))
    layer, constant = rw.input(node, position), rw.input(node, 1 - position)
    axis = _output_axis(rw, layer)
    if axis is None or not rw.is_constant(constant) or node.type.shape != layer.type.shape:
        return None
    channels, shape = layer.type.shape[axis], padded(constant.type.shape, layer.type.rank)
    if math.prod(shape) != shape[axis] or (isinstance(node.op, Div) and position):
        return None
    values = np.broadcast_to(rw.values(constant).astype(np.float64).ravel(), channels)
    ones, zeros = np.ones(channels), np.zeros(channels)
    if isinstance(node.op, Add):
        return _folded(rw, layer, ones, values)
    if isinstance(node.op, Sub):
        return _folded(rw, layer, -ones, values) if position else _folded(rw, layer, ones, -values)
    if isinstance(node.op, Mul):
        return _folded(rw, layer, values, zeros)
    return _folded(rw, layer, 1 / values, zeros) if values.all() else None


@rule(on=Add)
def two_addends(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Rewrite `(x + a) + b` as `x + (a + b)` for constants, such as attention's bias and mask."""
    inner, b = sorted((rw.input(node, 0), rw.input(node, 1)), key=rw.is_constant)
    if not (isinstance(inner.op, Add) and rw.is_constant(b) and rw.used_once(inner)):
        return None
    x, a = sorted((rw.input(inner, 0), rw.input(inner, 1)), key=rw.is_constant)
    if not (
        is_plain(rw, a) and is_plain(rw, b) and node.type.dtype.is_float and node.type.is_static
    ):
        return None
    total = rw.add(Add(), a, b)
    grows = total.type.size > max(a.type.size, b.type.size)
    return None if grows or rw.ranges[total.name].peak > FLOAT16_MAX else rw.add(Add(), x, total)


def _output_axis(rw: Rewriter, layer: AnyNode) -> int | None:
    """Return the axis of a layer's output channels, or None if nothing can fold into the layer."""
    type = layer.type
    if not isinstance(layer.op, Convolution | TransposedConvolution | MatMul | npu.Conv):
        return None
    if isinstance(layer.op, npu.Conv) and (layer.op.then or layer.input_name(3)):
        return None
    if not (type.has_rank and type.dtype.is_float) or type.dtype is DType.HIFLOAT8:
        return None
    if not rw.used_once(layer) or (weights := rw.input(layer, 1).type).rank < 2:
        return None
    axis = type.rank - 1 if isinstance(layer.op, MatMul) else channel_axis(type)
    return axis if weights.is_static and weights.size else None


def _folded(rw: Rewriter, layer: AnyNode, factor: Array, offset: Array) -> AnyNode | None:
    """Add a layer that computes `layer * factor + offset`, unless its weights leave float16."""
    x, weights, bias, *rest = rw.inputs(layer)
    assert weights
    dtype, scales = layer.type.dtype, (factor != 1).any()
    if (scales and not rw.is_constant(weights)) or (bias and not rw.is_constant(bias)):
        return None
    if not np.isfinite([factor, offset]).all():
        return None
    new_bias = offset + factor * rw.values(bias) if bias else offset
    old: Array = np.zeros(1)
    new = old
    if scales:
        old, factors = rw.values(weights), _against_weights(layer, weights, factor)
        with np.errstate(over="ignore"):
            new = old * factors.astype(old.dtype)
    if not fits_float16(old, new, new_bias):
        return None
    if scales and is_plain(rw, weights):
        weights = rw.const(new, dtype, weights.type.format)
    elif scales:  # Quantized weights keep their integers: `integer_weights` sees through the Mul.
        weights = rw.add(Mul(), weights, rw.const(factors, dtype))
    bias = rw.const(new_bias, dtype) if new_bias.any() else None
    rw.credit(layer)
    return rw.add(layer.op, x, weights, bias, *rest)


def _against_weights(layer: AnyNode, weights: AnyNode, factor: Array) -> Array:
    """Reshape the per-channel factors so that they broadcast against the layer's weights."""
    op, type = layer.op, weights.type
    if isinstance(op, MatMul):
        return factor[:, None] if op.transpose_x2 else factor
    if isinstance(op, Convolution | npu.Conv):
        return factor.reshape(along(type.format.index("N"), -1, type.rank))
    rows = np.repeat(factor.reshape(op.groups, -1), op.filter_shape(type)[0] // op.groups, axis=0)
    first = rows.reshape(rows.shape + (1,) * (type.rank - 2))
    return first.transpose(np.argsort(op.filter_perm(type)))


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
    "Fold batch norms and per-channel arithmetic into weights and biases.",
    rewriting(batch_norm, arithmetic, two_addends),
    Accuracy.ROUNDING,
)
