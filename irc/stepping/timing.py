"""Describes which frames of a value each step computes, in a graph that runs step by step.

For example, a convolution over three frames, padded by one at each end, can compute frame 0 only
once input frame 1 has arrived. With one frame a step, its results are one frame late:

    step     0   1   2   3   4 (at the end of a sequence of 4 frames)
    input    0   1   2   3   -
    result   -   0   1   2   3         Cadence(rate=1, delay=1, lengths=(0, 1))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from irc.tensor import TensorType

OPEN = -1


class Clock(NamedTuple):
    step: int = 0  # The number of steps that have already run.
    total: int = OPEN  # The sequence's length in frames, or OPEN until it has ended.


@dataclass(frozen=True)
class Cadence:
    rate: int  # The number of frames that each step computes.
    delay: int = 0
    # `lengths[n]` is the value's frame count for an input of n frames. The table covers one period
    # of the strides, and `length` extends it.
    lengths: tuple[int, ...] = (0, 1)

    def length(self, total: int) -> int:
        periods, rest = divmod(total, self._period)
        return periods * self._gain + self.lengths[rest]

    def frames(self, clock: Clock) -> range:
        """Return the frame indices that this step computes. Those outside `real` hold garbage."""
        first = clock.step * self.rate - self.delay
        return range(first, first + self.rate)

    def real(self, clock: Clock) -> range:
        """Return the frame indices that exist in the sequence, as far as is known at `clock`."""
        end = self.frames(clock).stop if clock.total == OPEN else self.length(clock.total)
        return range(end)

    def lengths_after(self, results: Callable[[int], int], stride: int) -> tuple[int, ...]:
        """Return the `lengths` of the result of an operator that reads this value with `stride`.

        `results` maps the operator's input frame count to its output frame count.
        """
        period = self._period * stride // math.gcd(self._gain, stride)
        return tuple(results(self.length(total)) for total in range(period + 1))

    def joined(self, other: Cadence) -> Cadence:
        """Return the cadence of a value computed from both values.

        It has the longer of their delays, and the shorter of their lengths.
        """
        totals = range(math.lcm(self._period, other._period) + 1)
        lengths = tuple(min(self.length(total), other.length(total)) for total in totals)
        return Cadence(self.rate, max(self.delay, other.delay), lengths)

    @property
    def _period(self) -> int:
        return len(self.lengths) - 1

    @property
    def _gain(self) -> int:
        return self.lengths[-1] - self.lengths[0]


@dataclass(frozen=True)
class Track:
    """The time axis of a value, and the cadence at which its frames are computed."""

    axis: int
    cadence: Cadence

    def __str__(self) -> str:
        late = f", {self.cadence.delay} late" if self.cadence.delay else ""
        return f"{self.cadence.rate} a step on axis {self.axis}{late}"


@dataclass(frozen=True)
class Stepping:
    """Describes how a step's inputs and outputs relate to the whole sequence.

    If `tracks` is empty there is no time axis, and each push runs exactly one step.
    """

    # The time axis and cadence of each input and output that has one.
    tracks: Mapping[str, Track] = field(default_factory=dict)
    clock: str | None = None  # The name of the input that receives the `Clock`, as int64[2].
    # The source graph's inputs that became state, which is kept between steps.
    states: Mapping[str, TensorType] = field(default_factory=dict)
    # For each reduction over time that became a sliding window, the window's length in frames.
    sliding: Mapping[str, int] = field(default_factory=dict)
