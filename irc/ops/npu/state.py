"""Operators that keep state from one step of a sequence to the next.

Each takes the clock, an int64[2] that holds the step's number and the sequence's length in frames,
which is -1 until the sequence has ended. Evaluated outside a `Memory`, each sees its initial state.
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
    """`delay` and `lengths` give the operand's `Cadence`: which frames arrive in each step."""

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
    state: str  # The name of the state that the operator reads or writes.
    # The source graph's state input that this stores, in whole or as one term of a sum.
    holds: str = ""
    scale: float = 1.0  # The stored values must be multiplied by this to give the real ones.

    def advance(self, held: Array | None, *operands: Any) -> tuple[Array, Array | None]:
        """Run one step on the state `held`, which is None in the first step.

        Returns the result, and the new state, or None if this operator does not write the state.
        """
        raise NotImplementedError

    def reference(self, *operands: Tensor) -> Array:
        return self.advance(None, *operands)[0]


@dataclass
class Memory:
    """The states of one sequence, for stateful operators that are evaluated on the host."""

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
    """A ring buffer. The result is the previous `keep` frames along `axis`, followed by x.

    With a `border`, frames outside the sequence are padded as in Pad; "edge" cycles through the
    outermost `spacing` frames. `shared` means that other consumers of x may treat those frames as
    real ones. For quantized values, `value` is the zero point. `order` is the permutation from the
    axes of the state input `holds` to those of x.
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
        """Bound the result, allowing for a feed that starts a model's own state from any values."""
        first = Interval.of_dtype(x.type.dtype) if self.holds else Interval.of([self.value])
        return x.range | first

    def filling(self, dtype: DType) -> Array:
        return dtype.narrow(np.array(self.value))

    def outside(self, rate: int, clock: Clock) -> tuple[range, range]:
        """Return the window's positions that lie before the sequence, and those after its end."""
        cadence, size = self.cadence(rate), (self.keep + rate) * bool(self.border)
        first = cadence.frames(clock).start - self.keep
        end = size if clock.total == OPEN else cadence.length(clock.total) - first
        return range(min(-first, size)), range(max(end, 0), size)

    def repeats(self, rate: int, clock: Clock) -> list[tuple[int, int]]:
        """Return the (target, source) copies, in order, that pad an edge or reflect border."""
        cadence, (before, after) = self.cadence(rate), self.outside(rate, clock)
        first = cadence.frames(clock).start - self.keep
        last, edge = cadence.real(clock).stop - 1 - first, self.border == "edge"
        copies = [(at, at - self.spacing if edge else 2 * last - at) for at in after]
        copies += [(at, at + self.spacing if edge else -2 * first - at) for at in before[::-1]]
        # A copy whose source is outside the window is dropped: no real output reads its target in
        # this step.
        return [copy for copy in copies if 0 <= copy[1] < self.keep + rate]

    def pad(self, window: Array, filling: Array, clock: Clock) -> None:
        """Write the border into `window`, in place. Its first axis must be the frames."""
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
    """The value that npu.Carry stored in the previous step, or zeros in the first step."""

    dtype: DType
    shape: Ints
    format: Format = Format.ND

    def infer(self, clock: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape, self.format)

    def advance(self, held: Array | None, *operands: Any) -> tuple[Array, Array | None]:
        return np.zeros(self.shape, self.dtype.numpy) if held is None else held, None


@operator
class Carry(Stateful):
    """Returns x unchanged, and stores it for the next step's npu.Recall."""

    def infer(self, x: TensorType, clock: TensorType) -> TensorType:
        return x

    def advance(self, held: Array | None, *operands: Any) -> tuple[Array, Array | None]:
        return operands[0].array, operands[0].array


@operator
class Coverage(Paced, Conversion, Bounded):
    """The factor that corrects a sliding mean over time near the ends of a sequence.

    For each output frame it is `taps` divided by the number of taps that count, so it is 1 away
    from the ends. Taps count from `counted[0]` frames before the sequence to `counted[1]` frames
    after it. The mean gives `rate` frames a step, `delay` frames late, and `lengths` describes its
    operand.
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
