"""Lowers fixed-point arithmetic, and the conversions between int8 and float16.

The conversions need no hardware mode that changes dtype. The float16 values from 1024 to 2047 are
exactly the integers. So the low byte of 1536 + q is q, and its high byte is 0x66, or 0x65 if q is
negative. A float16 frame can be read as an int8 frame with twice the channels, so an int8
convolution can extract the low bytes or build both bytes.
"""

from dataclasses import replace

import numpy as np

from irc import ops
from irc.codegen.buffers import layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.lowerings.elementwise import OPERATIONS
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.lowerings.sweeping import constant_table, run_time_table, swept
from irc.codegen.quantized_weights import Quantization
from irc.codegen.routes import Declined, Lowered, Route, followed_by
from irc.codegen.sweeps import Sweep
from irc.codegen.tiles import Epilogue, Operands
from irc.codegen.windows import constant_filter, pointwise_layer, window_routes
from irc.ir.graph import AnyNode
from irc.npu.cubes import Cube, Volume
from irc.npu.pipeline import (
    PER_CHANNEL,
    Combine,
    Lookup,
    Pipeline,
    Rescale,
    Stage,
)
from irc.npu.tasks import Port
from irc.ops import npu
from irc.ops.npu.epilogue import ceiling_of
from irc.tensor import DType

_CENTRE, _HIGH_BYTE = npu.LowByte.CENTRE, 0x66
# The high byte is 0x66 + floor(q / 256), and that floor equals (2 q - 255) / 2**9, rounded.
_SHIFT = 9
_MANTISSAS = 1 + np.arange(1024) / 1024
# A conversion's scale, its inverse and 255 times the scale must lie well within float16's range.
_LEAST_SCALE, _LARGEST_SCALE = 2.0**-15, 2.0**7


def after_scaling(op: npu.Epilogue, has_residual: bool) -> Pipeline:
    """Return an int8 epilogue's stages after BS. The caller fills in the EW stage's operand."""
    clamp = Stage(ceiling=ceiling_of(None if op.needs_table else op.clamp))
    pipeline = Pipeline(bn=clamp, output=Rescale(1, op.output_shift, op.zero_point))
    if op.needs_table:
        return pipeline._replace(ew=Combine(lookup=Lookup.of(op.table)))
    if not has_residual:
        return pipeline
    rescale = Rescale(op.residual_multiplier, op.residual_shift, -op.residual_zero_point)
    combine = Combine(OPERATIONS[op.residual_op.name], rescale=rescale)
    if op.clamps_last:
        return pipeline._replace(bn=Stage(), ew=combine._replace(ceiling=pipeline.bn.ceiling))
    return pipeline._replace(ew=combine)


@lowers(npu.Requantize)
def requantize(ctx: Context, node: AnyNode) -> Lowered:
    op, x = node.op, ctx.input(node)
    if x.type.dtype is not DType.INT8:
        raise Declined("the NPU has no known way to requantize int32 sums that lie in memory")
    source, target = ctx.volume(x), ctx.result(node)
    residual = ctx.volume(ctx.input(node, 1)) if node.input_name(1) else None
    pipeline = after_scaling(op, residual is not None)
    stage = Stage(-op.x_zero_point, op.multipliers[0], shift=op.shift)
    if residual and ctx.input(node, 1).type.shape != x.type.shape:
        by_channel = _by_channel(node, pipeline._replace(bs=stage), residual)
        name = "one sweep, with a run-time value for each channel"
        return Lowered(target, [swept(ctx, node, name, source, target, [by_channel])])
    # An identity depthwise convolution can have a multiplier for each channel.
    channels = layout_of(node.type).channels
    quantization = Quantization(op.x_zero_point, op.multipliers, op.shift)
    ones, bias = quantization.packed(node.name, np.ones(channels, np.int8).view)
    layer = pointwise_layer(
        source, target, ctx.options, groups=channels, channels=channels, kernels=channels
    )
    operands = Operands(source, ones, target, Epilogue(bias, pipeline, residual))
    routes = window_routes(node.origin, layer, operands)
    # Boards have run per-channel multipliers only after a convolution.
    if len(set(op.multipliers)) == 1:
        sweep = Sweep(pipeline._replace(bs=stage), residual)
        from_memory = swept(ctx, node, "one sweep", source, target, [sweep])
        # Boards have run the add as a sweep, but not as a tensor operand after a depthwise
        # convolution.
        routes = [from_memory, *(replace(route, fallback=bool(residual)) for route in routes)]
    return Lowered(target, routes)


