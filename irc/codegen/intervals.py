"""Sets of addresses, kept as disjoint runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from irc.program.steps import Address
from irc.tensor import Array

_REGION_BYTES = 1 << 48


class RunSet(NamedTuple):
    """A set of address ranges in sorted numpy arrays, which scales to millions of ranges.

    The top bits of each address hold its region.
    """

    starts: Array
    ends: Array

    @staticmethod
    def of(runs: Iterable[tuple[Address, Array | list[int], int]]) -> RunSet:
        """Build the set from triples of an address, the runs' offsets from it, and their size."""
        starts: list[Array] = [np.zeros(0, np.int64)]
        sizes = [0]
        for (region, first), offsets, size in runs:
            starts.append(np.add(offsets, region * _REGION_BYTES + first))
            sizes.append(size)
        every = np.concatenate(starts)
        return _merged(every, every + np.repeat(sizes, list(map(len, starts))))

    @property
    def nbytes(self) -> int:
        return int((self.ends - self.starts).sum())

    def runs(self) -> list[tuple[Address, int]]:
        """Return the start and the size of each run, in order."""
        pairs = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [(Address(*divmod(start, _REGION_BYTES)), end - start) for start, end in pairs]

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
