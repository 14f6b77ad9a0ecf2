"""Converts one operator into its work in a step.

The `Steppable` trait says how an operator behaves along time. It either treats each frame
separately, or slides a window over the frames, or needs them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

from irc.ir.graph import AnyNode
from irc.ops import BroadcastTo, Concat, Mul, Pad, Reshape, Slice, npu
from irc.ops.base import Op
from irc.ops.pools import AveragePooling, WindowPool
from irc.ops.shapes import along
from irc.ops.traits import Conversion, Move, Reach, Steppable, Types
from irc.ops.window import spatial_index
from irc.passes.step.frames import Frames, NeedsAllFrames, Padding, StepBuilder, rate_after, resized
from irc.passes.step.time_axes import TimeAxis, reshaped
from irc.stepping.timing import Cadence
from irc.tensor import Shape, TensorType

Operand: TypeAlias = Frames | AnyNode | None  # A plain node has no time axis.


def clip_types(operands: Sequence[Operand]) -> list[TensorType]:
    """The types that the given operands have in the graph of whole sequences."""
    return [x.clip if isinstance(x, Frames) else x.type for x in operands if x]


def stepped(b: StepBuilder, op: Op, *operands: Operand) -> Frames:
    """Add the nodes that apply `op` to one step's frames, or raise `NeedsAllFrames`."""
    if not isinstance(op, Steppable):
        raise NeedsAllFrames
    x, types = operands[0], clip_types(operands)
    clip = op.infer(*(each and clip_types([each])[0] for each in operands))
    if isinstance(op, Reshape) and isinstance(x, Frames):
        return _reshaped(b, x, clip, op.shape)
    given = enumerate(filter(None, operands))
    timed = [(position, x) for position, x in given if isinstance(x, Frames)]
    times = {(op.result_axis(x.time.axis, p, types), x.time.sequences) for p, x in timed}
    axis, sequences = times.pop()
    if axis is not None and not times:
        return _frame_by_frame(b, op, operands, clip, TimeAxis(axis, sequences))
    is_alone = isinstance(x, Frames) and len(timed) == x.time.sequences == 1
    if isinstance(x, Frames) and is_alone and (reach := op.reach(x.time.axis, types)):
        others = [each for each in operands[1:] if not isinstance(each, Frames)]
        return _over_a_window(b, op, x, others, clip, reach)
    if isinstance(op, Slice):
        advice = "a slice of time must count its start from the start, and its end from the end"
        raise NeedsAllFrames(advice=advice)
    raise NeedsAllFrames


def _frame_by_frame(
    b: StepBuilder, op: Steppable, operands: Sequence[Operand], clip: TensorType, time: TimeAxis
) -> Frames:
    """Apply an operator that treats each frame separately.

    Each operand is first delayed to the latency of the slowest, as a residual is to its branch's.
    """
    types, timed = clip_types(operands), [x for x in operands if isinstance(x, Frames)]
    paces = {(x.cadence.rate, x.clip.shape[x.time.axis]) for x in timed}
    if paces != {(timed[0].cadence.rate, clip.shape[time.axis])}:
        raise NeedsAllFrames("broadcasts a frame over all of time")
    cadence = reduce(Cadence.joined, (x.cadence for x in timed))
    size = time.sequences * cadence.rate
    inputs: list[AnyNode | None] = []
    for x in operands:
        if isinstance(x, Frames):
            inputs.append(b.delayed(x, cadence.delay))
        else:
            axis = operand_axis(op, time.axis, sum(map(bool, inputs)), types) if x else None
            inputs.append(_fitted_to_step(b, op, x, axis, size) if x and axis is not None else x)
    node = b.add(op.resized(time.axis, size, types), *inputs)
    y = Frames(node, clip, time, cadence, any(x.cropped for x in timed))
    if len(operands) > 1 or not isinstance(op, Move | Conversion):
        return y
    axis = timed[0].time.axis
    return _still_padded(
        timed[0], y, lambda w: b.add(op.resized(time.axis, w.type.shape[axis], types), w)
    )


def _still_padded(x: Frames, y: Frames, move: Callable[[AnyNode], AnyNode]) -> Frames:
    """Return y, which is `move(x)`, with x's record of its padding extended by that move."""
    if not (padding := x.padding):
        return y
    return replace(y, padding=padding._replace(moves=lambda window: move(padding.moves(window))))


def operand_axis(op: Steppable, axis: int, position: int, types: Types) -> int | None:
    """The axis of operand number `position` that becomes `axis` of the result, if there is one."""
    axes = range(types[position].rank)
    return next((own for own in axes if op.result_axis(own, position, types) == axis), None)


