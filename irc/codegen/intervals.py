"""Sets of addresses, kept as disjoint ranges."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from irc.program.steps import Address
from irc.tensor import Array

_REGION_BITS = 48


class Span(NamedTuple):
    start: Address
    size: int

    @property
    def end(self) -> Address:
        return Address(self.start.region, self.start.offset + self.size)


class AddressSet:
    def __init__(self) -> None:
        self._starts: list[Address] = []
        self._ends: list[Address] = []
        self.size = 0

    def __iter__(self) -> Iterator[Span]:
        pairs = zip(self._starts, self._ends, strict=True)
        return (Span(start, end.offset - start.offset) for start, end in pairs)

    def overlaps(self, span: Span) -> bool:
        return bisect_right(self._ends, span.start) < bisect_left(self._starts, span.end)

    def add(self, span: Span) -> None:
        met = slice(bisect_left(self._ends, span.start), bisect_right(self._starts, span.end))
        starts, ends = self._starts[met], self._ends[met]
        start, end = min([span.start, *starts]), max([span.end, *ends])
        self.size += end.offset - start.offset
        self.size -= sum(e.offset for e in ends) - sum(s.offset for s in starts)
        self._starts[met], self._ends[met] = [start], [end]


class RunSet(NamedTuple):
    """A set of address ranges in sorted numpy arrays, which scales to millions of ranges.

    The top bits of each address hold its region.
    """

    starts: Array
    ends: Array

    @staticmethod
    def of(runs: Iterable[tuple[int, Array, int]]) -> RunSet:
        """Build the set from (region, start offsets, size of each run) triples."""
        starts: list[Array] = [np.zeros(0, np.int64)]
        sizes = [0]
        for region, offsets, size in runs:
            starts.append(offsets + (region << _REGION_BITS))
            sizes.append(size)
        every = np.concatenate(starts)
        return _merged(every, every + np.repeat(sizes, list(map(len, starts))))

    def __or__(self, other: RunSet) -> RunSet:
        return _merged(*map(np.concatenate, zip(self, other, strict=True)))

    def overlaps(self, other: RunSet) -> bool:
        ended = np.searchsorted(self.ends, other.starts, "right")
        return bool((ended < np.searchsorted(self.starts, other.ends)).any())


def _merged(starts: Array, ends: Array) -> RunSet:
    """Return the union of ranges.

    With starts and ends sorted separately, there is a gap wherever a start exceeds the previous
    end.

    For example, (0, 5), (1, 3) and (7, 9) have the starts 0, 1, 7 and the ends 3, 5, 9, so there is
    a gap from 5 to 7.
    """
    starts, ends = np.sort(starts), np.sort(ends)
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return RunSet(np.concatenate([starts[:1], starts[gaps + 1]]), np.append(ends[gaps], ends[-1:]))
