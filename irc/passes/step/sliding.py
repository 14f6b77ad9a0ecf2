"""Means and maxima over all of time, as ones over the last frames, and what is made of them.

Such a value has no time in the whole graph, but a step has one of it for each frame. These lie one
after another on axis 0: with four frames a step, a mean of [1, 64] is [4, 64].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from irc import ops
from irc.ir.graph import AnyNode
from irc.ops.base import Op
from irc.ops.elementwise import Elementwise
from irc.ops.reductions import GlobalPool, Reduction
from irc.ops.shapes import padded
from irc.ops.traits import Steppable, Types
from irc.passes.step.frames import Frames, NeedsAllFrames, StepBuilder, resized
from irc.passes.step.operators import Operand, clip_types, operand_axis, stepped
from irc.passes.step.time_axes import Spot, passed_on
from irc.stepping.timing import Cadence
from irc.tensor import Format, TensorType


@dataclass(frozen=True)
class Pooled(Frames):
    kept_axis: int | None = None  # of size 1 in `clip`, where time was
    repeated: frozenset[int] = frozenset()  # the axes along which it has only been broadcast


def slidable(op: Op, x: Frames) -> Reduction | None:
    """The operator as a reduction, if it is a mean or a maximum over x's time."""
    op = op.as_reduction(x.clip) if isinstance(op, GlobalPool) else op
    is_mean = isinstance(op, ops.ReduceMean) and x.clip.dtype.is_float
    if isinstance(op, Reduction) and (is_mean or isinstance(op, ops.ReduceMax)):
        return op if x.spot.axis in op.reduced_axes(x.clip) and x.spot.lead == 1 else None
    return None


def slid(b: StepBuilder, op: Reduction, x: Frames) -> Pooled:
    """Each frame is reduced by itself, and a pool goes over the last of those."""
    axis, clip, rate = x.spot.axis, op.infer(x.clip), x.cadence.rate
    if others := tuple(a for a in op.reduced_axes(x.clip) if a != axis and x.clip.shape[a] > 1):
        x = stepped(b, replace(op, axes=others, keep_dims=True), x)
    shape = x.clip.shape
    outer, frames, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    node = b.reshape(x.node, (1, outer, rate, inner), Format.NCHW)
    if frames > 1:
        rows = replace(x, node=node, spot=Spot(2), padding=None)
        rows = replace(rows, clip=node.type.with_shape((1, outer, frames, inner)))
        pool = ops.AvgPool if isinstance(op, ops.ReduceMean) else ops.MaxPool
        node = stepped(b, pool(ksize=(frames, 1), pads=(frames - 1, 0, 0, 0)), rows).node
    if rate > 1:
        node = b.add(ops.Transpose(perm=(0, 2, 1, 3)), node)
    kept_axis = axis if op.keep_dims else None
    return Pooled(_stacked(b, node, clip, rate), clip, Spot(0), x.cadence, kept_axis=kept_axis)


def _stacked(b: StepBuilder, node: AnyNode, clip: TensorType, rate: int) -> AnyNode:
    return b.reshape(node, (rate * math.prod(clip.shape[:1]), *clip.shape[1:]), clip.format)


def _delayed(b: StepBuilder, x: Pooled, delay: int) -> AnyNode:
    rows = math.prod(x.clip.shape[:1])
    by_rows = Cadence(x.cadence.rate * rows, x.cadence.delay * rows)
    return b.delayed(replace(x, cadence=by_rows), delay * rows)


