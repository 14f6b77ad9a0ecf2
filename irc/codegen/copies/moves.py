"""Turns an index map between two tensors into loops through their memory, and those into a route.

In the source and in the target, each loop steps either through channels or through atoms. Take
`[1, 16, 4, 6]` with its last two axes swapped. The loops and their (source, target) strides are 16
channels (1, 1), 6 columns (1, 4) and 4 rows (6, 1). No element changes its lane, so this is a copy
of whole atoms, with a loop over 2 surfaces.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from irc.codegen.copies.atoms import AtomCopier
from irc.codegen.copies.lanes import PADDING, LaneBlock, selected
from irc.codegen.copies.slab import Slab
from irc.codegen.routes import Declined, Route, alongside, best_way, followed_by
from irc.codegen.sweeps import Loop, Nest
from irc.index_map import IndexMap, MapLoop
from irc.npu.cubes import Buffer, Cube, Grid, Ref, Volume
from irc.npu.layout import ATOM, CHANNELS, Layout, lanes
from irc.tensor import Array, ceil_div, round_up

# An element's symbolic address is its channel times this, plus the index of its atom in a surface.
_CHANNEL = 1 << 64
_MOST_PICKS = 1 << 20  # the most channels that one block may have
# A reversed loop of up to this many iterations is unrolled. No task can step backwards, so a longer
# one uses a selection matrix.
_SHORT_FLIP = 4


class _Box(NamedTuple):
    """A loop nest with its start addresses. Starts and strides are (source, target) pairs."""

    starts: tuple[int, ...]
    loops: list[Loop]


def _split_address(address: int) -> tuple[int, int]:
    """Split a symbolic address or stride into (channels, atoms)."""
    channels = (address + _CHANNEL // 2) // _CHANNEL
    return channels, address - channels * _CHANNEL


def _addresses(slab: Slab) -> IndexMap:
    steps = (_CHANNEL if axis == CHANNELS else pitch for axis, pitch in enumerate(slab.pitches))
    return IndexMap.of(zip(slab.shape, steps, strict=True))


def _box(map: IndexMap, source: Slab, target: Slab) -> _Box | None:
    """Express a move as one loop nest, or return None if the two shapes' axes do not line up."""
    read, written = map.through(_addresses(source)), _addresses(target)
    axes = read.by_axis([map_loop.size for map_loop in written.loops]) if read else None
    if not read or axes is None:
        return None
    loops = []
    for (size, step), map_loops in zip(written.loops, axes, strict=True):
        for map_loop in map_loops:
            size //= map_loop.size
            loops.append(Loop(map_loop.size, (map_loop.step, step * size)))
    mixes = any(all(_split_address(loop.steps[0])) for loop in loops)
    return None if mixes else _Box((read.offset, 0), loops)


def _in_atoms(address: int, slab: Slab) -> int | None:
    """Convert a symbolic address or stride to atoms, or return None if it ends inside an atom."""
    channels, atoms = _split_address(address)
    surfaces, lane = divmod(channels, lanes(slab.dtype))
    return None if lane else atoms + surfaces * slab.pitches[CHANNELS]


def _atom_loop(loop: Loop, source: Slab, target: Slab) -> Loop | None:
    read, written = _in_atoms(loop.steps[0], source), _in_atoms(loop.steps[1], target)
    return None if read is None or written is None else Loop(loop.size, (read, written))


