"""Converts between int8 and float16 on the NPU, without any hardware mode that changes dtype.

The float16 values from 1024 to 2047 are exactly the integers. So the low byte of 1536 + q is q, and
its high byte is 0x66, or 0x65 if q is negative. A float16 frame can be read as an int8 frame with
twice the channels, so an int8 convolution can extract the low bytes or build both bytes.
"""

from collections.abc import Iterator

import numpy as np

from irc import ops
from irc.codegen.buffers import layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.layers import byte_layer, converts_on_npu
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.lowerings.sweeping import constant_table, swept
from irc.codegen.routes import Declined, Lowered, Route, followed_by
from irc.codegen.sweeps import Sweep
from irc.codegen.tiles import Bias, Epilogue, Operands
from irc.codegen.windows import constant_filter, window_routes
from irc.ir.graph import AnyNode
from irc.npu.cubes import Buffer, Cube, Ref, Volume
from irc.npu.pipeline import PER_CHANNEL, Pipeline, Stage, requantization_table
from irc.npu.tasks import Port
from irc.ops import npu
from irc.tensor import Array, DType, round_up

_CENTRE, _HIGH_BYTE = npu.LowByte.CENTRE, 0x66
# The high byte is 0x66 + floor(q / 256), and that floor equals (2 q - 255) / 2**9, rounded.
_SHIFT = 9
_MANTISSAS = 1 + np.arange(1024) / 1024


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
    if not converts_on_npu(node.op.scale[0]):
        raise Declined("its scale does not suit float16")
    return ctx.volume(x)


def _byte_routes(
    ctx: Context, node: AnyNode, weights: tuple[int, int], *operands: Volume, bias: Bias | None
) -> Iterator[Route]:
    """Yield routes for the convolution between int8 channels and the bytes of float16 channels.

    `weights` are the weights for the low byte and the high byte.
    """
    layer = byte_layer(node.type, ctx.options)
    values = np.tile(np.array(weights, np.int8), layer.groups)
    source, target = map(_as_bytes, operands)
    filter = constant_filter(node.name, values.view)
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
    picking = _byte_routes(ctx, node, (1, 0), codes, target, bias=None)
    return Lowered(target, [followed_by(rounding, route) for route in picking])


@lowers(npu.LowByte)
def low_byte(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(ctx.input(node), DType.FLOAT16)
    source, target = ctx.volume(ctx.input(node)), ctx.result(node)
    return Lowered(target, list(_byte_routes(ctx, node, (1, 0), source, target, bias=None)))


@lowers(ops.Dequantize)
def dequantize(ctx: Context, node: AnyNode) -> Lowered:
    source, target = _source(ctx, node), ctx.result(node)
    (scale,), (zero_point,) = node.op.scale, node.op.zero_point
    codes = scratch(f"{node.name} codes", layout_of(node.type))
    channels = layout_of(node.type).channels
    making = _byte_routes(ctx, node, (1, 2), source, codes, bias=_both_bytes(node, channels))
    first, second = _factors(scale)
    pipeline = Pipeline(Stage(add=PER_CHANNEL, multiply=first), Stage(multiply=second))
    offsets = constant_table(node, target, np.array(-_CENTRE - zero_point), DType.FLOAT32)
    sweep = Sweep(pipeline, tables={Port.BS_TABLE: offsets})
    scaling = swept(ctx, node, "scaled in float16", codes, target, [sweep])
    return Lowered(target, [followed_by(route, scaling) for route in making])


def _both_bytes(node: AnyNode, channels: int) -> Bias:
    def column(low: int, high: int) -> Array:
        return np.pad(np.tile([low, high], channels), (0, 2 * (round_up(channels, 16) - channels)))

    table = requantization_table(
        column(0, (_HIGH_BYTE << _SHIFT) - 255), column(0, 0), column(1 << _SHIFT, 1)
    )
    ref = Ref(Buffer(f"{node.name} table", table.size, lambda memory: np.copyto(memory, table)))
    return Bias.of(ref, Stage(PER_CHANNEL, PER_CHANNEL, shift=_SHIFT))
