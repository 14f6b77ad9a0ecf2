"""Translates gathers, scatters and TopK. Regular constant indices become slices and concats."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from irc import ops
from irc.data.limits import MAX_NESTING
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps
from irc.frontend.onnx.sizes import Sizes
from irc.ops.indexing import check_indices
from irc.ops.shapes import with_dims
from irc.tensor import Array, Format

_COMBINING = {"add": ops.Add(), "mul": ops.Mul(), "max": ops.Maximum(), "min": ops.Minimum()}


@maps("GatherND")
def gather_nd(call: Call) -> Value:
    x, indices = call.inputs
    batch_dims, coordinates = call.attribute("batch_dims"), _components(call, indices)
    if not 0 <= batch_dims < indices.type.rank:
        raise error("onnx-invalid", f"batch_dims is {batch_dims}, and the indices {indices.type}")
    batch = [_positions(call, coordinates[0], axis) for axis in range(batch_dims)]
    return _gather(call, x, batch + coordinates)


@maps("GatherElements")
def gather_elements(call: Call) -> Value:
    x, indices = call.inputs
    axis = call.axis(x, call.attribute("axis"))
    is_fixed = call.is_constant(indices) and indices.type.rank == x.type.rank
    if is_fixed and (line := _repeated_line(call, x, indices, axis)) is not None:
        return call.add(ops.Gather(axis=axis), x, call.const(line))
    return call.add(ops.Index(), x, *_along(call, x, indices, axis))


@maps("TopK", ignoring=["sorted"])  # irc's results are always sorted.
def top_k(call: Call) -> Iterator[Value]:
    x, axis = call[0], call.axis(call[0], call.attribute("axis"))
    op = call.operator(ops.ArgTopK, axis=axis, k=call.integer(1, 0))
    indices = call.add(op, x)
    yield call.add(ops.Index(), x, *_along(call, x, indices, axis))
    yield indices


@maps("ScatterND")
def scatter_nd(call: Call) -> Value:
    return _scatter(call, call[0], _components(call, call[1]), call[2])


@maps("ScatterElements")
def scatter_elements(call: Call) -> Value:
    x, indices, updates = call.inputs
    coordinates = _along(call, x, indices, call.axis(x, call.attribute("axis")))
    return _scatter(call, x, coordinates, updates)


@maps("TensorScatter")
def tensor_scatter(call: Call) -> Value:
    """Write each sample's updates consecutively along `axis`, from that sample's start index."""
    x, updates, starts = call[0], call[1], call.optional(2)
    axis, mode = call.axis(x, call.attribute("axis")), call.attribute("mode")
    if not axis or mode not in ("linear", "circular"):
        raise error("onnx-invalid", f"its axis is {axis} and its mode is {mode}")
    rows, size = _positions(call, updates, axis), Sizes.of(call, x, [axis]).value
    if starts:
        starts = call.add(ops.Unsqueeze(axes=tuple(range(1, x.type.rank))), starts)
        rows = call.add(ops.Add(), rows, starts)
    if mode == "circular":
        rows = call.add(ops.FloorMod(), rows, size)
    else:  # A negative row must not count from the end, so it is moved out of range.
        is_negative = call.broadcasting(ops.Less(), rows, 0)
        rows = call.add(ops.Select(), is_negative, call.add(ops.Sub(), rows, size), rows)
    coordinates = [rows if i == axis else _positions(call, updates, i) for i in range(axis + 1)]
    unindexed = ops.Squeeze(axes=tuple(range(axis + 1, x.type.rank)))
    return _scatter(call, x, [call.add(unindexed, index) for index in coordinates], updates)


def _components(call: Call, indices: Value) -> list[Value]:
    """Split ONNX's indices, whose last axis lists coordinates, into one tensor for each axis."""
    if not 0 < (count := call.dim(indices, -1)) <= MAX_NESTING:
        raise error("onnx-invalid", f"its indices are {indices.type}")
    return [call.add(ops.Gather(axis=-1), indices, call.const(i)) for i in range(count)]


def _positions(call: Call, x: Value, axis: int) -> Value:
    """Emit 0, 1, 2... along `axis` of x, shaped to broadcast against x."""
    others = tuple(i for i in range(call.rank(x)) if i != axis)
    return call.add(ops.Unsqueeze(axes=others), Sizes.of(call, x, [axis]).positions())


def _along(call: Call, x: Value, indices: Value, axis: int) -> list[Value]:
    """Return coordinates: `indices` on `axis`, and each element's own position on the others."""
    if call.rank(indices) != x.type.rank:
        raise error("onnx-invalid", f"its indices are {indices.type} and its data is {x.type}")
    return [indices if i == axis else _positions(call, indices, i) for i in range(x.type.rank)]


def _repeated_line(call: Call, x: Value, indices: Value, axis: int) -> Array | None:
    """Return the constant indices along `axis` as one vector, if all rows have the same ones."""
    values = call.scope.elements(indices)
    other_dims = {with_dims(value.type, [(axis, 0)]).shape for value in (x, indices)}
    if len(other_dims) > 1 or not values.size:
        return None
    lines = np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
    return lines[0] if (lines == lines[0]).all() else None


