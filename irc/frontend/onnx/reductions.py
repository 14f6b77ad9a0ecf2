"""Translates reductions, ArgMax, the softmaxes and CumSum."""

from dataclasses import replace

import numpy as np

from irc import ops
from irc.frontend.onnx.call import Call, Value, maps
from irc.ops.base import Op
from irc.ops.reductions import Reduction
from irc.tensor import INT64_MAX, DType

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
    return kind(axes=axes or no_axes, keep_dims=bool(call.attribute("keepdims")))


@maps("ArgMax", "ArgMin")
def arg_reduction(call: Call) -> Value:
    op = (ops.ArgMax if call.op_type == "ArgMax" else ops.ArgMin)(
        axis=call.attribute("axis"),
        keep_dims=bool(call.attribute("keepdims")),
        last=bool(call.attribute("select_last_index")),
    )
    return call.add(op, call[0])


@maps("Softmax", "LogSoftmax")
def softmax(call: Call) -> Value:
    kind = ops.Softmax if call.op_type == "Softmax" else ops.LogSoftmax
    return call.add(kind(axis=call.attribute("axis")), call[0])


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
