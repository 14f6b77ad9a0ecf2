"""Estimated microseconds of a node in int8 and in float16, and of converting between the two.

int8 was asked for, so a node that has a plain route in it is never charged more there than in
float16. A charge is what the choice goes by, and unlike an estimate it is shown to nobody.
"""

import math
from typing import NamedTuple

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.layers import byte_layer, conv_layer, fastest, usable_tilings, volume_axes
from irc.npu.cost import TIMINGS, Work, host_us
from irc.npu.layout import Layout
from irc.npu.tiling import ConvLayer
from irc.options import Options
from irc.passes.quantization.forms import Form, Linear
from irc.tensor import DType, TensorType

_HOST_BYTES = 10  # for each sum: unpacked, read, written as int8, and packed
_FREE = (ops.Identity, ops.Reshape, ops.Concat)


class IntegerRoutes(NamedTuple):
    """What a convolution is charged, in microseconds."""

    on_npu: float  # requantizing by itself: the estimate, or for a plain route at most float16's
    through_host: float  # with int32 sums that the host requantizes: the estimate


def _layer(
    node: AnyNode, form: Linear, operands: DType, result: DType, options: Options
) -> ConvLayer:
    sizes = form.x.shape[2:]
    axes = volume_axes(sizes, form.taps, form.op.slidings(sizes, form.taps))
    x = form.x.with_dtype(operands)
    return conv_layer(x, result, node.type.shape[1], form.op.groups, axes, options)


def _stream(type: TensorType, dtype: DType, options: Options, operands: int = 1) -> float:
    size = Layout(dtype, type.shape).nbytes
    return TIMINGS[options.target].task(Work(0, size, 0, (operands - 1) * size, size))


def _is_detour(form: Linear, zero_point: int) -> bool:
    """Whether one task holds each sum only by multiplying many zeros, or a column at a time."""
    groups_in_depth = form.op.groups > 1 and math.prod(form.taps[:-2]) > 1 and not form.factors
    return groups_in_depth or form.depth_spacing > 1 or bool(form.op.upsampling and zero_point)


def integer_routes(
    node: AnyNode, form: Linear, options: Options, zero_point: int = 0
) -> IntegerRoutes:
    layer = _layer(node, form.with_adjacent_frames(), DType.INT8, DType.INT8, options)
    tilings = usable_tilings(layer, has_residual=len(form.activations) > 1)
    # No source has run a deconvolution that pads with other than 0.
    on_npu = fastest([tiling for tiling in tilings if not (zero_point and tiling.deconvolves)])
    if on_npu < math.inf and not _is_detour(form, zero_point):
        on_npu = min(on_npu, in_float16(node, form, options))
    if on_npu < math.inf or options.proven_only:
        return IntegerRoutes(on_npu, math.inf)
    sums = fastest(usable_tilings(_layer(node, form, DType.INT8, DType.INT32, options)))
    return IntegerRoutes(on_npu, sums + host_us(_HOST_BYTES * node.type.size))


def both_ways(node: AnyNode, form: Form, options: Options) -> tuple[float, float]:
    """The charge in int8, and the estimate in float16."""
    as_floats = in_float16(node, form, options)
    if isinstance(form, Linear):
        return min(integer_routes(node, form, options)), as_floats
    return min(_without_weights(node, form, DType.INT8, options), as_floats), as_floats


def in_float16(node: AnyNode, form: Form, options: Options) -> float:
    if isinstance(form, Linear) and form.factors:
        return _stream(form.x, DType.FLOAT16, options)
    if isinstance(form, Linear):
        return fastest(usable_tilings(_layer(node, form, DType.FLOAT16, DType.FLOAT16, options)))
    return _without_weights(node, form, DType.FLOAT16, options)


def _without_weights(node: AnyNode, form: Form, dtype: DType, options: Options) -> float:
    return (
        0
        if isinstance(node.op, _FREE)
        else _stream(node.type, dtype, options, len(form.activations))
    )


def conversion(type: TensorType, options: Options) -> float:
    """Either way, it is a convolution over bytes and a pass in float16."""
    layer = byte_layer(type.with_dtype(DType.INT8), options)
    return fastest(usable_tilings(layer)) + _stream(type, DType.FLOAT16, options)
