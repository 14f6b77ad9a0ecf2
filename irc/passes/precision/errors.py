"""Measures a result's error against its float32 reference, for the compiler and `--verify`."""

from typing import NamedTuple

import numpy as np

from irc.data.arrays import relative_error
from irc.tensor import Array

# A channel may be off by this many times the budget, as the worst of many is worse than their mean.
CHANNEL_SLACK = 3
_FEWEST_IN_A_CHANNEL = 8
# A channel's error is relative to its RMS, but to no less than this fraction of min(1, the whole
# tensor's RMS).
FAINT = 0.01


class ChannelError(NamedTuple):
    error: float
    axis: int
    channel: int


def worst_channel(got: Array, expected: Array, faint: float = FAINT) -> ChannelError:
    """Return the channel with the largest relative error.

    Large channels hide small ones in the overall error, as a detector's boxes hide its scores. Both
    axis 1 and the last axis are tried as the channels. A channel that is over three quarters zeros
    is skipped.
    """
    finite = np.isfinite(expected)
    got, expected = (np.where(finite, x, 0).astype(np.float64) for x in (got, expected))
    squares, gaps = np.square(expected), np.square(got - expected)
    least, worst = faint**2 * min(squares.mean(), 1), ChannelError(0, 0, 0)
    for axis in sorted({1, expected.ndim - 1}):
        others = tuple(other for other in range(expected.ndim) if other != axis)
        sizes = squares.mean(others)
        errors = np.sqrt(gaps.mean(others) / np.maximum(sizes, least))
        counts = np.count_nonzero(expected, others)
        errors[(counts < _FEWEST_IN_A_CHANNEL) | (4 * counts * errors.size < expected.size)] = 0
        worst = max(worst, ChannelError(float(errors.max()), axis, int(errors.argmax())))
    return worst


def output_error(got: Array, expected: Array, faint: float | None, least_size: float = 0) -> float:
    """Return the least error budget that `got` meets, ignoring non-finite elements of `expected`.

    The error is relative to the reference's RMS, or to `least_size` if that is larger. If `faint`
    is None, the channels are not judged one by one.
    """
    finite = np.isfinite(expected)
    if not finite.all():
        got, expected = (np.where(finite, x, 0) for x in (got, expected))
    if not expected.any():
        return 0.0
    error = relative_error(got, expected)
    if least_size:
        error *= min(float(np.sqrt(np.square(expected, dtype=float).mean())) / least_size, 1)
    if faint and expected.ndim > 1 and 0 < error < 1:
        error = max(error, worst_channel(got, expected, faint).error / CHANNEL_SLACK)
    return error
