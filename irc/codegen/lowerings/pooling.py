"""Lowers pools to the PPU if the driver and window allow, and else to depthwise convolutions."""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from irc.codegen.context import Context
from irc.codegen.depthwise import ClipRoutes
from irc.codegen.frames import FrameRoutes
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.routes import NOT_FINITE, Declined, Lowered, Phase, built_route
from irc.codegen.tiles import Operands
from irc.codegen.windows import constant_filter, sliding_layer, window_routes
from irc.ir.graph import AnyNode
from irc.npu.axes import Axis, Limits
from irc.npu.cubes import Buffer, Cube, Grid, Ref, Volume
from irc.npu.layout import channel_alignment
from irc.npu.pipeline import Pipeline
from irc.npu.tasks import (
    MAX_CHANNELS,
    MAX_CUBE_BYTES,
    MAX_NOTCH,
    Pooling,
    PoolSpec,
    Port,
    TaskDescription,
    elementwise_task,
)
from irc.npu.tiling import ConvLayer
from irc.ops import npu
from irc.options import Driver
from irc.tensor import DType, ceil_div

# `unread_inputs` is off because input rows that no window reads can hang a later job.
_PPU = Limits(taps=8, inputs=8191, outputs=8190, stride=8, pad=7, unread_inputs=False)
_LEAST_DIVISOR = 0.5  # The reciprocal of a smaller divisor would not fit its register.


@lowers(npu.Pool)
def pool(ctx: Context, node: AnyNode) -> Lowered:
    op, x = node.op, ctx.input(node)
    require_dtype(node, DType.FLOAT16, *([] if op.divisors else [DType.INT8]))
    channels, slidings = x.type.shape[1], op.slidings(x.type.shape[2:], op.taps)
    layer = sliding_layer(x.type, node.type, channels, op.taps, slidings, ctx.options)
    taps = (s for axis in layer.axes for s in axis.segments(Limits(1, pad=0)))
    if not op.divisors and not all(segment.runs for segment in taps):
        raise Declined("one of its windows holds nothing but padding")
    source, layer = ctx.slid_over(x, replace(layer, maximum=not op.divisors))
    target, weight = ctx.result(node), layer.dtype.narrow(np.array(1 / math.prod(op.divisors)))
    weights = partial(np.full, (channels, *op.taps), weight)
    operands = Operands(source, constant_filter(node.name, weights), target)
    given = (node.origin, layer, operands, weights, None, ctx.options)
    routes = [*window_routes(node.origin, layer, operands), *FrameRoutes(*given)]
    routes += ClipRoutes(*given) if layer.depth.is_pointwise else ()
    if ctx.options.target is Driver.RKNPU and _suits_ppu(layer, op.divisors):
        by_ppu = built_route("PPU", [_ppu_phase(node, layer, source, target)], ctx.timing)
        fallbacks = [replace(route, fallback=True) for route in routes if ctx.is_finite(node)]
        return Lowered(target, [by_ppu, *fallbacks])
    if not ctx.is_finite(node):  # The convolutions multiply by weights of zero.
        raise Declined(NOT_FINITE)
    return Lowered(target, routes)


def _suits_ppu(layer: ConvLayer, divisors: tuple[float, ...]) -> bool:
    def fits(axis: Axis) -> bool:
        after = (axis.outputs - 1) * axis.stride + axis.kernel - axis.before - axis.size
        in_range = axis.stride <= axis.kernel <= _PPU.taps and axis.dilation == 1
        return in_range and max(axis.before, after) < axis.kernel

    in_plane = layer.depth.is_pointwise and math.prod(divisors[:-2]) == 1
    divisible = all(divisor > _LEAST_DIVISOR for divisor in divisors)
    planes = fits(layer.height) and fits(layer.width) and layer.width.outputs <= MAX_NOTCH
    even = layer.item_frames in (0, layer.depth.size)
    return in_plane and divisible and planes and even


def _widest_band(rows: Axis) -> int:
    """Return the most outputs that a row of a PPU task can have.

    The PPU keeps a row of partial results for each window that covers the current input row.
    """
    open_windows = ceil_div(rows.kernel, rows.stride)
    return 64 if open_windows <= 2 else 32 if open_windows <= 4 else 16


def _ppu_phase(node: AnyNode, layer: ConvLayer, source: Volume, target: Volume) -> Phase:
    """Return a pool's PPU tasks. Adjacent frames are treated as further channels.

    The PPU writes only dense rows, so a band of columns is pooled into a temporary and then copied
    to its place.
    """
    if source.is_interleaved and target.is_interleaved:
        source, target = source.as_one_frame(), target.as_one_frame()
    adjacent = source.has_adjacent_frames and target.has_adjacent_frames
    runs, frames = (1, source.frames) if adjacent else (source.frames, 1)
    channels = frames * source.grid.channels
    rows = layer.height.segments(_PPU)
    bands = layer.width.segments(_PPU._replace(outputs=_widest_band(layer.height)))
    read = math.prod(max(s.runs[0].size for s in axis) for axis in (rows, bands))
    alignment = channel_alignment(layer.dtype)
    fitting = MAX_CUBE_BYTES // (read * layer.dtype.itemsize) // alignment * alignment
    step = min(channels, MAX_CHANNELS, max(alignment, fitting))
    band_pixels = max(s.size for s in rows) * max(s.size for s in bands)
    spare = Ref(
        Buffer(f"{node.name} band", band_pixels * step * layer.dtype.itemsize, per_core=True)
    )
    divisors = node.op.divisors[-2:] or (1, 1)
    method = Pooling.MAXIMUM if layer.maximum else Pooling.AVERAGE
    phase = []
    for run, first, down, across in product(range(runs), range(0, channels, step), rows, bands):
        (row_run,), (column_run,) = down.runs, across.runs
        cube, tile = (
            v.frame(run).channels(first, min(step, channels - first)) for v in (source, target)
        )
        cube = cube.tile(row_run.start, row_run.size, column_run.start, column_run.size)
        pooled = tile = tile.tile(down.start, down.size, across.start, across.size)
        if not tile.grid.has_dense_rows:
            pooled = Cube(Grid.dense(*tile.grid[:4]), spare)
        spec = PoolSpec(cube.grid, pooled.grid, row_run.window, column_run.window, method, divisors)
        chain = [TaskDescription(spec, {Port.INPUT: cube.ref, Port.OUTPUT: pooled.ref})]
        phase.append(
            chain if pooled is tile else [*chain, elementwise_task(pooled, tile, Pipeline())]
        )
    return phase
