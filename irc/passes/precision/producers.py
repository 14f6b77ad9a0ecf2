"""Where values come from, which decides whether computing them in float32 gains anything."""

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops.traits import Product
from irc.passes.precision.sizes import terms_of
from irc.tensor import Array, DType

_FEW_TERMS = 4  # as in positions times frequencies, or coordinates times strides


def is_layer(graph: Graph, node: AnyNode) -> bool:
    """Whether it is a product that only the NPU is fast enough for, which keeps 11 bits at most."""
    if not isinstance(node.op, Product):
        return False
    return not isinstance(node.op, ops.MatMul) or terms_of(graph, node) > _FEW_TERMS


def unrounded(graph: Graph) -> set[str]:
    """The values that no layer has rounded: inputs, constants, integers, and what they give."""
    found: set[str] = set()
    for node in graph:
        is_fresh = graph.is_constant(node.name) or not node.type.dtype.is_float
        if is_fresh or (found.issuperset(node.operands) and not is_layer(graph, node)):
            found.add(node.name)
    return found


def computes_in_float32(graph: Graph, node: AnyNode) -> bool:
    dtypes = {graph[name].type.dtype for name in (node.name, *node.operands)}
    return DType.FLOAT32 in dtypes and bool(node.operands) and not graph.is_constant(node.name)


def constant_operand(graph: Graph, node: AnyNode) -> str | None:
    return next(filter(graph.is_constant, node.operands), None)


def constant_affine(graph: Graph, node: AnyNode) -> tuple[Array, Array] | None:
    """The factors and the offsets that a batch norm will become."""
    if not (isinstance(node.op, ops.BatchNorm) and all(map(graph.is_constant, node.operands[1:]))):
        return None
    with np.errstate(all="ignore"):
        return node.op.affine(*map(graph.constant, node.operands[1:]))


def joins_a_layer(graph: Graph, node: AnyNode) -> bool:
    """Whether it only scales or shifts a layer's sums, and so goes into that layer's weights."""
    while isinstance(node.op, ops.BatchNorm | ops.Add | ops.Sub | ops.Mul | ops.Div):
        computed = [name for name in node.operands if not graph.is_constant(name)]
        if len(computed) != 1 or graph.use_count(computed[0]) > 1:
            break
        node = graph[computed[0]]
        if isinstance(node.op, Product):
            return True
    return False
