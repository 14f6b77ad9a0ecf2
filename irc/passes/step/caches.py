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
from irc.ops.shapes import along
from irc.passes.analysis.edges import sources
from irc.passes.analysis.moves import traced
from irc.passes.step.frames import StepBuilder, resized
from irc.tensor import DType, Shape


class CacheWrite(NamedTuple):
    state: str
    node: AnyNode  # the IndexPut or the Select
    map: IndexMap  # from that node's elements to the state's
    operands: Callable[[StepBuilder], list[AnyNode]]  # adds the updates, and then the indices

    def replacement(self, b: StepBuilder) -> AnyNode:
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
    """The write that makes `following` from `state`, if that state is a cache."""
    node, back = traced(graph, graph[following])
    is_scatter, size = node.op == ops.IndexPut(), graph[state].type.size
    if not (size and node.type.size == size and (is_scatter or isinstance(node.op, ops.Select))):
        return None
    old = graph[node.operands[0 if is_scatter else 2]]
    source, map = traced(graph, old)
    if source.name != state or back.through(map) != IndexMap.identity(size):
        return None
    if old.type.size != size or any(graph.use_count(x.name) > 1 for x in sources(graph, old)):
        return None
    if is_scatter:
        return CacheWrite(state, node, map, lambda b: [b.graph[x] for x in node.operands[1:]])
    operands = _as_scatter(graph, node)
    return CacheWrite(state, node, map, operands) if operands else None


def _as_scatter(graph: Graph, select: AnyNode) -> Callable[[StepBuilder], list[AnyNode]] | None:
    """What adds the operands of an IndexPut that equals the Select, if there is one."""
    shape = select.type.shape

    def behind(name: str, map: IndexMap, result: Shape) -> tuple[AnyNode, IndexMap | None]:
        """Skip the moves that make an operand of `result`, which `map` reads."""
        found = map.through(IndexMap.broadcasting(graph[name].type.shape, result))
        return traced(graph, graph[name], found) if found else (graph[name], None)

    (equal, map), new = (
        behind(x, IndexMap.identity(select.type.size), shape) for x in select.operands[:2]
    )
    if not (map and isinstance(equal.op, ops.Equal)):
        return None
    names = sorted(equal.operands, key=graph.is_constant)
    position, (counter, counter_map) = (behind(x, map, equal.type.shape) for x in names)
    if not (
        counter_map
        and graph.is_constant(counter.name)
        and counter.type.dtype in (DType.INT32, DType.INT64)
    ):
        return None
    counts = counter_map.view(graph.constant(counter.name).array).reshape(shape)
    ranges = [
        np.arange(dim).reshape(along(axis, dim, len(shape))) for axis, dim in enumerate(shape)
    ]
    axis = next((a for a, dim in enumerate(shape) if dim > 1 and (counts == ranges[a]).all()), None)
    if axis is None or not all(moves := [_first_entry(m, shape, axis) for _, m in (new, position)]):
        return None

    def operands(b: StepBuilder) -> list[AnyNode]:
        updates, index = (
            b.add(move, b.graph[x.name])
            for move, (x, _) in zip(filter(None, moves), (new, position), strict=True)
        )
        return [
            updates,
            *(index if a == axis else b.const(r, DType.INT64) for a, r in enumerate(ranges)),
        ]

    return operands


def _first_entry(map: IndexMap | None, shape: Shape, axis: int) -> npu.Strided | None:
    """The move that reads the first entry along `axis`, if `map` only repeats that entry."""
    if not (map and (axes := map.by_axis(shape))) or any(loop.step for loop in axes.pop(axis)):
        return None
    return npu.Strided.of(IndexMap.of(chain(*axes), map.offset), resized(shape, axis, 1))
