"""Operators that remember something from one step of a sequence to the next.

Each takes the clock, an int64[2] of the step's number and of the sequence's frames, which are -1
until it has ended. Evaluated alone, each finds its memory as it is at the start.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from irc.ops.base import Ints, Op, attributes, constraint, operator
from irc.ops.common_constraints import not_among
from irc.ops.interval import Interval
from irc.ops.shapes import with_dims
from irc.ops.traits import AlongOneAxis, Bounded, ChannelsFirst, Conversion, Move, Operand
from irc.stepping.timing import OPEN, Cadence, Clock
from irc.tensor import Array, DType, Format, Tensor, TensorType

CLOCK = TensorType(DType.INT64, (2,))


@attributes
class Clocked(Op):
    @constraint("clock-type")
    def clock_fits(self, clock: TensorType) -> str | None:
        """The clock must be int64[2]."""
        return None if clock == CLOCK else f"it is {clock}"


@attributes
class Paced(Clocked):
    """`delay` and `lengths` say which frames of the sequence each step brings."""

    delay: int = 0
    lengths: Ints = (0, 1)

    @constraint("cadence-lengths")
    def lengths_grow(self) -> str | None:
        """lengths must have two entries or more, the last above the first."""
        grows = len(self.lengths) > 1 and self.lengths[-1] > self.lengths[0]
        return None if grows else f"lengths is {list(self.lengths)}"

    def cadence(self, rate: int) -> Cadence:
        return Cadence(rate, self.delay, self.lengths)


@attributes
class Stateful(Clocked):
    state: str  # the name of what it remembers
    holds: str = ""  # the input of the user's graph that this is, or is one term of
    scale: float = 1.0  # what it remembers stands for so many times as much

    def advance(self, held: Array | None, *operands: Any) -> tuple[Array, Array | None]:
        """The result, and what to hold until the next step, if that is this operator's to say."""
        raise NotImplementedError

    def reference(self, *operands: Tensor) -> Array:
        return self.advance(None, *operands)[0]


@dataclass
class Memory:
    """What the stateful operators of one sequence hold, where they run on the host."""

    held: dict[str, Array] = field(default_factory=dict)
    _next: dict[str, Array] = field(default_factory=dict)

    def evaluate(self, op: Op, operands: Sequence[Tensor | None]) -> Tensor:
        if not isinstance(op, Stateful):
            return op.evaluate(operands)
        type = op.result_type([tensor.type if tensor else None for tensor in operands])
        result, kept = op.advance(self.held.get(op.state), *operands)
        if kept is not None:
            self._next[op.state] = kept.copy()
        return Tensor(type, result)

    def end_step(self) -> None:
        self.held, self._next = self._next, {}


