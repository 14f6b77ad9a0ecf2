"""Recognizes PyTorch's export of `x[mask] = value`, which uses the dynamically sized NonZero.

    ScatterND(x, Transpose(NonZero(mask)), Reshape(Expand(value)))

This pattern is replaced by one MaskedFill node before translation, and becomes a Select.
"""

import math
from collections.abc import Iterator

from onnx import GraphProto, NodeProto, helper
from onnx.defs import OpSchema

from irc import ops
from irc.frontend.onnx.call import Call, Value, maps
from irc.tensor import DType


def with_masked_fills(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the graph's nodes, replacing each ScatterND of that pattern by a MaskedFill."""
    producers = {name: node for node in graph.node for name in node.output}
    numbers = {tensor.name for tensor in graph.initializer if math.prod(tensor.dims) == 1}

    def source(name: str, op_type: str) -> str:
        node = producers.get(name)
        return node.input[0] if node and node.op_type == op_type and node.input else ""

    for node in graph.node:
        if node.op_type == "ScatterND" and len(node.input) == 3:
            x, indices, updates = node.input
            mask = source(source(indices, "Transpose"), "NonZero")
            value = source(source(updates, "Reshape") or updates, "Expand")
            replaces = all(attribute.s == b"none" for attribute in node.attribute)
            if mask and value in numbers and replaces and _is_swap(producers[indices]):
                node = helper.make_node("MaskedFill", [x, mask, value], node.output, node.name)
                node.domain = "irc"
        yield node


def _is_swap(transpose: NodeProto) -> bool:
    return all(attribute.ints == [1, 0] for attribute in transpose.attribute)


@maps("irc.MaskedFill", schema=OpSchema("MaskedFill", "irc", 1))
def masked_fill(call: Call) -> Value:
    """Translate `x[mask] = value`, where the mask covers the leading axes of x."""
    x, mask, value = call.inputs
    if later := tuple(range(call.rank(mask), call.rank(x))):
        mask = call.add(ops.Unsqueeze(axes=later), mask)
    return call.broadcasting(ops.Select(), call.cast(mask, DType.BOOL), call.reshape(value, ()), x)
