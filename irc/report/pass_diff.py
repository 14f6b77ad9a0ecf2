"""Computes a line diff of a graph's text before and after a pass."""

from collections import defaultdict
from typing import Any, NamedTuple

from irc.ir.graph import Graph, Node
from irc.ir.printer import format_constant, format_facts, format_name, format_node
from irc.ops.sources import Const, Data, Seeded

_LISTED_ELEMENTS = 8


class Hunk(NamedTuple):
    """Consecutive statements that a pass removed, and those that it added in their place."""

    removed: list[str]
    added: list[str]


def graph_diff(before: Graph, after: Graph) -> list[Hunk]:
    """Return the hunks that turn `before` into `after`, with weights elided as `...`.

    Nodes are matched by name, so the diff takes linear time.
    """
    if after is before:
        return []
    kept = {node.name for node in after if node.name in before and before[node.name] == node}
    kept = {name for name in kept if _comment(before, name) == _comment(after, name)}
    removed, added = _runs(before, kept), _runs(after, kept)
    anchors = [None, *(node.name for node in after if node.name in kept)]
    hunks = [Hunk(removed[anchor], added[anchor]) for anchor in anchors]
    if before.output_names != after.output_names:
        hunks.append(Hunk([_return(before)], [_return(after)]))
    return [hunk for hunk in hunks if hunk.removed or hunk.added]


def brief_constant(const: Const) -> str:
    """Format a `Const`'s arguments for display. Long data becomes `...`, which does not parse."""
    short = isinstance(const.source, Seeded) or const.type.size <= _LISTED_ELEMENTS
    return format_constant(const) if short else "..."


def _runs(graph: Graph, kept: set[str]) -> dict[str | None, list[str]]:
    """Group the statements that are not in `kept` by the last kept node before them."""
    runs: dict[str | None, list[str]] = defaultdict(list)
    anchor = None
    for node in graph:
        if node.name in kept:
            anchor = node.name
        else:
            runs[anchor].append(_statement(node) + _comment(graph, node.name))
    return runs


def _comment(graph: Graph, name: str) -> str:
    """Return a node's facts as a dump prints them. An unbounded range, for one, prints nothing."""
    return format_facts(graph[name].facts)


def _statement(node: Node[Any]) -> str:
    if isinstance(node.op, Data):
        return f"{format_name(node.name)}: {node.type}"
    return format_node(node, brief_constant)


def _return(graph: Graph) -> str:
    return f"return {', '.join(map(format_name, graph.outputs))}"
