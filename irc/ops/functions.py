"""Element-wise mathematical functions of one input, such as Exp, Sqrt and Floor."""

import math
from dataclasses import replace

import numpy as np

from irc.ops.base import operator
from irc.ops.elementwise import FloatUnary, Monotonic, Unary
from irc.ops.interval import Interval
from irc.ops.traits import Bounded, Operand
from irc.tensor import Array


@operator
class Neg(Unary, Bounded):
    """-x."""

    apply = np.negative

    def bounds(self, x: Operand) -> Interval:
        return -x.range


@operator
class Abs(Unary, Bounded):
    """|x|."""

    apply = np.abs

    def bounds(self, x: Operand) -> Interval:
        return abs(x.range)


@operator
class Sign(Monotonic):
    """-1, 0 or 1, as x is negative, zero or positive."""

    apply = np.sign


@operator
class Square(Monotonic):
    """x * x."""

    turns = (0,)
    apply = np.square


@operator
class Reciprocal(FloatUnary, Bounded):
    """1 / x."""

    apply = np.reciprocal

    def bounds(self, x: Operand) -> Interval:
        return x.range.reciprocal()


@operator
class Sqrt(FloatUnary, Monotonic):
    """The square root."""

    domain = Interval(0)
    apply = np.sqrt


@operator
class Rsqrt(FloatUnary, Bounded):
    """1 / sqrt(x)."""

    def apply(self, x: Array) -> Array:
        return 1 / np.sqrt(x)

    def bounds(self, x: Operand) -> Interval:
        return Sqrt().bounds(x).reciprocal()


@operator
class Exp(FloatUnary, Monotonic):
    """e to the power x."""

    finite_over = Interval(high=88)
    apply = np.exp


@operator
class Log(FloatUnary, Monotonic):
    """The natural logarithm."""

    domain, finite_over = Interval(0), Interval(math.ulp(0))
    apply = np.log


class Sinusoid(FloatUnary, Bounded):
    def bounds(self, x: Operand) -> Interval:
        return Interval(-1, 1, nan=not x.range.finite)


@operator
class Sin(Sinusoid):
    """The sine."""

    apply = np.sin


@operator
class Cos(Sinusoid):
    """The cosine."""

    apply = np.cos


@operator
class Tan(FloatUnary):
    """The tangent of x, in radians."""

    apply = np.tan


@operator
class Asin(FloatUnary, Monotonic):
    """The angle whose sine is x, from -pi/2 to pi/2."""

    domain = Interval(-1, 1)
    apply = np.arcsin


@operator
class Acos(FloatUnary, Monotonic):
    """The angle whose cosine is x, from 0 to pi."""

    domain = Interval(-1, 1)
    apply = np.arccos


@operator
class Atan(FloatUnary, Monotonic):
    """The angle whose tangent is x, from -pi/2 to pi/2."""

    apply = np.arctan


# These coefficients give atanh(erf(x)) / x as a polynomial in x * x, highest power first. They are
# a minimax fit of erf's relative error up to x = 4, where it is 1e-7 before rounding. For larger x
# the polynomial keeps growing, so erf saturates.
_ERF = (
    *(1.41851949e-07, -5.66847061e-06, 8.76372952e-05, -6.19784569e-04),
    *(-1.91830914e-04, 1.02769056e-01, 1.12837927),
)


def atanh_of_erf(x: Array) -> Array:
    square = x * x
    result: Array = square * _ERF[0]
    for coefficient in _ERF[1:-1]:
        result += coefficient
        result *= square
    result += _ERF[-1]
    result *= x
    return result


@operator
class Erf(FloatUnary, Monotonic):
    """The error function."""

    def apply(self, x: Array) -> Array:
        if x.dtype == np.float32:  # The polynomial is as accurate as float32, and 20 times as fast.
            return np.asarray(np.tanh(atanh_of_erf(x)))
        return np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape)


class Rounding(FloatUnary, Monotonic):
    """The base of operators whose results are whole numbers, which range analysis records."""

    def bounds(self, x: Operand) -> Interval:
        return replace(super().bounds(x), whole=True)


@operator
class Floor(Rounding):
    """The greatest whole number that is not above x."""

    apply = np.floor


@operator
class Ceil(Rounding):
    """The least whole number that is not below x."""

    apply = np.ceil


@operator
class Round(Rounding):
    """x rounded to the nearest whole number, with ties to even."""

    apply = np.rint
