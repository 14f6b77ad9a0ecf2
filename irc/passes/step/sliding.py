"""The option `sliding`: a mean or a maximum over all of time becomes one over the latest frames.

Likewise, the last frame of the sequence becomes the latest one. Such a result has no time axis in
the source graph, but a step computes it once for each frame. These copies are stacked on axis 0:
with four frames a step, a mean of shape [1, 64] becomes [4, 64].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops.base import Op
from irc.ops.elementwise import Elementwise
from irc.ops.reductions import GlobalPool, Reduction
from irc.ops.shapes import padded
from irc.ops.traits import Steppable, Types
from irc.passes.step.frames import Frames, NeedsAllFrames, StepBuilder, resized
from irc.passes.step.operators import Operand, clip_types, operand_axis, stepped
from irc.passes.step.time_axes import TimeAxis, time_of_result
from irc.stepping.timing import Cadence
from irc.tensor import Format, TensorType


@dataclass(frozen=True)
class SlidingValue(Frames):
    """A value without time in the source, which a step computes once for each of its frames."""

    kept_axis: int | None = None  # the axis of size 1 in `clip` that time was reduced to
    repeated: frozenset[int] = frozenset()  # the axes along which the value was broadcast

    def as_frames(self, b: StepBuilder, clip: TensorType, axis: int) -> Frames:
        """Arrange the step's copies as the frames of a sequence of type `clip`, along `axis`."""
        rate, node, one = self.cadence.rate, self.node, resized(clip.shape, axis, 1)
        if self.clip.size > math.prod(one):  # The value was repeated along that axis.
            node = b.part(b.reshape(node, (rate, *resized(one, axis, -1))), axis + 1, 0, 1)
        if rate > 1 and (outer := math.prod(one[:axis])) > 1:
            node = b.transpose(b.reshape(node, (rate, outer, -1)), (1, 0, 2))
        node = b.reshape(node, resized(one, axis, rate), clip.format)
        return Frames(node, clip, TimeAxis(axis), self.cadence)

    def as_output(self, b: StepBuilder) -> Frames:
        """An output gets a time axis: the one that its reduction kept, or a new first axis."""
        if self.kept_axis is None:
            return self.as_frames(b, TensorType(self.clip.dtype, (1, *self.clip.shape)), 0)
        return self.as_frames(b, self.clip, self.kept_axis)


def reduction_over_time(op: Op, x: Frames) -> Reduction | None:
    """The operator as a `Reduction` if it is a mean or a maximum over the time of x, else None."""
    op = op.as_reduction(x.clip) if isinstance(op, GlobalPool) else op
    is_mean = isinstance(op, ops.ReduceMean) and x.clip.dtype.is_float
    if isinstance(op, Reduction) and (is_mean or isinstance(op, ops.ReduceMax)):
        return op if x.time.axis in op.reduced_axes(x.clip) and x.time.sequences == 1 else None
    return None


def takes_last_frame(graph: Graph, node: AnyNode, x: Frames) -> bool:
    """Whether the node is `x[-1]` or `x[-1:]` along time, as in the head of a recurrent network."""
    op, (axis, sequences), shape = node.op, x.time, x.clip.shape
    if isinstance(op, ops.Gather) and graph.is_constant(node.operands[1]):
        indices = graph.constant(node.operands[1]).array.ravel().tolist()
        return (
            sequences == 1 and op.axis % len(shape) == axis and indices in ([-1], [shape[axis] - 1])
        )
    # In a clip of one frame, a slice that keeps all of time also gives the last frame.
    if not (isinstance(op, ops.Slice) and (taken := op.slices(len(shape))[axis]).start):
        return False
    # `x[1:]` drops the first frame, even if that leaves a clip with only its last.
    if taken.start > 0 and taken.stop > shape[axis]:
        return False
    last = [range(dim - 1 if own == axis else 0, dim) for own, dim in enumerate(shape)]
    return sequences == 1 and op.places(x.clip) == last


def latest(
    b: StepBuilder, x: Frames, clip: TensorType, op: Reduction | None = None
) -> SlidingValue:
    """For each frame of x, that frame itself, or the reduction `op` of the frames up to it.

    Each result has the type `clip`. A frame is reduced over its other axes first, and a pool then
    slides over those results.
    """
    axis, rate = x.time.axis, x.cadence.rate
    if op and (
        others := tuple(a for a in op.reduced_axes(x.clip) if a != axis and x.clip.shape[a] > 1)
    ):
        x = stepped(b, replace(op, axes=others, keep_dims=True), x)
    shape = x.clip.shape
    outer, frames, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    node = b.reshape(x.node, (1, outer, rate, inner), Format.NCHW if op else Format.ND)
    if op and frames > 1:
        whole = node.type.with_shape((1, outer, frames, inner))
        rows = Frames(node, whole, TimeAxis(2), x.cadence, x.cropped)
        pool = ops.AvgPool if isinstance(op, ops.ReduceMean) else ops.MaxPool
        node = stepped(b, pool(ksize=(frames, 1), pads=(frames - 1, 0, 0, 0)), rows).node
    node = _stacked(b, b.transpose(node, (0, 2, 1, 3)) if rate > 1 else node, clip, rate)
    kept_axis = axis if clip.rank == x.clip.rank else None
    return SlidingValue(node, clip, TimeAxis(0), x.cadence, kept_axis=kept_axis)