@operator
class Ring(Paced, Stateful, AlongOneAxis, ChannelsFirst, Move, Bounded):
    """The last `keep` frames along `axis`, and then those of x.

    With a `border`, frames outside the sequence are padding, as in Pad; "edge" repeats the
    outermost `spacing` frames in turn. `shared` says that other readers of x may take those frames
    for real ones. Integers that stand for floats have `value` for 0. `order` has the axes of the
    input that it holds, as x has them.
    """

    axis: int
    keep: int
    border: str = ""
    value: float = 0.0
    spacing: int = 1
    shared: bool = False
    order: Ints = ()

    @constraint("ring-window")
    def window_fits(self, x: TensorType) -> str | None:
        """x must be static with frames on axis, keep 0 or more, and spacing 1 or more."""
        fits = x.is_static and 0 <= self.axis < x.rank and x.shape[self.axis] > 0
        if fits and self.keep >= 0 and self.spacing > 0:
            return None
        return f"x is {x}, axis is {self.axis}, keep is {self.keep} and spacing is {self.spacing}"

    @constraint("pad-mode")
    def border_is_known(self) -> str | None:
        """border, if it is set, must be "constant", "edge" or "reflect"."""
        return not_among(self.border, ("", "constant", "edge", "reflect"))

    @property
    def fills(self) -> bool:
        return True

    def infer(self, x: TensorType, clock: TensorType) -> TensorType:
        return with_dims(x, [(self.axis, self.keep + x.shape[self.axis])])

    def bounds(self, x: Operand, clock: Operand) -> Interval:
        """A feed may start a model's own state from any values."""
        first = Interval.of_dtype(x.type.dtype) if self.holds else Interval.of([self.value])
        return x.range | first

    def filling(self, dtype: DType) -> Array:
        return dtype.narrow(np.array(self.value))

    def outside(self, rate: int, clock: Clock) -> tuple[range, range]:
        """The places of the window that need padding: before the sequence, and after it."""
        cadence, size = self.cadence(rate), (self.keep + rate) * bool(self.border)
        first = cadence.frames(clock).start - self.keep
        end = size if clock.total == OPEN else cadence.length(clock.total) - first
        return range(min(-first, size)), range(max(end, 0), size)

    def repeats(self, rate: int, clock: Clock) -> list[tuple[int, int]]:
        """In order, each place of the window that is padded with a copy, and the place copied."""
        cadence, (before, after) = self.cadence(rate), self.outside(rate, clock)
        first = cadence.frames(clock).start - self.keep
        last, edge = cadence.real(clock).stop - 1 - first, self.border == "edge"
        copies = [(at, at - self.spacing if edge else 2 * last - at) for at in after]
        copies += [(at, at + self.spacing if edge else -2 * first - at) for at in before[::-1]]
        # With its source outside the window, no real result reads a place yet, or any more.
        return [copy for copy in copies if 0 <= copy[1] < self.keep + rate]

    def pad(self, window: Array, filling: Array, clock: Clock) -> None:
        """Write the border into a window whose first axis is the frames."""
        rate = len(window) - self.keep
        if self.border == "constant":
            before, after = self.outside(rate, clock)
            window[: len(before)] = window[after.start :] = filling
        else:
            for place, source in self.repeats(rate, clock):
                window[place] = window[source]

    def advance(self, held: Array | None, *operands: Any) -> tuple[Array, Array | None]:
        x, clock = operands
        filling = self.filling(x.type.dtype)
        if held is None:
            held = np.broadcast_to(filling, with_dims(x.type, [(self.axis, self.keep)]).shape)
        window = np.concatenate([held, x.array], self.axis)
        frames = np.moveaxis(window, self.axis, 0)
        self.pad(frames, filling, Clock(*clock.array.tolist()))
        return window, np.moveaxis(frames[len(frames) - self.keep :], 0, self.axis)


@operator
class Recall(Stateful):
    """What npu.Carry was given in the last step; zeros in the first."""

    dtype: DType
    shape: Ints
    format: Format = Format.ND

    def infer(self, clock: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape, self.format)

    def advance(self, held: Array | None, *operands: Any) -> tuple[Array, Array | None]:
        return np.zeros(self.shape, self.dtype.numpy) if held is None else held, None


@operator
class Carry(Stateful):
    """x, which is kept for the next step's npu.Recall."""

    def infer(self, x: TensorType, clock: TensorType) -> TensorType:
        return x

    def advance(self, held: Array | None, *operands: Any) -> tuple[Array, Array | None]:
        return operands[0].array, operands[0].array


@operator
class Coverage(Paced, Conversion, Bounded):
    """For each frame of a mean over time, its taps over those that count: 1, but near the ends.

    The mean gives `rate` frames a step, `delay` late, and `lengths` are those of its operand.
    Taps count from `counted[0]` frames before the sequence to `counted[1]` after it.
    """

    rate: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    counted: Ints = (0, 0)
    dtype: DType

    @constraint("coverage-window")
    def window_fits(self) -> str | None:
        """rate, taps, stride and dilation must be positive, and counted have two entries."""
        steps = [self.rate, self.taps, self.stride, self.dilation]
        fits = min(steps) > 0 and len(self.counted) == 2
        return None if fits else f"they are {steps} and {list(self.counted)}"

    def infer(self, clock: TensorType) -> TensorType:
        return TensorType(self.dtype, (self.rate,))

    def bounds(self, clock: Operand) -> Interval:
        return Interval(1, self.taps)

    def reference(self, clock: Tensor) -> Array:
        now, cadence = Clock(*clock.array.tolist()), self.cadence(self.rate)
        starts = np.array(cadence.frames(now), np.float64) * self.stride - self.before
        end = np.inf if now.total == OPEN else cadence.length(now.total) + self.counted[1]
        first = np.maximum(np.ceil((-self.counted[0] - starts) / self.dilation), 0)
        stop = np.minimum(np.ceil((end - starts) / self.dilation), self.taps)
        return self.taps / np.maximum(stop - first, 1)
