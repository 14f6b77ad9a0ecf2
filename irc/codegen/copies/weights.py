"""Packs weights on the NPU itself, from a cube in which each pixel is one kernel.

The chip reads weights in tiles of 16 kernels by 4 atoms of channels. For M kernels of S atoms each,
the layouts are:

    cube      [S/4][4][M]
    rows      [S/4][M][4]         the right tiles, in the wrong order
    weights   [M/16][S/4][16][4]

No single task can turn the cube into weights, so there are two copies. If two atoms are left over,
they form narrower tiles, each of which follows the full tiles of the same kernels.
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
    """Return the size in atoms of the packed weights that one frame of `kernels` gives."""
    grid = kernels.grid
    return round_up(grid.area, kernel_group(grid.dtype)) * grid.surfaces


def to_weights(copier: AtomCopier, kernels: Volume, target: Ref) -> Route:
    """Return a route that packs each frame of `kernels` as weights, one after another, at `target`.

    Padding kernels are filled with zeros.
    """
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
    """Yield the routes that pack the channels in `part` into tiles that are `width` atoms wide.

    `surfaces` is the number of atoms in a whole kernel.
    """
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
    # Also try closing the gaps first, which lets the frame and group loops merge.
    if not part.has_adjacent_frames:
        frame = grid.surfaces * count
        dense = Ref(Buffer(f"{copier.name} without gaps", frames * frame * ATOM))
        loops = [
            Loop(frames, (part.frame_pitch, frame)),
            Loop(grid.surfaces, (grid.surface_pitch, count)),
            Loop(count, (1, 1)),
        ]
        closed = copier.copy(Nest.of((part.first.ref, dense), loops))
        yield reduce(followed_by, [closed, as_rows(dense, frame, count), in_order])
