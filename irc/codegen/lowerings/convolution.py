"""Lowers convolutions. They read their depth windows directly from the input, with no copy."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from irc.codegen.buffers import layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.depthwise import ClipRoutes
from irc.codegen.frames import FrameRoutes
from irc.codegen.layers import conv_layer, usable_tilings, volume_axes
from irc.codegen.lowerings.epilogues import residual_of, with_epilogue
from irc.codegen.lowerings.integers import after_scaling
from irc.codegen.lowerings.registry import lowers
from irc.codegen.mosaic import mosaic_routes
from irc.codegen.quantized_weights import QuantizedWeights
from irc.codegen.routes import Declined, Lowered, Route, best, built_route, followed_by
from irc.codegen.sweeps import Sweep, sweep_phase
from irc.codegen.tiles import Bias, Epilogue, Operands
from irc.codegen.windows import window_routes
from irc.ir.graph import AnyNode
from irc.npu.cubes import Ref, Volume
from irc.npu.layout import Layout
from irc.npu.tiling import ConvLayer
from irc.ops import Relu, npu
from irc.ops.npu.links import Link
from irc.tensor import Array, DType

_MODES = {  # This maps each operand dtype to the result dtypes that the NPU supports.
    DType.FLOAT16: (DType.FLOAT16, DType.FLOAT32),
    DType.BFLOAT16: (DType.FLOAT32,),
    DType.FLOAT32: (DType.FLOAT32,),
    DType.INT8: (DType.INT32, DType.INT8),
}


def reads_in_place(ctx: Context, window: AnyNode, user: AnyNode) -> bool:
    """Whether `user` is a convolution that can read the depth window `window` without a copy."""
    if not (isinstance(window.op, npu.DepthWindow) and isinstance(user.op, npu.Conv2D)):
        return False
    groups_fit = ctx.input(window).type.shape[1] % user.op.groups == 0
    only_input = user.inputs.count(window.name) == 1 and user.inputs[0] == window.name
    pads_alike = window.op.pad_value == user.op.x_zero_point
    return only_input and groups_fit and pads_alike and _objection(ctx, user, window) is None


def layer_of(ctx: Context, node: AnyNode) -> ConvLayer:
    x = ctx.input(node)
    return _layer(ctx, node, x if reads_in_place(ctx, x, node) else None)


def _layer(ctx: Context, node: AnyNode, window: AnyNode | None) -> ConvLayer:
    """Describe a convolution for the tiler.

    With a depth `window`, it is 3-D over that one's input.
    """
    x = ctx.input(node).type
    taps = ctx.input(node, 1).type.shape[2:]
    slidings = node.op.slidings(x.shape[2:], taps)
    if window:
        x = ctx.input(window).type
        taps, slidings = window.op.taps + taps, [window.op.sliding(x), *slidings]
    axes = volume_axes(x.shape[2:], taps, slidings)
    return conv_layer(x, node.type.dtype, node.type.shape[1], node.op.groups, axes, ctx.options)


def _objection(ctx: Context, node: AnyNode, window: AnyNode | None) -> str | None:
    operands, result = ctx.input(node).type.dtype, node.op.dtype
    has_residual = bool(node.input_name(3))
    if result not in _MODES.get(operands, ()):
        return f"the NPU has no convolution from {operands} to {result}"
    if result.itemsize == 4 and node.op.links(has_residual) not in ((), (Link(Relu()),)):
        return f"the NPU has no such epilogue in {result}"
    # An int8 task writes 32 channels at a time, whereas a float16 frame is padded to 16.
    if node.op.as_float16 and (node.op.groups > 1 or layout_of(node.type).padded_channels % 32):
        return "only a dense int8 convolution with whole groups of kernels can write float16"
    if node.op.is_quantized and (objection := _objection_to_weights(ctx, node)):
        return objection
    if result is DType.INT8 and not usable_tilings(_layer(ctx, node, window), has_residual):
        return "requantizing needs each sum in one task, and no task can hold a whole sum"
    return None


def _objection_to_weights(ctx: Context, node: AnyNode) -> str | None:
    if not ctx.graph.has_constant_weights(node):
        return "zero points and multipliers need constant weights"
    if any(node.op.filter_zero_points) and node.type.dtype is not DType.INT8:
        return "the NPU applies the weights' zero points only on the way to int8"
    filter, bias = ctx.input(node, 1), node.input_name(2)
    largest = np.abs(ctx.graph.constant(bias).values).max() if bias else 0
    if largest + abs(node.op.x_zero_point) * 255 * math.prod(filter.type.shape[1:]) >= 2**31:
        return "with the zero point folded in, its bias might not fit int32"
    return None


@lowers(npu.Conv2D, npu.Conv3D)
def convolution(ctx: Context, node: AnyNode) -> Lowered:
    x = ctx.input(node)
    window = x if reads_in_place(ctx, x, node) else None
    if not window and (objection := _objection(ctx, node, None)):
        raise Declined(objection)
    layer, x = _layer(ctx, node, window), ctx.input(window) if window else x
    (source, layer), target = ctx.slid_over(x, layer), ctx.result(node)
    routes = _into(ctx, node, layer, x, source, target)
    if node.name in ctx.homes and layer.depth.kernel > 1 and not target.has_adjacent_frames:
        # Gap-free output frames can share tasks. That may save more than the copy into the Concat
        # costs.
        own = scratch(node.name, layout_of(node.type))
        apart, copy = _into(ctx, node, layer, x, source, own), _copy(ctx, own, target)
        if _least_us(apart) + copy.microseconds < _least_us(routes):
            target, routes = own, apart
    taps = math.prod(axis.meetings for axis in (layer.depth, layer.height, layer.width))
    macs = layer.batch * layer.kernels * layer.channels // layer.groups * taps
    unfolded = isinstance(x.op, npu.DepthWindow) and not x.op.is_each_frame
    return Lowered(target, routes, macs, (0, 1, 2) if unfolded else (1, 2))


def _least_us(routes: list[Route]) -> float:
    return min((route.microseconds for route in routes), default=math.inf)


def _copy(ctx: Context, source: Volume, target: Volume) -> Route:
    return built_route("a copy", [sweep_phase(source, target, Sweep())], ctx.timing)


def _into(
    ctx: Context, node: AnyNode, layer: ConvLayer, x: AnyNode, source: Volume, target: Volume
) -> list[Route]:
    if node.op.is_quantized:
        return _routes(ctx, node, layer, x, _integer_operands(ctx, node, source, target))
    filter, bias = partial(ctx.packed, node.operands[1]), _bias(ctx, node)

    def convolve(into: Volume, epilogue: Epilogue) -> list[Route]:
        operands = Operands(source, filter, into, epilogue._replace(bias=bias))
        return _routes(ctx, node, layer, x, operands)

    return with_epilogue(ctx, node, target, convolve)


def _routes(
    ctx: Context, node: AnyNode, layer: ConvLayer, x: AnyNode, operands: Operands
) -> list[Route]:
    routes = list(window_routes(node.origin, layer, operands))
    if layer.item_frames:
        return routes
    routes += mosaic_routes(node.origin, layer, operands)
    if ctx.graph.has_constant_weights(node):
        given = (node.origin, layer, operands, *_constants(ctx, node), ctx.options)
        routes += FrameRoutes(*given, node.op)
        routes += ClipRoutes(*given)
    if layer.depth.kernel > 1 and not operands.source.has_adjacent_frames:
        with suppress(Declined):
            routes += _without_gaps(ctx, node, layer, x, operands)
    return routes


def _without_gaps(
    ctx: Context, node: AnyNode, layer: ConvLayer, x: AnyNode, operands: Operands
) -> list[Route]:
    """Return routes that first copy the input so that its frames are adjacent.

    One task can then read a whole depth window. All the readers of x share the copy.
    """
    layout = layout_of(x.type)

    def copying(ref: Ref) -> Route:
        return best([_copy(ctx, operands.source, Volume.of(layout, ref))], ctx.options)

    ref, unpaid = ctx.derived(f"{x.name} without gaps", layout.nbytes, copying)
    copied = window_routes(node.origin, layer, operands._replace(source=Volume.of(layout, ref)))
    return [followed_by(Route("frames copied together", unpaid, list), each) for each in copied]


def _constants(
    ctx: Context, node: AnyNode
) -> tuple[Callable[[], Array], Callable[[], Array] | None]:
    """Return lazy getters of the filter and the bias, which only a chosen route will call."""
    bias = node.input_name(2)
    return partial(ctx.values, node.operands[1]), partial(ctx.values, bias) if bias else None


def _integer_operands(ctx: Context, node: AnyNode, source: Volume, target: Volume) -> Operands:
    plain, residual = partial(ctx.packed, node.operands[1]), residual_of(ctx, node)
    weights = QuantizedWeights(node.name, node.op, *_constants(ctx, node), plain)
    epilogue = Epilogue(weights.bias, after_scaling(node.op, residual is not None), residual)
    return Operands(source, weights.filter, target, epilogue, node.op.x_zero_point)


def _bias(ctx: Context, node: AnyNode) -> Bias | None:
    table = Layout(DType.FLOAT32 if node.type.dtype.is_float else DType.INT32, node.type.shape[1:2])
    return Bias.of(ctx.packed(bias, table)) if (bias := node.input_name(2)) else None
