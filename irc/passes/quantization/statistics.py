"""The statistics that calibration keeps of a value, and the int8 range that they give."""

import numpy as np

from irc.options import RangeMethod
from irc.passes.quantization.encoding import GREATEST, LEAST
from irc.tensor import Array

# A value's bin is its sign, its exponent and five more bits, so no range is needed in advance.
_DROPPED_BITS = 18
_BINS = 1 << 32 - _DROPPED_BITS
_CHUNK = 1 << 18
_TAIL = 1e-4  # A percentile range leaves out this share of the values at each end.
_SHRINKINGS = np.geomspace(1, 1 / 64, 200)


class Statistics:
    """One value's range, histogram, and the mean and the peak of each of its channels."""

    def __init__(self, method: RangeMethod | None) -> None:
        """If `method` is None, the range is the minimum and maximum until another is chosen."""
        self.low, self.high, self.method = 0.0, 0.0, method or RangeMethod.MINMAX
        self.channel_peaks: Array = np.zeros(())
        self._counts = None if method is RangeMethod.MINMAX else np.zeros(_BINS, np.int64)
        self._sums: Array | float = 0.0
        self._samples = 0
        self._ranges: dict[RangeMethod, tuple[float, float]] = {}

    @np.errstate(all="ignore")
    def add(self, values: Array) -> bool:
        """Take in one sample's values, and return whether all values so far are finite."""
        others = tuple(axis for axis in range(values.ndim) if axis != 1)
        lows, highs = values.min(others), values.max(others)
        self.low = float(np.minimum(self.low, lows.min()))  # Unlike min, this keeps a NaN.
        self.high = float(np.maximum(self.high, highs.max()))
        self.channel_peaks = np.maximum(self.channel_peaks, np.maximum(-lows, highs))
        self._sums += values.mean(others, np.float64)
        self._samples += 1
        if self._counts is not None:
            bits = values.astype(np.float32, copy=False).ravel("K").view(np.uint32)
            for start in range(0, bits.size, _CHUNK):
                bins = bits[start : start + _CHUNK] >> _DROPPED_BITS
                self._counts += np.bincount(bins, minlength=_BINS)
        return bool(np.isfinite(self.span))

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def channel_means(self) -> Array:
        return np.asarray(self._sums / self._samples)

    def range(self) -> tuple[float, float]:
        """The range that int8 is to cover, by `method`. Call it after the last `add`."""
        if self._counts is None or self.method is RangeMethod.MINMAX or self.low == self.high:
            return self.low, self.high
        if self.method not in self._ranges:
            bins = np.flatnonzero(self._counts)
            bins = bins[bins % (_BINS // 2) > 0]  # Zero is exact in any range.
            outer_bits = (bins.astype(np.uint32) + 1 << _DROPPED_BITS) - 1
            values = outer_bits.view(np.float32).astype(np.float64).clip(self.low, self.high)
            order = values.argsort()
            choose = _percentiles if self.method is RangeMethod.PERCENTILE else _least_squared_error
            found = choose(values[order], self._counts[bins][order]) if bins.size else (0.0, 0.0)
            self._ranges[self.method] = found
        return self._ranges[self.method]


def _percentiles(values: Array, counts: Array) -> tuple[float, float]:
    total, below = counts.sum(), counts.cumsum()
    left_out = int(total * _TAIL)
    first, last = np.searchsorted(below, [left_out + 1, total - left_out])
    return float(values[first]), float(values[last])


def _least_squared_error(values: Array, counts: Array) -> tuple[float, float]:
    """Return the range with the least squared error from clipping plus rounding.

    Clipping a value costs its squared distance to the range, and rounding costs step^2 / 12.
    """
    lows, highs = min(values[0], 0) * _SHRINKINGS, max(values[-1], 0) * _SHRINKINGS
    below = np.maximum(lows[:, None] - values, 0) ** 2 @ counts
    above = np.maximum(values - highs[:, None], 0) ** 2 @ counts
    steps = (highs - lows[:, None]) / (GREATEST - LEAST)
    errors = below[:, None] + above + counts.sum() * steps**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])
