"""Translates Trilu, EyeLike, OneHot, Hardmax and `x[mask] = value` through Boolean masks."""

import math
from collections.abc import Iterator

from onnx import GraphProto, NodeProto, helper
from onnx.defs import OpSchema

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps
from irc.frontend.onnx.sizes import Sizes
from irc.frontend.onnx.tensors import dtype_of
from irc.tensor import DType


@maps("Trilu")
def triangle(call: Call) -> Value:
    x = call[0]
    keeps = ops.GreaterEqual() if call.attribute("upper") else ops.LessEqual()
    kept = call.broadcasting(keeps, _diagonal_numbers(call, x), call.optional(1) or 0)
    return call.add(ops.Select(), kept, x, call.const(0, x.type.dtype))


@maps("EyeLike")
def eye(call: Call) -> Value:
    x, code = call[0], call.attribute("dtype")
    ones = call.broadcasting(ops.Equal(), _diagonal_numbers(call, x), call.attribute("k"))
    return call.cast(ones, dtype_of(code, "its result") if code else x.type.dtype)


def _diagonal_numbers(call: Call, x: Value) -> Value:
    """Emit the column index minus the row index, for each element of x's last two axes."""
    rows, columns = (Sizes.of(call, x, [axis]).positions() for axis in (-2, -1))
    return call.add(ops.Sub(), columns, call.add(ops.Unsqueeze(axes=(1,)), rows))


@maps("OneHot")
def one_hot(call: Call) -> Value:
    depth, indices = Sizes.held_by(call, call.shape_input(1)), call.cast(call[0], DType.INT64)
    if call[2].type.shape != (2,) or depth.value.type.shape != (1,):
        raise error("onnx-invalid", f"its depth is {call[1].type} and its values {call[2].type}")
    indices = call.add(ops.Unsqueeze(axes=(call.attribute("axis"),)), indices)
    axis = call.axis(indices, call.attribute("axis"))
    from_the_end = call.add(ops.Add(), indices, depth.value)
    indices = call.add(
        ops.Select(), call.broadcasting(ops.Less(), indices, 0), from_the_end, indices
    )
    off, on = (call.add(ops.Gather(), call[2], call.const(i)) for i in (0, 1))
    return call.add(ops.Select(), _is_at(call, indices, depth, axis), on, off)


@maps("Hardmax")
def hardmax(call: Call) -> Value:
    x, axis = call[0], call.axis(call[0], call.attribute("axis"))
    best = call.add(ops.ArgMax(axis=axis, keep_dims=True), x)
    return call.cast(_is_at(call, best, Sizes.of(call, x, [axis]), axis), x.type.dtype)


def _is_at(call: Call, indices: Value, size: Sizes, axis: int) -> Value:
    later = tuple(range(1, indices.type.rank - axis))
    return call.add(ops.Equal(), indices, call.add(ops.Unsqueeze(axes=later), size.positions()))


def with_masked_fills(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the graph's nodes, with one MaskedFill for PyTorch's export of `x[mask] = value`.

    That export is `ScatterND(x, Transpose(NonZero(mask)), Reshape(Expand(value)))`, in which the
    size of NonZero's result depends on the data.
    """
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
