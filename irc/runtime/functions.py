"""Computes activations, softmax and moments on float32 blocks, in as few numpy passes as
possible.
"""

import math
from collections.abc import Callable

import numpy as np

from irc import ops
from irc.ops.elementwise import Binary, Unary
from irc.ops.functions import atanh_of_erf
from irc.tensor import Array

# If a sum of exponentials lies in this range, no term has overflowed and no significant term has
# underflowed.
_USABLE_SUMS = 1e-4, 1e38
# Rows up to this length are summed by a dot product. Longer rows need the accuracy of `np.sum`'s
# pairwise summation.
_LONGEST_PRODUCT = 1024
_ONES = np.ones(_LONGEST_PRODUCT, np.float32)


def elementwise(op: Unary | Binary) -> Callable[..., Array]:
    match op:
        case ops.Gelu(approximate="none"):  # This uses (1 + tanh(u)) / 2 = sigmoid(2 * u).
            return lambda x: _over_one_plus_exp(x, -2 * atanh_of_erf(x * math.sqrt(0.5)))
        case ops.Sigmoid():
            return lambda x: _over_one_plus_exp(1, -x)
        case ops.SiLU():
            return lambda x: _over_one_plus_exp(x, -x)
    return op.apply


def _over_one_plus_exp(numerator: Array | int, exponent: Array) -> Array:
    np.exp(exponent, out=exponent)
    exponent += 1
    np.divide(numerator, exponent, out=exponent)
    return exponent


def softmax(x: Array, out: Array) -> None:
    """Write the softmax along the last axis to `out`.

    Each row's maximum is subtracted only if the exponentials would otherwise overflow or underflow.
    """
    sums = _sums(np.exp(x, out=out))
    if not (sums.min() > _USABLE_SUMS[0] and sums.max() < _USABLE_SUMS[1]):
        sums = _sums(np.exp(x - x.max(-1, keepdims=True), out=out))
    out /= sums


def log_softmax(x: Array, out: Array) -> None:
    np.subtract(x, x.max(-1, keepdims=True), out=out)
    out -= np.log(_sums(np.exp(out)))


def centre(rows: Array, out: Array) -> Array:
    """Write each row minus its mean to `out`, and return the rows' variances."""
    length = rows.shape[-1]
    means = _sums(rows) / length
    variances = _mean_squares(np.subtract(rows, means, out=out))
    # The rounding error of such a large mean is significant, so centre the rows a second time.
    if (np.square(means) > 16 * variances).any():
        out -= _sums(out) / length
        variances = _mean_squares(out)
    return variances


def _mean_squares(x: Array) -> Array:
    length = x.shape[-1]
    sums = np.vecdot(x, x)[..., None] if length <= _LONGEST_PRODUCT else _sums(np.square(x))
    return np.asarray(sums / length)


def _sums(x: Array) -> Array:
    length = x.shape[-1]
    # A matrix product avoids the overhead that `sum` has for each row.
    if x.flags.c_contiguous and length <= _LONGEST_PRODUCT:
        return (x.reshape(-1, length) @ _ONES[:length]).reshape(*x.shape[:-1], 1)
    return np.asarray(x.sum(-1, keepdims=True))
