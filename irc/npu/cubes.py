"""Describes memory for the code generator: buffers without addresses, and strided views of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from irc.npu.layout import ATOM, Layout, lanes
from irc.tensor import Array, DType


@dataclass(frozen=True, eq=False)
class Buffer:
    """A block of NPU memory that has no address yet.

    Only the buffers that the chosen tasks use are allocated, so creating one costs nothing.
    """

    name: str
    size: int
    # For a constant, the function that writes its bytes into zeroed memory.
    fill: Callable[[Array], None] | None = None
    # Whether each core gets its own copy, for temporaries within one chain of tasks.
    per_core: bool = False
    is_state: bool = False  # whether the contents persist between runs, in a region of their own
    period: int = 0  # If set, the constant repeats after this many bytes and is not stored whole.


class Ref(NamedTuple):
    buffer: Buffer
    offset: int = 0

    def plus(self, count: int) -> Ref:
        """Return the reference that lies `count` bytes further into the same buffer."""
        return Ref(self.buffer, self.offset + count)

    @property
    def stored_offset(self) -> int:
        """The offset in the stored bytes, which wraps around at the period of a periodic
        constant.
        """
        return self.offset % self.buffer.period if self.buffer.period else self.offset


class Grid(NamedTuple):
    """The shape and strides of a feature map in memory: surfaces x height x width atoms.

    An atom is 16 bytes of one pixel's channels, and a surface is a plane of atoms. The pitches are
    counted in atoms.
    """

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
        """The bytes from the start of the first atom to the end of the last, including any gaps."""
        last_row = (self.surfaces - 1) * self.surface_pitch + (self.height - 1) * self.row_pitch
        return (last_row + self.width) * ATOM


class Cube(NamedTuple):
    """A grid at a place in a buffer. A task reads or writes one cube for each feature operand."""

    grid: Grid
    ref: Ref

    def channels(self, first: int, count: int) -> Cube:
        """Return the view of `count` channels from `first`, both of which must be whole atoms.

        The range may extend past this frame's channels into the following frames.
        """
        grid, per_atom = self.grid, lanes(self.grid.dtype)
        start = first // per_atom * grid.surface_pitch
        return Cube(grid._replace(surfaces=count // per_atom), self.ref.plus(start * ATOM))

    def tile(self, top: int, height: int, left: int, width: int, row_step: int = 1) -> Cube:
        """Return the view of a rectangle of pixels, taking every `row_step`-th row."""
        grid = self.grid
        row_pitch = grid.row_pitch * row_step if height > 1 else width
        tile = Grid(grid.dtype, grid.surfaces, height, width, grid.surface_pitch, row_pitch)
        return Cube(tile, self.ref.plus((top * grid.row_pitch + left) * ATOM))


class Volume(NamedTuple):
    """A tensor in NPU memory: `frames` cubes of the same shape, `frame_pitch` atoms apart."""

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
        """Whether each frame's surfaces directly follow those of the previous frame.

        A task can then read several frames as one cube with more channels. That is not so for a
        slice of the channels, which leaves gaps.
        """
        return self.frames == 1 or self.frame_pitch == self.grid.surfaces * self.grid.surface_pitch

    @property
    def is_interleaved(self) -> bool:
        """Whether the volume is stored as `[C1][frames][H][W]`, with no gaps."""
        return self.frames > 1 and self == self.interleaved()

    @property
    def is_dense(self) -> bool:
        return self.has_adjacent_frames and self.grid.surface_pitch == self.grid.area

    def frame(self, index: int) -> Cube:
        return Cube(self.grid, self.first.ref.plus(index * self.frame_pitch * ATOM))

    def channels(self, first: int, count: int) -> Volume:
        return self._replace(first=self.first.channels(first, count))

    def with_plane(self, height: int, width: int) -> Volume:
        """Return a view of the same pixels with each frame reshaped to `height` x `width`."""
        grid = self.grid._replace(height=height, width=width, row_pitch=width)
        return self._replace(first=Cube(grid, self.first.ref))

    def interleaved(self) -> Volume:
        """Reinterpret a dense volume's buffer in the interleaved layout, `[C1][frames][H][W]`."""
        grid = self.grid._replace(surface_pitch=self.frames * self.grid.area)
        return Volume(Cube(grid, self.first.ref), self.frames, self.grid.area)

    def as_one_frame(self) -> Volume:
        """View an interleaved volume as one frame, with a surface for each (surface, frame)
        pair.
        """
        grid = self.grid._replace(surfaces=self.frames * self.grid.surfaces)
        return Volume(Cube(grid._replace(surface_pitch=grid.area), self.first.ref), 1, 0)

    @property
    def can_stack(self) -> bool:
        """Whether each frame's rows continue those of the previous frame at the same row pitch."""
        return self.frames > 1 and self.frame_pitch == self.grid.height * self.grid.row_pitch

    def stacked(self, count: int) -> Volume:
        """Return a view in which every `count` consecutive frames form one taller frame."""
        grid = self.grid._replace(height=count * self.grid.height)
        return Volume(Cube(grid, self.first.ref), self.frames // count, count * self.frame_pitch)

    def frames_as_rows(self, frames: int) -> Volume:
        """Return a view with only `frames` frames, in which each original frame is one row."""
        rows = self.frames // frames
        grid = self.grid._replace(height=rows, width=self.grid.area, row_pitch=self.frame_pitch)
        return Volume(Cube(grid, self.first.ref), frames, rows * self.frame_pitch)
