"""Interval arithmetic, with which range analysis bounds the elements of each value."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from irc.tensor import Array, DType


@dataclass(frozen=True)
class Interval:
    """Bounds on all the elements of a tensor. The default allows any finite number.

    An infinite `low` or `high` means only that there is no bound on that side. `infinite` and `nan`
    say whether an element may actually be an infinity or a NaN.
    """

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False  # Whether every element is an integer.
    infinite: bool = False
    nan: bool = False

    @staticmethod
    def of(values: Array | Iterable[float]) -> Interval:
        """Return the smallest interval that contains `values`."""
        array = values if isinstance(values, np.ndarray) else np.array(list(values), float)
        if not array.size:
            return Interval(0, 0, whole=True)
        low, high = float(array.min()), float(array.max())
        if math.isnan(low):
            return replace(Interval.of(array[~np.isnan(array)]), nan=True)
        infinite = math.isinf(low) or math.isinf(high)
        whole = low.is_integer() and high.is_integer() and bool((np.floor(array) == array).all())
        return Interval(low, high, whole, infinite)

    @staticmethod
    def of_dtype(dtype: DType) -> Interval:
        low, high = map(float, dtype.bounds)
        return Interval(low, high, whole=not dtype.is_float)

    @staticmethod
    def of_indices(size: int) -> Interval:
        """Return the range of valid indices into an axis of `size`, which is -1 if unknown."""
        return Interval(0, size - 1 if size > 0 else math.inf, whole=True)

    @staticmethod
    def around_zero(peak: float) -> Interval:
        return Interval(-peak, peak)

    @property
    def finite(self) -> bool:
        return not (self.infinite or self.nan)

    @property
    def peak(self) -> float:
        """The largest absolute value in the interval."""
        return max(-self.low, self.high)

    @property
    def least(self) -> float:
        """The smallest absolute value in the interval."""
        return max(self.low, -self.high, 0)

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high and not self.nan

    def between(self, low: float, high: float) -> Interval:
        """Return the range `low` to `high` of a function of these elements.

        NaNs are assumed to propagate, and infinities too if the new range is unbounded.
        """
        return Interval(low, high, False, self.infinite and math.isinf(high - low), self.nan)

    def clipped(self, limits: Interval) -> Interval:
        low, high = (min(max(end, limits.low), limits.high) for end in (self.low, self.high))
        return replace(self.between(low, high), whole=self.whole and limits.whole)

    def __or__(self, other: Interval) -> Interval:
        """Return the smallest interval that contains both."""
        return self._with(other, (self.low, self.high, other.low, other.high))

    def __neg__(self) -> Interval:
        return replace(self, low=-self.high, high=-self.low)

    def __abs__(self) -> Interval:
        return replace(self, low=self.least, high=self.peak)

    def __add__(self, other: Interval) -> Interval:
        opposed = math.isnan(self.low + other.high) or math.isnan(self.high + other.low)
        ends = (self.low + other.low, self.high + other.high)
        return self._with(other, ends, nan=self.infinite and other.infinite and opposed)

    def __sub__(self, other: Interval) -> Interval:
        return self + -other

    def __mul__(self, other: Interval) -> Interval:
        ends = (a and b and a * b for a in (self.low, self.high) for b in (other.low, other.high))
        nan = (self.infinite and not other.least) or (other.infinite and not self.least)
        return self._with(other, ends, nan)

    def __truediv__(self, other: Interval) -> Interval:
        return self * other.reciprocal()

    def reciprocal(self) -> Interval:
        if self.least:
            return Interval(1 / self.high, 1 / self.low, nan=self.nan)
        # The interval contains 0, whose reciprocal may be an infinity of either sign.
        return Interval(infinite=True, nan=self.nan)

    def maximum(self, other: Interval) -> Interval:
        return self._with(other, (max(self.low, other.low), max(self.high, other.high)))

    def minimum(self, other: Interval) -> Interval:
        return -(-self).maximum(-other)

    def summed(self, count: int) -> Interval:
        """Return the range of a sum of `count` such elements. A negative count is unknown."""
        counts = Interval(count, count, whole=True) if count >= 0 else Interval(0, whole=True)
        return replace(self * counts, nan=(self + self).nan)

    def _with(self, other: Interval, ends: Iterable[float], nan: bool = False) -> Interval:
        known = Interval.of(ends)
        low, high = (-math.inf, math.inf) if known.nan else (known.low, known.high)
        infinite = (self.infinite or other.infinite) and not math.isfinite(high - low)
        whole = self.whole and other.whole
        return Interval(low, high, whole, infinite, nan or self.nan or other.nan)

    def __str__(self) -> str:
        notes = {", whole": self.whole, ", or infinite": self.infinite, ", or NaN": self.nan}
        ends = f"{self.low + 0.0:.4g} to {self.high + 0.0:.4g}"
        return ends + "".join(note for note, holds in notes.items() if holds)


ANYTHING = Interval(infinite=True, nan=True)
