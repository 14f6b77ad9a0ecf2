"""Maps loop nests over 16-byte atoms to DPU tasks, for element-wise operations and for copies.

One DPU task covers three loops. It reads `surfaces` contiguous runs of atoms at any pitch, and can
write each run as `rows` with gaps between them. Any further loop needs a task for each iteration.

A per-channel table is one more operand of the nest. It must advance by one surface's entries in the
loop of the surfaces, and stand still in the other two. So frames that share a row of the table
become rows of one task, and frames with consecutive rows become further surfaces.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from types import MappingProxyType
from typing import NamedTuple

from irc.codegen.buffers import require_room_for
from irc.npu.cubes import Grid, Ref, Volume
from irc.npu.layout import ATOM, lanes
from irc.npu.pipeline import Pipeline
from irc.npu.split_task import with_grids
from irc.npu.tasks import (
    MAX_CHANNELS,
    MAX_CUBE_BYTES,
    MAX_NOTCH,
    Chain,
    ElementwiseSpec,
    Port,
    TaskDescription,
)
from irc.tensor import DType, ceil_div

# If a constant's frame has at least this many bytes, storing it smaller is worth an extra sweep.
LARGE_FRAME = 4 << 20
_COPY = (Port.INPUT, Port.OUTPUT)
_MAX_WIDTH, _MAX_HEIGHT = 8176, 8190
_SHORTEST_ROW = 64  # A row of fewer atoms than this would waste the DMA's bursts.
_ROWS_TO_SHARE = 24  # A task with this many rows can be split nearly evenly among the cores.


class Loop(NamedTuple):
    size: int
    steps: tuple[int, ...]  # the stride in each operand

    def cut(self, inner: int) -> tuple[Loop, Loop]:
        """Split the loop into an outer loop and an inner loop of `inner` iterations.

        Any remaining iterations are dropped.
        """
        outer = Loop(self.size // inner, tuple(step * inner for step in self.steps))
        return outer, Loop(inner, self.steps)


class Nest(NamedTuple):
    """A loop nest over several operands at once, which start at `refs`. Strides are in atoms.

    The operands are any tables, then the tensors that are read, and last the output.
    """

    refs: tuple[Ref, ...]
    loops: tuple[Loop, ...]
    ports: tuple[Port, ...] = _COPY

    @staticmethod
    def of(refs: Sequence[Ref], loops: Sequence[Loop], ports: Sequence[Port] = _COPY) -> Nest:
        """Build a nest with its loops sorted by output stride, and merged where possible."""
        merged: list[Loop] = []
        for loop in sorted(loops, key=lambda loop: -loop.steps[-1]):
            if merged and merged[-1].steps == tuple(loop.size * step for step in loop.steps):
                merged[-1] = Loop(merged[-1].size * loop.size, loop.steps)
            elif loop.size > 1:
                merged.append(loop)
        return Nest(tuple(refs), tuple(merged), tuple(ports))

    @property
    def turns(self) -> int:
        return math.prod(loop.size for loop in self.loops)

    @property
    def tables(self) -> int:
        return self.ports.index(Port.INPUT)

    @property
    def run(self) -> Loop:
        """The loop that is contiguous in every tensor, or a loop of one iteration if none is."""
        units = tuple(int(index >= self.tables) for index in range(len(self.refs)))
        return next((loop for loop in self.loops if loop.steps == units), Loop(1, units))

    def without(self, *loops: Loop) -> Nest:
        return self._replace(loops=tuple(loop for loop in self.loops if loop not in loops))

    def part(self, loop: Loop, start: int, size: int) -> Nest:
        """Return the nest with `loop` restricted to `size` iterations from `start`."""
        steps = zip(self.refs, loop.steps, strict=True)
        refs = tuple(ref.plus(start * step * ATOM) for ref, step in steps)
        return Nest(refs, (*self.without(loop).loops, Loop(size, loop.steps)), self.ports)

    def repeat(self, chains: list[Chain]) -> list[Chain]:
        """Given the chains of the nest's first iteration, return those of all its iterations."""

        def moved(task: TaskDescription, turn: tuple[int, ...]) -> TaskDescription:
            refs = dict(task.refs)
            for n, (port, ref) in enumerate(zip(self.ports, self.refs, strict=True)):
                if refs[port].buffer is ref.buffer:  # A task may also have temporaries.
                    atoms = sum(i * loop.steps[n] for i, loop in zip(turn, self.loops, strict=True))
                    refs[port] = refs[port].plus(atoms * ATOM)
            return TaskDescription(task.spec, refs)

        turns = product(*(range(loop.size) for loop in self.loops))
        return [[moved(task, turn) for task in chain] for turn in turns for chain in chains]


