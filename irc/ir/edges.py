"""The nodes that only convert the layout of a graph's inputs and outputs."""

from irc import ops
from irc.ir.graph import Graph
from irc.ops import npu
from irc.ops.sources import Data

CONVERSIONS = (
    *(ops.Identity, ops.Reshape, ops.Transpose),
    *(ops.Cast, ops.Quantize, ops.Dequantize, npu.Recentre),
)
# Packing an input can also select and gather, as in a space-to-depth spelled with slices.
PACKING = (
    Data,
    *CONVERSIONS,
    ops.Slice,
    ops.Concat,
    ops.SpaceToDepth,
    ops.BroadcastTo,
    npu.Unfold,
    npu.Normalize,
)


def input_edge(graph: Graph) -> set[str]:
    """The graph's inputs, and what packing can make of them."""
    edge: set[str] = set()
    for node in graph:
        packable = all(name in edge or graph.is_constant(name) for name in node.operands)
        if packable and isinstance(node.op, PACKING) and not graph.is_constant(node.name):
            edge.add(node.name)
    return edge


def output_edge(graph: Graph) -> set[str]:
    """The conversions that lead only to outputs."""
    edge: set[str] = set()
    for node in reversed(list(graph)):
        users = graph.users(node.name)
        if isinstance(node.op, CONVERSIONS) and all(user.name in edge for user in users):
            edge.add(node.name)
    return edge
