"""Finds the cheapest way to divide a graph's nodes between two sides, as a minimum cut."""

from collections.abc import Hashable, Iterable
from typing import Any

import networkx as nx

FIRST, SECOND = ("side", 1), ("side", 2)  # the terminals, which stand for nodes of a fixed side
_INFINITE_US = 1e12


class Cut:
    """Assigns nodes to two sides so that the total time is least.

    Each node has a time on each side, and a value that is used on both sides costs one crossing.
    Suppose that a takes (1, 5), b takes (3, 2), and a's value takes 4 to cross to b. Then both go
    to the first side, for a total of 1 + 3. If the crossing takes 0.5, b goes to the second side.
    """

    def __init__(self) -> None:
        self._network: nx.DiGraph[Any] = nx.DiGraph()
        self._network.add_nodes_from((FIRST, SECOND))

    def add_node(self, name: str, first_us: float, second_us: float) -> None:
        self._link(name, SECOND, first_us)
        self._link(FIRST, name, second_us)

    def add_value(self, name: str, touched_by: Iterable[Hashable], crossing_us: float) -> None:
        """Count `crossing_us` once, unless all the nodes in `touched_by` share a side."""
        members = set(touched_by)
        if len(members) > 1:
            self._link(("before", name), ("after", name), crossing_us)
            self._network.add_edges_from((member, ("before", name)) for member in members)
            self._network.add_edges_from((("after", name), member) for member in members)

    def first_side(self) -> set[Hashable]:
        """Solve the cut, and return the nodes on the first side. Ties go to the first side."""
        _, (chosen, _) = nx.minimum_cut(self._network, FIRST, SECOND)
        return set(chosen)

    def _link(self, start: Hashable, end: Hashable, microseconds: float) -> None:
        self._network.add_edge(start, end, capacity=round(min(microseconds, _INFINITE_US) * 1000))
