"""Lays out an acyclic graph in columns and horizontal lanes, like a drawing of git history.

A node is placed in the column after its last operand. A value that is read beyond the next column
gets a lane of its own, so that no edge passes behind a node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heapify, heappop


@dataclass
class Column:
    nodes: dict[int, int] = field(default_factory=dict)  # The lane of each node in this column.
    # The lane of each value that crosses this column on its way to a later one.
    wires: dict[int, int] = field(default_factory=dict)
    # Each edge, as a lane of the previous column and a lane of this one.
    edges: list[tuple[int, int]] = field(default_factory=list)

    @property
    def lanes(self) -> dict[int, int]:
        return self.nodes | self.wires


def lay_out(operands: Sequence[Sequence[int]]) -> list[Column]:
    """Assign each node a column and a lane. Node `i` reads the earlier nodes `operands[i]`."""
    ranks = _ranks(operands)
    last_use = list(ranks)
    members: list[list[int]] = [[] for _ in range(max(ranks, default=-1) + 1)]
    for node, rank in enumerate(ranks):
        members[rank].append(node)
        for operand in operands[node]:
            last_use[operand] = max(last_use[operand], rank)

    columns = [Column()]
    for rank, nodes in enumerate(members):
        last, before = columns[-1], columns[-1].lanes
        wires = {value: lane for value, lane in last.wires.items() if last_use[value] > rank}
        departing = [value for value in last.nodes if last_use[value] > rank]
        free = list(set(range(len(wires) + len(departing) + len(nodes))) - set(wires.values()))
        heapify(free)
        nodes.sort(key=lambda node: min((before[o] for o in operands[node]), default=len(before)))
        placed = {node: heappop(free) for node in nodes}
        wires |= {value: heappop(free) for value in departing}
        edges = [(before[operand], placed[node]) for node in nodes for operand in operands[node]]
        edges += [(before[value], lane) for value, lane in wires.items()]
        columns.append(Column(placed, wires, edges))
    return columns[1:]


def _ranks(operands: Sequence[Sequence[int]]) -> list[int]:
    """Return each node's column: as early as possible, but an input just before its first use."""
    ranks: list[int] = []
    first_use: dict[int, int] = {}
    for reads in operands:
        ranks.append(max((ranks[operand] + 1 for operand in reads), default=0))
        for operand in reads:
            first_use[operand] = min(first_use.get(operand, ranks[-1]), ranks[-1])
    return [rank or first_use.get(node, 1) - 1 for node, rank in enumerate(ranks)]
