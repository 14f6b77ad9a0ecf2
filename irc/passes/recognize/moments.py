"""Polynomials in a tensor x whose coefficients depend on x's moments, such as its mean.

A norm is such a polynomial, of degree 1: `x * gamma / deviation + beta - mean * gamma / deviation`.
A coefficient is not kept as a formula. It is an array of its values for a few sample moments, so
that all ways of writing a norm give the same numbers. The samples are on the array's last axis, and
the axes before that broadcast against x.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from irc.ops.shapes import padded
from irc.tensor import Array, Shape

# The first sample is a tensor of zeros, which shows a norm's epsilon. The last is so large that the
# epsilon has no effect, and has a mean of 0, so it shows gamma and beta.
_DEVIATIONS = np.array([0, 1e-5, 1e-4, 0.01, 1, 1e3, 1e6, 2.0**40])
MEANS = _DEVIATIONS * [0, 0.7, -1.1, 0.3, 1.3, -0.9, 0.5, 0]
VARIANCES = _DEVIATIONS**2
MEAN_SQUARES = VARIANCES + MEANS**2

_TOLERANCE = 1e-6  # A mean may be exported as a sum times 1/n, with 1/n rounded to float32.
# Some norms avoid dividing by 0 by clamping the deviation or adding a constant to it. A constant up
# to this size is treated as an epsilon. The results differ only for tensors of about that
# magnitude, which float16 could not hold.
_LARGEST_GUARD = 1.001e-6
_LEAST_GUARD = 2.0**-63  # The square of a smaller one would be 0 in float32, and guard nothing.


class Standardization(NamedTuple):
    """Describes `gamma * (x - mean) / sqrt(variance + epsilon) + beta`.

    If it is not `centred`, the mean counts as 0, and the variance is then the mean square.
    """

    epsilon: float
    centred: bool
    gamma: Array
    beta: Array


@dataclass(frozen=True)
class Polynomial:
    terms: dict[int, Array]  # the coefficient of each power of x

    def __add__(self, other: Polynomial) -> Polynomial:
        both = self.terms.keys() & other.terms.keys()
        sums = {power: self.terms[power] + other.terms[power] for power in both}
        return Polynomial(self.terms | other.terms | sums)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * statistic(-1)

    def __mul__(self, other: Polynomial) -> Polynomial:
        products = (
            Polynomial({ours + theirs: a * b})
            for ours, a in self.terms.items()
            for theirs, b in other.terms.items()
        )
        return sum(products, Polynomial({}))

    @property
    def degree(self) -> int:
        return max(self.terms)

    @property
    def size(self) -> int:
        """The most elements that a coefficient has for one sample."""
        return max(coefficient[..., 0].size for coefficient in self.terms.values())

    def mean(self, axes: Shape, rank: int) -> Polynomial | None:
        """Return the mean along these axes of x, or None if a coefficient varies along them."""
        if any(padded(c.shape, rank + 1)[axis] > 1 for c in self.terms.values() for axis in axes):
            return None
        moments = (1, MEANS, MEAN_SQUARES)
        return statistic(sum(moments[power] * c for power, c in self.terms.items()))

    def as_standardization(self) -> Standardization | None:
        """Read a norm's parameters off the first and last samples, and test them on the others."""
        if self.degree != 1 or self.terms[1].shape[-1] == 1:
            return None
        gain, offset = self.terms[1], self.terms.get(0, np.zeros(1))
        gamma, beta = gain[..., -1:] * _DEVIATIONS[-1], offset[..., -1:]
        at_zero = np.fmax.reduce(abs(gain[..., 0]), None)  # With no epsilon, 0 / 0 may be a NaN.
        guard = abs(gamma).max() / at_zero
        epsilon = float(np.float32(max(guard, _LEAST_GUARD) ** 2 if guard else 0))
        for centred, mean, variance in ((True, MEANS, VARIANCES), (False, 0, MEAN_SQUARES)):
            deviation = np.sqrt(variance + epsilon)
            allowed = abs(gamma) * (_TOLERANCE + _LARGEST_GUARD / deviation)
            scales = abs(gain * deviation - gamma) <= allowed
            shifts = np.isclose(offset + gain * mean, beta, _TOLERANCE, _TOLERANCE * abs(gamma))
            if scales[..., 1:].all() and shifts[..., 1:].all():
                return Standardization(epsilon, centred, gamma[..., 0], beta[..., 0])
        return None


def statistic(values: Array | float) -> Polynomial:
    """Return the polynomial of degree 0 that has these values."""
    return Polynomial({0: np.array(values, np.float64, ndmin=1)})


X = Polynomial({1: np.ones(1)})
