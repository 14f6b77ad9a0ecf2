"""Finds a graph's edges: the casts and moves that the host does as it packs and unpacks data."""

from collections.abc import Callable, Iterable
from functools import partial

from irc.ir.graph import AnyNode, Graph
from irc.ops import BroadcastTo, npu
from irc.ops.traits import Conversion, Move, is_move


def converts(graph: Graph, node: AnyNode) -> bool:
    """Whether the node is a dtype conversion, or a move whose indices are all constant."""
    if not isinstance(node.op, Move):
        return isinstance(node.op, Conversion)
    indices = node.operands[len(node.op.moved_inputs(len(node.operands))) :]
    return is_move(node.op) and all(map(graph.is_constant, indices))


def sources(graph: Graph, x: AnyNode) -> list[AnyNode]:
    """Return x, then its operand, and so on, while each is a cast or a move of the next."""
    chain = [x]
    while len(chain[-1].operands) == 1 and converts(graph, chain[-1]):
        chain.append(graph[chain[-1].operands[0]])
    return chain


def _is_packing(graph: Graph, node: AnyNode) -> bool:
    """Whether the node converts data without enlarging it, which is cheaper after the transfer."""
    grows = node.type.size > sum(graph[name].type.size for name in node.operands)
    return converts(graph, node) and (not grows or isinstance(node.op, npu.Unfold | BroadcastTo))


def downstream(graph: Graph, start: Iterable[str], joins: Callable[[AnyNode], bool]) -> set[str]:
    """Return `start`, and each node that `joins` and is computed only from those and constants."""
    found = set(start)
    for node in graph.computed_nodes():
        if all(x in found or graph.is_constant(x) for x in node.operands) and joins(node):
            found.add(node.name)
    return found


def upstream_of_outputs(graph: Graph, joins: Callable[[AnyNode], bool]) -> set[str]:
    """Return each node that `joins`, and leads only to outputs and to other such nodes."""
    found: set[str] = set()
    for node in reversed(list(graph)):
        if joins(node) and all(user.name in found for user in graph.users(node.name)):
            found.add(node.name)
    return found


def input_edge(graph: Graph) -> set[str]:
    """Return the graph's inputs, and the casts and moves of them that packing can perform."""
    return downstream(graph, graph.inputs, partial(_is_packing, graph))


def output_edge(graph: Graph) -> set[str]:
    """Return the single-operand casts and moves that lead only to outputs. Unpacking does them."""
    return upstream_of_outputs(graph, lambda x: len(x.operands) == 1 and _is_packing(graph, x))
