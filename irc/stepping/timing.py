"""When the frames of a value are computed, in a graph that runs a step at a time.

A convolution of three frames, padded by one at each end, finishes frame 0 once frame 1 is in. With
one frame a step its results are one frame late, and there are as many of them as inputs:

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
    step: int = 0  # how many have run
    total: int = OPEN  # the frames of the whole sequence, once that has ended


@dataclass(frozen=True)
class Cadence:
    rate: int  # frames a step
    delay: int = 0
    # The value's frames for sequences of 0, 1, ... frames, over one period of its strides.
    lengths: tuple[int, ...] = (0, 1)

    def length(self, total: int) -> int:
        periods, rest = divmod(total, self._period)
        return periods * self._gain + self.lengths[rest]

    def frames(self, clock: Clock) -> range:
        """Those that this step computes. Any that are not `real` hold nothing of use."""
        first = clock.step * self.rate - self.delay
        return range(first, first + self.rate)

    def real(self, clock: Clock) -> range:
        """The frames that the sequence has, as far as is known."""
        end = self.frames(clock).stop if clock.total == OPEN else self.length(clock.total)
        return range(end)

    def lengths_after(self, results: Callable[[int], int], stride: int) -> tuple[int, ...]:
        """The `lengths` of what an operator of this stride makes of the value."""
        period = self._period * stride // math.gcd(self._gain, stride)
        return tuple(results(self.length(total)) for total in range(period + 1))

    def joined(self, other: Cadence) -> Cadence:
        """That of a value computed from both: as late as the later, as long as the shorter."""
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
    """A value's frames: their axis, and when they come."""

    axis: int
    cadence: Cadence

    def __str__(self) -> str:
        late = f", {self.cadence.delay} late" if self.cadence.delay else ""
        return f"{self.cadence.rate} a step on axis {self.axis}{late}"


@dataclass(frozen=True)
class Stepping:
    """How a sequence passes through a step. With no tracks, one push is one step."""

    tracks: Mapping[str, Track] = field(default_factory=dict)  # of the inputs and the outputs
    clock: str | None = None  # the input that takes the `Clock`, as int64[2]
    states: Mapping[str, TensorType] = field(default_factory=dict)  # inputs that the step carries
    sliding: Mapping[str, int] = field(default_factory=dict)  # operator -> the frames that it sees
