"""Arithmetic on two operands. Integers wrap around, as in numpy."""

import numpy as np

from irc.ops.base import OPERATORS, operator
from irc.ops.elementwise import Binary
from irc.tensor import Array


@operator
class Add(Binary):
    """x1 + x2."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return x1 + x2


@operator
class Sub(Binary):
    """x1 - x2."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return x1 - x2


@operator
class Mul(Binary):
    """x1 * x2."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return x1 * x2


@operator
class Div(Binary):
    """x1 / x2; a quotient of integers is truncated toward zero, and is 0 if x2 is."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return (x1 - np.fmod(x1, x2)) // x2 if x1.dtype.kind == "i" else x1 / x2


RealDiv = OPERATORS["RealDiv"] = Div


@operator
class Mod(Binary):
    """The remainder of x1 / x2, with the sign of x1."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return np.fmod(x1, x2)


@operator
class FloorMod(Binary):
    """The remainder of x1 / x2, with the sign of x2."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return np.mod(x1, x2)


@operator
class Maximum(Binary):
    """The greater of x1 and x2."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return np.maximum(x1, x2)


@operator
class Minimum(Binary):
    """The lesser of x1 and x2."""

    def apply(self, x1: Array, x2: Array) -> Array:
        return np.minimum(x1, x2)


@operator
class Pow(Binary):
    """x1 to the power x2; a negative power of an integer is truncated toward zero."""

    def apply(self, x1: Array, x2: Array) -> Array:
        if x1.dtype.kind != "i":
            return x1**x2
        return np.where((x2 < 0) & (np.abs(x1) != 1), 0, x1 ** np.where(x2 < 0, x2 & 1, x2))
