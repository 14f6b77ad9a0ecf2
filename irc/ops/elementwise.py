"""What the operators that work element by element have in common."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from irc.ops.base import attributes, constraint
from irc.ops.common_constraints import OnFloats, OnNumbers, listed, mixed_dtypes, mixed_formats
from irc.ops.interval import Interval
from irc.ops.shapes import broadcast, first_format
from irc.ops.traits import Bounded, Operand, Steppable, Types
from irc.tensor import UNKNOWN_RANK, Array, DType, Tensor, TensorType

_FAR = 1e100


class Elementwise(Steppable):
    """Each element of the result depends only on the operands' elements at the same place."""

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return axis + max(x.rank for x in types) - types[position].rank


@attributes
class Unary(OnNumbers, Elementwise):
    """A function of one number."""

    def apply(self, x: Array) -> Array:
        """The function itself, on numbers to compute with."""
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor) -> Array:
        return self.apply(x.values)


@attributes
class FloatUnary(Unary, OnFloats):
    """A function of one floating-point number."""


class Monotonic(Unary, Bounded):
    """It only rises or only falls between its `turns`, so its bounds are among a few values.

    SiLU turns at -1.28. For x from -3 to 2 its values at -3, -1.28 and 2 give -0.28 to 1.76.
    """

    turns: ClassVar[tuple[float, ...]] = ()
    domain: ClassVar[Interval] = Interval()  # outside which it is NaN
    finite_over: ClassVar[Interval] = Interval()  # outside which it may be infinite

    def bounds(self, x: Operand) -> Interval:
        given = x.range.clipped(self.domain)
        points = [given.low, given.high, *(t for t in self.turns if given.low < t < given.high)]
        with np.errstate(all="ignore"):
            values = self.apply(np.clip(points, -_FAR, _FAR))
        # What still grows that far out has no bound; a logarithm grows slowest.
        grows = (np.abs(points) >= _FAR) & (np.abs(values) > math.log(_FAR) / 2)
        found = Interval.of(np.where(grows, np.copysign(math.inf, values), values))
        stays_finite = given.within(self.finite_over.low, self.finite_over.high)
        return replace(
            found,
            whole=False,
            infinite=found.infinite and (x.range.infinite or not stays_finite),
            nan=not x.range.within(self.domain.low, self.domain.high)
            or (x.range.infinite and self._is_nan_at_infinity()),
        )

    def _is_nan_at_infinity(self) -> bool:
        with np.errstate(all="ignore"):
            return bool(np.isnan(self.apply(np.array([-math.inf, math.inf]))).any())


class Curve(FloatUnary, Monotonic):
    """A continuous activation whose tails soon settle or run straight, so a table can hold it.

    That gives it an int8 form, by itself and in the task of a convolution.
    """


@attributes
class Binary(Elementwise):
    """A function of two numbers, whose operands broadcast as in numpy."""

    @constraint("operand-dtypes")
    def dtypes_match(self, x1: TensorType, x2: TensorType) -> str | None:
        """The operands must have the same dtype."""
        return mixed_dtypes(x1, x2)

    @constraint("operand-kind")
    def operands_are_usable(self, x1: TensorType) -> str | None:
        """The operands must hold numbers."""
        return f"x1 is {x1}" if x1.dtype is DType.BOOL else None

    @constraint("operand-formats")
    def formats_match(self, x1: TensorType, x2: TensorType) -> str | None:
        """Operands that have a format must have the same one."""
        return mixed_formats(x1, x2)

    @constraint("broadcast")
    def shapes_broadcast(self, x1: TensorType, x2: TensorType) -> str | None:
        """Counting from the last axis, the operands' dims must be equal or 1."""
        return listed([x1, x2]) if broadcast([x1.shape, x2.shape]) is None else None

    def apply(self, x1: Array, x2: Array) -> Array:
        """The function itself, on numbers to compute with."""
        raise NotImplementedError

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        return broadcast_type(x1.dtype, x1, x2)

    def reference(self, x1: Tensor, x2: Tensor) -> Array:
        return self.apply(x1.values, x2.values)


def broadcast_type(dtype: DType, *operands: TensorType) -> TensorType:
    """The result of broadcasting, with the first format among the operands of its rank."""
    shape = broadcast([x.shape for x in operands])
    assert shape is not None
    full = (x for x in operands if shape == UNKNOWN_RANK or x.rank == len(shape))
    return TensorType(dtype, shape, first_format(full))
