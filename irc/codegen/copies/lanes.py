"""Copies in which elements change lanes, by convolutions with matrices of zeros and ones.

A convolution takes any evenly spaced atoms for the surfaces of a pixel. So to swap the channels
with a spatial axis, it reads 8 neighbouring atoms as 64 channels, and writes them, transposed, to 8
atoms of the result. Atoms that are not evenly spaced, or are an odd number, pass through a dense
staging buffer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from irc.codegen.copies.atoms import AtomCopier
from irc.codegen.nests import Loop, Nest
from irc.codegen.routes import NOT_FINITE, Declined, Route, alongside, attempts, followed_by
from irc.codegen.windows import constant_filter
from irc.index_map import MapLoop, coalesced, row_major_steps
from irc.npu.cubes import Buffer, Ref
from irc.npu.layout import ATOM, channel_alignment, lanes
from irc.tensor import Array, DType, round_up

PADDING = -1  # the pick of a lane that is to be zero
_SELECTED_AT_ONCE = 256  # channels
_LARGEST_MATRIX = 1 << 24  # elements


class LaneBlock(NamedTuple):
    """The atoms whose lanes are the channels of one pixel, in order."""

    ref: Ref
    map_loops: Sequence[MapLoop]

    @property
    def atoms(self) -> int:
        return math.prod(map_loop.size for map_loop in self.map_loops)

    @property
    def surfaces(self) -> MapLoop | None:
        """Its atoms as a convolution takes them, if it can."""
        map_loops = coalesced(self.map_loops)
        return map_loops[0] if len(map_loops) == 1 and map_loops[0].size % 2 == 0 else None


def selected(
    copier: AtomCopier, picks: Array, source: LaneBlock, target: LaneBlock, pixels: Sequence[Loop]
) -> Route:
    """At each turn of `pixels`, channel `k` of the target becomes `picks[k]` of the source."""
    if not copier.finite:
        raise Declined(NOT_FINITE)
    stagings = product(
        *((False, True) if block.surfaces else (True,) for block in (source, target))
    )
    routes = attempts(partial(_staged, copier, picks, (source, target), pixels), stagings)
    return min(routes, key=lambda route: route.microseconds)


def _staged(
    copier: AtomCopier,
    picks: Array,
    blocks: Sequence[LaneBlock],
    pixels: Sequence[Loop],
    staged: Sequence[bool],
) -> Route:
    # Where the source stands still, one result is made, and copied as it leaves its staging.
    copies = [loop for loop in pixels if staged[1] and not loop.steps[0]]
    # A staging buffer has its pixels in the order of the other side, which so stays contiguous.
    lead = 0 if staged[1] and not staged[0] else 1
    loops = sorted((p for p in pixels if p not in copies), key=lambda p: -abs(p.steps[lead]))
    source, target = (
        _Side.staged(copier, block, side, loops, copies)
        if staged[side]
        else _Side.of(block, side, loops)
        for side, block in enumerate(blocks)
    )
    steps = zip(loops, source.steps, target.steps, strict=True)
    nest = Nest.of((source.ref, target.ref), [Loop(p.size, (a, b)) for p, a, b in steps])
    matrix = _banded(copier, picks, nest, source.surfaces, target.surfaces)
    route = reduce(followed_by, filter(None, (source.staging, matrix, target.staging)))
    return replace(route, name="a matrix that selects lanes" + ", staged" * any(staged))


class _Side(NamedTuple):
    """What the convolution reads (side 0) or writes (side 1)."""

    ref: Ref
    surfaces: MapLoop
    steps: Sequence[int]  # for each loop over the pixels
    staging: Route | None = None  # the copy from or to the block itself

    @staticmethod
    def of(block: LaneBlock, side: int, loops: Sequence[Loop]) -> "_Side":
        assert block.surfaces
        return _Side(block.ref, block.surfaces, [loop.steps[side] for loop in loops])

    @staticmethod
    def staged(
        copier: AtomCopier, block: LaneBlock, side: int, loops: Sequence[Loop], copies: list[Loop]
    ) -> "_Side":
        map_loops = [*block.map_loops, *(MapLoop(loop.size, loop.steps[side]) for loop in loops)]
        dense = row_major_steps([map_loop.size for map_loop in map_loops])
        pixels, even = math.prod(loop.size for loop in loops), round_up(block.atoms, 2)
        stage = Ref(Buffer(f"{copier.name} staged", even * pixels * ATOM))
        pairs = list(zip(map_loops, dense, strict=True))
        if side:
            out = [Loop(size, (staged, step)) for (size, step), staged in pairs]
            routes = [copier.copy(Nest.of((stage, block.ref), out + copies))]
        else:
            into = [Loop(size, (step, staged)) for (size, step), staged in pairs]
            routes = [copier.copy(Nest.of((block.ref, stage), into))]
            if even > block.atoms:
                routes += [
                    copier.fill(stage.plus(block.atoms * pixels * ATOM), [MapLoop(pixels, 1)])
                ]
        return _Side(stage, MapLoop(even, pixels), dense[len(block.map_loops) :], alongside(routes))


def _banded(
    copier: AtomCopier, picks: Array, pixels: Nest, source: MapLoop, target: MapLoop
) -> Route:
    """Each run of results reads only the channels that it picks from, so a shift stays linear."""
    dtype, per_atom = copier.dtype, lanes(copier.dtype)
    picks = np.pad(picks, (0, target.size * per_atom - len(picks)), constant_values=PADDING)
    starts = range(0, len(picks), _SELECTED_AT_ONCE)
    runs = [picks[start : start + _SELECTED_AT_ONCE] for start in starts]
    spans = [_channels_read(run, channel_alignment(dtype)) for run in runs]
    if sum(map(len, spans)) * _SELECTED_AT_ONCE > _LARGEST_MATRIX:
        raise Declined(f"picking {len(picks):,} channels would need too large a matrix")
    routes = []
    for start, run, span in zip(starts, runs, spans, strict=True):
        sides = zip(pixels.refs, (span.start, start), (source, target), strict=True)
        refs = tuple(ref.plus(first // per_atom * side.step * ATOM) for ref, first, side in sides)
        read = MapLoop(len(span) // per_atom, source.step)
        written = MapLoop(len(run) // per_atom, target.step)
        matrix = constant_filter(copier.name, partial(_selecting, run, span, dtype))
        routes.append(copier.convolved(Nest(refs, pixels.loops), read, written, filter=matrix))
    return alongside(routes)


def _channels_read(picks: Array, alignment: int) -> range:
    real = picks[picks != PADDING]
    low, high = (int(real.min()), int(real.max())) if real.size else (0, 0)
    return range(low // alignment * alignment, round_up(high + 1, alignment))


def _selecting(picks: Array, channels: range, dtype: DType) -> Array:
    return dtype.narrow(picks[:, None] == np.array(channels))