def _known_points(call: Call, x: Value, coordinates: Sequence[Value]) -> list[Array] | None:
    """Return constant coordinates as broadcast, non-negative arrays, or None if any is unknown."""
    sizes = x.type.shape[: len(coordinates)]
    if not all(map(call.is_constant, coordinates)) or not x.type.is_static:
        return None
    points = np.broadcast_arrays(*map(call.scope.elements, coordinates))
    for values, size in zip(points, sizes, strict=True):
        check_indices("it", values, size)
    return [values % size for values, size in zip(points, sizes, strict=True)]


def _gather(call: Call, x: Value, coordinates: Sequence[Value]) -> Value:
    count = len(coordinates)
    ops.Index().result_type([x.type, *(index.type for index in coordinates)])
    if count == 1:
        return call.add(ops.Gather(), x, coordinates[0])
    if (points := _known_points(call, x, coordinates)) is None:
        return call.add(ops.Index(), x, *coordinates)
    sizes, rest = x.type.shape[:count], x.type.shape[count:]
    rows = call.reshape(x, (math.prod(sizes), *rest))
    return call.add(ops.Gather(), rows, call.const(np.ravel_multi_index(points, sizes)))


def _scatter(call: Call, x: Value, coordinates: Sequence[Value], updates: Value) -> Value:
    """Emit a scatter of `updates` into x. Constant points on a grid become slices and concats."""
    reduction = call.attribute("reduction", "none")
    if reduction == "mean":  # The mean includes the existing element as well as its updates.
        adding, one = ops.IndexPut(reduction="add"), call.const(1, x.type.dtype)
        sums = call.add(adding, x, updates, *coordinates)
        counts = call.add(adding, call.filled(x, 1, x.type.dtype), one, *coordinates)
        if x.type.dtype.is_integer:  # An integer mean rounds down, while Div truncates toward zero.
            sums = call.add(ops.Sub(), sums, call.add(ops.FloorMod(), sums, counts))
        return call.add(ops.Div(), sums, counts)
    op = ops.IndexPut(reduction=None if reduction == "none" else reduction)
    op.result_type([x.type, updates.type, *(index.type for index in coordinates)])
    points = _known_points(call, x, coordinates) if updates.type.is_static else None
    if points and not points[0].size:
        return x
    if points and (grid := _grid(points)):
        lines, order = grid
        rest = x.type.shape[len(lines) :]
        rows = call.reshape(updates, (len(order), *rest))
        if (np.diff(order) < 0).any():
            rows = call.add(ops.Gather(), rows, call.const(order))
        block = call.reshape(rows, (*map(len, lines), *rest))
        return _with_block(call, call.tagged(x, Format.ND), block, lines, op.reduction)
    return call.add(op, x, updates, *coordinates)


def _grid(points: Sequence[Array]) -> tuple[list[Array], Array] | None:
    """Recognize `points` as a full grid with no repeats, or return None.

    Returns the grid's coordinates on each axis, and the order that sorts the points. For example,
    (0, 5), (0, 3), (1, 5), (1, 3) give [0, 1] and [3, 5], and the order 1, 0, 3, 2.
    """
    lines, ranks = zip(*(np.unique(p.ravel(), return_inverse=True) for p in points), strict=True)
    shape = tuple(map(len, lines))
    if math.prod(shape) != points[0].size:
        return None
    cells, order = np.unique(np.ravel_multi_index(ranks, shape), return_index=True)
    return (list(lines), order) if len(cells) == points[0].size else None


def _with_block(
    call: Call, x: Value, block: Value, lines: Sequence[Array], reduction: str | None, axis: int = 0
) -> Value:
    """Write `block` into x at the grid whose coordinates on each axis are `lines`.

    The recursion handles one axis at a time: it extracts the grid's slices, updates them, and puts
    them back.
    """
    if axis == len(lines):
        return call.broadcasting(_COMBINING[reduction], x, block) if reduction else block
    line = lines[axis]
    if step := _step(line):
        taken = call.slice(x, axis, int(line[0]), int(line[-1]) + 1, step)
    else:
        taken = call.add(ops.Gather(axis=axis), x, call.const(line))
    return _replaced(
        call, x, axis, line, _with_block(call, taken, block, lines, reduction, axis + 1)
    )


def _step(line: Array) -> int | None:
    """Return the constant spacing of the positions in `line`, or None if it varies."""
    steps = set(np.diff(line).tolist()) or {1}
    return steps.pop() if len(steps) == 1 else None


def _replaced(call: Call, x: Value, axis: int, line: Array, new: Value) -> Value:
    """Replace the entries of x at the ascending positions `line` of `axis` by `new`."""
    shape, step = x.type.shape, _step(line)
    size, first, count = shape[axis], int(line[0]), len(line)
    if step is None or count * step > size:
        sources = np.arange(size)
        sources[line] = size + np.arange(count)
        return call.add(ops.Gather(axis=axis), call.concat([x, new], axis), call.const(sources))
    start = min(first, size - count * step)
    end = start + count * step
    if step > 1:  # Evenly spaced positions are one column of the range reshaped to [count, step].
        before, after = shape[:axis], shape[axis + 1 :]
        run = call.reshape(call.slice(x, axis, start, end), (*before, count, step, *after))
        column = call.reshape(new, (*before, count, 1, *after))
        run = _replaced(call, run, axis + 1, np.array([first - start]), column)
        new = call.reshape(run, (*before, count * step, *after))
    head = [call.slice(x, axis, 0, start)] if start else []
    tail = [call.slice(x, axis, end, size)] if end < size else []
    return call.concat([*head, new, *tail], axis)
