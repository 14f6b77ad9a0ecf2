"""Finding the states that are written at a run-time position, as a transformer's KV cache is.

Such a state reaches its next value through one write, with only reshapes and transposes around
it, and nothing else reads it before that write. It becomes an `npu.Cache`. The write is either of:

    IndexPut(state, new, *indices)                    ScatterND, ScatterElements, TensorScatter
    Select(Equal(arange, position), new, state)       a Where on an index
"""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.passes.analysis.edges import sources
from irc.passes.analysis.moves import traced
from irc.passes.step.frames import StepBuilder, resized
from irc.tensor import DType, Shape


class CacheWrite(NamedTuple):
    """The one node that writes to a state which can become a cache."""

    state: str
    node: AnyNode  # the IndexPut or the Select
    map: IndexMap  # the index map between that node's elements and the state's
    operands: Callable[[StepBuilder], list[AnyNode]]  # adds the updates, and then the indices

    def replacement(self, b: StepBuilder) -> AnyNode:
        """Add the `npu.Places` and the `npu.Cache` that give this node's result."""
        (updates, *indices), type = self.operands(b), self.node.type
        order = npu.Cache.ordered(self.map, type.shape)
        places = b.add(
            npu.Places(**order, from_end=isinstance(self.node.op, ops.IndexPut)), *indices
        )
        updates = b.add(ops.BroadcastTo(shape=places.type.shape), updates)
        return b.add(
            npu.Cache(state=self.state, holds=self.state, **order), updates, places, b.clock
        )


def cache_write(graph: Graph, state: str, following: str) -> CacheWrite | None:
    """Return the write that computes `following` from `state`, if that state can be a cache."""
    node, back = traced(graph, graph[following])
    is_scatter, size = node.op == ops.IndexPut(), graph[state].type.size
    if not (size and node.type.size == size and (is_scatter or isinstance(node.op, ops.Select))):
        return None
    old = graph[node.operands[0 if is_scatter else 2]]
    source, map = traced(graph, old)
    if source.name != state or back.through(map) != IndexMap.identity(size):
        return None
    if not map.inverse(size) or any(graph.use_count(x.name) > 1 for x in sources(graph, old)):
        return None
    if is_scatter:
        return CacheWrite(state, node, map, lambda b: [b.graph[x] for x in node.operands[1:]])
    operands = _as_scatter(graph, node)
    return CacheWrite(state, node, map, operands) if operands else None


def _as_scatter(graph: Graph, select: AnyNode) -> Callable[[StepBuilder], list[AnyNode]] | None:
    """If the Select writes one entry of one axis, return a function that adds IndexPut's operands.

    Its condition must compare a position with 0, 1, 2 and so on along that axis, and neither the
    position nor the new values may vary along it.
    """
    shape, whole = select.type.shape, IndexMap.identity(select.type.size)
    (equal, map), (new, new_map) = (_source(graph, x, whole, shape) for x in select.operands[:2])
    if not (map and isinstance(equal.op, ops.Equal)):
        return None
    sides = (_source(graph, x, map, equal.type.shape) for x in equal.operands)
    (at, at_map), (counter, counter_map) = sorted(sides, key=lambda x: graph.is_constant(x[0].name))
    is_index = counter.type.dtype in (DType.INT32, DType.INT64)
    if not (counter_map and is_index and graph.is_constant(counter.name)):
        return None
    counts = counter_map.view(graph.constant(counter.name).array).reshape(shape)
    ranges = np.indices(shape, sparse=True)
    axis = next((a for a, dim in enumerate(shape) if dim > 1 and (counts == ranges[a]).all()), None)
    if axis is None:
        return None
    updates, position = _first_entry(new_map, shape, axis), _first_entry(at_map, shape, axis)
    if not (updates and position):
        return None

    def operands(b: StepBuilder) -> list[AnyNode]:
        indices = [b.const(entries, DType.INT64) for entries in ranges]
        indices[axis] = b.add(position, b.graph[at.name])
        return [b.add(updates, b.graph[new.name]), *indices]

    return operands


def _source(
    graph: Graph, name: str, map: IndexMap, shape: Shape
) -> tuple[AnyNode, IndexMap | None]:
    """Look back through the moves that produce an operand, and return their source and one map.

    `map` reads the operand after it is broadcast to `shape`, and is composed with those moves.
    """
    found = map.through(IndexMap.broadcasting(graph[name].type.shape, shape))
    return traced(graph, graph[name], found) if found else (graph[name], None)


def _first_entry(map: IndexMap | None, shape: Shape, axis: int) -> npu.Strided | None:
    """The move that reads the first entry along `axis`, if `map` only repeats that entry."""
    if not (map and (axes := map.by_axis(shape))) or any(loop.step for loop in axes.pop(axis)):
        return None
    return npu.Strided.of(IndexMap.of(chain(*axes), map.offset), resized(shape, axis, 1))
