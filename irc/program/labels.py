"""An interval map that labels ranges of bytes, so that a proof can track what each one holds."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator

_LONGEST_BLOCK = 512


class Labels:
    """A label for each byte, None at first, stored as the sorted edges at which it changes.

    Painting bytes 4 to 10 with "a" gives the edges -1, 4 and 10, with the labels None, "a" and
    None. A strided write can leave a million edges, and inserting into one long list would take
    quadratic time, so the edges are kept in short blocks, as in the leaves of a B-tree.
    """

    def __init__(self) -> None:
        self._firsts = [-1]  # each block's first edge
        self._blocks: list[tuple[list[int], list[Hashable]]] = [([-1], [None])]

    def paint(self, low: int, high: int, label: Hashable) -> None:
        index, last = bisect_left(self._firsts, low) - 1, bisect_right(self._firsts, high) - 1
        edges, labels = self._blocks[index]
        if index < last:  # All the blocks between these two are overwritten.
            edges += self._blocks[last][0]
            labels += self._blocks[last][1]
            del self._firsts[index + 1 : last + 1], self._blocks[index + 1 : last + 1]
        first, stop = bisect_left(edges, low), bisect_right(edges, high)
        before, after = labels[first - 1], labels[stop - 1]
        new_edges, new_labels = ([], []) if before == label else ([low], [label])
        if after != label:
            new_edges, new_labels = [*new_edges, high], [*new_labels, after]
        edges[first:stop], labels[first:stop] = new_edges, new_labels
        if len(edges) > _LONGEST_BLOCK:
            half = len(edges) // 2
            self._firsts.insert(index + 1, edges[half])
            self._blocks.insert(index + 1, (edges[half:], labels[half:]))
            del edges[half:], labels[half:]

    def stretches(self, low: int, high: int) -> Iterator[tuple[int, int, Hashable]]:
        """The start, the end and the label of each run of bytes from `low` up to `high`."""
        index = bisect_right(self._firsts, low) - 1
        while low < high:
            edges, labels = self._blocks[index]
            at = bisect_right(edges, low)
            if at < len(edges):
                end = edges[at]
            else:
                index += 1
                end = self._firsts[index] if index < len(self._firsts) else high
            yield low, min(end, high), labels[at - 1]
            low = end
