"""Copies data between lanes, using convolutions whose weights are zeros and ones.

A convolution can treat any evenly spaced atoms as the surfaces of one pixel. So to swap the
channels with a spatial axis, it reads 8 neighbouring atoms as 64 channels, and writes them,
transposed, to 8 atoms of the result. If the atoms are not evenly spaced, or their number is odd,
they pass through a dense staging buffer.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from irc.codegen.copies.atoms import AtomCopier
from irc.codegen.routes import NOT_FINITE, Declined, Route, alongside, best_way, followed_by
from irc.codegen.sweeps import Loop, Nest
from irc.codegen.windows import constant_filter
from irc.index_map import MapLoop, coalesced, row_major_steps
from irc.npu.cubes import Buffer, Ref
from irc.npu.layout import ATOM, channel_alignment, lanes
from irc.tensor import Array, DType, round_up

PADDING = -1  # In `picks`, this marks an output lane that must be zero.
_SELECTED_AT_ONCE = 256  # the output channels of one selecting convolution
_LARGEST_MATRIX = 1 << 24  # the most weights that a selection may need in all


class LaneBlock(NamedTuple):
    """The atoms that a selecting convolution treats as the channels of one pixel, in order."""

    ref: Ref
    map_loops: Sequence[MapLoop]

    @property
    def atoms(self) -> int:
        return math.prod(map_loop.size for map_loop in self.map_loops)

    @property
    def surfaces(self) -> MapLoop | None:
        """The block as one loop over an even number of surfaces, or None if it needs staging."""
        map_loops = coalesced(self.map_loops)
        return map_loops[0] if len(map_loops) == 1 and map_loops[0].size % 2 == 0 else None


def selected(
    copier: AtomCopier, picks: Array, source: LaneBlock, target: LaneBlock, pixels: Sequence[Loop]
) -> Route:
    """Return a route that sets channel `k` of `target` to channel `picks[k]` of `source`.

    It does so at each iteration of the loops `pixels`.
    """
    if not copier.finite:
        raise Declined(NOT_FINITE)
    stagings = product(
        *((False, True) if block.surfaces else (True,) for block in (source, target))
    )
    route = partial(_staged, copier, picks, (source, target), pixels)
    return best_way(route, stagings, copier.options)


def _staged(
    copier: AtomCopier,
    picks: Array,
    blocks: Sequence[LaneBlock],
    pixels: Sequence[Loop],
    staged: Sequence[bool],
) -> Route:
    # A loop with source stride 0 is a broadcast. Its result is computed once, and repeated by the
    # copy out of the staging buffer.
    copies = [loop for loop in pixels if staged[1] and not loop.steps[0]]
    # A staging buffer orders its pixels as the opposite side does, so that the opposite side stays
    # contiguous.
    lead = 0 if staged[1] and not staged[0] else 1
    loops = sorted((p for p in pixels if p not in copies), key=lambda p: -abs(p.steps[lead]))
    source, target = (
        _through_buffer(copier, block, side, loops, copies)
        if staged[side] or not block.surfaces
        else _Side(block.ref, block.surfaces, [loop.steps[side] for loop in loops], [])
        for side, block in enumerate(blocks)
    )
    steps = zip(loops, source.steps, target.steps, strict=True)
    nest = Nest.of((source.ref, target.ref), [Loop(p.size, (a, b)) for p, a, b in steps])
    matrix = _banded(copier, picks, nest, source.surfaces, target.surfaces)
    name = "a matrix that selects lanes" + ", staged" * any(staged)
    return followed_by(*source.staging, matrix, *target.staging, name=name)


class _Side(NamedTuple):
    """The input (side 0) or the output (side 1) of the selecting convolution."""

    ref: Ref
    surfaces: MapLoop
    steps: Sequence[int]  # the stride of each loop over the pixels
    staging: list[Route]  # any copies between the staging buffer and the block


def _through_buffer(
    copier: AtomCopier, block: LaneBlock, side: int, loops: Sequence[Loop], copies: list[Loop]
) -> _Side:
    """Give one side a dense staging buffer, which has an even number of surfaces."""
    outside = [*block.map_loops, *(MapLoop(loop.size, loop.steps[side]) for loop in loops)]
    dense = row_major_steps([map_loop.size for map_loop in outside])
    pixels, even = math.prod(loop.size for loop in loops), round_up(block.atoms, 2)
    stage = Ref(Buffer(f"{copier.name} staged", even * pixels * ATOM))
    pairs = zip(outside, dense, strict=True)
    if side:
        out = [Loop(size, (staged, step)) for (size, step), staged in pairs]
        routes = [copier.copy(Nest.of((stage, block.ref), out + copies))]
    else:
        into = [Loop(size, (step, staged)) for (size, step), staged in pairs]
        routes = [copier.copy(Nest.of((block.ref, stage), into))]
        if even > block.atoms:
            routes += [copier.fill(stage.plus(block.atoms * pixels * ATOM), [MapLoop(pixels, 1)])]
    return _Side(stage, MapLoop(even, pixels), dense[len(block.map_loops) :], [alongside(routes)])


def _banded(
    copier: AtomCopier, picks: Array, pixels: Nest, source: MapLoop, target: MapLoop
) -> Route:
    """Return the selecting convolutions, one for each group of output channels.

    Each reads only the range of channels that it picks from, so a shift costs linear and not
    quadratic time.
    """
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
        routes.append(copier.convolved(pixels._replace(refs=refs), read, written, filter=matrix))
    return alongside(routes)


def _channels_read(picks: Array, alignment: int) -> range:
    real = picks[picks != PADDING]
    low, high = (int(real.min()), int(real.max())) if real.size else (0, 0)
    return range(low // alignment * alignment, round_up(high + 1, alignment))


def _selecting(picks: Array, channels: range, dtype: DType) -> Array:
    return dtype.narrow(picks[:, None] == np.array(channels))
