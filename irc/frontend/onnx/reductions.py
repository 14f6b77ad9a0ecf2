"""Translates reductions, CumSum and normalizations.

A normalization's `stash_type` is ignored, as its statistics always use float32 or wider.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from irc import ops
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.ops.base import Op
from irc.ops.reductions import Reduction
from irc.tensor import INT64_MAX, DType, Format

# For each reduction: the operator applied before it, irc's reduction, and the one applied after.
_REDUCTIONS: dict[str, tuple[Op | None, type[Reduction], Op | None]] = {
    "ReduceL1": (ops.Abs(), ops.ReduceSum, None),
    "ReduceL2": (ops.Square(), ops.ReduceSum, ops.Sqrt()),
    "ReduceLogSum": (None, ops.ReduceSum, ops.Log()),
    "ReduceMax": (None, ops.ReduceMax, None),
    "ReduceMean": (None, ops.ReduceMean, None),
    "ReduceMin": (None, ops.ReduceMin, None),
    "ReduceProd": (None, ops.ReduceProd, None),
    "ReduceSum": (None, ops.ReduceSum, None),
    "ReduceSumSquare": (ops.Square(), ops.ReduceSum, None),
}


@maps(*_REDUCTIONS)
def reduction(call: Call) -> Value:
    before, kind, after = _REDUCTIONS[call.op_type]
    op = _reducing(call, kind)
    y, dtype = call[0], call[0].type.dtype
    if before and dtype is DType.FLOAT16:  # A sum of squares easily overflows float16.
        y = call.cast(y, DType.FLOAT32)
    for step in filter(None, (before, op, after)):
        y = call.add(step, y)
    return call.cast(y, dtype)


@maps("ReduceLogSumExp")
def log_sum_exp(call: Call) -> Value:
    dtype = call[0].type.dtype
    x = call.cast(call[0], DType.FLOAT32) if dtype.itemsize < 4 else call[0]
    if 0 in x.type.shape:
        return call.add(ops.Log(), call.add(_reducing(call, ops.ReduceSum), call[0]))
    greatest = _reducing(call, ops.ReduceMax)
    # Subtracting the maximum keeps Exp in range. It is clipped first, as inf - inf would be NaN.
    limit = float(np.finfo(np.float64 if dtype is DType.FLOAT64 else np.float32).max)
    peak = call.add(ops.Clip(min=-limit, max=limit), call.add(replace(greatest, keep_dims=True), x))
    powers = call.add(ops.Exp(), call.add(ops.Sub(), x, peak))
    logarithm = call.add(ops.Log(), call.add(_reducing(call, ops.ReduceSum), powers))
    return call.cast(call.add(ops.Add(), logarithm, call.add(greatest, peak)), dtype)


def _reducing(call: Call, kind: type[Reduction]) -> Reduction:
    axes = call.attribute("axes") or call.ints(1)
    no_axes = () if call.attribute("noop_with_empty_axes") else None
    return call.operator(kind, axes=axes or no_axes)


@maps("CumSum")
def cumulative_sum(call: Call) -> Value:
    x = call[0]
    axis = call.axis(x, call.integer(1, 0))
    reverse = call.attribute("reverse")

    def oriented(y: Value) -> Value:
        return call.slice(y, axis, -1, -INT64_MAX, -1) if reverse else y

    y = oriented(x)
    if call.attribute("exclusive"):
        pads = [n for i in range(x.type.rank) for n in (int(i == axis), 0)]
        y = call.slice(call.add(ops.Pad(pads=tuple(pads)), y), axis, 0, -1)
    return oriented(y if x.type.shape[axis] == 1 else call.add(ops.CumSum(axis=axis), y))


@maps("BatchNormalization", ignoring=["momentum"])
def batch_norm(call: Call) -> Value:
    if call.attribute("training_mode") or any(call.node.output[1:]):
        raise unsupported("training mode; export the model in evaluation mode")
    return call.add(call.operator(ops.BatchNorm), *call.inputs)


@maps("GroupNormalization", ignoring=["stash_type"])
def group_norm(call: Call) -> Value:
    op = call.operator(ops.GroupNorm)
    x, *parameters = call.inputs
    # Before opset 21 the scale and bias have one entry for each group, not each channel.
    if call.schema.since_version < 21:
        channels = call.add(ops.Slice(starts=(1,), ends=(2,)), call.add(ops.Shape(), x))
        indices = call.add(ops.Range(), call.const([0]), channels, call.const([1]))
        groups = call.add(ops.Div(), call.broadcasting(ops.Mul(), indices, op.groups), channels)
        parameters = [call.add(ops.Gather(), parameter, groups) for parameter in parameters]
    return call.add(op, x, *parameters)


@maps("LayerNormalization", ignoring=["stash_type"])
def layer_norm(call: Call) -> Iterator[Value]:
    """Translate a layer norm, and yield its result, its mean and its inverse standard deviation."""
    op = call.operator(ops.LayerNorm)
    yield call.add(op, call[0], call[1], call.optional(2))
    x = call.cast(call[0], DType.FLOAT32)
    averaging = ops.ReduceMean(axes=tuple(range(call.rank(x))[op.axis :]), keep_dims=True)
    centred = call.add(ops.Sub(), x, call.add(averaging, x))
    yield call.add(averaging, x)
    variance = call.add(averaging, call.add(ops.Square(), centred))
    yield call.add(ops.Rsqrt(), call.broadcasting(ops.Add(), variance, op.epsilon))


@maps("RMSNormalization", ignoring=["stash_type"])
def rms_norm(call: Call) -> Value:
    x = call.cast(call[0], DType.FLOAT32)
    y = call.add(call.operator(ops.LayerNorm, centred=False), x, call[1])
    return call.cast(y, call[1].type.dtype)


@maps("LpNormalization")
def lp_norm(call: Call) -> Value:
    x, p = call.cast(call[0], DType.FLOAT32), call.attribute("p")
    if p not in (1, 2):
        raise unsupported(f"p={p}")
    summing = ops.ReduceSum(axes=(call.attribute("axis"),), keep_dims=True)
    norm = call.add(summing, call.add(ops.Abs() if p == 1 else ops.Square(), x))
    if p == 2:  # The clip avoids 0 / 0 for a zero vector. Any other float32 norm is above 1e-30.
        norm = call.add(ops.Clip(min=1e-30), call.add(ops.Sqrt(), norm))
        return call.cast(call.add(ops.Div(), x, norm), call[0].type.dtype)
    # A zero norm is replaced by 1, so that a zero vector stays zero.
    is_zero = call.cast(call.broadcasting(ops.Equal(), norm, 0), DType.FLOAT32)
    return call.cast(call.add(ops.Div(), x, call.add(ops.Add(), norm, is_zero)), call[0].type.dtype)


@maps("LRN")
def local_response_norm(call: Call) -> Value:
    x = call.cast(call[0], DType.FLOAT32)
    size, alpha = call.attribute("size"), call.attribute("alpha")
    if alpha < 0:
        raise unsupported(f"alpha={alpha}")
    # Scaling before squaring keeps the squares within float16's range.
    squares = call.add(ops.Square(), call.broadcasting(ops.Mul(), x, math.sqrt(alpha)))
    # The channels are treated as a depth axis, so that a 3-D pool can average neighbouring ones.
    volume = call.add(ops.Unsqueeze(axes=(1,), format=Format.NCDHW), squares)
    pads = ((size - 1) // 2, size // 2, 0, 0, 0, 0)
    means = call.add(ops.AvgPool3D(ksize=(size, 1, 1), pads=pads, count_include_pad=True), volume)
    y = call.broadcasting(
        ops.Add(), call.add(ops.Squeeze(axes=(1,)), means), call.attribute("bias")
    )
    y = call.add(ops.Div(), x, call.broadcasting(ops.Pow(), y, call.attribute("beta")))
    return call.cast(y, call[0].type.dtype)
