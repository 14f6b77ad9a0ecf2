"""The nodes that only convert a graph's inputs and outputs, which packing and unpacking do."""

from irc.ir.graph import AnyNode, Graph
from irc.ops import BroadcastTo, npu
from irc.ops.sources import Data
from irc.ops.traits import Conversion, Move, is_move


def converts(graph: Graph, node: AnyNode) -> bool:
    """Whether the node changes only the dtype or the places of elements, in a way known now."""
    if not isinstance(node.op, Move):
        return isinstance(node.op, Conversion)
    indices = node.operands[len(node.op.moved_inputs(len(node.operands))) :]
    return is_move(node.op) and all(map(graph.is_constant, indices))


def sources(graph: Graph, x: AnyNode) -> list[AnyNode]:
    """x, and each value in turn of which the one before is only a conversion."""
    chain = [x]
    while len(chain[-1].operands) == 1 and converts(graph, chain[-1]):
        chain.append(graph[chain[-1].operands[0]])
    return chain


def _grows(graph: Graph, node: AnyNode) -> bool:
    """Copies are better made behind a transfer than sent through it."""
    given = sum(graph[name].type.size for name in node.operands)
    return node.type.size > given and not isinstance(node.op, npu.Unfold | BroadcastTo)


def input_edge(graph: Graph) -> set[str]:
    """The graph's inputs, and what packing makes of them."""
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
    """The conversions of one value each that lead only to outputs."""
    edge: set[str] = set()
    for node in reversed(list(graph)):
        lone = len(node.operands) == 1 and converts(graph, node) and not _grows(graph, node)
        if lone and all(user.name in edge for user in graph.users(node.name)):
            edge.add(node.name)
    return edge