def _by_channel(node: AnyNode, pipeline: Pipeline, rows: Volume) -> Sweep:
    if len(set(node.op.multipliers)) > 1:
        raise Declined(
            "only a convolution has a multiplier for each channel, and it reads no vector"
        )
    table = run_time_table(rows, layout_of(node.type).volume[2])
    combine = pipeline.ew._replace(operand=PER_CHANNEL)
    return Sweep(pipeline._replace(ew=combine), tables={Port.OPERAND: table})


def _factors(gain: float) -> tuple[float, float]:
    """Return the two float16 numbers whose product is nearest to `gain`. The second is in 1..2."""
    firsts = (gain / _MANTISSAS).astype(np.float16)
    best = np.abs(firsts * _MANTISSAS - gain).argmin()
    return float(firsts[best]), float(_MANTISSAS[best])


def _as_bytes(volume: Volume) -> Volume:
    return volume._replace(first=Cube(volume.grid._replace(dtype=DType.INT8), volume.first.ref))


def _source(ctx: Context, node: AnyNode) -> Volume:
    x = ctx.input(node)
    if {x.type.dtype, node.type.dtype} != {DType.INT8, DType.FLOAT16} or node.op.axis is not None:
        raise Declined("the NPU converts only between int8 and float16, with one scale")
    if not _LEAST_SCALE <= node.op.scale[0] <= _LARGEST_SCALE:
        raise Declined("its scale does not suit float16")
    return ctx.volume(x)


def _low_bytes(ctx: Context, node: AnyNode, source: Volume, target: Volume) -> list[Route]:
    """Return the routes of the convolution that picks the low byte of each float16 channel."""
    count, source = layout_of(node.type).channels, _as_bytes(source)
    filter = constant_filter(node.name, np.tile(np.array([1, 0], np.int8), count).view)
    layer = pointwise_layer(
        source, target, ctx.options, groups=count, channels=2 * count, kernels=count
    )
    return window_routes(node.origin, layer, Operands(source, filter, target))


def _both_bytes(ctx: Context, node: AnyNode, source: Volume, target: Volume) -> list[Route]:
    """Return the routes of the convolution that writes the two bytes of 1536 + q for each q."""
    count, target = layout_of(node.type).channels, _as_bytes(target)
    weights, addends, multipliers = np.tile(
        [[1, 2], [0, (_HIGH_BYTE << _SHIFT) - 255], [1 << _SHIFT, 1]], count
    )
    quantization = Quantization(0, multipliers, _SHIFT)
    filter, bias = quantization.packed(node.name, weights.view, addends.view)
    layer = pointwise_layer(
        source, target, ctx.options, groups=count, channels=count, kernels=2 * count
    )
    return window_routes(node.origin, layer, Operands(source, filter, target, Epilogue(bias)))


@lowers(ops.Quantize)
def quantize(ctx: Context, node: AnyNode) -> Lowered:
    source, target = _source(ctx, node), ctx.result(node)
    (scale,), (zero_point,) = node.op.scale, node.op.zero_point
    first, second = _factors(1 / scale)
    pipeline = Pipeline(
        Stage(add=(zero_point + 128) * scale, multiply=first, ceiling=255 / second),
        Stage(multiply=second, add=_CENTRE - 128),
    )
    codes = scratch(f"{node.name} codes", layout_of(ctx.input(node).type))
    rounding = swept(ctx, node, "rounded in float16", source, codes, [Sweep(pipeline)])
    picking = _low_bytes(ctx, node, codes, target)
    return Lowered(target, [followed_by(rounding, route) for route in picking])


@lowers(npu.LowByte)
def low_byte(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(ctx.input(node), DType.FLOAT16)
    source, target = ctx.volume(ctx.input(node)), ctx.result(node)
    return Lowered(target, _low_bytes(ctx, node, source, target))


@lowers(ops.Dequantize)
def dequantize(ctx: Context, node: AnyNode) -> Lowered:
    source, target = _source(ctx, node), ctx.result(node)
    (scale,), (zero_point,) = node.op.scale, node.op.zero_point
    codes = scratch(f"{node.name} codes", layout_of(node.type))
    making = _both_bytes(ctx, node, source, codes)
    first, second = _factors(scale)
    pipeline = Pipeline(Stage(add=PER_CHANNEL, multiply=first), Stage(multiply=second))
    offsets = constant_table(node, target, np.array(-_CENTRE - zero_point), DType.FLOAT32)
    sweep = Sweep(pipeline, tables={Port.BS_TABLE: offsets})
    scaling = swept(ctx, node, "scaled in float16", codes, target, [sweep])
    return Lowered(target, [followed_by(route, scaling) for route in making])
