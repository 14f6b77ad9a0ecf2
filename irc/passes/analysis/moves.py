"""Composes chains of moves into one index map, and turns an index map back into an operator."""

from collections.abc import Iterator

import numpy as np

from irc import ops
from irc.index_map import IndexMap, row_major_steps
from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.ops.shapes import with_dims
from irc.ops.traits import Move
from irc.passes.rewrite import Rewriter
from irc.tensor import Array, Format, Shape, TensorType

_LONGEST_CHAIN = 16  # Looking back through no more moves than this keeps every pass linear.


def index_map(graph: Graph, node: AnyNode) -> IndexMap | None:
    """Return the node's index map, or None unless it is a regular move with known shapes."""
    if not isinstance(node.op, Move):
        return None
    x = graph[node.operands[0]].type
    return node.op.index_map(x) if x.is_static and x.size and node.type.size else None


def traced(graph: Graph, x: AnyNode, map: IndexMap | None = None) -> tuple[AnyNode, IndexMap]:
    """Look back through the moves that produce x, and return their source and one composed map.

    The map reads x from that source. If `map` is given, it reads `map` of x from that source.
    """
    map = map or IndexMap.identity(x.type.size)
    for _ in range(_LONGEST_CHAIN):
        if not ((inner := index_map(graph, x)) and (composed := map.through(inner))):
            break
        x, map = graph[x.operands[0]], composed
    return x, map


def moved(
    rw: Rewriter, x: AnyNode, map: IndexMap, shape: Shape, format: Format = Format.ND
) -> AnyNode:
    """Add a single move that applies `map` to x, merged with the moves that produce x."""
    x, map = traced(rw.graph, x, map)
    if map == IndexMap.identity(x.type.size):
        return rw.reshape(x, shape, format)
    wanted = TensorType(x.type.dtype, shape, format)
    for op in _candidate_operators(x.type, map, wanted):
        if (
            not op.violations([x.type])
            and op.infer(x.type) == wanted
            and op.index_map(x.type) == map
        ):
            return rw.add(op, x)
    return rw.add(npu.Strided.of(map, shape, format), x)


def taken(rw: Rewriter, x: AnyNode, axis: int, places: range | IndexMap) -> AnyNode:
    """Add a move that selects the indices `places` along one axis of x."""
    if isinstance(places, range):
        places = IndexMap.of([(len(places), places.step)], places.start)
    shape = with_dims(x.type, [(axis, places.size)]).shape
    return moved(rw, x, IndexMap.along(x.type.shape, axis, places), shape, x.type.format)


def constant_indices(rw: Rewriter, gather: AnyNode) -> Array | None:
    """Return a Gather's indices as a vector without negatives, if they are constant and valid."""
    x, indices = rw.operands(gather)
    if not rw.is_constant(indices):
        return None
    size, picks = x.type.shape[gather.op.axis], rw.values(indices).ravel()
    return picks % size if ((-size <= picks) & (picks < size)).all() else None


def _candidate_operators(x: TensorType, map: IndexMap, y: TensorType) -> Iterator[Move]:
    """Yield familiar operators that might equal `map`.

    They read better in dumps than npu.Strided.
    """
    yield ops.BroadcastTo(shape=y.shape)
    axes = map.by_axis(y.shape)
    if x.rank != y.rank or axes is None or any(len(loops) > 1 for loops in axes):
        return
    steps, own = [loops[0].step if loops else 0 for loops in axes], row_major_steps(x.shape)
    long = {own[axis]: axis for axis in range(x.rank) if x.shape[axis] > 1}
    units = (axis for axis in range(x.rank) if x.shape[axis] == 1)
    perm = tuple(long.get(step, -1) if step else next(units, -1) for step in steps)
    yield ops.Transpose(perm=perm, format=y.format)
    starts = np.unravel_index(map.offset, x.shape)
    cuts = [
        (int(start), int(start) + dim * (step // unit or 1), axis, step // unit or 1)
        for axis, (start, dim, step, unit) in enumerate(
            zip(starts, y.shape, steps, own, strict=True)
        )
        if dim != x.shape[axis]
    ]
    if cuts:
        firsts, ends, cut_axes, strides = zip(*cuts, strict=True)
        strided = strides if set(strides) != {1} else None
        yield ops.Slice(starts=firsts, ends=ends, axes=cut_axes, steps=strided)
