"""Lowers convolutions. They read their depth windows directly from the input, with no copy."""

import math
from contextlib import suppress
from functools import partial

import numpy as np

from irc.codegen.buffers import layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.depthwise import ClipRoutes
from irc.codegen.frames import FrameRoutes, mosaic_routes
from irc.codegen.lowerings.epilogues import residual_of, with_epilogue
from irc.codegen.lowerings.integers import after_scaling
from irc.codegen.lowerings.registry import lowers
from irc.codegen.quantized_weights import Quantization
from irc.codegen.routes import Declined, Lowered, Route, best, built_route, followed_by
from irc.codegen.sweeps import Sweep, sweep_phase
from irc.codegen.tiles import Bias, Epilogue, Operands
from irc.codegen.windows import sliding_layer, window_routes
from irc.ir.graph import AnyNode
from irc.npu.cubes import Ref, Volume
from irc.npu.layout import Layout
from irc.npu.tiling import ConvLayer
from irc.ops import Relu, npu
from irc.ops.npu.links import Link
from irc.options import Place
from irc.tensor import DType

_MODES = {  # This maps each operand dtype to the result dtypes that the NPU supports.
    DType.FLOAT16: (DType.FLOAT16, DType.FLOAT32),
    DType.BFLOAT16: (DType.FLOAT32,),
    DType.FLOAT32: (DType.FLOAT32,),
    DType.INT8: (DType.INT32, DType.INT8),
}


def _window_of(ctx: Context, node: AnyNode) -> AnyNode | None:
    """Return a convolution's input if it is a depth window that can be read without a copy."""
    window = ctx.input(node)
    if not (isinstance(window.op, npu.DepthWindow) and isinstance(node.op, npu.Conv2D)):
        return None
    groups_fit = ctx.input(window).type.shape[1] % node.op.groups == 0
    pads_alike = window.op.pad_value == node.op.x_zero_point
    return window if groups_fit and pads_alike and node.inputs.count(window.name) == 1 else None


def layer_of(ctx: Context, node: AnyNode, in_place: bool = True) -> ConvLayer:
    """Describe a convolution for the tiler.

    If it reads a depth window `in_place`, it is 3-D over that window's input.
    """
    x, taps = ctx.input(node).type, ctx.input(node, 1).type.shape[2:]
    slidings = node.op.slidings(x.shape[2:], taps)
    if in_place and (window := _window_of(ctx, node)):
        x = ctx.input(window).type
        taps, slidings = window.op.taps + taps, [window.op.sliding(x), *slidings]
    return sliding_layer(x, node.type, node.op.groups, taps, slidings, ctx.options)


def _require_supported(ctx: Context, node: AnyNode) -> None:
    operands, result = ctx.input(node).type.dtype, node.op.dtype
    if result not in _MODES.get(operands, ()):
        raise Declined(f"the NPU has no convolution from {operands} to {result}")
    links = node.op.links(bool(node.input_name(3))) if result.itemsize == 4 else ()
    if links not in ((), (Link(Relu()),)):
        raise Declined(f"the NPU has no such epilogue in {result}")
    # An int8 task writes 32 channels at a time, whereas a float16 frame is padded to 16.
    if node.op.as_float16 and (node.op.groups > 1 or layout_of(node.type).padded_channels % 32):
        raise Declined(
            "only a dense int8 convolution with whole groups of kernels can write float16"
        )


def _quantization(ctx: Context, node: AnyNode) -> Quantization:
    op, filter, bias = node.op, ctx.input(node, 1), node.input_name(2)
    if not ctx.graph.has_constant_weights(node):
        raise Declined("zero points and multipliers need constant weights")
    if any(op.filter_zero_points) and node.type.dtype is not DType.INT8:
        raise Declined("the NPU applies the weights' zero points only on the way to int8")
    largest = np.abs(ctx.graph.constant(bias).values).max() if bias else 0
    if largest + abs(op.x_zero_point) * 255 * math.prod(filter.type.shape[1:]) >= 2**31:
        raise Declined("with the zero point folded in, its bias might not fit int32")
    shift = op.shift if op.dtype is DType.INT8 else None
    return Quantization(op.x_zero_point, op.multipliers, shift, op.filter_zero_points)


@lowers(npu.Conv2D, npu.Conv3D)
def convolution(ctx: Context, node: AnyNode) -> Lowered:
    _require_supported(ctx, node)
    x = ctx.input(node)
    if window := _window_of(ctx, node):
        found = _lowered(ctx, node, layer_of(ctx, node), ctx.input(window))
        # If no task can hold the sums of the 3-D layer, the host may unfold the window instead.
        if found.routes or window.facts.side is Place.NPU:
            return found
    found = _lowered(ctx, node, layer_of(ctx, node, in_place=False), x)
    if not found.routes and node.op.dtype is DType.INT8:
        raise Declined("requantizing needs each sum in one task, and no task can hold a whole sum")
    return found


def _lowered(ctx: Context, node: AnyNode, layer: ConvLayer, x: AnyNode) -> Lowered:
    (source, layer), target = ctx.slid_over(x, layer), ctx.result(node)
    routes = _into(ctx, node, layer, x, source, target)
    if node.name in ctx.homes and layer.depth.kernel > 1 and not target.has_adjacent_frames:
        # Gap-free output frames can share tasks. That may save more than the copy into the Concat
        # costs.
        own = scratch(node.name, layout_of(node.type))
        apart, copy = _into(ctx, node, layer, x, source, own), _copy(ctx, own, target)
        if _least_us(apart) + copy.microseconds < _least_us(routes):
            target, routes = own, apart
    taps = math.prod(axis.meetings for axis in layer.axes)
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
    """Return all the routes of a convolution that reads x from `source` and writes `target`."""
    quantization = _quantization(ctx, node) if node.op.is_quantized else None
    # These give the constants lazily, so that only a chosen route reads them.
    weights, bias_name = partial(ctx.values, node.operands[1]), node.input_name(2)
    addends = partial(ctx.values, bias_name) if bias_name else None

    def routes(operands: Operands) -> list[Route]:
        found = window_routes(node.origin, layer, operands)
        if layer.item_frames:
            return found
        found += mosaic_routes(node.origin, layer, operands)
        if ctx.graph.has_constant_weights(node):
            given = (node.origin, layer, operands, weights, addends, ctx.options)
            found += (*FrameRoutes(*given, quantization), *ClipRoutes(*given))
        if layer.depth.kernel > 1 and not source.has_adjacent_frames:
            with suppress(Declined):
                found += _without_gaps(ctx, node, layer, x, operands)
        return found

    if quantization:
        filter, tables = quantization.packed(node.name, weights, addends)
        residual = residual_of(ctx, node)
        epilogue = Epilogue(tables, after_scaling(node.op, residual is not None), residual)
        return routes(Operands(source, filter, target, epilogue, node.op.x_zero_point))
    table = Layout(DType.FLOAT32 if node.type.dtype.is_float else DType.INT32, node.type.shape[1:2])
    bias = Bias.of(ctx.packed(bias_name, table)) if bias_name else None

    def convolve(into: Volume, epilogue: Epilogue) -> list[Route]:
        filter = partial(ctx.packed, node.operands[1])
        return routes(Operands(source, filter, into, epilogue._replace(bias=bias)))

    return with_epilogue(ctx, node, target, convolve)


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