def of_pooled(b: StepBuilder, op: Op, operands: Sequence[Operand]) -> Pooled:
    """An operator on such values: on all as one batch if it can, and else on each in turn."""
    pooled, types = [x for x in operands if isinstance(x, Pooled)], clip_types(operands)
    clip, rate = op.infer(*(x and clip_types([x])[0] for x in operands)), pooled[0].cadence.rate
    if any(x.cadence.rate != rate for x in pooled):
        raise NeedsAllFrames("joins values that come at different rates")
    cadence = reduce(Cadence.joined, (x.cadence for x in pooled))
    nodes = [_delayed(b, x, cadence.delay) if isinstance(x, Frames) else x for x in operands]  # type: ignore[arg-type]
    given = list(filter(None, operands))
    if isinstance(op, ops.Reshape) and nodes[0]:
        node = _stacked(b, nodes[0], clip, rate)
    elif isinstance(op, Steppable) and _takes_a_batch(op, given, types, clip):
        node = b.add(op.resized(0, rate * clip.shape[0], types), *nodes)
    else:
        pairs = list(zip(operands, nodes, strict=True))
        each = [b.add(op, *(_one(b, *pair, index) for pair in pairs)) for index in range(rate)]
        parts = [_stacked(b, part, clip, 1) for part in each]
        node = b.add(ops.Concat(axis=0), *parts) if rate > 1 else parts[0]
    y = Pooled(node, clip, Spot(0), cadence, kept_axis=_kept_axis(op, given, types, clip))
    if isinstance(op, ops.BroadcastTo | ops.Tile):
        ones = (axis for axis, dim in enumerate(padded(types[0].shape, clip.rank)) if dim == 1)
        return replace(y, repeated=frozenset(ones))
    return y


def _takes_a_batch(op: Steppable, given: Sequence[Operand], types: Types, clip: TensorType) -> bool:
    for position, x in enumerate(given):
        axis = operand_axis(op, 0, position, types)
        if isinstance(x, Pooled):
            if axis != 0 or x.clip.shape[0] != clip.shape[0]:
                return False
        elif axis is not None and (types[position].shape[axis] > 1 or isinstance(op, ops.Concat)):
            return False
    return True


def _one(b: StepBuilder, x: Operand, node: AnyNode | None, index: int) -> AnyNode | None:
    if not (isinstance(x, Pooled) and node):
        return node
    rows = math.prod(x.clip.shape[:1])
    return b.reshape(b.run(node, 0, index * rows, rows), x.clip.shape, x.clip.format)


def _kept_axis(op: Op, given: Sequence[Operand], types: Types, clip: TensorType) -> int | None:
    for position, x in enumerate(given):
        if isinstance(x, Pooled) and x.kept_axis is not None:
            if isinstance(op, ops.Reshape) and clip.rank < x.clip.rank:
                return None
            spot = passed_on(op, Spot(x.kept_axis), position, types)
            return spot.axis if spot and clip.shape[spot.axis] == 1 else None
    return None


def along_axis(b: StepBuilder, x: Pooled, clip: TensorType, axis: int) -> AnyNode:
    """The values of a step, seen as `clip`, one after another along an axis of size 1."""
    rate, node = x.cadence.rate, x.node
    if clip.shape[axis] > 1:
        node = b.run(b.reshape(node, (rate, *clip.shape)), axis + 1, 0, 1)
    if rate > 1 and (outer := math.prod(clip.shape[:axis])) > 1:
        node = b.add(ops.Transpose(perm=(1, 0, 2)), b.reshape(node, (rate, outer, -1)))
    return b.reshape(node, resized(clip.shape, axis, rate), clip.format)


def beside_frames(b: StepBuilder, op: Op, operands: Sequence[Operand]) -> list[Operand]:
    """The operands, with each pooled one as frames: each frame meets the value that ends in it."""
    types, given = clip_types(operands), list(filter(None, operands))
    position, x = next((p, x) for p, x in enumerate(given) if type(x) is Frames)
    axis = op.result_axis(x.spot.axis, position, types) if isinstance(op, Steppable) else None

    def as_frames(pooled: Pooled) -> Frames:
        clip, own = pooled.clip, None
        if isinstance(op, Elementwise):
            clip, own = clip.with_shape(padded(clip.shape, max(t.rank for t in types))), axis
        elif isinstance(op, Steppable) and axis is not None:
            own = operand_axis(op, axis, given.index(pooled), types)
        repeated = {a + clip.rank - pooled.clip.rank for a in pooled.repeated}
        if own is None or x.spot.lead > 1 or (clip.shape[own] > 1 and own not in repeated):
            raise NeedsAllFrames("spreads a sliding value over all of time")
        whole = clip.with_shape(resized(clip.shape, own, x.clip.shape[x.spot.axis]))
        return Frames(along_axis(b, pooled, clip, own), whole, Spot(own), pooled.cadence)

    return [as_frames(x) if isinstance(x, Pooled) else x for x in operands]
