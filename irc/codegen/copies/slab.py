"""Defines `Slab`, a tensor in NPU memory with a pitch for each axis, such as a slice of another."""

from __future__ import annotations

from typing import NamedTuple

from irc.index_map import MapLoop, coalesced
from irc.npu.cubes import Cube, Grid, Ref, Volume
from irc.npu.layout import ATOM, BATCH, CHANNELS, DEPTH, HEIGHT, WIDTH, Layout, lanes
from irc.tensor import DType, Shape


class Slab(NamedTuple):
    ref: Ref
    dtype: DType
    shape: Shape  # the sizes of N, C, D, H, W
    pitches: Shape  # each axis's pitch in atoms; the pitch of C is between surfaces
    surfaces: int  # the number of surfaces that belong to this tensor, including its padding

    @staticmethod
    def of(volume: Volume, layout: Layout) -> Slab:
        grid, depth = volume.grid, layout.volume[DEPTH]
        row_pitch = layout.volume[WIDTH] if grid.has_dense_rows else grid.row_pitch
        pitches = (depth * volume.frame_pitch, grid.surface_pitch, volume.frame_pitch, row_pitch, 1)
        return Slab(volume.first.ref, grid.dtype, layout.volume, pitches, grid.surfaces)

    def volume(self) -> Volume | None:
        """Return the slab as a `Volume`, or None if it is not one.

        A volume needs evenly spaced frames, contiguous rows, and all its padding surfaces.
        """
        (batch, _, depth, height, width), pitch = self.shape, self.pitches
        even = min(batch, depth) == 1 or pitch[BATCH] == depth * pitch[DEPTH]
        whole_planes = height == 1 or pitch[HEIGHT] == width
        if not (even and whole_planes and self.surfaces == Layout(self.dtype, self.shape).surfaces):
            return None
        grid = Grid(self.dtype, self.surfaces, height, width, pitch[CHANNELS], width)
        return Volume(Cube(grid, self.ref), batch * depth, pitch[DEPTH if depth > 1 else BATCH])

    def with_gaps(self) -> tuple[Volume, int]:
        """View a ring's window as a volume that may have gaps between its rows and its batch items.

        Also return the number of frames from the start of one item to the next.
        """
        (batch, _, depth, height, width), pitch = self.shape, self.pitches
        rows, frames = pitch[HEIGHT] if height > 1 else width, pitch[BATCH] // pitch[DEPTH]
        first = Cube(
            Grid(self.dtype, self.surfaces, height, width, pitch[CHANNELS], rows), self.ref
        )
        return Volume(first, (batch - 1) * frames + depth, pitch[DEPTH]), frames

    def part(self, axis: int, start: int, size: int) -> Slab:
        """Return the slice of `size` indices from `start` along one axis.

        A slice of the channels must start at an atom, and the last such slice includes the padding.
        """
        shape, surfaces = (*self.shape[:axis], size, *self.shape[axis + 1 :]), self.surfaces
        if axis == CHANNELS:
            is_last, start = start + size == self.shape[axis], start // lanes(self.dtype)
            surfaces = surfaces - start if is_last else size // lanes(self.dtype)
        ref = self.ref.plus(start * self.pitches[axis] * ATOM)
        return self._replace(ref=ref, shape=shape, surfaces=surfaces)

    def atoms(self, axis: int) -> MapLoop:
        """Return the loop over the atoms along one axis, as its count and its pitch."""
        return MapLoop(self.surfaces if axis == CHANNELS else self.shape[axis], self.pitches[axis])

    def is_at(self, other: Slab) -> bool:
        """Whether two slabs cover the same atoms in the same order, ignoring axes of size 1."""
        walks = (coalesced(map(slab.atoms, range(5))) for slab in (self, other))
        return self.ref == other.ref and len(set(walks)) == 1
