"""Index maps, which say which source element each element of a moved tensor comes from.

Elements are numbered in row-major order. A map is a nest of loops, each with a size and a step (a
stride) through the source, plus a starting offset. For x of shape [2, 3]:

| Move | Loops, as (size, step) | Offset |
|---|---|---|
| any reshape | (6, 1) | 0 |
| `x.T` | (3, 1), (2, 3) | 0 |
| `x[:, 1:]` | (2, 3), (2, 1) | 1 |
| `x.repeat(2, axis=1)` | (6, 1), (2, 0) | 0 |

A map holds no shapes, so equivalent moves compare equal however they were written, and composing a
chain of moves takes a time that does not depend on the tensors' sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from irc.tensor import Array, Shape


class MapLoop(NamedTuple):
    """A loop over `size` source elements that are `step` apart. A step of 0 repeats one element."""

    size: int
    step: int


MapLoops = tuple[MapLoop, ...]  # The outermost loop comes first.


class AxisLoop(NamedTuple):
    """A loop of `size` iterations that moves `step` along one `axis` of the source.

    If `axis` is None, the loop repeats an element.
    """

    size: int
    axis: int | None
    step: int


# `on_axes` gives each axis its own field of this many bits in a step, so that steps along different
# axes cannot be confused.
_BITS_PER_AXIS = 64


def row_major_steps(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def coalesced(loops: Iterable[tuple[int, int]]) -> MapLoops:
    """Merge adjacent loops that are contiguous, and drop those of size 1.

    For example, (2, 3), (3, 1) becomes (6, 1).
    """
    result: list[MapLoop] = []
    for size, step in loops:
        if size > 1:
            continues = bool(result) and result[-1].step == size * step
            result.append(MapLoop(result.pop().size * size if continues else size, step))
    return tuple(result)


@dataclass(frozen=True)
class IndexMap:
    loops: MapLoops
    offset: int = 0

    @staticmethod
    def of(loops: Iterable[tuple[int, int]], offset: int = 0) -> IndexMap:
        return IndexMap(coalesced(loops), offset)

    @staticmethod
    def identity(size: int) -> IndexMap:
        return IndexMap.of([(size, 1)])

    @staticmethod
    def transposing(shape: Shape, perm: Iterable[int]) -> IndexMap:
        steps = row_major_steps(shape)
        return IndexMap.of((shape[axis], steps[axis]) for axis in perm)

    @staticmethod
    def slicing(shape: Shape, taken: Sequence[range]) -> IndexMap:
        axes = list(zip(taken, row_major_steps(shape), strict=True))
        offset = sum(places.start * step for places, step in axes)
        return IndexMap.of(((len(places), places.step * step) for places, step in axes), offset)

    @staticmethod
    def along(shape: Shape, axis: int, walk: IndexMap) -> IndexMap:
        """Return the map that reads the indices `walk` of one axis, and all of the other axes."""
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        loops = ((size, step * inner) for size, step in walk.loops)
        return IndexMap.of([(outer, shape[axis] * inner), *loops, (inner, 1)], walk.offset * inner)

    @staticmethod
    def broadcasting(shape: Shape, result: Shape) -> IndexMap:
        steps = [step * (dim > 1) for dim, step in zip(shape, row_major_steps(shape), strict=True)]
        return IndexMap.of(zip(result, [0] * (len(result) - len(shape)) + steps, strict=True))

    @staticmethod
    def fitting(indices: Array) -> IndexMap | None:
        """Return the map that reads exactly `indices`, or None if they follow no loop nest.

        For example, 4, 4, 6, 6 gives the loops (2, 2), (2, 0) at offset 4.
        """
        places: Array = indices.ravel()
        loops = []
        while len(places) > 1:
            gaps = np.diff(places)
            run = int(np.argmax(gaps != gaps[0])) + 1 if (gaps != gaps[0]).any() else len(places)
            loops.append((math.gcd(run, len(places)), int(gaps[0])))
            if loops[-1][0] == 1:
                return None
            places = places[:: loops[-1][0]]
        found = IndexMap.of(reversed(loops), int(places[0]))
        return found if np.array_equal(found.indices(), indices.ravel()) else None

    @property
    def size(self) -> int:
        return math.prod(loop.size for loop in self.loops)

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest source index that the map reads."""
        spans = [(size - 1) * step for size, step in self.loops]
        return (
            self.offset + sum(span for span in spans if span < 0),
            self.offset + sum(span for span in spans if span > 0),
        )

    def indices(self) -> Array:
        found: Array = np.array([self.offset], np.int64)
        for size, step in self.loops:
            found = np.add.outer(found, np.arange(size) * step).ravel()
        return found

    def at(self, numbers: Array) -> Array:
        """Return the source index of each of the flat result indices `numbers`."""
        places = row_major_steps([loop.size for loop in self.loops])
        walked = (
            numbers // p % size * step for p, (size, step) in zip(places, self.loops, strict=True)
        )
        return sum(walked, np.full_like(numbers, self.offset))

    def view(self, source: Array, writeable: bool = False) -> Array:
        """Return a strided numpy view of `source`, with one axis for each loop."""
        size = source.itemsize
        sizes, strides = [n for n, _ in self.loops], [step * size for _, step in self.loops]
        view: Array = np.ndarray(sizes, source.dtype, source.ravel(), self.offset * size, strides)
        view.flags.writeable = writeable
        return view

    def by_axis(self, shape: Sequence[int]) -> list[MapLoops] | None:
        """Distribute the loops over the axes of a result of `shape`, splitting loops as needed.

        For the shape [2, 3], the loop (6, 1) splits into (2, 3) and (3, 1). The loops (3, 1), (2,
        3) cannot be split that way, and give None. So does a shape with more elements.
        """
        if math.prod(shape) > self.size:
            return None
        left, axes = list(reversed(self.loops)), []
        for dim in shape:
            loops = []
            while dim > 1:
                loop = left.pop()
                if dim % loop.size:
                    rest, remainder = divmod(loop.size, dim)
                    if remainder:
                        return None
                    left.append(MapLoop(rest, loop.step))
                    loop = MapLoop(dim, loop.step * rest)
                loops.append(loop)
                dim //= loop.size
            axes.append(tuple(loops))
        return axes

    def on_axes(self, shape: Shape, source: Shape) -> list[list[AxisLoop]] | None:
        """Return the loops of each result axis, expressed as steps along the axes of `source`.

        Returns None if some loop would move along more than one source axis.
        """
        units = [1 << _BITS_PER_AXIS * axis for axis in range(len(source))]
        marked = self.through(IndexMap.of(zip(source, units, strict=True)))
        if (axes := marked.by_axis(shape) if marked else None) is None:
            return None
        found: list[list[AxisLoop]] = []
        for loops in axes:
            found.append([])
            for size, step in loops:
                axis = (abs(2 * step).bit_length() - 1) // _BITS_PER_AXIS if step else None
                step, stray = divmod(step, units[axis or 0])
                if stray:
                    return None
                found[-1].append(AxisLoop(size, axis, step))
        return found

    def inverse(self, source_size: int) -> IndexMap | None:
        """Return the inverse map, or None unless this map is a permutation with positive steps."""
        places = row_major_steps([loop.size for loop in self.loops])
        order = sorted(zip(self.loops, places, strict=True), key=lambda pair: -pair[0].step)
        if IndexMap.of((loop for loop, _ in order), self.offset) != self.identity(source_size):
            return None
        return IndexMap.of((loop.size, place) for loop, place in order)

    @lru_cache(maxsize=4096)  # noqa: B019
    def through(self, inner: IndexMap) -> IndexMap | None:
        """Compose two moves: return one map for `inner` followed by this map, or None if none
        exists.

        Each of this map's loops is split until stepping it never carries from one of `inner`'s
        loops into the next. For example, (6, 1) through (3, 1), (2, 3) is split into (3, 2), (2,
        1), and composes to (3, 1), (2, 3).
        """
        loops = [part for loop in self.loops for part in inner._cut(loop)]
        start = inner._counts(self.offset)
        lowest, highest, composed = list(start), list(start), []
        for size, step in loops:
            after = inner._counts(self.offset + step)
            moves = [count - first for count, first in zip(after, start, strict=True)]
            for place, move in enumerate(moves):
                (highest if move > 0 else lowest)[place] += (size - 1) * move
            composed.append((size, inner._element(moves)))
        carries = (high >= loop.size for high, loop in zip(highest, inner.loops, strict=True))
        if min(lowest, default=0) < 0 or any(carries):
            return None
        return IndexMap.of(composed, inner.offset + inner._element(start))

    def _cut(self, loop: MapLoop) -> list[MapLoop]:
        """Split `loop`, which iterates over this map's result, at the boundaries of this map's
        loops.
        """
        parts, (size, step) = [], loop
        for place in reversed(row_major_steps([own.size for own in self.loops])):
            # After this many iterations, the distance covered is a multiple of `place`.
            turn = place // math.gcd(place, step)
            if 1 < turn < size and size % turn == 0:
                parts.append(MapLoop(turn, step))
                size, step = size // turn, step * turn
        return [MapLoop(size, step), *reversed(parts)]

    def _counts(self, number: int) -> list[int]:
        """Convert a flat index into the result to the counter of each loop."""
        places = row_major_steps([loop.size for loop in self.loops])
        return [number // p % loop.size for p, loop in zip(places, self.loops, strict=True)]

    def _element(self, counts: Sequence[int]) -> int:
        return sum(count * loop.step for count, loop in zip(counts, self.loops, strict=True))
