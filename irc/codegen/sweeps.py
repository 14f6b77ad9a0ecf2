"""Cutting an element-wise operation on whole volumes into tasks of the DPU."""

import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from irc.codegen.nests import MAX_HEIGHT, MAX_WIDTH, Loop, Nest, dpu_walk, rectangles
from irc.codegen.routes import Phase
from irc.npu.cubes import Cube, Ref, Volume
from irc.npu.layout import ATOM, channel_alignment, lanes
from irc.npu.pipeline import Pipeline
from irc.npu.tasks import MAX_CHANNELS, MAX_CUBE_BYTES, Port, TaskDescription, elementwise_task
from irc.tensor import DType


class ChannelTable(NamedTuple):
    """A value for each padded channel."""

    ref: Ref
    itemsize: int
    repeats: int = 1  # a constant table is stored this often, so that a task can take more frames
    frames_per_row: int | None = None  # for a table with a row for each item of the batch


class Sweep(NamedTuple):
    """One trip from memory through the DPU, and back. A `tensor` is the EW stage's operand."""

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
    tasks = _by_channel if sweep.tables else _flat
    return [[task] for task in tasks(volumes, sweep)]


def _task(cubes: list[Cube], sweep: Sweep, tables: dict[Port, Ref]) -> TaskDescription:
    source, *tensor, target = cubes
    pipeline = sweep.pipeline
    for operand in tensor:
        pipeline = pipeline._replace(ew=pipeline.ew._replace(operand=operand.grid))
        tables = {**tables, Port.OPERAND: operand.ref}
    return elementwise_task(source, target, pipeline, tables)


def _flat(volumes: list[Volume], sweep: Sweep) -> Iterator[TaskDescription]:
    """With no tables, channels do not matter: any run of atoms is one surface."""
    frames, grid = volumes[0].frames, volumes[0].grid
    loops = [
        Loop(frames, tuple(volume.frame_pitch for volume in volumes)),
        Loop(grid.surfaces, tuple(volume.grid.surface_pitch for volume in volumes)),
        Loop(grid.area, (1,) * len(volumes)),
    ]
    nest = Nest.of([volume.first.ref for volume in volumes], loops)
    return (_task(cubes, sweep, {}) for cubes in dpu_walk(nest, grid.dtype).cubes())


def _by_channel(volumes: list[Volume], sweep: Sweep) -> Iterator[TaskDescription]:
    if all(volume.can_stack for volume in volumes):  # frames that share their tables are one
        alike = math.gcd(*(t.frames_per_row or volumes[0].frames for t in sweep.tables.values()))
        volumes = [volume.stacked(alike) for volume in volumes]
    else:
        alike = 1
    frames, grid = volumes[0].frames, volumes[0].grid
    adjacent = all(volume.has_adjacent_frames for volume in volumes)
    repeats = min(table.repeats for table in sweep.tables.values()) if adjacent else 1
    frame_step = min(repeats, frames)
    plane_fits = grid.width <= MAX_WIDTH and grid.height <= MAX_HEIGHT
    plane_fits &= grid.area * ATOM <= MAX_CUBE_BYTES
    per_atom = lanes(grid.dtype)
    for frame in range(0, frames, frame_step):
        channels = min(frame_step, frames - frame) * grid.channels
        step = channels_in_one_task(grid.dtype, grid.area) if plane_fits else per_atom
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
