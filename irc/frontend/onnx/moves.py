"""Translates constants, shape arithmetic, and the operators that rearrange or pad elements."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.frontend.onnx.sizes import Border, Sizes
from irc.frontend.onnx.tensors import dtype_of
from irc.ops.common_constraints import bad_axes
from irc.ops.deferred import Regrouping
from irc.ops.shapes import agree, dim_at
from irc.tensor import INT64_MAX, DType

_TO_THE_END = (np.iinfo(np.int32).max, INT64_MAX)
_LISTED_CONSTANTS = {
    "value_float": DType.FLOAT32,
    "value_floats": DType.FLOAT32,
    "value_int": DType.INT64,
    "value_ints": DType.INT64,
}


@maps("Constant")
def constant(call: Call) -> Value:
    if isinstance(tensor := call.attribute("value"), TensorProto):
        dtype_of(tensor.data_type, "its value")
        array = call.scope.array(tensor)
        return call.add(ops.Const.of(array, call.format(array.ndim)))
    for name, dtype in _LISTED_CONSTANTS.items():
        if (values := call.attribute(name)) is not None:
            return call.const(values, dtype)
    raise unsupported("sparse or string constants")


@maps("ConstantOfShape")
def constant_of_shape(call: Call) -> Value:
    tensor = call.attribute("value")
    dtype_of(tensor.data_type if tensor else TensorProto.FLOAT, "its value")
    fill = call.scope.array(tensor) if tensor else np.zeros(1, np.float32)
    number = call.add(ops.Reshape(shape=()), call.add(ops.Const.of(fill)))
    return call.add(ops.DynamicBroadcastTo(), number, call.shape_input(0))


@maps("Range", ignoring=["stash_type"])
def range_(call: Call) -> Value:
    return call.add(ops.Range(), *map(call.shape_input, range(3)))


@maps("Shape")
def shape(call: Call) -> Value:
    dims = call.add(ops.Shape(), call[0])
    start, end = call.attribute("start", 0), call.attribute("end", INT64_MAX)
    whole = (start, end) == (0, INT64_MAX)
    return dims if whole else call.add(ops.Slice(starts=(start,), ends=(end,)), dims)


@maps("Size")
def size(call: Call) -> Value:
    return call.add(ops.ReduceProd(), call.add(ops.Shape(), call[0]))


@maps("Reshape")
def reshape(call: Call) -> Value:
    dims = call.shape_input(1)
    op = call.operator(ops.DynamicReshape, format=call.format(dims.type.size))
    return call.add(op, call[0], dims)


@maps("Squeeze", "Unsqueeze")
def squeeze(call: Call) -> Value:
    axes, x = call.ints(1), call[0]
    adding = call.op_type == "Unsqueeze"
    op: Regrouping = ops.Unsqueeze(axes=axes or ()) if adding else ops.Squeeze(axes=axes or None)
    return call.add(replace(op, format=call.format(op.result_type([x.type]).rank)), x)


@maps("Transpose")
def transpose(call: Call) -> Value:
    perm = call.attribute("perm") or tuple(reversed(range(call.rank(call[0]))))
    return call.add(ops.Transpose(perm=perm, format=call.format(len(perm))), call[0])


@maps("Expand", "Tile")
def expand(call: Call) -> Value:
    op = ops.DynamicTile() if call.op_type == "Tile" else ops.DynamicBroadcastTo()
    return call.add(op, call[0], call.shape_input(1))


@maps("Gather")
def gather(call: Call) -> Value:
    op, (x, indices) = call.operator(ops.Gather), call.inputs
    if isinstance(x.op, ops.Shape) and x.type.is_static and call.is_constant(indices):
        # The requested dims may be known even though others are symbolic. If so, they are
        # constants.
        graph = call.scope.graph
        dims = ops.Const.of(np.array(graph[x.operands[0]].type.shape, np.int64)).evaluate([])
        picked = op.evaluate([dims, graph.constant(indices.name)]).array
        if (picked >= 0).all():
            return call.const(picked)
    return call.add(op, x, indices)


@maps("Slice")
def slice_(call: Call) -> Value:
    x, axes, steps = call[0], call.ints(3), call.ints(4)
    starts, ends = (Sizes.held_by(call, call.shape_input(position)) for position in (1, 2))
    backward = [step < 0 for step in steps or ()]
    if (first := starts.known) is not None and (last := ends.known) is not None:
        plain = ops.Slice(starts=first, ends=last, axes=axes, steps=steps)
        if not any(backward) or plain.violations([x.type]):
            return call.add(plain, x)
    # With a negative step, onnxruntime clamps the bounds differently from Python.
    if any(backward):
        axes = axes or tuple(range(len(backward)))
        starts = starts.at_least(-Sizes.of(call, x, axes))
        for end in _TO_THE_END:
            ends = ends.replacing(end, np.where(backward, -INT64_MAX, end))
    return call.add(ops.DynamicSlice(axes=axes, steps=steps), x, starts.followed_by(ends).value)


# `num_outputs` is redundant: it equals the number of the node's outputs.
@maps("Split", ignoring=["num_outputs"])
def split(call: Call) -> Iterator[Value]:
    x, axis, count = call[0], call.attribute("axis"), len(call.node.output)
    if call.optional(1) is None:
        for index in range(count):
            yield call.add(ops.Chunk(axis=axis, index=index, count=count), x)
    elif call.is_constant(call.shape_input(1)):
        sizes = call.ints(1) or ()
        ops.Chunk(axis=axis, index=0, count=count).result_type([x.type])
        if len(sizes) != count or min(sizes) < 0 or not agree(sum(sizes), dim_at(x.type, axis)):
            raise error("onnx-invalid", f"it cuts {x.type} into {list(sizes)} along axis {axis}")
        for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            yield call.add(ops.Slice(starts=(start,), ends=(end,), axes=(axis,)), x)
    else:
        end_so_far = call.const([0])
        for index in range(count):
            length = call.add(ops.Slice(starts=(index,), ends=(index + 1,)), call[1])
            bounds = end_so_far, (end_so_far := call.add(ops.Add(), end_so_far, length))
            yield call.add(ops.DynamicSlice(axes=(axis,)), x, call.add(ops.Concat(axis=0), *bounds))


@maps("Pad")
def pad(call: Call) -> Value:
    x, given = call[0], call.shape_input(1)
    axes = call.ints(3) or tuple(range(call.rank(x)))
    if bad_axes(axes, x.type) or given.type.shape not in ((2 * len(axes),), (-1,)):
        raise error("onnx-invalid", f"its pads are {given.type}, for axes {list(axes)} of {x.type}")
    pads, places = Sizes.held_by(call, given), np.arange(len(axes))
    border = Border(axes, pads.picked(places), pads.picked(places + len(axes)))
    mode, value = call.attribute("mode"), call.number(2) or 0.0
    # A constant border is added first, since a crop may cut into it. Other modes crop first, since
    # they copy from what remains.
    if mode == "constant":
        return border.crop(border.extend(x, mode, value))
    return border.extend(border.crop(x), mode, value)
