"""What calibration keeps of a tensor, in bounded memory, and the range to take from it."""

import numpy as np

from irc.options import RangeMethod
from irc.passes.quantization.encoding import GREATEST, LEAST
from irc.tensor import Array

# A value's bin is its sign, its exponent and five more bits, so no range is needed in advance.
_DROPPED_BITS = 18
_BINS = 1 << 32 - _DROPPED_BITS
_CHUNK = 1 << 18
_TAIL = 1e-4  # of the values, which a percentile range leaves out at each end
_SHRINKINGS = np.geomspace(1, 1 / 64, 200)


class Statistics:
    def __init__(self, method: RangeMethod) -> None:
        self.low, self.high, self._method = 0.0, 0.0, method
        self._counts = None if method is RangeMethod.MINMAX else np.zeros(_BINS, np.int64)
        self._sums: Array | float = 0.0
        self._samples = 0

    def add(self, values: Array) -> None:
        self.low = float(np.minimum(self.low, values.min()))  # which keeps a NaN
        self.high = float(np.maximum(self.high, values.max()))
        self._sums += values.mean(tuple(a for a in range(values.ndim) if a != 1), np.float64)
        self._samples += 1
        if self._counts is not None:
            bits = values.astype(np.float32, copy=False).ravel("K").view(np.uint32)
            for start in range(0, bits.size, _CHUNK):
                bins = bits[start : start + _CHUNK] >> _DROPPED_BITS
                self._counts += np.bincount(bins, minlength=_BINS)

    @property
    def span(self) -> float:
        return self.high - self.low

    @property
    def channel_means(self) -> Array:
        return np.asarray(self._sums / self._samples)

    def range(self) -> tuple[float, float]:
        if self._counts is None or self.low == self.high:
            return self.low, self.high
        bins = np.flatnonzero(self._counts)
        bins = bins[bins % (_BINS // 2) > 0]  # zero is exact in any range
        outer_bits = (bins.astype(np.uint32) + 1 << _DROPPED_BITS) - 1
        values = outer_bits.view(np.float32).astype(np.float64).clip(self.low, self.high)
        order = values.argsort()
        choose = _percentiles if self._method is RangeMethod.PERCENTILE else _least_squared_error
        return choose(values[order], self._counts[bins][order]) if bins.size else (0.0, 0.0)


def _percentiles(values: Array, counts: Array) -> tuple[float, float]:
    total, below = counts.sum(), counts.cumsum()
    left_out = int(total * _TAIL)
    first, last = np.searchsorted(below, [left_out + 1, total - left_out])
    return float(values[first]), float(values[last])


def _least_squared_error(values: Array, counts: Array) -> tuple[float, float]:
    """Clipping costs the square of the distance, and rounding a twelfth of a step's square."""
    lows, highs = min(values[0], 0) * _SHRINKINGS, max(values[-1], 0) * _SHRINKINGS
    below = np.maximum(lows[:, None] - values, 0) ** 2 @ counts
    above = np.maximum(values - highs[:, None], 0) ** 2 @ counts
    steps = (highs - lows[:, None]) / (GREATEST - LEAST)
    errors = below[:, None] + above + counts.sum() * steps**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])
