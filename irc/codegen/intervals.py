"""Sets of addresses, kept as disjoint ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from irc.program.steps import Address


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
