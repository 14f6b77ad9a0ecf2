"""Weights that the NPU packs itself, from a cube whose pixels are the kernels.

The chip reads weights in tiles of 16 kernels by 4 atoms of channels. With M kernels of S atoms:

    cube      [S/4][4][M]
    rows      [S/4][M][4]         the right tiles, in the wrong order
    weights   [M/16][S/4][16][4]

No task can go from the first to the last, so there are two copies. Two atoms that are left over
make narrower tiles, each after the wide ones of its kernels.
"""

from collections.abc import Iterator
from functools import reduce

from irc.codegen.copies.atoms import AtomCopier
from irc.codegen.nests import Loop, Nest
from irc.codegen.routes import Route, alongside, followed_by
from irc.index_map import MapLoop
from irc.npu.cubes import Buffer, Ref, Volume
from irc.npu.layout import ATOM, lanes
from irc.npu.weights import channel_group, kernel_group
from irc.tensor import round_up


def frame_atoms(kernels: Volume) -> int:
    """The size of one frame's weights."""
    grid = kernels.grid
    return round_up(grid.area, kernel_group(grid.dtype)) * grid.surfaces


def to_weights(copier: AtomCopier, kernels: Volume, target: Ref) -> Route:
    """Each frame's weights after the last one's. Kernels that only pad are zero."""
    grid, per_atom = kernels.grid, lanes(kernels.grid.dtype)
    width, tile_kernels = channel_group(grid.dtype) // per_atom, kernel_group(grid.dtype)
    wide = grid.surfaces // width * width
    routes = []
    for first, count, atoms in (
        (0, wide, width),
        (wide, grid.surfaces - wide, grid.surfaces - wide),
    ):
        if count:
            part = kernels.channels(first * per_atom, count * per_atom)
            start = target.plus(first * tile_kernels * ATOM)
            ways = _tiled(copier, part, atoms, start, grid.surfaces)
            routes.append(min(ways, key=lambda route: route.microseconds))
    return alongside(routes)


def _tiled(
    copier: AtomCopier, part: Volume, width: int, target: Ref, surfaces: int
) -> Iterator[Route]:
    """The ways to make tiles `width` atoms wide of some of a kernel's `surfaces` atoms."""
    grid, frames, tile_kernels = part.grid, part.frames, kernel_group(part.grid.dtype)
    count, groups = grid.area, grid.surfaces // width
    padded, tile = round_up(count, tile_kernels), tile_kernels * width
    group = padded * width
    rows = Ref(Buffer(f"{copier.name} as rows", frames * groups * group * ATOM))

    def as_rows(source: Ref, frame_pitch: int, pitch: int) -> Route:
        loops = [
            Loop(frames, (frame_pitch, groups * group)),
            Loop(groups, (width * pitch, group)),
            Loop(count, (1, width)),
            Loop(width, (pitch, 1)),
        ]
        routes = [copier.copy(Nest.of((source, rows), loops))]
        if padded > count:
            zeros = [MapLoop(frames * groups, group), MapLoop((padded - count) * width, 1)]
            routes.append(copier.fill(rows.plus(count * width * ATOM), zeros))
        return alongside(routes)

    tiles = [
        Loop(frames, (groups * group, padded * surfaces)),
        Loop(groups, (group, tile)),
        Loop(padded // tile_kernels, (tile, tile_kernels * surfaces)),
        Loop(tile, (1, 1)),
    ]
    in_order = copier.copy(Nest.of((rows, target), tiles))
    yield followed_by(as_rows(part.first.ref, part.frame_pitch, grid.surface_pitch), in_order)
    if not part.has_adjacent_frames:  # without the gaps, frames and groups are one loop
        frame = grid.surfaces * count
        dense = Ref(Buffer(f"{copier.name} without gaps", frames * frame * ATOM))
        loops = [
            Loop(frames, (part.frame_pitch, frame)),
            Loop(grid.surfaces, (grid.surface_pitch, count)),
            Loop(count, (1, 1)),
        ]
        closed = copier.copy(Nest.of((part.first.ref, dense), loops))
        yield reduce(followed_by, [closed, as_rows(dense, frame, count), in_order])