def _whole_atoms(box: _Box, source: Slab, target: Slab) -> tuple[Nest, int] | None:
    """Express a box as a copy of whole atoms, or return None if elements change lanes.

    Return the nest, and the number of the target's surfaces that it fills.

    A slice that ends inside an atom does not qualify. The channels after it would land in the
    target's padding, where later layers expect values that cannot overflow.
    """
    per_atom, in_lanes = lanes(source.dtype), (_CHANNEL, _CHANNEL)
    width = next((loop.size for loop in box.loops if loop.steps == in_lanes), 1)
    others = [loop for loop in box.loops if loop.steps != in_lanes]
    loops = [found for loop in others if (found := _atom_loop(loop, source, target))]
    start = _atom_loop(Loop(1, box.starts), source, target)
    if len(loops) < len(others) or not start:
        return None
    first, _ = _split_address(box.starts[0])
    alone = not any(_split_address(step)[0] for loop in others for step in loop.steps)
    ends_cleanly = alone and first + width == source.shape[CHANNELS]
    if width % per_atom and not ends_cleanly:
        return None
    surfaces, filled = ceil_div(width, per_atom), ceil_div(target.shape[CHANNELS], per_atom)
    # The source's padding channels can be copied as the target's.
    if ends_cleanly and width == target.shape[CHANNELS]:
        surfaces = filled = min(target.surfaces, source.surfaces - first // per_atom)
    refs = [slab.ref.plus(n * ATOM) for slab, n in zip((source, target), start.steps, strict=True)]
    pitches = (source.pitches[CHANNELS], target.pitches[CHANNELS])
    return Nest.of(refs, [*loops, Loop(surfaces, pitches)]), filled


def view(map: IndexMap, source: Slab, layout: Layout) -> Volume | None:
    """Return the move's result as a view of `source`, or None if a copy is needed.

    A view needs evenly spaced frames and surfaces.
    """
    target = Slab.of(Volume.of(layout, source.ref), layout)
    box = _box(map, source, target)
    nest, filled = (box and _whole_atoms(box, source, target)) or (None, 0)
    if not nest or filled < layout.surfaces:
        return None
    atoms = IndexMap.of((size, steps[0]) for size, steps in nest.loops)
    match atoms.by_axis((layout.frames, layout.surfaces, layout.area)):
        case [(() | (_,)) as frames, (MapLoop(step=pitch),), () | (MapLoop(step=1),)]:
            frame_pitch = frames[0].step if frames else layout.surfaces * pitch
            if min(pitch, frame_pitch) >= layout.area:
                grid = Grid.dense(layout.dtype, layout.surfaces, *layout.volume[3:])
                first = Cube(grid._replace(surface_pitch=pitch), nest.refs[0])
                return Volume(first, layout.frames, frame_pitch)
    return None


def move(copier: AtomCopier, source: Slab, target: Slab, map: IndexMap | None = None) -> Route:
    """Return the fastest route that copies `source` to `target` through `map`, and fills
    padding.
    """
    map = map or IndexMap.identity(math.prod(source.shape))
    if (box := _box(map, source, target)) is None:
        return _through_lone_lanes(copier, map, source, target)
    whole = _whole_atoms(box, source, target)

    def route(boxes: list[_Box] | None) -> Route:
        if whole and not boxes:
            return _with_padding(copier, copier.copy(whole[0]), whole[1], target)
        parts = [(part, *_in_blocks(copier, part, source, target)) for part in boxes or ()]
        # Boxes may cover different pixels, so the padding starts at the least surface that any box
        # with the last channel leaves unfilled.
        filled = min(count for part, _, count in parts if _reaches_last_channel(part, target))
        return _with_padding(copier, alongside(route for _, route, _ in parts), filled, target)

    ways: list[list[_Box] | None] = [None] if whole else []
    if not whole or any(_flips(loop) for loop in box.loops):
        ways += [[box], list(_peeled(box, lanes(source.dtype)))]
    return best_way(route, ways, copier.options)


def _flips(loop: Loop) -> bool:
    return _split_address(loop.steps[0])[1] < 0 and loop.size > _SHORT_FLIP


def _reaches_last_channel(box: _Box, target: Slab) -> bool:
    last = box.starts[1] + sum((loop.size - 1) * loop.steps[1] for loop in box.loops)
    return _split_address(last)[0] + 1 == target.shape[CHANNELS]


def _with_padding(copier: AtomCopier, route: Route, filled: int, target: Slab) -> Route:
    if filled >= target.surfaces:
        return route
    padding = target._replace(surfaces=target.surfaces - filled)
    start = target.ref.plus(filled * target.pitches[CHANNELS] * ATOM)
    zeros = copier.fill(start, [padding.atoms(axis) for axis in range(5)])
    return followed_by(route, zeros, name=route.name)


def _peeled(box: _Box, per_atom: int) -> Iterator[_Box]:
    """Split each loop that changes lanes into whole atoms and a remainder, and yield the boxes.

    For example, 20 channels that become pixels give one box of 2 x 8 and another of 4.
    """
    outermost = max((loop.steps[1] for loop in box.loops), default=0)
    for index, loop in enumerate(box.loops):
        turn = max(per_atom // math.gcd(per_atom, _split_address(step)[0]) for step in loop.steps)
        rest = loop.size % turn
        # The remainder would share an atom with the next iteration of an outer loop.
        shares_atoms = rest and _CHANNEL <= loop.steps[1] < outermost
        if 1 < turn < loop.size and not shares_atoms:
            others = box.loops[:index] + box.loops[index + 1 :]
            yield from _peeled(_Box(box.starts, [*others, *loop.cut(turn)]), per_atom)
            if rest:
                steps = zip(box.starts, loop.steps, strict=True)
                starts = tuple(start + (loop.size - rest) * step for start, step in steps)
                yield from _peeled(_Box(starts, [*others, Loop(rest, loop.steps)]), per_atom)
            return
    yield _Box(box.starts, [loop for loop in box.loops if loop.size > 1])


def _in_blocks(copier: AtomCopier, box: _Box, source: Slab, target: Slab) -> tuple[Route, int]:
    """Return a route for a box in which elements may change lanes, and the surfaces that it fills.

    The loops that change lanes form one block of channels in the source and one in the target. A
    selection matrix maps one block to the other, and the remaining loops repeat it.
    """
    if not any(map(_flips, box.loops)) and (whole := _whole_atoms(box, source, target)):
        return copier.copy(whole[0]), whole[1]
    inner = [p for p in box.loops if _flips(p) or not _atom_loop(p, source, target)]
    outer = [loop for loop in box.loops if loop not in inner]
    if math.prod(loop.size for loop in inner) > _MOST_PICKS:
        raise Declined("too many of its elements change lanes together")
    sides = [[MapLoop(loop.size, loop.steps[side]) for loop in inner] for side in (0, 1)]
    repeats = [any(_split_address(loop.steps[side])[0] for loop in outer) for side in (0, 1)]
    last, _ = _split_address(IndexMap(tuple(sides[1]), box.starts[1]).reach[1])
    ends_target = not repeats[1] and last + 1 == target.shape[CHANNELS]
    read, picked, _ = _block(source, box.starts[0], sides[0], may_pad=not repeats[0])
    written, places, filled = _block(target, box.starts[1], sides[1], may_pad=ends_target)
    picks = np.full(written.atoms * lanes(target.dtype), PADDING)
    picks[places] = picked
    pixels = [found for loop in outer if (found := _atom_loop(loop, source, target))]
    filled = max(filled, ceil_div(target.shape[CHANNELS], lanes(target.dtype)))
    return selected(copier, picks, read, written, pixels), filled


def _block(
    slab: Slab, start: int, map_loops: list[MapLoop], may_pad: bool
) -> tuple[LaneBlock, Array, int]:
    """Gather the atoms that some loops touch into one `LaneBlock`.

    Return the block, each iteration's channel within it, and the index after the last surface
    touched.

    If `may_pad`, a block that consists only of surfaces is extended to an even number of them.
    """
    per_atom, (channel, atom) = lanes(slab.dtype), _split_address(start)
    steps = [_in_atoms(step, slab) for _, step in map_loops]
    by_lane = [
        _split_address(d.step)[0] if n is None else 0 for d, n in zip(map_loops, steps, strict=True)
    ]
    sizes = [map_loop.size for map_loop in map_loops]
    low, high = IndexMap(tuple(map(MapLoop, sizes, by_lane)), channel).reach
    first, stop = low // per_atom, high // per_atom + 1
    by_atom = sorted(((abs(n), i) for i, n in enumerate(steps) if n), reverse=True)
    if may_pad and not by_atom:
        stop = min(slab.surfaces, first + round_up(stop - first, 2))
    place, offset, weight = list(by_lane), channel - first * per_atom, (stop - first) * per_atom
    for step, i in reversed(by_atom):
        backwards = steps[i] != step
        place[i] = -weight if backwards else weight
        offset += backwards * (sizes[i] - 1) * weight
        atom -= backwards * (sizes[i] - 1) * step
        weight *= sizes[i]
    ref = slab.ref.plus((atom + first * slab.pitches[CHANNELS]) * ATOM)
    atoms = [
        *(MapLoop(sizes[i], n) for n, i in by_atom),
        MapLoop(stop - first, slab.pitches[CHANNELS]),
    ]
    return (
        LaneBlock(ref, atoms),
        IndexMap(tuple(map(MapLoop, sizes, place)), offset).indices(),
        stop,
    )


def _through_lone_lanes(copier: AtomCopier, map: IndexMap, source: Slab, target: Slab) -> Route:
    """Return the slowest, most general route: put each element in its own atom, move, and regather.

    The intermediate tensor has a single axis, so a loop nest exists between it and any shape.
    """

    def spread(size: int) -> Slab:
        ref = Ref(Buffer(f"{copier.name} spread", size * ATOM))
        return Slab(ref, source.dtype, (1, 1, 1, 1, size), (size, size, size, size, 1), 1)

    size = math.prod(source.shape)
    stops, maps = [source, target], [map]
    if _box(map, source, spread(map.size)) is None:
        stops, maps = [source, spread(size), target], [IndexMap.identity(size), map]
    if _box(map, stops[-2], target) is None:
        stops, maps = [*stops[:-1], spread(map.size), target], [*maps, IndexMap.identity(map.size)]
    legs = (move(copier, *leg) for leg in zip(stops, stops[1:], maps, strict=False))
    return followed_by(*legs, name="spread over atoms, and gathered again")


def gather(copier: AtomCopier, axis: int, picks: Array, source: Slab, target: Slab) -> Route:
    """Return a route that sets index `k` of `target` along `axis` to index `picks[k]` of
    `source`.
    """
    loops = [
        Loop(size, (source.pitches[other], step))
        for other in range(5)
        for size, step in [target.atoms(other)]
        if other != axis
    ]
    if axis != CHANNELS:
        picks = np.add.outer(picks * lanes(source.dtype), np.arange(lanes(source.dtype))).ravel()
    read, written = (LaneBlock(slab.ref, [slab.atoms(axis)]) for slab in (source, target))
    return selected(copier, picks, read, written, [loop for loop in loops if loop.size > 1])