def _stacked(b: StepBuilder, node: AnyNode, clip: TensorType, rate: int) -> AnyNode:
    """Reshape `rate` values of type `clip` so that they are stacked on axis 0."""
    return b.reshape(node, (rate * math.prod(clip.shape[:1]), *clip.shape[1:]), clip.format)


def _delayed(b: StepBuilder, x: Frames, delay: int) -> AnyNode:
    """Delay a sliding value until its total latency is `delay` frames."""
    rows = math.prod(x.clip.shape[:1])
    by_rows = Cadence(x.cadence.rate * rows, x.cadence.delay * rows)
    return b.delayed(replace(x, cadence=by_rows), delay * rows)


def of_sliding_values(
    b: StepBuilder, op: Op, operands: Sequence[Operand], clip: TensorType
) -> SlidingValue:
    """Apply an operator to values that have one copy for each frame, such as a sliding mean.

    It takes the step's copies as one batch if it can, and is otherwise repeated for each copy.
    """
    pooled, types = [x for x in operands if isinstance(x, SlidingValue)], clip_types(operands)
    rate, given = pooled[0].cadence.rate, list(filter(None, operands))
    if any(x.cadence.rate != rate for x in pooled):
        raise NeedsAllFrames("combines values that have different frame rates")
    cadence = reduce(Cadence.joined, (x.cadence for x in pooled))
    nodes = [_delayed(b, x, cadence.delay) if isinstance(x, Frames) else x for x in operands]
    if isinstance(op, ops.Reshape) and nodes[0]:
        node = _stacked(b, nodes[0], clip, rate)
    elif isinstance(op, Steppable) and _takes_a_batch(op, given, types, clip):
        node = b.add(op.resized(0, rate * clip.shape[0], types), *nodes)
    else:
        pairs = list(zip(operands, nodes, strict=True))
        each = [b.add(op, *(_nth_copy(b, *pair, index) for pair in pairs)) for index in range(rate)]
        node = b.concat([_stacked(b, part, clip, 1) for part in each], 0)
    y = SlidingValue(node, clip, TimeAxis(0), cadence, kept_axis=_kept_axis(op, given, types, clip))
    if isinstance(op, ops.BroadcastTo | ops.Tile):
        ones = (axis for axis, dim in enumerate(padded(types[0].shape, clip.rank)) if dim == 1)
        return replace(y, repeated=frozenset(ones))
    return y


def _takes_a_batch(op: Steppable, given: Sequence[Operand], types: Types, clip: TensorType) -> bool:
    """Whether the operator treats the entries of axis 0 separately, as a batch of copies needs."""
    for position, x in enumerate(given):
        axis = operand_axis(op, 0, position, types)
        if isinstance(x, SlidingValue):
            if axis != 0 or x.clip.shape[0] != clip.shape[0]:
                return False
        elif axis is not None and (types[position].shape[axis] > 1 or isinstance(op, ops.Concat)):
            return False
    return True


def _nth_copy(b: StepBuilder, x: Operand, node: AnyNode | None, index: int) -> AnyNode | None:
    """Copy number `index` of a sliding operand. Any other operand is returned as it is."""
    if not (isinstance(x, SlidingValue) and node):
        return node
    rows = math.prod(x.clip.shape[:1])
    return b.reshape(b.part(node, 0, index * rows, rows), x.clip.shape, x.clip.format)


def _kept_axis(op: Op, given: Sequence[Operand], types: Types, clip: TensorType) -> int | None:
    """The axis of the result that continues an operand's reduced time axis, if there is one."""
    for position, x in enumerate(given):
        if isinstance(x, SlidingValue) and x.kept_axis is not None:
            if isinstance(op, ops.Reshape) and clip.rank < x.clip.rank:
                return None
            time = time_of_result(op, TimeAxis(x.kept_axis), position, types)
            return time.axis if time and clip.shape[time.axis] == 1 else None
    return None


def beside_frames(b: StepBuilder, op: Op, operands: Sequence[Operand]) -> list[Operand]:
    """Turn each sliding operand into frames, for an operator that also takes ordinary frames.

    In squeeze-and-excitation, frame t is then scaled by the mean of the window that ends at t.
    """
    types, given = clip_types(operands), list(filter(None, operands))
    position, x = next((p, x) for p, x in enumerate(given) if type(x) is Frames)
    axis = op.result_axis(x.time.axis, position, types) if isinstance(op, Steppable) else None

    def as_frames(pooled: SlidingValue) -> Frames:
        clip, own = pooled.clip, None
        if isinstance(op, Elementwise):
            clip, own = clip.with_shape(padded(clip.shape, max(t.rank for t in types))), axis
        elif isinstance(op, Steppable) and axis is not None:
            own = operand_axis(op, axis, given.index(pooled), types)
        repeated = {a + clip.rank - pooled.clip.rank for a in pooled.repeated}
        if own is None or x.time.sequences > 1 or (clip.shape[own] > 1 and own not in repeated):
            raise NeedsAllFrames("broadcasts a sliding value over all of time")
        whole = clip.with_shape(resized(clip.shape, own, x.clip.shape[x.time.axis]))
        return pooled.as_frames(b, whole, own)

    return [as_frames(x) if isinstance(x, SlidingValue) else x for x in operands]
