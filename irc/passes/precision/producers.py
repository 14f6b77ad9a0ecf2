"""Classifies values by their producers, which decides whether float32 would gain anything."""

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.ops.shapes import channel_axis
from irc.ops.traits import Product
from irc.tensor import DType

_FEW_TERMS = 4  # A product this short is arithmetic, like positions times frequencies.
AFFINE = (ops.BatchNorm, ops.Add, ops.Sub, ops.Mul, ops.Div)


def terms_of(graph: Graph, product: AnyNode) -> int:
    """About how many terms each sum of a convolution or a matrix product has."""
    x, weights = (graph[name].type for name in product.operands[:2])
    if isinstance(product.op, ops.MatMul):
        return product.op.matrix_shapes(x, weights)[0][-1]
    return weights.size // max(product.type.shape[channel_axis(product.type)], 1)


def is_layer(graph: Graph, node: AnyNode) -> bool:
    """Whether the node is a product that belongs on the NPU, which multiplies with 11 bits."""
    if not isinstance(node.op, Product):
        return False
    return not isinstance(node.op, ops.MatMul) or terms_of(graph, node) > _FEW_TERMS


def unrounded(graph: Graph) -> set[str]:
    """Return the values that no layer has rounded.

    They are the inputs, constants and integers, and all that is computed from those without a
    layer.
    """
    found: set[str] = set()
    for node in graph:
        is_fresh = graph.is_constant(node.name) or not node.type.dtype.is_float
        if is_fresh or (found.issuperset(node.operands) and not is_layer(graph, node)):
            found.add(node.name)
    return found


def can_be_promoted(graph: Graph, node: AnyNode) -> bool:
    """Whether the node computes on values that are declared as float32.

    A node between a Dequantize and a Quantize does not, as it will compute on the integers.
    """
    if not node.operands or graph.is_constant(node.name):
        return False
    if isinstance(graph[node.operands[0]].op, ops.Dequantize):
        users = graph.users(node.name)
        if users and all(isinstance(user.op, ops.Quantize) for user in users):
            return False
    return any(graph[name].type.dtype is DType.FLOAT32 for name in (node.name, *node.operands))


def constant_operand(graph: Graph, node: AnyNode) -> str | None:
    return next(filter(graph.is_constant, node.operands), None)


def variable_operand(graph: Graph, node: AnyNode) -> str | None:
    """The operand that is not a constant, if the node has exactly one."""
    names = [name for name in node.operands if not graph.is_constant(name)]
    return names[0] if len(names) == 1 else None


def pole_operand(node: AnyNode) -> str | None:
    """Return the operand near whose zero the node's result or slope may be unbounded, if any."""
    if isinstance(node.op, ops.Div):
        return node.operands[1]
    has_pole = isinstance(node.op, ops.Reciprocal | ops.Rsqrt | ops.Sqrt | ops.Log | ops.Pow)
    return node.operands[0] if has_pole else None


def folded_into_layers(graph: Graph) -> set[str]:
    """Return the nodes that only scale or shift a layer's result, and fold into its weights."""
    found: set[str] = set()
    for node in graph:
        if isinstance(node.op, AFFINE) and (name := variable_operand(graph, node)):
            op = graph[name].op
            has_epilogue = isinstance(op, npu.Epilogue) and bool(op.then)
            follows = name in found or (isinstance(op, Product) and not has_epilogue)
            is_alike = bool(node.facts.float32) == bool(graph[name].facts.float32)
            if follows and is_alike and graph.use_count(name) == 1:
                found.add(node.name)
    return found
