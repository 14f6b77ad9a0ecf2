"""Polynomials in a tensor and its moments, in which all ways of writing a norm are equal.

The variables are x, and its mean, mean square and deviation along some axes. The deviation is
measured from the mean if the norm is centred, and from 0 in an RMS or L2 norm.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from irc.tensor import Array, Shape

_TOLERANCE = 1e-6  # A mean may be exported as a sum times 1/n, with 1/n rounded to float32.


class Powers(NamedTuple):
    x: int = 0
    mean: int = 0
    mean_square: int = 0
    deviation: int = 0  # the deviation is sqrt(variance + epsilon)


class Variance(NamedTuple):
    """Describes `factor * (variance + epsilon)`, where the factor is positive."""

    factor: float
    epsilon: float
    centred: bool


@dataclass(frozen=True)
class Polynomial:
    """A sum of terms. Each coefficient is a number, or an array that broadcasts against x."""

    terms: dict[Powers, Array]

    @staticmethod
    def term(coefficient: Array | float = 1.0, **powers: int) -> Polynomial:
        return Polynomial({Powers(**powers): np.asarray(coefficient, np.float64)})

    def __add__(self, other: Polynomial) -> Polynomial:
        every = self.terms | other.terms
        sums = {powers: self[powers] + other[powers] for powers in every}
        return Polynomial({powers: total for powers, total in sums.items() if total.any()})

    def __neg__(self) -> Polynomial:
        return self * Polynomial.term(-1.0)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        products = (
            Polynomial({Powers(*map(sum, zip(ours, theirs, strict=True))): a * b})
            for ours, a in self.terms.items()
            for theirs, b in other.terms.items()
        )
        return sum(products, Polynomial({}))

    def __getitem__(self, powers: Powers) -> Array:
        return self.terms.get(powers, np.zeros(()))

    @property
    def is_uniform(self) -> bool:
        """Whether every coefficient is a scalar."""
        return all(coefficient.size == 1 for coefficient in self.terms.values())

    @property
    def number(self) -> float | None:
        """The polynomial's value if it is a scalar constant, and otherwise None."""
        constant = self.is_uniform and self.terms.keys() <= {Powers()}
        return self[Powers()].item() if constant else None

    def reciprocal(self) -> Polynomial | None:
        """Return 1 / self, or None unless self is a multiple of a power of the deviation."""
        match list(self.terms.items()):
            case [(Powers(0, 0, 0, power), coefficient)] if coefficient.all():
                return Polynomial.term(1 / coefficient, deviation=-power)
        return None

    def mean(self, axes: Shape) -> Polynomial | None:
        """Return the mean along `axes`, or None if a coefficient varies there or x is cubed."""
        total = Polynomial({})
        for powers, coefficient in self.terms.items():
            if powers.x > 2 or (coefficient.ndim and any(coefficient.shape[a] > 1 for a in axes)):
                return None
            moment = Polynomial.term(mean=int(powers.x == 1), mean_square=int(powers.x == 2))
            total += Polynomial({powers._replace(x=0): coefficient}) * moment
        return total

    def as_variance(self) -> Variance | None:
        for centred, form in _VARIANCES.items():
            factor, rest = self._split(form, Powers(mean_square=1))
            if rest is not None and self.is_uniform and factor > 0 and rest >= 0:
                return Variance(factor.item(), rest.item() / factor.item(), centred)
        return None

    def as_deviation(self) -> float | None:
        """Return c if this polynomial is `c * deviation` for a positive scalar c, or else None."""
        factor = self[Powers(deviation=1)]
        alone = len(self.terms) == 1 and self.is_uniform
        return factor.item() if alone and factor > 0 else None

    def as_norm(self, centred: bool) -> tuple[Array, Array] | None:
        """Return `gamma` and `beta` if self is `gamma * (x - mean) / deviation + beta`."""
        gamma, beta = self._split(standardized(centred), Powers(x=1, deviation=-1))
        return None if beta is None or not gamma.any() else (gamma, beta)

    def _split(self, form: Polynomial, leading: Powers) -> tuple[Array, Array | None]:
        """Write self as `factor * form + rest`, taking the factor from the `leading` term.

        Return both. `rest` is None if it is not a constant.
        """
        factor = self[leading]
        rest = self - form * Polynomial.term(factor)
        fits = all(
            powers in form.terms and (abs(left) <= _TOLERANCE * abs(factor)).all()
            for powers, left in rest.terms.items()
            if powers != Powers()
        )
        return factor, rest[Powers()] if fits else None


def standardized(centred: bool) -> Polynomial:
    x = Polynomial.term(x=1) - Polynomial.term(float(centred), mean=1)
    return x * Polynomial.term(deviation=-1)


_VARIANCES = {
    True: Polynomial.term(mean_square=1) - Polynomial.term(mean=2),
    False: Polynomial.term(mean_square=1),
}
