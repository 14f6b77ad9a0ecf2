"""Splits an element-wise operation on whole tensors into DPU tasks."""

import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from irc.codegen.nests import MAX_HEIGHT, MAX_WIDTH, Loop, Nest, dpu_walk, rectangles
from irc.codegen.routes import Phase
from irc.npu.cubes import Cube, Grid, Ref, Volume
from irc.npu.layout import ATOM, channel_alignment, lanes
from irc.npu.pipeline import Pipeline
from irc.npu.tasks import MAX_CHANNELS, MAX_CUBE_BYTES, Port, TaskDescription, elementwise_task
from irc.tensor import DType

# If a constant's frame has at least this many bytes, storing it smaller is worth an extra sweep.
LARGE_FRAME = 4 << 20


class ChannelTable(NamedTuple):
    """A per-channel operand in memory, with a value for each channel, including the padding."""

    ref: Ref
    itemsize: int
    repeats: int = 1  # the number of consecutive rows, which is how many frames one task can cover
    # The frames that share each row, or None if all rows are the same.
    frames_per_row: int | None = None
    # Whether the table has an atom for each row of a surface, instead of one for each surface.
    by_row: bool = False


class Sweep(NamedTuple):
    """One pass of a tensor from memory through the DPU. `tensor` is the EW stage's operand."""

    pipeline: Pipeline = Pipeline()
    tensor: Volume | None = None
    tables: Mapping[Port, ChannelTable] = MappingProxyType({})


def frames_in_one_task(volume: Volume) -> int:
    return max(1, min(volume.frames, MAX_CHANNELS // volume.grid.channels))


def channels_in_one_task(dtype: DType, pixels: int) -> int:
    alignment = channel_alignment(dtype)
    fitting = MAX_CUBE_BYTES // (pixels * dtype.itemsize) // alignment * alignment
    return min(MAX_CHANNELS, max(alignment, fitting))


def sweep_phase(source: Volume, target: Volume, sweep: Sweep) -> Phase:
    volumes = [source, *([sweep.tensor] if sweep.tensor else []), target]
    by_row = any(table.by_row for table in sweep.tables.values())
    tasks = _by_row if by_row else _by_channel if sweep.tables else _flat
    return [[task] for task in tasks(volumes, sweep)]


def _task(cubes: list[Cube], sweep: Sweep, tables: dict[Port, Ref]) -> TaskDescription:
    source, *tensor, target = cubes
    pipeline = sweep.pipeline
    for operand in tensor:
        pipeline = pipeline._replace(ew=pipeline.ew._replace(operand=operand.grid))
        tables = {**tables, Port.OPERAND: operand.ref}
    return elementwise_task(source, target, pipeline, tables)


def _flat(volumes: list[Volume], sweep: Sweep) -> Iterator[TaskDescription]:
    """Yield the tasks of a sweep that has no per-channel tables.

    Channels then do not matter, so any contiguous run of atoms can serve as a surface.
    """
    frames, grid = volumes[0].frames, volumes[0].grid
    loops = [
        Loop(frames, tuple(volume.frame_pitch for volume in volumes)),
        Loop(grid.surfaces, tuple(volume.grid.surface_pitch for volume in volumes)),
        Loop(grid.area, (1,) * len(volumes)),
    ]
    if period := _period(sweep):
        loops = [part for loop in loops for part in _cut_at_period(loop, period)]
    nest = Nest.of([volume.first.ref for volume in volumes], loops)
    return (_task(cubes, sweep, {}) for cubes in dpu_walk(nest, grid.dtype).cubes())


def _period(sweep: Sweep) -> int:
    """The atoms after which the sweep's tensor repeats, or 0."""
    return sweep.tensor.first.ref.buffer.period // ATOM if sweep.tensor else 0


def _cut_at_period(loop: Loop, period: int) -> tuple[Loop, ...]:
    """Split a loop at the tensor's period, into an outer loop in which the tensor's stride is 0."""
    turns = period // math.gcd(period, loop.steps[1])
    if loop.size % turns or loop.size == turns:
        return (loop,)
    (size, (source, _, target)), inner = loop.cut(turns)
    return Loop(size, (source, 0, target)), inner


def _by_row(volumes: list[Volume], sweep: Sweep) -> Iterator[TaskDescription]:
    """Yield the tasks of a sweep whose table has a value for each row.

    Each surface is viewed as a frame and each row as a surface, which makes the table per-channel.
    """
    grid = volumes[0].grid
    rows = Grid.dense(grid.dtype, grid.height, 1, grid.width)
    for frame in range(volumes[0].frames):
        planes = [
            Volume(Cube(rows, v.frame(frame).ref), grid.surfaces, v.grid.surface_pitch)
            for v in volumes
        ]
        start = frame * grid.surfaces * grid.height * ATOM
        tables = {port: t._replace(ref=t.ref.plus(start)) for port, t in sweep.tables.items()}
        yield from _by_channel(planes, sweep._replace(tables=tables))


def _by_channel(volumes: list[Volume], sweep: Sweep) -> Iterator[TaskDescription]:
    # Stack the frames that share a table row into one tall frame.
    if all(volume.can_stack for volume in volumes):
        alike = math.gcd(*(t.frames_per_row or volumes[0].frames for t in sweep.tables.values()))
        volumes = [volume.stacked(alike) for volume in volumes]
    else:
        alike = 1
    frames, grid = volumes[0].frames, volumes[0].grid
    adjacent = all(volume.has_adjacent_frames for volume in volumes)
    repeats = min(table.repeats for table in sweep.tables.values()) if adjacent else 1
    # A task reads no more of a periodic tensor than one period, or else one surface.
    most_channels = (
        max(_period(sweep) // grid.area, 1) * lanes(grid.dtype) if _period(sweep) else MAX_CHANNELS
    )
    frame_step = min(repeats, frames, max(most_channels // grid.channels, 1))
    plane_fits = grid.width <= MAX_WIDTH and grid.height <= MAX_HEIGHT
    plane_fits &= grid.area * ATOM <= MAX_CUBE_BYTES
    per_atom = lanes(grid.dtype)
    for frame in range(0, frames, frame_step):
        channels = min(frame_step, frames - frame) * grid.channels
        step = min(channels_in_one_task(grid.dtype, grid.area), most_channels)
        step = step if plane_fits else per_atom
        for first in range(0, channels, step):
            cubes = [v.frame(frame).channels(first, min(step, channels - first)) for v in volumes]
            tables = {
                port: table.ref.plus(
                    (_row(table, frame * alike) * grid.channels + first) * table.itemsize
                )
                for port, table in sweep.tables.items()
            }
            runs = rectangles([cube.ref for cube in cubes], grid.dtype, grid.area)
            for piece in [cubes] if plane_fits else runs:
                yield _task(piece, sweep, tables)


def _row(table: ChannelTable, frame: int) -> int:
    return frame // table.frames_per_row if table.frames_per_row else 0
