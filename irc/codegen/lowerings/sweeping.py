"""Holds what the element-wise lowerings share: routes of DPU sweeps, and per-channel tables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from irc.codegen.buffers import constant, layout_of, require_room_for, scratch
from irc.codegen.context import Context
from irc.codegen.evidence import forbids
from irc.codegen.layers import conv_layer
from irc.codegen.nests import MAX_HEIGHT
from irc.codegen.routes import Declined, Phase, Route, best, built_route, followed_by
from irc.codegen.sweeps import ChannelTable, Sweep, frames_in_one_task, sweep_phase
from irc.codegen.tiles import Operands
from irc.codegen.windows import constant_filter, window_routes
from irc.ir.graph import AnyNode
from irc.npu.axes import Axis
from irc.npu.cubes import Buffer, Cube, Grid, Ref, Volume
from irc.npu.layout import ATOM, Layout
from irc.npu.pipeline import PER_CHANNEL, Combine, Operation, Pipeline
from irc.npu.tasks import Port, elementwise_task
from irc.tensor import Array, DType, TensorType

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
    repeated: dict[ChannelTable, ChannelTable] = {}
    for source, target, sweep in legs:
        tables = dict(sweep.tables)
        for port, table in sweep.tables.items():
            if _pays_to_repeat(ctx, table, source, target):
                if table not in repeated:
                    repeating, repeated[table] = _for_each_frame(node, table, target)
                    phases.append(repeating)
                tables[port] = repeated[table]
            require_room_for(target.frames // tables[port].repeats, node.origin)
        phases.append(sweep_phase(source, target, sweep._replace(tables=tables)))
    return built_route(name, phases, ctx.timing)


def _pays_to_repeat(ctx: Context, table: ChannelTable, source: Volume, target: Volume) -> bool:
    fits = target.grid.dtype is DType.FLOAT16 and frames_in_one_task(target) > 2
    adjacent = source.has_adjacent_frames and target.has_adjacent_frames
    allowed = not forbids("memory-strided-output", ctx.options)
    return 2 < (table.frames_per_row or 0) <= MAX_HEIGHT and fits and adjacent and allowed


def _for_each_frame(
    node: AnyNode, table: ChannelTable, target: Volume
) -> tuple[Phase, ChannelTable]:
    """Repeat a run-time table's rows for each frame, so that one task can cover many frames.

    Return the tasks and the new table. Each task adds one row to a column of zeros, and writes the
    sums row-major.
    """
    surfaces, count = target.grid.surfaces, table.frames_per_row or 1
    column = Grid.dense(DType.FLOAT16, surfaces, count, 1)
    zeros = Cube(column, Ref(Buffer("zeros", column.nbytes, lambda memory: None)))
    rows = Ref(Buffer(f"{node.name} table", target.frames * surfaces * ATOM))
    phase = []
    for item in range(target.frames // count):
        repeated = column._replace(surface_pitch=1, row_pitch=surfaces)
        written = Cube(repeated, rows.plus(item * column.nbytes))
        row = {Port.OPERAND: table.ref.plus(item * surfaces * ATOM)}
        adding = Pipeline(ew=Combine(Operation.ADD, PER_CHANNEL))
        phase.append([elementwise_task(zeros, written, adding, row)])
    return phase, ChannelTable(rows, table.itemsize, frames_in_one_task(target), frames_per_row=1)


def run_time_table(rows: Volume, frames_per_row: int) -> ChannelTable:
    """Use a run-time tensor of one pixel a frame as a per-channel table, with its frames as
    rows.
    """
    if not rows.is_dense:
        raise Declined("its values for the channels are a slice of a wider tensor")
    repeats = frames_in_one_task(rows) if frames_per_row == 1 else 1
    return ChannelTable(rows.first.ref, rows.grid.dtype.itemsize, repeats, frames_per_row)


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
    if copies * len(tables) * channels**2 > _LARGEST_STACK:
        raise Declined("its table is too long to repeat")
    rows = TensorType(DType.FLOAT16, (target.frames // frames, len(tables) * channels))
    one = Layout(rows.dtype, (rows.shape[0], channels))
    source, *others = (Volume.of(one, table.ref) for table in tables)
    gathering = []
    if others:
        parts, source = (source, *others), scratch(f"{node.name} tables", layout_of(rows))
        slots = (source.channels(index * channels, channels) for index in range(len(parts)))
        gathering = [sweep_phase(*pair, Sweep()) for pair in zip(parts, slots, strict=True)]
    dtype = DType.FLOAT32
    layer = conv_layer(rows, dtype, copies * channels, 1, [Axis(1, 1)] * 3, ctx.options)
    stack = constant_filter(
        node.name, lambda: np.kron([signs] * copies, np.eye(channels)).astype(np.float16)
    )
    sums = scratch(f"{node.name} table", Layout(dtype, (rows.shape[0], copies * channels)))
    summing = list(window_routes(node.origin, layer, Operands(source, stack, sums)))
    route = followed_by(built_route("", gathering, ctx.timing), best(summing, ctx.options))
    found = ChannelTable(
        sums.first.ref, dtype.itemsize, frames_in_one_task(target), frames // copies
    )
    return found, replace(route, name="a table in float32")


def constant_table(node: AnyNode, target: Volume, values: Array, dtype: DType) -> ChannelTable:
    """Make a per-channel table from a scalar or a vector. Padding channels get zero."""
    row = np.zeros(target.grid.channels, dtype.numpy)
    row[: layout_of(node.type).channels] = values.reshape(-1)
    repeats = frames_in_one_task(target)
    layout = Layout(dtype, (repeats * len(row),))
    ref = constant(f"{node.name} table", layout, lambda: np.tile(row, repeats))
    return ChannelTable(ref, dtype.itemsize, repeats)
