"""Arithmetic on two operands. Integers wrap around, as in numpy."""

from dataclasses import replace

import numpy as np

from irc.ops.base import OPERATORS, operator
from irc.ops.elementwise import Binary
from irc.ops.interval import ANYTHING, Interval
from irc.ops.traits import Bounded, Operand
from irc.tensor import Array


@operator
class Add(Binary, Bounded):
    """x1 + x2."""

    apply = np.add

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        return x1.range + x2.range


@operator
class Sub(Binary, Bounded):
    """x1 - x2."""

    apply = np.subtract

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        return x1.range - x2.range


@operator
class Mul(Binary, Bounded):
    """x1 * x2."""

    apply = np.multiply

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        return abs(x1.range) * abs(x1.range) if x1 is x2 else x1.range * x2.range


@operator
class Div(Binary, Bounded):
    """x1 / x2. Integer division truncates toward zero, and gives 0 where x2 is 0."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return (x1 - np.fmod(x1, x2)) // x2 if x1.dtype.kind == "i" else x1 / x2

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        quotients = x1.range / x2.range
        return quotients if x1.type.dtype.is_float else quotients | Interval.of([0])


RealDiv = OPERATORS["RealDiv"] = Div


@operator
class Mod(Binary, Bounded):
    """The remainder of x1 / x2, with the sign of x1."""

    apply = np.fmod

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        return _remainders(x1.range, x2.range, sign=x1.range)


@operator
class FloorMod(Binary, Bounded):
    """The remainder of x1 / x2, with the sign of x2."""

    apply = np.mod

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        return _remainders(x1.range, x2.range, sign=x2.range)


@operator
class Maximum(Binary, Bounded):
    """The greater of x1 and x2."""

    apply = np.maximum

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        return x1.range.maximum(x2.range)


@operator
class Minimum(Binary, Bounded):
    """The lesser of x1 and x2."""

    apply = np.minimum

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        return x1.range.minimum(x2.range)


@operator
class Pow(Binary, Bounded):
    """x1 to the power x2; a negative power of an integer is truncated toward zero."""

    def apply(self, x1: Array, x2: Array) -> Array:
        if x1.dtype.kind != "i":
            return x1**x2
        return np.where((x2 < 0) & (np.abs(x1) != 1), 0, x1 ** np.where(x2 < 0, x2 & 1, x2))

    def bounds(self, x1: Operand, x2: Operand) -> Interval:
        base, power = x1.range, x2.range
        is_even = power.low == power.high and power.low % 2 == 0
        base = abs(base) if is_even else base
        is_odd = power.low == power.high and power.low % 2 == 1 and power.low > 0
        if not (x1.type.dtype.is_float and power.finite and (base.low >= 0 or is_odd)):
            return ANYTHING
        with np.errstate(all="ignore"):
            corners = Interval.of(
                np.power.outer([base.low + 0.0, base.high], [power.low, power.high])
            )
        has_pole = power.low < 0 and not base.least
        explodes = power.low != power.high and corners.infinite
        return replace(
            base.between(corners.low, corners.high), infinite=base.infinite or has_pole or explodes
        )


def _remainders(dividend: Interval, divisor: Interval, sign: Interval) -> Interval:
    low, high = (-divisor.peak if sign.low < 0 else 0), (divisor.peak if sign.high > 0 else 0)
    is_defined = dividend.finite and divisor.finite and divisor.least > 0
    return Interval(low, high, dividend.whole and divisor.whole, divisor.infinite, not is_defined)
