"""fold-stems: moves a first layer's taps into the channels (im2col) as the host packs its input.

The MAC array takes 32 channels at once, so an RGB input would leave most of it idle. The pass folds
the axes that give the least estimated time, which may be none.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

from irc.ir.graph import AnyNode
from irc.npu.layout import Layout
from irc.npu.weights import channel_group
from irc.ops import Const, Slice, npu
from irc.ops.npu.geometry import geometry
from irc.ops.window import Sliding
from irc.passes.analysis.edges import input_edge, sources
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.program.estimate import transfer_us
from irc.program.strided_copy import StridedCopy
from irc.tensor import DType, Format, TensorType

_MOST_GROWTH = 8  # the largest packed input, as a multiple of its size in float16


class _Fold(NamedTuple):
    """A convolution split into an Unfold of some `axes` and a convolution of the other taps."""

    axes: tuple[bool, ...]
    unfold: npu.Unfold
    conv: npu.Conv
    x: TensorType  # These two are the operands of `conv`.
    filter: TensorType


def _folds(op: npu.Conv, x: TensorType, filter: TensorType, time: int | None) -> Iterator[_Fold]:
    """Yield a fold for every subset of the spatial axes, starting with the empty one.

    The `time` axis of a stepped graph is never folded, because the host packs one step at a time.
    """
    sizes, taps = x.shape[2:], filter.shape[2:]
    slidings = op.slidings(sizes, taps)
    foldable = [
        s.upsampling == 1 and max(n, s.stride) > 1 and axis != time
        for axis, (n, s) in enumerate(zip(taps, slidings, strict=True), 2)
    ]
    for axes in product(*([False, True] if can else [False] for can in foldable)):
        rows = list(zip(axes, sizes, taps, slidings, strict=True))
        moved = tuple(count if folded else 1 for folded, _, count, _ in rows)
        copies = [axis if folded else Sliding(size) for folded, size, _, axis in rows]
        unfold = npu.Unfold(
            **geometry(sizes, moved, copies),
            taps=moved,
            pad_value=op.x_zero_point,
            interleaved=op.groups == 1,
        )
        unfolded = unfold.infer(x)
        left = tuple(1 if folded else count for folded, _, count, _ in rows)
        slides = [Sliding(axis.outputs) if folded else axis for folded, _, _, axis in rows]
        conv = replace(op, **geometry(unfolded.shape[2:], left, slides))
        shape = (filter.shape[0], unfolded.shape[1] // op.groups, *left)
        yield _Fold(axes, unfold, conv, unfolded, unfolded.with_shape(shape))


def _packed_bytes(type: TensorType) -> int:
    return Layout(type.dtype, type.shape).nbytes


def _microseconds(rw: Rewriter, node: AnyNode, given: AnyNode, fold: _Fold) -> float:
    """Estimate the time of the layer, and of packing its input `given` from the graph's input."""
    residual = node.type if node.input_name(3) else None
    on_npu = rw.target.estimate(fold.conv, fold.x, Const.filled(fold.filter, 1), None, residual)
    before = [(y.op, x.type) for x, y in pairwise(reversed(sources(rw.graph, given)))]
    packed = fold.unfold.infer(given.type)
    copy = StridedCopy.of([*before, (fold.unfold, given.type)]) or StridedCopy.plain(packed)
    return on_npu + transfer_us(Layout(packed.dtype, packed.shape), copy)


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


def _unfolded(rw: Rewriter, x: AnyNode, unfold: npu.Unfold) -> AnyNode:
    """Unfold x. If x reads a ring, unfold the new frames instead, into a ring of their own."""
    if not (ring := _ring_behind(rw, x)):
        return rw.add(unfold, x)
    own = replace(ring.op, state=f"{ring.op.state} for {rw.current.name}")
    frames = rw.add(own, rw.add(unfold, rw.input(ring)), rw.input(ring, 1))
    if x is ring:
        return frames
    taken = x.op.places(ring.type)[own.axis]
    op = Slice(starts=(taken.start,), ends=(taken.stop,), axes=(own.axis,), steps=(taken.step,))
    return rw.add(op, frames)


def _is_stem(rw: Rewriter, node: AnyNode) -> bool:
    """Whether the layer has few channels, which the host packs as they are or into a ring."""
    x = rw.input(node)
    given = rw.input(_ring_behind(rw, x) or node)
    return x.type.shape[1] < channel_group(x.type.dtype) and given.name in rw.analysis(input_edge)


def _is_too_wide_for_int8(rw: Rewriter, node: AnyNode) -> bool:
    x, filter = (rw.input(node, position).type.with_dtype(DType.INT8) for position in (0, 1))
    op = replace(node.op.with_links(()), dtype=DType.INT8)
    return _is_stem(rw, node) and rw.target.estimate(op, x, Const.filled(filter, 1)) == math.inf


def _fold_taps(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, filter = rw.input(node, 0), rw.input(node, 1)
    ring = _ring_behind(rw, x)
    folds = list(_folds(node.op, x.type, filter.type, ring.op.axis if ring else None))
    limit = _MOST_GROWTH * DType.FLOAT16.itemsize * x.type.size
    if all(_packed_bytes(fold.x) > limit for fold in folds):
        limit = _packed_bytes(x.type)  # With one channel, the padding alone exceeds the limit.
    small = (fold for fold in folds if _packed_bytes(fold.x) <= limit)
    best = min(small, key=lambda fold: _microseconds(rw, node, rw.input(ring or node), fold))
    if not any(best.axes):
        return None
    # The filter's folded taps go beside its channels, in the order that the Unfold gives them.
    taps = [axis for axis, folded in enumerate(best.axes, 2) if folded]
    first = (0, *taps, 1) if best.unfold.interleaved else (0, 1, *taps)
    others = (axis for axis in range(x.type.rank) if axis not in first)
    filter = rw.transpose(filter, (*first, *others), Format.ND)
    filter = rw.reshape(filter, best.filter.shape, best.filter.format)
    return rw.add(best.conv, _unfolded(rw, x, best.unfold), filter, *rw.inputs(node)[2:])


# Unfolded, a first layer with a huge window has no int8 route, so `quantize` would leave it in
# float. All other first layers are folded later, once their dtype is known.
fold_wide_stems = Pass(
    "fold-wide-stems",
    "For int8, fold the taps of a first layer whose window no task could hold.",
    rewriting(lowering_rule(npu.Conv, _is_too_wide_for_int8)(_fold_taps)),
    requires=(lower_convolutions,),
)
fold_stems = Pass(
    "fold-stems",
    "Fold the taps of a first layer with few channels into the packing of its input.",
    rewriting(lowering_rule(npu.Conv, _is_stem)(_fold_taps)),
    requires=(lower_convolutions,),
    after=("choose-precision",),
)