class ChannelTable(NamedTuple):
    """A per-channel operand in memory, with a value for each channel, including the padding."""

    ref: Ref
    itemsize: int
    # The frames that share each row, or None for a periodic constant whose rows are all the same.
    frames_per_row: int | None = None
    # Whether the table has an atom for each row of a surface, instead of one for each surface.
    by_row: bool = False


class Sweep(NamedTuple):
    """One pass of a tensor from memory through the DPU. `tensor` is the EW stage's operand."""

    pipeline: Pipeline = Pipeline()
    tensor: Volume | None = None
    tables: Mapping[Port, ChannelTable] = MappingProxyType({})


def sweep_phase(source: Volume, target: Volume, sweep: Sweep) -> list[Chain]:
    """Return the tasks of a sweep over whole volumes, each as a chain of its own."""
    given = {Port.INPUT: source, Port.OPERAND: sweep.tensor, Port.OUTPUT: target}
    volumes = {port: volume for port, volume in given.items() if volume}
    loops = _loops(list(sweep.tables.values()), list(volumes.values()))
    if sweep.tensor and (period := sweep.tensor.first.ref.buffer.period // ATOM):
        loops = [part for loop in loops for part in _cut_at_period(loop, period)]
    refs = [t.ref for t in sweep.tables.values()] + [v.first.ref for v in volumes.values()]
    nest = Nest.of(refs, loops, [*sweep.tables, *volumes])
    width, (surfaces, plane) = source.grid.width, nest.run.cut(target.grid.surface_pitch)
    # A sweep that keeps its tensor's shape splits over the cores as the layers around it do.
    if nest.loops == (nest.run,) and _splits_well(surfaces, plane, nest.run):
        nest = nest._replace(loops=(surfaces, plane))
    elif not sweep.tables:
        width = 0
    chains, outer = dpu_walk(nest, source.grid.dtype, sweep, width=width)
    require_room_for(outer.turns * len(chains), target.first.ref.buffer.name)
    return outer.repeat(chains)


def _splits_well(surfaces: Loop, plane: Loop, run: Loop) -> bool:
    """Whether a run is whole planes, which one task can take and two cores can share."""
    is_whole = surfaces.size * plane.size == run.size and plane.size >= _SHORTEST_ROW
    return is_whole and 4 <= surfaces.size <= MAX_CHANNELS // ATOM


def _loops(tables: list[ChannelTable], volumes: list[Volume]) -> list[Loop]:
    """Return a sweep's loops over frames, surfaces, rows and columns.

    The frames are split wherever a table advances. Two clips of 8 frames, with a row for each clip,
    have a loop over the clips and one over a clip's frames, in which the table's stride is 0.
    """
    frames, grid = volumes[0].frames, volumes[0].grid
    # Adjacent frames each read a row of a periodic table. Any others all read its first row.
    adjacent = all(volume.has_adjacent_frames for volume in volumes)
    sharing = [table.frames_per_row or (1 if adjacent else frames) for table in tables]
    groups = sorted({frames, *sharing, 1}, reverse=True)
    steps = []
    for table, count in zip(tables, sharing, strict=True):
        atoms = table.itemsize // grid.dtype.itemsize
        surface = atoms * (grid.height if table.by_row else 1)
        by_frame = (n // count * grid.surfaces * surface for n in groups[1:])
        steps.append((*by_frame, surface, atoms * table.by_row, 0))
    for v in volumes:
        row = grid.width if v.grid.has_dense_rows else v.grid.row_pitch
        steps.append((*(n * v.frame_pitch for n in groups[1:]), v.grid.surface_pitch, row, 1))
    sizes = (*(a // b for a, b in pairwise(groups)), grid.surfaces, grid.height, grid.width)
    return list(map(Loop, sizes, zip(*steps, strict=True)))


def _cut_at_period(loop: Loop, period: int) -> tuple[Loop, ...]:
    """Split a loop at the tensor's period, into an outer loop in which the tensor's stride is 0."""
    turns = period // math.gcd(period, loop.steps[-2])
    if loop.size % turns or loop.size == turns:
        return (loop,)
    (size, (*others, _, target)), inner = loop.cut(turns)
    return Loop(size, (*others, 0, target)), inner


def dpu_walk(
    nest: Nest, dtype: DType, sweep: Sweep, gaps: bool = True, width: int = 0
) -> tuple[list[Chain], Nest]:
    """Map a nest to the fewest DPU tasks.

    Return the tasks that cover its inner loops, and the nest of the other loops, which repeats
    them. If `gaps` is false, each task covers only one contiguous run. A long run is cut into rows,
    of `width` atoms if that is given.
    """
    run, tables, most_surfaces = nest.run, nest.tables, MAX_CHANNELS // lanes(dtype)
    entries = tuple(table.itemsize // dtype.itemsize for table in sweep.tables.values())
    others, once = nest.without(run).loops if gaps else (), Loop(1, (0,) * len(nest.refs))

    def can_be_rows(loop: Loop) -> bool:
        dense = loop.steps[:-1] == tuple(run.size * step for step in run.steps[:-1])
        return dense and run.size <= _MAX_WIDTH and loop.steps[-1] - run.size <= MAX_NOTCH

    def can_be_surfaces(loop: Loop, rows: Loop) -> bool:
        apart = min(loop.steps[tables:-1]) >= run.size * rows.size
        return loop != rows and apart and loop.steps[:tables] == entries

    pairs = (
        (surfaces, rows)
        for rows in (once, *filter(can_be_rows, others))
        for surfaces in (once, *(loop for loop in others if can_be_surfaces(loop, rows)))
    )
    surfaces, rows = max(
        pairs, key=lambda pair: min(pair[0].size, most_surfaces) * min(pair[1].size, _MAX_HEIGHT)
    )
    chains = []
    for plane, down, columns in _planes(nest, rows, width):
        step = min(most_surfaces, max(1, MAX_CUBE_BYTES // (down.size * columns * ATOM)))
        for first in range(0, surfaces.size, step):
            count, grids = min(step, surfaces.size - first), {}
            for n, port in enumerate(nest.ports[tables:], tables):
                row_pitch = down.steps[n] if down.size > 1 else columns
                pitch = surfaces.steps[n] if count > 1 else down.size * row_pitch
                grids[port] = Grid(dtype, count, down.size, columns, pitch, row_pitch)
            spec = ElementwiseSpec(grids[Port.INPUT], grids[Port.OUTPUT], sweep.pipeline)
            refs = zip(nest.ports, plane.part(surfaces, first, count).refs, strict=True)
            chains.append([TaskDescription(with_grids(spec, grids), dict(refs))])
    return chains, nest.without(run, rows, surfaces)


def _planes(nest: Nest, rows: Loop, width: int) -> Iterator[tuple[Nest, Loop, int]]:
    """Cut the run and the `rows` of a nest into rectangles that fit a task.

    Yield each rectangle's start, its loop over rows and its width. If there is only one row, the
    run is reshaped: 20,011 atoms become 24 rows of 833, and then a row of 19.
    """
    run = nest.run
    if rows.size > 1:
        width = run.size
    elif not 0 < width <= _MAX_WIDTH or run.size % width or run.size > width * _MAX_HEIGHT:
        widest = min(_MAX_WIDTH, run.size, max(run.size // _ROWS_TO_SHARE, 4 * _SHORTEST_ROW))
        long_enough = range(widest, min(_SHORTEST_ROW, run.size) - 1, -1)
        width = next((n for n in long_enough if run.size % n == 0), widest)
    rows = rows if rows.size > 1 else run.cut(width)[0]
    step = ceil_div(
        rows.size, ceil_div(rows.size, min(_MAX_HEIGHT, MAX_CUBE_BYTES // ATOM // width))
    )
    for top in range(0, rows.size, step):
        plane = nest.part(rows, top, min(step, rows.size - top))
        yield plane, plane.loops[-1], width
    if rest := run.size % width:
        yield nest.part(run, run.size - rest, rest), Loop(1, rows.steps), rest
