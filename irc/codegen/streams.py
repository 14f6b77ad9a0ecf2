"""Cutting an element-wise operation on whole volumes into tasks of the DPU."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from irc.codegen.routes import Phase
from irc.npu.cubes import Cube, Grid, Ref, Volume
from irc.npu.layout import ATOM, channel_alignment, lanes
from irc.npu.pipeline import Pipeline
from irc.npu.tasks import MAX_CHANNELS, MAX_CUBE_BYTES, Port, TaskDescription, elementwise_task
from irc.tensor import DType, ceil_div

_MAX_WIDTH, _MAX_HEIGHT = 8176, 8190
_SHORTEST_ROW = 64  # atoms; shorter rows would waste the DMA's bursts
_ROWS_TO_SHARE = 24  # enough for the cores to get nearly equal parts


class ChannelTable(NamedTuple):
    """A value for each padded channel."""

    ref: Ref
    itemsize: int
    repeats: int = 1  # a constant table is stored this often, so that a task can take more frames
    frames_per_row: int | None = None  # for a table with a row for each item of the batch


class Stream(NamedTuple):
    """One pass through the DPU. A `tensor` is the EW stage's operand."""

    pipeline: Pipeline = Pipeline()
    tensor: Volume | None = None
    tables: Mapping[Port, ChannelTable] = MappingProxyType({})


def frames_in_one_task(volume: Volume) -> int:
    return max(1, min(volume.frames, MAX_CHANNELS // volume.grid.channels))


def channels_in_one_task(dtype: DType, pixels: int) -> int:
    alignment = channel_alignment(dtype)
    fitting = MAX_CUBE_BYTES // (pixels * dtype.itemsize) // alignment * alignment
    return min(MAX_CHANNELS, max(alignment, fitting))


def stream_phase(source: Volume, target: Volume, stream: Stream) -> Phase:
    volumes = [source, target, *([stream.tensor] if stream.tensor else [])]
    adjacent = all(volume.has_adjacent_frames for volume in volumes)
    tasks = _by_channel if stream.tables else _flat
    return [[task] for task in tasks(volumes, stream, adjacent)]


def _task(cubes: list[Cube], stream: Stream, tables: dict[Port, Ref]) -> TaskDescription:
    source, target, *tensor = cubes
    pipeline = stream.pipeline
    for operand in tensor:
        pipeline = pipeline._replace(ew=pipeline.ew._replace(operand=operand.grid))
        tables = {**tables, Port.OPERAND: operand.ref}
    return elementwise_task(source, target, pipeline, tables)


def _flat(volumes: list[Volume], stream: Stream, adjacent: bool) -> Iterator[TaskDescription]:
    """With no tables, channels do not matter: any run of atoms is one surface."""
    frames, frame_atoms = volumes[0].frames, volumes[0].grid.nbytes // ATOM
    runs, atoms = (1, frames * frame_atoms) if adjacent else (frames, frame_atoms)
    for run in range(runs):
        starts = [volume.frame(run) for volume in volumes]
        for cubes in _surface_pieces(starts, atoms):
            yield _task(cubes, stream, {})


def _by_channel(volumes: list[Volume], stream: Stream, adjacent: bool) -> Iterator[TaskDescription]:
    frames, grid = volumes[0].frames, volumes[0].grid
    repeats = min(table.repeats for table in stream.tables.values()) if adjacent else 1
    frame_step = min(repeats, frames)
    plane_fits = grid.width <= _MAX_WIDTH and grid.height <= _MAX_HEIGHT
    plane_fits &= grid.area * ATOM <= MAX_CUBE_BYTES
    per_atom = lanes(grid.dtype)
    for frame in range(0, frames, frame_step):
        channels = min(frame_step, frames - frame) * grid.channels
        step = channels_in_one_task(grid.dtype, grid.area) if plane_fits else per_atom
        for first in range(0, channels, step):
            cubes = [v.frame(frame).channels(first, min(step, channels - first)) for v in volumes]
            tables = {
                port: table.ref.plus((_row(table, frame) * grid.channels + first) * table.itemsize)
                for port, table in stream.tables.items()
            }
            for piece in [cubes] if plane_fits else _surface_pieces(cubes, grid.area):
                yield _task(piece, stream, tables)


def _row(table: ChannelTable, frame: int) -> int:
    return frame // table.frames_per_row if table.frames_per_row else 0


def _surface_pieces(starts: list[Cube], atoms: int) -> Iterator[list[Cube]]:
    """A run of atoms from each start, as rectangles that the DPU can take."""
    widest = min(_MAX_WIDTH, atoms, max(atoms // _ROWS_TO_SHARE, 4 * _SHORTEST_ROW))
    widths = np.arange(1, widest + 1)
    width = int(widths[atoms % widths == 0][-1])
    if width < min(_SHORTEST_ROW, atoms):
        width = len(widths)
    rows = atoms // width
    row_step = ceil_div(rows, ceil_div(rows, min(_MAX_HEIGHT, MAX_CUBE_BYTES // ATOM // width)))
    pieces = [(top * width, min(row_step, rows - top), width) for top in range(0, rows, row_step)]
    pieces += [(rows * width, 1, atoms % width)] if atoms % width else []
    for start, height, columns in pieces:
        yield [
            Cube(Grid.dense(cube.grid.dtype, 1, height, columns), cube.ref.plus(start * ATOM))
            for cube in starts
        ]
