"""Lowered functions that the DPU computes with one lookup in its table."""

import numpy as np

from irc.ops.base import attributes, constraint, operator
from irc.ops.elementwise import FloatUnary
from irc.ops.interval import Interval
from irc.ops.traits import Bounded, Operand
from irc.tensor import Array


@attributes
class Table(FloatUnary, Bounded):
    """A positive, monotonic curve of x clamped to `low`..`high`, rescaled to lie within 0..1.

    The result is `(curve(x) - minimum) / maximum`, so it is exactly 0 at one end.
    """

    low: float
    high: float

    @constraint("table-span")
    def span_fits(self) -> str | None:
        """high must be from 1 to 65504 above low, and the curve finite and positive at both."""
        fits = 1 <= self.high - self.low <= 65504
        with np.errstate(all="ignore"):
            ends = self.curve(np.array([self.low, self.high]))
        fits = fits and bool((np.isfinite(ends) & (ends > 0)).all())
        return None if fits else f"low is {self.low} and high is {self.high}"

    def curve(self, x: Array) -> Array:
        raise NotImplementedError

    def apply(self, x: Array) -> Array:
        ends = self.curve(np.array([self.low, self.high]))
        values = self.curve(np.clip(x, self.low, self.high).astype(np.float64))
        return np.asarray((values - ends.min()) / ends.max(), x.dtype)

    def bounds(self, x: Operand) -> Interval:
        return Interval(0, 1, nan=x.range.nan)


@operator
class PowerTable(Table):
    """`x ** exponent`, with x clamped to `low`..`high`, minus its minimum, over its maximum."""

    exponent: float

    def curve(self, x: Array) -> Array:
        return np.asarray(x**self.exponent)


@operator
class ExpTable(Table):
    """`exp(rate * x)`, with x clamped to `low`..`high`, minus its minimum, over its maximum."""

    rate: float = 1

    def curve(self, x: Array) -> Array:
        return np.asarray(np.exp(self.rate * x))
