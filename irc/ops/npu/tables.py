"""Functions that are one look-up in the DPU's table."""

import numpy as np

from irc.ops.base import attributes, constraint, operator
from irc.ops.elementwise import FloatUnary
from irc.ops.interval import Interval
from irc.ops.traits import Bounded, Operand
from irc.tensor import Array


@attributes
class Table(FloatUnary, Bounded):
    """A positive, monotonic curve from `low` to `high`, flat beyond them, and fitted into 0..1.

    The result is the curve less its least value, over its greatest, so one end is exactly 0.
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
    """`x ** exponent` from `low` to `high` and flat beyond, less its least, over its greatest."""

    exponent: float

    def curve(self, x: Array) -> Array:
        return np.asarray(x**self.exponent)


@operator
class ExpTable(Table):
    """`exp(rate * x)` from `low` to `high` and flat beyond, less its least, over its greatest."""

    rate: float = 1

    def curve(self, x: Array) -> Array:
        return np.asarray(np.exp(self.rate * x))
