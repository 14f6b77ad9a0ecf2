"""Generates random inputs that suit a graph: indices that are in range, and plausible masks."""

from collections.abc import Mapping

import numpy as np

from irc import ops
from irc.data.arrays import random_inputs
from irc.ir.graph import AnyNode, Graph
from irc.ir.shapes import bind_shapes
from irc.ops import npu
from irc.ops.indexing import AtPoints
from irc.ops.logic import Comparison
from irc.ops.traits import Move
from irc.passes.analysis.flow import reachable
from irc.tensor import Array, DType, Shape, TensorType

_MASKED = -10_000  # the value of a masked position, which every float dtype can hold
_SPECIAL_IDS = 4  # The first ids start, end and pad a text, and often have outliers.


def expected_inputs(
    graph: Graph, types: Mapping[str, TensorType], seed: int = 0
) -> dict[str, Array]:
    """Generate random inputs, with valid indices or masks where `graph` uses an input as one."""
    arrays, generator = random_inputs(types, seed), np.random.RandomState(seed)
    own = {
        name: t for name, t in types.items() if name in graph and graph[name].type.admits(t.shape)
    }
    graph = bind_shapes(graph, {name: type.shape for name, type in own.items()})
    for name, type in own.items():
        if type.size and type.dtype is graph[name].type.dtype:
            values = of_its_kind(graph, name, generator)
            arrays[name] = arrays[name] if values is None else type.dtype.narrow(values)
    return arrays


def of_its_kind(graph: Graph, name: str, generator: np.random.RandomState) -> Array | None:
    """Return random values for an input that is indices or a mask, and None for any other."""
    type, reads = graph[name].type, _reads(graph, name)
    if sizes := [size for read in reads if (size := _table_size(graph, *read)) > 0]:
        count = int(min(*sizes, type.dtype.bounds[1]))
        ids = generator.randint(0, count, type.size)
        special = min(count, _SPECIAL_IDS, type.size // 2)
        ids[:special] = range(special)
        return ids.reshape(type.shape)
    is_named = "mask" in name.lower()
    if type.dtype.is_float and any(_is_added_to_scores(graph, *read) for read in reads):
        return np.where(padding_mask(type.shape, generator), 0, _MASKED)
    as_truth = any(_takes_as_truth(graph, *read) for read in reads)
    # Only int32 and int64 count, since pixels and quantized values are also inverted or compared
    # with 0.
    is_sure = type.dtype in (DType.INT32, DType.INT64) and as_truth
    is_sure |= type.dtype.is_float and any(_scales_to_a_mask(graph, read) for read, _ in reads)
    return padding_mask(type.shape, generator) if is_sure or is_named else None


def padding_mask(shape: Shape, generator: np.random.RandomState) -> Array:
    """Return a random padding mask, in which each row is true for at least its first half."""
    length = shape[-1] if shape else 1
    ends = generator.randint((length + 1) // 2, max(length, 2), (*shape[:-1], 1))
    return np.reshape(np.arange(length) < ends, shape)


def _reads(graph: Graph, name: str) -> list[tuple[AnyNode, int]]:
    """Return the users of `name`, looking through moves and casts, with the input's position."""
    copies = reachable([name], lambda x: (y.name for y in graph.users(x) if _copies(y, x)))
    return [(y, y.inputs.index(x)) for x in copies for y in graph.users(x) if not _copies(y, x)]


def _copies(user: AnyNode, name: str) -> bool:
    if isinstance(user.op, Move):
        return user.inputs.index(name) in user.op.moved_inputs(len(user.inputs))
    return isinstance(user.op, ops.Cast) and user.type.dtype is not DType.BOOL


def _table_size(graph: Graph, reader: AnyNode, position: int) -> int:
    """Return the length of the axis that input `position` of `reader` indexes, or 0 if none.

    An input that is compared with 0, 1, 2 and so on is a position on an axis of that length.
    """
    if isinstance(reader.op, npu.Places):
        return reader.op.shape[position]
    if isinstance(reader.op, Comparison) and graph.is_constant(
        other := reader.operands[1 - position]
    ):
        places = graph.constant(other).array.ravel()
        is_counter = places.dtype.kind == "i" and np.array_equal(places, np.arange(places.size))
        return places.size if is_counter and places.size > 1 else 0
    table = graph[reader.operands[0]].type
    if not (
        position and table.has_rank and graph[reader.inputs[position] or ""].type.dtype.is_integer
    ):
        return 0
    if isinstance(reader.op, ops.Gather):
        return table.shape[reader.op.axis]
    axis = position - len(reader.op.signature.names)
    return table.shape[axis] if isinstance(reader.op, AtPoints) and axis >= 0 else 0


def _takes_as_truth(graph: Graph, reader: AnyNode, position: int) -> bool:
    """Whether the reader treats its input as 0 or 1, as `1 - x`, `x == 0` and a cast to bool do."""
    if not isinstance(reader.op, ops.Sub | ops.Equal | ops.NotEqual):
        return isinstance(reader.op, ops.Cast)
    if not graph.is_constant(other := reader.operands[1 - position]):
        return False
    numbers = [1] if isinstance(reader.op, ops.Sub) else [0, 1]
    return bool(np.isin(graph.constant(other).values, numbers).all())


def _is_added_to_scores(graph: Graph, reader: AnyNode, position: int) -> bool:
    """Whether the input is added to a computed value for a softmax, as an attention mask is."""
    if not isinstance(reader.op, ops.Add):
        return False
    scores = graph[reader.operands[1 - position]]
    is_computed = bool(scores.operands) and not graph.is_constant(scores.name)
    later = (user for user, _ in _reads(graph, reader.name))
    return is_computed and any(isinstance(user.op, ops.Softmax) for user in later)


def _scales_to_a_mask(graph: Graph, reader: AnyNode) -> bool:
    """Whether the reader begins `x * -1e9` or `(1 - x) * -1e9`, which is then added or clamped."""
    nodes = graph.users(reader.name) if isinstance(reader.op, ops.Sub) else [reader]
    return any(
        np.abs(graph.constant(factor).values).min(initial=np.inf) >= -_MASKED
        and any(isinstance(x.op, ops.Add | ops.Sub | ops.Clip) for x, _ in _reads(graph, node.name))
        for node in nodes
        if isinstance(node.op, ops.Mul)
        for factor in filter(graph.is_constant, node.operands)
    )
