"""fold-stems: moves a first layer's taps into the channels (im2col) as the host packs its input.

The MAC array takes 32 channels at once, so an RGB input would leave most of it idle. The pass folds
the axes that give the least estimated time, which may be none.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from irc.ir.graph import AnyNode, Graph
from irc.npu.cost import packing_us
from irc.npu.layout import Layout
from irc.npu.weights import channel_group
from irc.ops import Const, Slice, npu
from irc.ops.npu.geometry import geometry
from irc.ops.window import Sliding
from irc.passes.analysis.edges import input_edge
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting
from irc.tensor import DType, Format, Shape, TensorType

_MOST_GROWTH = 8  # the largest packed input, as a multiple of its size in float16


@dataclass(frozen=True)
class _Fold:
    """A convolution split into an Unfold of some `axes` and a convolution of the other taps."""

    axes: tuple[bool, ...]
    unfold: npu.Unfold
    unfolded: TensorType
    taps: Shape
    slidings: list[Sliding]


def _folds(
    x: TensorType, taps: Shape, slidings: list[Sliding], time: int | None
) -> Iterator[_Fold]:
    """Yield a fold for every subset of the spatial axes, starting with the empty one.

    The `time` axis of a stepped graph is never folded, because the host packs one step at a time.
    """
    sizes = x.shape[2:]
    foldable = [
        s.upsampling == 1 and max(n, s.stride) > 1 and axis != time
        for axis, (n, s) in enumerate(zip(taps, slidings, strict=True), 2)
    ]
    for axes in product(*([False, True] if can else [False] for can in foldable)):
        rows = list(zip(axes, sizes, taps, slidings, strict=True))
        moved = tuple(count if folded else 1 for folded, _, count, _ in rows)
        copies = [axis if folded else Sliding(size) for folded, size, _, axis in rows]
        unfold = npu.Unfold(**geometry(sizes, moved, copies), taps=moved)
        left = tuple(1 if folded else count for folded, _, count, _ in rows)
        slides = [Sliding(axis.outputs) if folded else axis for folded, _, _, axis in rows]
        yield _Fold(axes, unfold, unfold.infer(x), left, slides)


def _packed_bytes(type: TensorType) -> int:
    return Layout(type.dtype, type.shape).nbytes


def _microseconds(rw: Rewriter, fold: _Fold, node: AnyNode) -> float:
    x, op = fold.unfolded, _remaining_convolution(fold, node)
    filter = x.with_shape((node.type.shape[1], x.shape[1] // op.groups, *fold.taps))
    residual = node.type if node.input_name(3) else None
    on_npu = rw.target.estimate(op, x, Const.filled(filter, 1), None, residual)
    return on_npu + packing_us(_packed_bytes(x) + any(fold.axes) * x.nbytes)


def _remaining_convolution(fold: _Fold, node: AnyNode) -> npu.Conv:
    op: npu.Conv = node.op
    return replace(op, **geometry(fold.unfolded.shape[2:], fold.taps, fold.slidings))


def _ring_behind(rw: Rewriter, x: AnyNode) -> AnyNode | None:
    """Return the ring that x is, or is a slice of, if its frames can be unfolded on entry."""
    ring = rw.input(x) if isinstance(x.op, Slice) else x
    if (
        not isinstance(ring.op, npu.Ring)
        or ring.op.holds
        or (ring.op.value and ring.type.dtype.is_float)
        or ring.op.axis < 2
    ):
        return None
    pairs = enumerate(zip(ring.type.shape, x.type.shape, strict=True))
    is_whole = all(dim == own or axis == ring.op.axis for axis, (dim, own) in pairs)
    is_forward = x is ring or x.op.steps is None or min(x.op.steps) > 0
    return ring if is_whole and is_forward else None


def _unfolded(rw: Rewriter, x: AnyNode, unfold: npu.Unfold, reader: str) -> AnyNode:
    if not (ring := _ring_behind(rw, x)):
        return rw.add(unfold, x)
    own = replace(ring.op, state=f"{ring.op.state} for {reader}")
    frames = rw.add(own, rw.add(unfold, rw.input(ring)), rw.input(ring, 1))
    if x is ring:
        return frames
    axis = own.axis
    taken = x.op.places(ring.type)[axis]
    op = Slice(starts=(taken.start,), ends=(taken.stop,), axes=(axis,), steps=(taken.step,))
    return rw.add(op, frames)


def _apply(rw: Rewriter, node: AnyNode, fold: _Fold) -> AnyNode:
    x, filter = rw.input(node, 0), rw.input(node, 1)
    # Folded taps go next to the channels, in the order in which Unfold puts them there.
    order = sorted(range(len(fold.axes)), key=lambda axis: not fold.axes[axis])
    filter = rw.transpose(filter, (0, 1, *(2 + axis for axis in order)), Format.ND)
    shape = (filter.type.shape[0], fold.unfolded.shape[1] // node.op.groups, *fold.taps)
    filter = rw.reshape(filter, shape, fold.unfolded.format)
    op = _remaining_convolution(fold, node)
    unfolded = _unfolded(rw, x, replace(fold.unfold, pad_value=op.x_zero_point), node.name)
    return rw.add(op, unfolded, filter, *rw.inputs(node)[2:])


def _folded(
    graph: Graph, context: PassContext, should_fold: Callable[[Rewriter, AnyNode], bool]
) -> Graph:
    packed_by_host = input_edge(graph)

    @lowering_rule(on=npu.Conv)
    def fold_taps(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        x, filter = rw.input(node, 0), rw.input(node, 1).type
        slidings = node.op.slidings(x.type.shape[2:], filter.shape[2:])
        idles = x.type.shape[1] < channel_group(x.type.dtype)
        ring = _ring_behind(rw, x)
        given = rw.input(ring) if ring else x
        if given.name not in packed_by_host or not idles or not should_fold(rw, node):
            return None
        folds = list(_folds(x.type, filter.shape[2:], slidings, ring.op.axis if ring else None))
        limit = _MOST_GROWTH * DType.FLOAT16.itemsize * x.type.size
        if all(_packed_bytes(fold.unfolded) > limit for fold in folds):
            limit = _packed_bytes(x.type)  # With one channel, the padding alone exceeds the limit.
        small = (fold for fold in folds if _packed_bytes(fold.unfolded) <= limit)
        best = min(small, key=lambda fold: _microseconds(rw, fold, node))
        return _apply(rw, node, best) if any(best.axes) else None

    return rewriting(fold_taps)(graph, context)


def _overflows_an_int8_task(rw: Rewriter, node: AnyNode) -> bool:
    x, filter = (rw.input(node, position).type.with_dtype(DType.INT8) for position in (0, 1))
    op = replace(node.op.with_links(()), dtype=DType.INT8)
    return rw.target.estimate(op, x, Const.filled(filter, 1)) == math.inf


# Unfolded, a first layer with a huge window has no int8 route, so `quantize` would leave it in
# float. All other first layers are folded later, once their dtype is known.
fold_wide_stems = Pass(
    "fold-wide-stems",
    "For int8, fold the taps of a first layer whose window no task could hold.",
    lambda graph, context: _folded(graph, context, _overflows_an_int8_task),
    requires=(lower_convolutions,),
)
fold_stems = Pass(
    "fold-stems",
    "Fold the taps of a first layer with few channels into the packing of its input.",
    lambda graph, context: _folded(graph, context, lambda rw, node: True),
    requires=(lower_convolutions,),
    after=("choose-precision",),
)