def _fitted_to_step(b: StepBuilder, op: Op, x: AnyNode, axis: int, size: int) -> AnyNode:
    """Resize an operand that does not depend on time, to go with a step of `size` frames.

    Its `axis` lines up with time, so its entries along that axis must all be equal.
    """
    if x.type.shape[axis] > 1:
        values = b.graph.constant(x.name).array if b.graph.is_constant(x.name) else None
        if values is None or (values != values.take([0], axis)).any():
            raise NeedsAllFrames(
                f"takes {x.origin}, which has entries for a fixed number of frames"
            )
        x = b.part(x, axis, 0, 1)
    if isinstance(op, Concat) and size > 1:
        return b.add(BroadcastTo(shape=resized(x.type.shape, axis, size)), x)
    return x


def _reshaped(b: StepBuilder, x: Frames, clip: TensorType, written: Shape) -> Frames:
    """Apply a Reshape, whose result has the type `clip` in the graph of whole sequences.

    Merging time with the axes after it multiplies the frames of a step, and splitting time divides
    them.
    """
    time = reshaped(x.time, x.clip.shape, clip.shape, written)
    if time is None:
        raise NeedsAllFrames("mixes the time axis with other axes")
    old, new = (
        x.clip.shape[x.time.axis] // x.time.sequences,
        clip.shape[time.axis] // time.sequences,
    )
    if max(old, new) % min(old, new):
        raise NeedsAllFrames("splits time at places that depend on the sequence's length")
    up, down = max(new // old, 1), max(old // new, 1)
    rate, delay = rate_after(x.cadence.rate, up, down), -(-x.cadence.delay // down) * down
    lengths = x.cadence.lengths_after(lambda frames: frames * up // down, down)

    def reshape(node: AnyNode) -> AnyNode:
        size = node.type.size * clip.shape[time.axis] // clip.size
        return b.reshape(node, resized(clip.shape, time.axis, size), clip.format)

    cadence = Cadence(rate, delay * up // down, lengths)
    y = Frames(reshape(b.delayed(x, delay)), clip, time, cadence, x.cropped or down > 1)
    return _still_padded(x, y, reshape) if old == new else y


def _over_a_window(
    b: StepBuilder,
    op: Steppable,
    x: Frames,
    others: list[AnyNode | None],
    clip: TensorType,
    reach: Reach,
) -> Frames:
    """Apply an operator that slides along time, such as a convolution, to a window of a ring."""
    axis, types = x.time.axis, clip_types([x, *others])
    if isinstance(op, WindowPool) and _should_be_separated(op, x, reach):
        in_space, in_time = op.separated(axis, x.clip)
        return stepped(b, in_time, stepped(b, in_space, x))
    window = b.window(x, reach)

    def applied(node: AnyNode) -> AnyNode:
        for part in op.on_window(axis, types, window.cut, node.type.shape[axis]):
            node = b.add(part, node, *others)
        return node

    y = Frames(applied(window.node), clip, x.time, window.cadence, x.cropped)
    if isinstance(op, Pad):
        return replace(y, padding=Padding(x, reach, applied))
    if isinstance(op, AveragePooling):
        return _averaged_at_the_ends(b, op, x, y, reach)
    return replace(y, cropped=x.cropped or min(reach.before, reach.after) < 0)


def _should_be_separated(op: WindowPool, x: Frames, reach: Reach) -> bool:
    """Whether to split a pool into one over space and one over time.

    The ring then holds the smaller, pooled frames, and no frame is pooled over space twice.
    """
    rounds = isinstance(op, AveragePooling) and not x.clip.dtype.is_float
    in_space = sum(taps > 1 for taps in op.spatial(op.ksize, x.clip)) > 1
    return reach.span > reach.stride and in_space and not (rounds or x.padding)


def _averaged_at_the_ends(
    b: StepBuilder, op: AveragePooling, x: Frames, y: Frames, reach: Reach
) -> Frames:
    """Correct an average pool near the ends of the sequence, where padding must not count.

    y divides by the whole kernel size, so it is multiplied by that size over the number of taps
    that count.
    """
    given = op.given_windows(x.clip)[spatial_index(x.time.axis, x.clip.format) or 0]
    counted = (given.before, given.after) if op.count_include_pad else (0, 0)
    if counted == (reach.before, reach.after):
        return y
    if not y.clip.dtype.is_float:
        raise NeedsAllFrames("rounds a mean of integers whose count of frames varies")
    coverage = npu.Coverage(
        rate=y.cadence.rate,
        delay=y.cadence.delay,
        lengths=x.cadence.lengths,
        taps=given.taps,
        stride=given.stride,
        dilation=given.dilation,
        before=given.before,
        counted=counted,
        dtype=y.clip.dtype,
    )
    factors = b.reshape(b.add(coverage, b.clock), along(y.time.axis, coverage.rate, y.clip.rank))
    return replace(y, node=b.add(Mul(), y.node, factors))
