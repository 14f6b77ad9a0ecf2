"""Buffers that have no address yet, and boxes of atoms inside them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from irc.npu.layout import ATOM, Layout, lanes
from irc.tensor import Array, DType


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory is given only to the buffers that the chosen tasks use, so making one is free."""

    name: str
    size: int
    fill: Callable[[Array], None] | None = None  # writes a constant over `size` zero bytes
    per_core: bool = False  # each core gets a copy, for values that stay inside a chain of tasks
    is_state: bool = False  # it outlives the run, in a region of its own


class Ref(NamedTuple):
    buffer: Buffer
    offset: int = 0

    def plus(self, count: int) -> Ref:
        """The place `count` bytes further on."""
        return Ref(self.buffer, self.offset + count)


class Grid(NamedTuple):
    """The shape of a box of atoms, with its pitches in atoms."""

    dtype: DType
    surfaces: int
    height: int
    width: int
    surface_pitch: int
    row_pitch: int

    @staticmethod
    def dense(dtype: DType, surfaces: int, height: int, width: int) -> Grid:
        return Grid(dtype, surfaces, height, width, height * width, width)

    @property
    def channels(self) -> int:
        return self.surfaces * lanes(self.dtype)

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def has_dense_rows(self) -> bool:
        return self.row_pitch == self.width

    @property
    def nbytes(self) -> int:
        return self.surfaces * self.area * ATOM

    @property
    def extent(self) -> int:
        """The bytes from the first atom to the end of the last, gaps included."""
        last_row = (self.surfaces - 1) * self.surface_pitch + (self.height - 1) * self.row_pitch
        return (last_row + self.width) * ATOM


class Cube(NamedTuple):
    """What one task reads or writes."""

    grid: Grid
    ref: Ref

    def channels(self, first: int, count: int) -> Cube:
        """Whole atoms of channels. They may run on past this frame, into the next ones."""
        grid, per_atom = self.grid, lanes(self.grid.dtype)
        start = first // per_atom * grid.surface_pitch
        return Cube(grid._replace(surfaces=count // per_atom), self.ref.plus(start * ATOM))

    def tile(self, top: int, height: int, left: int, width: int, row_step: int = 1) -> Cube:
        """A rectangle of pixels, of every `row_step`-th row."""
        grid = self.grid
        row_pitch = grid.row_pitch * row_step if height > 1 else width
        tile = Grid(grid.dtype, grid.surfaces, height, width, grid.surface_pitch, row_pitch)
        return Cube(tile, self.ref.plus((top * grid.row_pitch + left) * ATOM))


class Volume(NamedTuple):
    """A tensor in memory: equal frames, `frame_pitch` atoms apart."""

    first: Cube
    frames: int
    frame_pitch: int

    @staticmethod
    def of(layout: Layout, ref: Ref) -> Volume:
        grid = Grid.dense(layout.dtype, layout.surfaces, *layout.volume[3:])
        return Volume(Cube(grid, ref), layout.frames, layout.frame_bytes // ATOM)

    @property
    def grid(self) -> Grid:
        return self.first.grid

    @property
    def has_adjacent_frames(self) -> bool:
        """Whether consecutive frames read as one cube. A slice of the channels has gaps."""
        return self.frames == 1 or self.frame_pitch == self.grid.surfaces * self.grid.surface_pitch

    @property
    def is_interleaved(self) -> bool:
        """Whether the frames lie inside the surfaces, with no gaps: `[C1][frames][H][W]`."""
        return self.frames > 1 and self == self.interleaved()

    @property
    def is_dense(self) -> bool:
        return self.has_adjacent_frames and self.grid.surface_pitch == self.grid.area

    def frame(self, index: int) -> Cube:
        return Cube(self.grid, self.first.ref.plus(index * self.frame_pitch * ATOM))

    def channels(self, first: int, count: int) -> Volume:
        return self._replace(first=self.first.channels(first, count))

    def with_plane(self, height: int, width: int) -> Volume:
        """The same pixels, in rows of another length."""
        grid = self.grid._replace(height=height, width=width, row_pitch=width)
        return self._replace(first=Cube(grid, self.first.ref))

    def interleaved(self) -> Volume:
        """A dense volume's buffer, with the frames inside the surfaces."""
        grid = self.grid._replace(surface_pitch=self.frames * self.grid.area)
        return Volume(Cube(grid, self.first.ref), self.frames, self.grid.area)

    def as_one_frame(self) -> Volume:
        """All the planes of an interleaved volume, as surfaces."""
        grid = self.grid._replace(surfaces=self.frames * self.grid.surfaces)
        return Volume(Cube(grid._replace(surface_pitch=grid.area), self.first.ref), 1, 0)

    @property
    def can_stack(self) -> bool:
        """Whether the rows of each frame run on evenly into those of the next."""
        return self.frames > 1 and self.frame_pitch == self.grid.height * self.grid.row_pitch

    def stacked(self, count: int) -> Volume:
        """Each `count` frames as one taller frame."""
        grid = self.grid._replace(height=count * self.grid.height)
        return Volume(Cube(grid, self.first.ref), self.frames // count, count * self.frame_pitch)

    def frames_as_rows(self, frames: int) -> Volume:
        """Just that many frames, in which each of the present ones is a row."""
        rows = self.frames // frames
        grid = self.grid._replace(height=rows, width=self.grid.area, row_pitch=self.frame_pitch)
        return Volume(Cube(grid, self.first.ref), frames, rows * self.frame_pitch)
