"""Translates normalizations. `stash_type` is ignored, as statistics always use float32 or wider."""

import math
from collections.abc import Iterator

from irc import ops
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.tensor import DType, Format


@maps("BatchNormalization", ignoring=["momentum"])
def batch_norm(call: Call) -> Value:
    if call.attribute("training_mode") or any(call.node.output[1:]):
        raise unsupported("training mode; export the model in evaluation mode")
    return call.add(ops.BatchNorm(epsilon=call.attribute("epsilon")), *call.inputs)


@maps("InstanceNormalization")
def instance_norm(call: Call) -> Value:
    return call.add(ops.InstanceNorm(epsilon=call.attribute("epsilon")), *call.inputs)


@maps("GroupNormalization", ignoring=["stash_type"])
def group_norm(call: Call) -> Value:
    op = ops.GroupNorm(groups=call.attribute("num_groups"), epsilon=call.attribute("epsilon"))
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
    x, axis, epsilon = call[0], call.attribute("axis"), call.attribute("epsilon")
    yield call.add(ops.LayerNorm(axis=axis, epsilon=epsilon), x, call[1], call.optional(2))
    averaging = _mean_from(call, x, axis)
    wide = call.cast(x, DType.FLOAT32)
    centred = call.add(ops.Sub(), wide, call.add(averaging, wide))
    yield call.add(averaging, wide)
    yield _inverse_root_mean_square(call, centred, averaging)


@maps("RMSNormalization", ignoring=["stash_type"])
def rms_norm(call: Call) -> Value:
    x, scale = call.cast(call[0], DType.FLOAT32), call[1]
    factor = _inverse_root_mean_square(call, x, _mean_from(call, x, call.attribute("axis")))
    y = call.cast(call.add(ops.Mul(), x, factor), scale.type.dtype)
    return call.broadcasting(ops.Mul(), y, scale)


def _mean_from(call: Call, x: Value, axis: int) -> ops.ReduceMean:
    ops.LayerNorm(axis=axis).result_type([x.type])
    return ops.ReduceMean(axes=tuple(range(call.rank(x))[axis:]), keep_dims=True)


def _inverse_root_mean_square(call: Call, x: Value, averaging: ops.ReduceMean) -> Value:
    mean = call.add(averaging, call.add(ops.Square(), x))
    return call.add(ops.Rsqrt(), call.broadcasting(ops.Add(), mean, call.attribute("epsilon")))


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
