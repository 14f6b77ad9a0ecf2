"""Random inputs of the kind that a graph expects: indices within their table, and masks."""

from collections.abc import Iterator, Mapping

import numpy as np

from irc import ops
from irc.data.arrays import random_inputs
from irc.ir.graph import AnyNode, Graph
from irc.ir.shapes import bind_shapes
from irc.ops.points import AtPoints
from irc.ops.traits import Move
from irc.tensor import Array, DType, Shape, TensorType

_MASKED = -10_000  # which any float dtype holds


def expected_inputs(
    graph: Graph, types: Mapping[str, TensorType], seed: int = 0
) -> dict[str, Array]:
    """As `random_inputs`, but for the inputs whose readers in `graph` show what they hold."""
    arrays, generator = random_inputs(types, seed), np.random.RandomState(seed)
    own = {
        name: t for name, t in types.items() if name in graph and graph[name].type.admits(t.shape)
    }
    graph = bind_shapes(graph, {name: type.shape for name, type in own.items()})
    for name, type in own.items():
        if type.size and type.dtype is graph[name].type.dtype:
            values = _of_its_kind(graph, name, generator)
            arrays[name] = arrays[name] if values is None else type.dtype.narrow(values)
    return arrays


def _of_its_kind(graph: Graph, name: str, generator: np.random.RandomState) -> Array | None:
    type, reads = graph[name].type, list(_reads(graph, name))
    if sizes := [size for read in reads if (size := _table_size(graph, *read)) > 0]:
        return generator.randint(0, int(min(*sizes, type.dtype.bounds[1])), type.shape)
    is_named = "mask" in name.lower()
    if type.dtype.is_float and any(_is_added_to_scores(graph, *read) for read in reads):
        return np.where(_kept(type.shape, generator), 0, _MASKED)
    as_truth = any(_takes_as_truth(graph, *read) for read in reads)
    # Pixels and quantized values are inverted and tested for 0 too.
    is_sure = type.dtype in (DType.INT32, DType.INT64) and as_truth
    return _kept(type.shape, generator) if is_sure or is_named else None


def _kept(shape: Shape, generator: np.random.RandomState) -> Array:
    """As for padded sequences: each row keeps at least its first half."""
    length = shape[-1] if shape else 1
    ends = generator.randint((length + 1) // 2, length + 1, (*shape[:-1], 1))
    return np.reshape(np.arange(length) < ends, shape)


def _reads(graph: Graph, name: str) -> Iterator[tuple[AnyNode, int]]:
    """The nodes that use a value's elements, after any moves and casts, and at which input."""
    waiting, met = [name], {name}
    while waiting:
        name = waiting.pop()
        for user in graph.users(name):
            position = user.inputs.index(name)
            moves = isinstance(user.op, Move) and position in user.op.moved_inputs(len(user.inputs))
            casts = isinstance(user.op, ops.Cast) and user.type.dtype is not DType.BOOL
            if not (moves or casts):
                yield user, position
            elif user.name not in met:
                met.add(user.name)
                waiting.append(user.name)


def _table_size(graph: Graph, reader: AnyNode, position: int) -> int:
    """The length of the axis that this input of the reader indexes; 0 if it is no index."""
    table = graph[reader.operands[0]].type
    if not (position and table.has_rank and graph[reader.operands[position]].type.dtype.is_integer):
        return 0
    if isinstance(reader.op, ops.Gather):
        return table.shape[reader.op.axis]
    axis = position - len(reader.op.signature.names)
    return table.shape[axis] if isinstance(reader.op, AtPoints) and axis >= 0 else 0


def _takes_as_truth(graph: Graph, reader: AnyNode, position: int) -> bool:
    """As in `1 - x`, `x == 0` and a cast to bool."""
    if not isinstance(reader.op, ops.Sub | ops.Equal | ops.NotEqual):
        return isinstance(reader.op, ops.Cast)
    if not graph.is_constant(other := reader.operands[1 - position]):
        return False
    numbers = [1] if isinstance(reader.op, ops.Sub) else [0, 1]
    return bool(np.isin(graph.constant(other).values, numbers).all())


def _is_added_to_scores(graph: Graph, reader: AnyNode, position: int) -> bool:
    """Whether it is added to a computed value for a softmax, as an attention mask is."""
    if not isinstance(reader.op, ops.Add):
        return False
    scores = graph[reader.operands[1 - position]]
    is_computed = bool(scores.operands) and not graph.is_constant(scores.name)
    later = (user for user, _ in _reads(graph, reader.name))
    return is_computed and any(isinstance(user.op, ops.Softmax) for user in later)
