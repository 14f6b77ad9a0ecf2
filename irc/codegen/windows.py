"""Builds the routes for convolutions, and for any other operator that is computed as one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from irc.codegen.buffers import constant, require_room_for, scratch
from irc.codegen.routes import Phase, Route, built_route, followed_by
from irc.codegen.sweeps import Sweep, sweep_phase
from irc.codegen.tiles import Epilogue, Filter, Operands, tile_chains
from irc.data.limits import MAX_TASKS
from irc.npu.axes import Axis
from irc.npu.cost import TIMINGS
from irc.npu.cubes import Volume
from irc.npu.layout import Layout
from irc.npu.pipeline import Pipeline
from irc.npu.tiler import least_tasks, tilings
from irc.npu.tiling import ConvLayer, Tiling
from irc.ops.window import Sliding
from irc.options import Options
from irc.tensor import Array, Shape, TensorType

_LONG_ROW = 256  # A row of more pixels than this counts as long.


def constant_filter(name: str, values: Callable[[], Array]) -> Filter:
    """Return a `Filter` for weights that the compiler generates, as for a pool or a copy."""
    return cache(partial(constant, name, values=values))


def sliding_layer(
    x: TensorType, y: TensorType, groups: int, taps: Shape, slides: list[Sliding], options: Options
) -> ConvLayer:
    """Describe the convolution from x to y for the tiler. A 2-D window gets a depth of one."""
    batch, channels, *sizes = x.shape
    depth, height, width = [Axis(1, 1)] * (3 - len(taps)) + [
        Axis(size, axis.outputs, count, axis.stride, axis.dilation, axis.before, axis.upsampling)
        for size, count, axis in zip(sizes, taps, slides, strict=True)
    ]
    return ConvLayer(
        *(x.dtype, y.dtype, batch, channels, y.shape[1], groups, depth, height, width),
        timing=TIMINGS[options.target],
        address_window=options.address_window,
    )


def pointwise_layer(source: Volume, target: Volume, options: Options, **fields: Any) -> ConvLayer:
    """Describe the 1x1 convolution between two volumes for the tiler.

    It covers all their channels, including the padding. `fields` override any of its properties.
    """
    x, y = source.grid, target.grid
    layer = ConvLayer(
        *(x.dtype, y.dtype, target.frames, x.channels, y.channels, 1),
        *(Axis(1, 1), Axis(y.height, y.height), Axis(y.width, y.width)),
        row_pitch=0 if y.has_dense_rows else y.row_pitch,
        timing=TIMINGS[options.target],
        address_window=options.address_window,
    )
    return replace(layer, **fields)


def _views(layer: ConvLayer, operands: Operands) -> Iterator[tuple[ConvLayer, Operands]]:
    """Yield equivalent forms of a convolution, such as with its frames viewed as rows."""
    rows, source, frames = layer.height, operands.source, operands.target.frames
    layer = replace(layer, adjacent_frames=source.has_adjacent_frames)
    if as_rows := layer.with_frames_as_rows(operands.target.frame_pitch):
        yield as_rows, operands.viewed(lambda volume: volume.frames_as_rows(as_rows.batch))
    # Also try a view of just the rows that the stride reads, so that the others are not fetched.
    if rows.only_skips:
        yield layer, operands
        kept = source.first.tile(0, rows.outputs, 0, source.grid.width, rows.stride)
        layer = replace(layer, height=Axis(rows.outputs, rows.outputs))
        operands = operands._replace(source=source._replace(first=kept))
    stacks = layer.depth.is_pointwise and layer.height.is_pointwise and not layer.item_frames
    if (
        stacks
        and not layer.weights_per_item
        and all(volume.can_stack for volume in operands.volumes)
    ):
        tall = Axis(frames * rows.outputs, frames * rows.outputs)
        layer = replace(layer, batch=1, depth=Axis(1, 1), height=tall)
        operands = operands.viewed(lambda volume: volume.stacked(frames))
    yield layer, operands
    # A residual's tiles must be whole rows, so a 1x1 layer with long rows is also tried with them
    # reshaped into shorter ones.
    is_long = (
        layer.width.size > _LONG_ROW and layer.width.is_pointwise and layer.height.is_pointwise
    )
    if is_long and all(volume.grid.has_dense_rows for volume in operands.volumes):
        area = layer.height.size * layer.width.size
        width = max(n for n in range(1, _LONG_ROW + 1) if area % n == 0)
        tall, short = (Axis(size, size) for size in (area // width, width))
        planes = operands.viewed(lambda volume: volume.with_plane(tall.size, width))
        yield replace(layer, height=tall, width=short), planes


def _fused_routes(name: str, layer: ConvLayer, operands: Operands) -> Iterator[Route]:
    views = list(_views(layer, operands))
    require_room_for(min(least_tasks(view) for view, _ in views), name)
    for view, viewed in views:
        kinds: dict[tuple[bool, ...], Tiling] = {}
        for tiling in tilings(view) if least_tasks(view) <= MAX_TASKS else ():
            if viewed.epilogue.fits(tiling):
                kinds.setdefault(_kind(tiling), tiling)
        for tiling in kinds.values():
            build = partial(_build, name, tiling, viewed)
            # The table does not affect the choice of tiles, so that a layer which is computed twice
            # gets the same ones both times.
            looks_up = viewed.epilogue.activation.ew.lookup is not None
            timed = replace(tiling, layer=replace(view, looks_up=True)) if looks_up else tiling
            yield Route(describe(tiling), timed.microseconds, build, tiling=tiling)


def window_routes(
    name: str,
    layer: ConvLayer,
    operands: Operands,
    fused: Callable[[str, ConvLayer, Operands], Iterator[Route]] = _fused_routes,
) -> list[Route]:
    """Return the fastest route of each kind of tiling for a convolution.

    Each comes both with the epilogue fused into its tasks and, where possible, with a separate
    epilogue sweep.
    """
    epilogue, routes = operands.epilogue, list(fused(name, layer, operands))
    is_empty = epilogue.activation == Pipeline() and not epilogue.residual
    if is_empty or epilogue.requantizes or not layer.sums_in_task:
        return routes
    shape = (layer.batch, layer.kernels, *(axis.outputs for axis in layer.axes))
    sums = scratch(f"{name} before its epilogue", Layout(layer.result, shape))
    sums = sums.interleaved() if operands.target.is_interleaved else sums
    phase = sweep_phase(sums, operands.target, Sweep(epilogue.activation, epilogue.residual))
    finish = built_route("the epilogue from memory", [phase], layer.timing)
    plain = operands._replace(target=sums, epilogue=Epilogue(epilogue.bias))
    return routes + [followed_by(route, finish) for route in fused(name, layer, plain)]


def _kind(tiling: Tiling) -> tuple[bool, ...]:
    """Classify a tiling by the hardware modes that it needs. Only the fastest of a kind is kept."""
    split = tiling.most_parts > 1
    whole_rows = len(tiling.columns) == 1
    return (
        tiling.blocks[0].depthwise,
        split,
        whole_rows,
        tiling.writes_dense_rows,
        tiling.deconvolves,
    )


def _build(name: str, tiling: Tiling, operands: Operands) -> list[Phase]:
    require_room_for(tiling.tasks, name)
    return [tile_chains(name, tiling, operands)]


def describe(tiling: Tiling) -> str:
    layer = tiling.layer
    frames = max((run.size for segment in tiling.depth for run in segment.runs), default=1)
    kind = "depthwise" if tiling.blocks[0].depthwise else "direct"
    if layer.groups > 1 and kind == "direct":
        kind = "block-diagonal"
    parts, blocks = tiling.most_parts, len(tiling.blocks)
    rows, columns = len(tiling.rows), len(tiling.columns)
    traits = {
        kind: True,
        "frames as rows": layer.row_pitch,
        f"depth windows of {frames}": frames > 1,
        "deconvolution": tiling.deconvolves,
        f"{parts} partial {'maxima' if layer.maximum else 'sums'}": parts > 1,
        "each frame fetched once": tiling.tasks_per_fetch > 1,
        f"{blocks} kernel blocks": blocks > 1,
        f"{rows}x{columns} tiles": rows * columns > 1,
    }
    return ", ".join(trait for trait, holds in traits.items() if holds)
