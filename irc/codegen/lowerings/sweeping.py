"""Holds what the element-wise lowerings share: routes of DPU sweeps, and per-channel tables."""

import math
from collections.abc import Sequence

import numpy as np

from irc.codegen.buffers import layout_of, repeating, scratch, zeros
from irc.codegen.context import Context
from irc.codegen.evidence import forbids
from irc.codegen.routes import Declined, Phase, Route, best, built_route, followed_by
from irc.codegen.sweeps import ChannelTable, Sweep, sweep_phase
from irc.codegen.tiles import Operands
from irc.codegen.windows import constant_filter, pointwise_layer, window_routes
from irc.ir.graph import AnyNode
from irc.npu.cubes import Volume
from irc.npu.layout import Layout
from irc.npu.pipeline import PER_CHANNEL, Combine, Operation, Pipeline
from irc.npu.tasks import MAX_CHANNELS, Port
from irc.npu.weights import channel_group
from irc.tensor import Array, DType

_LARGEST_STACK = 1 << 21  # the most weights that the convolution in `widened_table` may have


def swept(
    ctx: Context,
    node: AnyNode,
    name: str,
    source: Volume,
    target: Volume,
    sweeps: Sequence[Sweep],
) -> Route:
    """Return a route from `source` to `target` in which each sweep reads the previous result."""
    between = [scratch(f"{node.name} step", layout_of(node.type)) for _ in sweeps[1:]]
    legs = zip([source, *between], [*between, target], sweeps, strict=True)
    return sweeping(ctx, node, name, list(legs))


def sweeping(
    ctx: Context, node: AnyNode, name: str, legs: Sequence[tuple[Volume, Volume, Sweep]]
) -> Route:
    """Return a route that runs `legs` in order. Each leg is (source, target, sweep)."""
    phases = []
    for source, target, sweep in legs:
        tables = dict(sweep.tables)
        for port, table in sweep.tables.items():
            if _pays_to_repeat(ctx, table, source, target):
                phase, tables[port] = _for_each_frame(node, table, target)
                phases.append(phase)
        phases.append(sweep_phase(source, target, sweep._replace(tables=tables)))
    return built_route(name, phases, ctx.timing)


def _pays_to_repeat(ctx: Context, table: ChannelTable, source: Volume, target: Volume) -> bool:
    """Whether over two frames would share a task if the table had a row for each of them."""
    frames = min(table.frames_per_row or 0, MAX_CHANNELS // target.grid.channels)
    adjacent = source.has_adjacent_frames and target.has_adjacent_frames
    allowed = not forbids("memory-strided-output", ctx.options)
    return frames > 2 and target.grid.dtype is DType.FLOAT16 and adjacent and allowed


def _for_each_frame(
    node: AnyNode, table: ChannelTable, target: Volume
) -> tuple[Phase, ChannelTable]:
    """Repeat a run-time table's rows for each frame, so that one task can cover many frames.

    Return the tasks and the new table. They add the table to zeros that are interleaved, so that
    the frames are a task's rows.
    """
    layout = Layout(DType.FLOAT16, (target.frames, target.grid.channels))
    source = Volume.of(layout, zeros(layout.nbytes)).interleaved()
    rows = scratch(f"{node.name} table", layout)
    adding = Sweep(Pipeline(ew=Combine(Operation.ADD, PER_CHANNEL)), tables={Port.OPERAND: table})
    return sweep_phase(source, rows, adding), run_time_table(rows, 1)


def run_time_table(rows: Volume, frames_per_row: int) -> ChannelTable:
    """Use a run-time tensor of one pixel a frame as a per-channel table, a row for each frame."""
    if not rows.is_dense:
        raise Declined("its values for the channels are a slice of a wider tensor")
    return ChannelTable(rows.first.ref, rows.grid.dtype.itemsize, frames_per_row)


def widened_table(
    ctx: Context,
    node: AnyNode,
    target: Volume,
    tables: Sequence[ChannelTable],
    signs: Sequence[int],
) -> tuple[ChannelTable, Route]:
    """Sum float16 tables with their `signs` into one float32 table that BS or BN can add.

    Return the table, which has a row for each frame, and its route. The tables are copied side by
    side, and one convolution by stacked identity matrices then sums, promotes and repeats them.
    """
    frames, channels = tables[0].frames_per_row or target.frames, target.grid.channels
    # An interleaved target's frames are stacked, so they share one row.
    copies = 1 if target.is_interleaved else frames
    if len({table.frames_per_row for table in tables}) > 1:
        raise Declined("its tables differ in their rows")
    # A table that is only promoted is cut into short rows, which keeps the identity matrix small.
    if copies == len(tables) == 1:
        channels = math.gcd(channels, channel_group(DType.FLOAT16))
    if copies * len(tables) * channels**2 > _LARGEST_STACK:
        raise Declined("its table is too long to repeat")
    items = target.frames // frames * target.grid.channels // channels
    parts = [Volume.of(Layout(DType.FLOAT16, (items, channels)), table.ref) for table in tables]
    source, gathering = parts[0], []
    if len(parts) > 1:
        source = scratch(
            f"{node.name} tables", Layout(DType.FLOAT16, (items, len(parts) * channels))
        )
        slots = (source.channels(index * channels, channels) for index in range(len(parts)))
        gathering = [sweep_phase(*pair, Sweep()) for pair in zip(parts, slots, strict=True)]
    stack = constant_filter(
        node.name, lambda: np.kron([signs] * copies, np.eye(channels)).astype(np.float16)
    )
    sums = scratch(f"{node.name} table", Layout(DType.FLOAT32, (items, copies * channels)))
    layer = pointwise_layer(source, sums, ctx.options)
    summing = best(window_routes(node.origin, layer, Operands(source, stack, sums)), ctx.options)
    route = followed_by(built_route("", gathering, ctx.timing), summing, name="a table in float32")
    return run_time_table(sums, frames // copies), route


def constant_table(node: AnyNode, target: Volume, values: Array, dtype: DType) -> ChannelTable:
    """Make a per-channel table from a scalar or a vector. Padding channels get zero."""
    row = np.zeros(target.grid.channels, dtype.numpy)
    row[: layout_of(node.type).channels] = values.reshape(-1)
    ref = repeating(f"{node.name} table", target.frames * row.nbytes, row)
    return ChannelTable(ref, dtype.itemsize)
