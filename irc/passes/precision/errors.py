"""How far a result is from its float32 reference. The compiler and `--verify` judge it alike."""

import numpy as np

from irc.data.arrays import relative_error
from irc.tensor import Array

# A channel may be off by this many times the budget, as the worst of many is worse than their mean.
CHANNEL_SLACK = 3
_FEWEST_IN_A_CHANNEL = 8
FAINT = 0.01  # A channel below this share of 1, and of the whole, is judged as if it were so large.


def worst_channel(got: Array, expected: Array, faint: float = FAINT) -> tuple[float, int, int]:
    """The largest relative error of one channel, with the axis and the index of that channel.

    Large channels hide small ones in the error of the whole, as boxes hide scores. Channels lie
    along the second axis or the last. One that is over three quarters zeros is passed over.
    """
    finite = np.isfinite(expected)
    got, expected = (np.where(finite, x, 0).astype(np.float64) for x in (got, expected))
    squares, gaps = np.square(expected), np.square(got - expected)
    least, worst = faint**2 * min(squares.mean(), 1), (0.0, 0, 0)
    for axis in sorted({1, expected.ndim - 1}):
        others = tuple(other for other in range(expected.ndim) if other != axis)
        errors = np.sqrt(gaps.mean(others) / np.maximum(squares.mean(others), least))
        counts = np.count_nonzero(expected, others)
        errors[(counts < _FEWEST_IN_A_CHANNEL) | (4 * counts * errors.size < expected.size)] = 0
        worst = max(worst, (float(errors.max()), axis, int(errors.argmax())))
    return worst


def output_error(got: Array, expected: Array, faint: float | None, least_size: float = 0) -> float:
    """The least budget that `got` meets. Elements that are not finite in `expected` do not count.

    A reference whose elements are smaller than `least_size` is judged as if they were that large.
    With no `faint`, the channels are not judged one by one.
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
        error = max(error, worst_channel(got, expected, faint)[0] / CHANNEL_SLACK)
    return error
