"""Represents loop nests over 16-byte atoms, and maps them to DPU tasks.

One DPU task covers three loops. It reads `surfaces` contiguous runs of atoms at any pitch, and can
write each run as `rows` with gaps between them. Any further loop needs a task for each iteration.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from irc.npu.cubes import Cube, Grid, Ref
from irc.npu.layout import ATOM, lanes
from irc.npu.tasks import MAX_CHANNELS, MAX_CUBE_BYTES, MAX_NOTCH
from irc.tensor import DType, ceil_div

MAX_WIDTH, MAX_HEIGHT = 8176, 8190
_SHORTEST_ROW = 64  # A row of fewer atoms than this would waste the DMA's bursts.
_ROWS_TO_SHARE = 24  # A task with this many rows can be split nearly evenly among the cores.


class Loop(NamedTuple):
    size: int
    steps: tuple[int, ...]  # the stride in each operand; the last operand is the output

    def cut(self, inner: int) -> tuple[Loop, Loop]:
        """Split the loop into an outer loop and an inner loop of `inner` iterations.

        Any remaining iterations are dropped.
        """
        outer = Loop(self.size // inner, tuple(step * inner for step in self.steps))
        return outer, Loop(inner, self.steps)


class Nest(NamedTuple):
    """A loop nest over several tensors at once, starting at `refs`. Strides are in atoms."""

    refs: tuple[Ref, ...]
    loops: tuple[Loop, ...]

    @staticmethod
    def of(refs: Sequence[Ref], loops: Sequence[Loop]) -> Nest:
        """Build a nest with its loops sorted by output stride, and merged where possible."""
        merged: list[Loop] = []
        for loop in sorted(loops, key=lambda loop: -loop.steps[-1]):
            if merged and merged[-1].steps == tuple(loop.size * step for step in loop.steps):
                merged[-1] = Loop(merged[-1].size * loop.size, loop.steps)
            elif loop.size > 1:
                merged.append(loop)
        return Nest(tuple(refs), tuple(merged))

    @property
    def turns(self) -> int:
        return math.prod(loop.size for loop in self.loops)

    @property
    def run(self) -> Loop:
        """The loop that is contiguous in every operand, or a loop of one iteration if none is."""
        units = (1,) * len(self.refs)
        return next((loop for loop in self.loops if loop.steps == units), Loop(1, units))

    def without(self, *loops: Loop | None) -> Nest:
        return Nest(self.refs, tuple(loop for loop in self.loops if loop not in loops))

    def part(self, loop: Loop, start: int, size: int) -> Nest:
        """Return the nest with `loop` restricted to `size` iterations from `start`."""
        steps = zip(self.refs, loop.steps, strict=True)
        refs = tuple(ref.plus(start * step * ATOM) for ref, step in steps)
        return Nest(refs, (*self.without(loop).loops, Loop(size, loop.steps)))

    def offsets(self) -> Iterator[list[int]]:
        """Yield, for each iteration of the nest, the byte offset of each operand from its ref."""
        for turn in product(*(range(loop.size) for loop in self.loops)):
            pairs = list(zip(turn, self.loops, strict=True))
            yield [
                ATOM * sum(i * loop.steps[n] for i, loop in pairs) for n in range(len(self.refs))
            ]


class DpuWalk(NamedTuple):
    """A nest as DPU tasks: `tiles` cover its inner loops, and the `outer` loops repeat them."""

    tiles: list[list[Cube]]
    outer: Nest

    def cubes(self) -> Iterator[list[Cube]]:
        for offsets, tile in product(self.outer.offsets(), self.tiles):
            yield [Cube(c.grid, c.ref.plus(n)) for c, n in zip(tile, offsets, strict=True)]


def dpu_walk(nest: Nest, dtype: DType, gaps: bool = True) -> DpuWalk:
    """Map a nest to the fewest DPU tasks.

    If `gaps` is false, each task covers only one contiguous run.
    """
    run, most_surfaces = nest.run, MAX_CHANNELS // lanes(dtype)
    others = nest.without(run).loops if gaps else ()

    def can_be_rows(loop: Loop) -> bool:
        dense = set(loop.steps[:-1]) == {run.size} and run.size <= MAX_WIDTH
        return dense and loop.steps[-1] - run.size <= MAX_NOTCH

    def can_be_surfaces(loop: Loop, rows: Loop | None) -> bool:
        return loop != rows and min(loop.steps[:-1]) >= run.size * (rows.size if rows else 1)

    def turns(pair: tuple[Loop | None, Loop | None]) -> int:
        caps = zip(pair, (most_surfaces, MAX_HEIGHT), strict=True)
        return math.prod(min(loop.size, cap) for loop, cap in caps if loop)

    pairs = (
        (surfaces, rows)
        for rows in (None, *filter(can_be_rows, others))
        for surfaces in (None, *(loop for loop in others if can_be_surfaces(loop, rows)))
    )
    surfaces, rows = max(pairs, key=turns)
    none = Loop(1, (0,) * len(nest.refs))
    tiles = []
    for planes in _rows(nest, dtype, rows) if rows else rectangles(nest.refs, dtype, run.size):
        count, pitches = surfaces or none
        step = min(most_surfaces, max(1, MAX_CUBE_BYTES // planes[0].grid.nbytes))
        for first in range(0, count, step):
            spans = zip(planes, pitches, strict=True)
            tiles.append([_stacked(*span, first, min(step, count - first)) for span in spans])
    return DpuWalk(tiles, nest.without(run, rows, surfaces))


def _stacked(plane: Cube, pitch: int, first: int, count: int) -> Cube:
    grid = plane.grid._replace(surfaces=count, surface_pitch=pitch) if count > 1 else plane.grid
    return Cube(grid, plane.ref.plus(first * pitch * ATOM))


def _rows(nest: Nest, dtype: DType, rows: Loop) -> Iterator[list[Cube]]:
    width = nest.run.size
    step = min(MAX_HEIGHT, MAX_CUBE_BYTES // ATOM // width)
    for top in range(0, rows.size, step):
        height = min(step, rows.size - top)
        yield [
            Cube(Grid(dtype, 1, rows.size, width, height * pitch, pitch), ref).tile(
                top, height, 0, width
            )
            for ref, pitch in zip(nest.refs, rows.steps, strict=True)
        ]


def rectangles(starts: Sequence[Ref], dtype: DType, atoms: int) -> Iterator[list[Cube]]:
    """Reshape a contiguous run of `atoms` atoms into rectangles that fit a DPU task.

    Each yielded list has one cube for each operand in `starts`.
    """
    widest = min(MAX_WIDTH, atoms, max(atoms // _ROWS_TO_SHARE, 4 * _SHORTEST_ROW))
    widths = np.arange(1, widest + 1)
    width = int(widths[atoms % widths == 0][-1])
    if width < min(_SHORTEST_ROW, atoms):
        width = len(widths)
    rows = atoms // width
    row_step = ceil_div(rows, ceil_div(rows, min(MAX_HEIGHT, MAX_CUBE_BYTES // ATOM // width)))
    pieces = [(top * width, min(row_step, rows - top), width) for top in range(0, rows, row_step)]
    pieces += [(rows * width, 1, atoms % width)] if atoms % width else []
    for start, height, columns in pieces:
        yield [
            Cube(Grid.dense(dtype, 1, height, columns), ref.plus(start * ATOM)) for ref in starts
        ]
