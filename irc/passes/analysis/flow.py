"""Follows values through a graph, for as long as the nodes on the way meet a condition.

In `y = Conv(Relu(Reshape(x)))`, and through moves, the values downstream of x are x and the
Reshape, and x's one reader is the Relu.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from irc.ir.graph import AnyNode, Graph

Condition: TypeAlias = Callable[[AnyNode], object]


def reachable(starts: Iterable[str], following: Callable[[str], Iterable[str]]) -> dict[str, None]:
    """Return `starts` and all that `following` leads to, as an ordered set, nearest first."""
    found = dict.fromkeys(starts)
    waiting = list(found)
    for name in waiting:
        new = dict.fromkeys(other for other in following(name) if other not in found)
        found |= new
        waiting += new
    return found


def downstream(graph: Graph, starts: Iterable[str], through: Condition) -> dict[str, None]:
    """Return `starts`, their users that meet the condition, such users of those, and so on."""
    return reachable(starts, lambda name: (x.name for x in graph.users(name) if through(x)))


def upstream(graph: Graph, starts: Iterable[str], through: Condition) -> list[AnyNode]:
    """Return `starts`, the operands of those that meet the condition, and so on."""
    names = reachable(starts, lambda name: graph[name].operands if through(graph[name]) else ())
    return [graph[name] for name in names]


def readers(graph: Graph, name: str, through: Condition) -> list[AnyNode]:
    """Return the nodes at which the values `downstream` of `name` end."""
    return [x for y in downstream(graph, [name], through) for x in graph.users(y) if not through(x)]
