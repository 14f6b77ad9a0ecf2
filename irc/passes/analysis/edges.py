"""Finds a graph's edges: the casts and moves that the host does as it packs and unpacks data."""

from irc.ir.graph import AnyNode, Graph
from irc.ops import BroadcastTo, npu
from irc.ops.sources import Data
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


def _grows(graph: Graph, node: AnyNode) -> bool:
    """Whether the node makes its data larger, so it is cheaper to run after the transfer."""
    given = sum(graph[name].type.size for name in node.operands)
    return node.type.size > given and not isinstance(node.op, npu.Unfold | BroadcastTo)


def input_edge(graph: Graph) -> set[str]:
    """Return the graph's inputs, and the casts and moves of them that packing can perform."""
    edge: set[str] = set()
    for node in graph:
        if isinstance(node.op, Data) or (
            not graph.is_constant(node.name)
            and all(name in edge or graph.is_constant(name) for name in node.operands)
            and converts(graph, node)
            and not _grows(graph, node)
        ):
            edge.add(node.name)
    return edge


def output_edge(graph: Graph) -> set[str]:
    """Return the single-operand casts and moves that lead only to outputs. Unpacking does them."""
    edge: set[str] = set()
    for node in reversed(list(graph)):
        lone = len(node.operands) == 1 and converts(graph, node) and not _grows(graph, node)
        if lone and all(user.name in edge for user in graph.users(node.name)):
            edge.add(node.name)
    return edge
