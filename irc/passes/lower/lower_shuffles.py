"""lower-shuffles: rewrites a move that has no index map as a Concat of strided moves.

A reflection pad of 4 elements picks the indices 1, 0, 1, 2, 3, 2, which form three evenly spaced
runs: (1, 0), (1, 2, 3) and (2). If there are many runs, the move stays a Gather along one axis,
which the NPU does as a matrix product.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ops.shapes import with_dims
from irc.passes.analysis.moves import constant_indices, index_map, taken
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Array, DType

_MOST_RUNS = 8


def _runs(picks: Array) -> Iterator[IndexMap]:
    """Split `picks` greedily into evenly spaced runs."""
    gaps, start = np.diff(picks), 0
    while start < len(picks):
        own = gaps[start:]
        length = 1 + int(np.argmax(np.append(own != own[:1], True)))
        if length == 2 and len(own) > 2 and own[1] == own[2]:
            length = 1  # The second index starts a longer run.
        yield IndexMap.of([(length, int(own[0]) if length > 1 else 0)], int(picks[start]))
        start += length


def picked(rw: Rewriter, x: AnyNode, axis: int, picks: Array) -> AnyNode:
    """Add moves that select the indices `picks` along one axis of x."""
    if regular := IndexMap.fitting(picks):
        return taken(rw, x, axis, regular)
    runs = list(islice(_runs(picks), _MOST_RUNS + 1))
    if len(runs) > _MOST_RUNS or axis == 1:
        return rw.gather(x, axis, picks)
    return rw.concat([taken(rw, x, axis, run) for run in runs], axis)


def bordered(
    rw: Rewriter, x: AnyNode, axis: int, pair: tuple[int, int], value: float | Array
) -> AnyNode:
    """Pad one axis of x with `value`, by `pair` = (before, after) elements, as a Concat."""
    filling = x.type.dtype.narrow(np.array(value))
    before, after = (
        [rw.const(np.broadcast_to(filling, type.shape), type.dtype, type.format)] if size else []
        for size in pair
        for type in [with_dims(x.type, [(axis, size)])]
    )
    return rw.concat([*before, x, *after], axis)


def _is_moved_by_npu(rw: Rewriter, node: AnyNode) -> bool:
    return rw.computes_in_float16(node.type.dtype) or node.type.dtype is DType.INT8


@lowering_rule(on=ops.Pad, when=_is_moved_by_npu)
def pad(rw: Rewriter, node: AnyNode) -> AnyNode:
    """Pad one axis at a time, last first, so that each Concat is written in place in the next."""
    x, op = rw.input(node), node.op
    for axis in reversed(op.named_axes(x.type)):
        if op.fills:
            x = bordered(rw, x, axis, op.pairs[axis], op.value)
        else:
            x = picked(rw, x, axis, np.pad(np.arange(x.type.shape[axis]), op.pairs[axis], op.mode))
    return x


@lowering_rule(on=ops.Resize, when=_is_moved_by_npu)
def resize(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, type = rw.input(node), rw.input(node).type
    if not node.op.only_moves or index_map(rw.graph, node):
        return None
    # Axes that shrink go first. Then the later axes do, as they cost more to gather along.
    for axis in sorted(
        node.op.named_axes(type), key=lambda a: (node.type.shape[a] > type.shape[a], -a)
    ):
        x = picked(rw, x, axis, node.op.nearest_indices(type, axis))
    return x


@lowering_rule(on=ops.Gather, when=_is_moved_by_npu)
def gather(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, picks = rw.input(node), constant_indices(rw, node)
    if picks is None:
        return None
    y = picked(rw, x, node.op.axis % x.type.rank, picks)
    return rw.reshape(y, node.type.shape, node.type.format)


lower_shuffles = Pass(
    "lower-shuffles",
    "Express borders, gathers and uneven resizes as strided moves and concatenations.",
    rewriting(pad, resize, gather),
)
