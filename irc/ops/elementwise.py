"""The base classes of unary and binary element-wise operators."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from irc.ops.base import attributes, constraint
from irc.ops.common_constraints import OnFloats, OnNumbers, mixed_dtypes, mixed_formats
from irc.ops.interval import Interval
from irc.ops.shapes import broadcast, first_format
from irc.ops.traits import Bounded, Operand, Steppable, Types
from irc.tensor import UNKNOWN_RANK, Array, DType, Tensor, TensorType

_FAR = 1e100


class Elementwise(Steppable):
    """Each element of the result depends only on the operands' elements at the same position."""

    # Computes the function on arrays that are already widened for computing. An operator defines it
    # as a method, or names the numpy ufunc that does it.
    apply: ClassVar[Callable[..., Array]]

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return axis + max(x.rank for x in types) - types[position].rank


@attributes
class Unary(OnNumbers, Elementwise):
    """The base of element-wise operators with one input."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor) -> Array:
        return self.apply(x.values)


@attributes
class FloatUnary(Unary, OnFloats):
    """The base of element-wise operators with one floating-point input."""


class Monotonic(Unary, Bounded):
    """A piecewise monotonic function, whose local extrema are at the inputs `turns`.

    Its range over an interval follows from the interval's ends and the turns inside it. For
    example, SiLU turns at -1.28, so for x from -3 to 2 its values at -3, -1.28 and 2 give -0.28 to
    1.76.
    """

    turns: ClassVar[tuple[float, ...]] = ()
    domain: ClassVar[Interval] = Interval()  # Inputs outside this interval give NaN.
    finite_over: ClassVar[Interval] = Interval()  # Inputs outside this interval may give infinity.

    def bounds(self, x: Operand) -> Interval:
        given = x.range.clipped(self.domain)
        points = [given.low, given.high, *(t for t in self.turns if given.low < t < given.high)]
        with np.errstate(all="ignore"):
            values = self.apply(np.clip(points, -_FAR, _FAR))
            at_infinity = self.apply(np.array([-math.inf, math.inf]))
        # A function that is still large at +-_FAR is taken to be unbounded there. The threshold is
        # low enough to catch a logarithm, which grows slowest.
        grows = (np.abs(points) >= _FAR) & (np.abs(values) > math.log(_FAR) / 2)
        found = Interval.of(np.where(grows, np.copysign(math.inf, values), values))
        stays_finite = given.within(self.finite_over.low, self.finite_over.high)
        return replace(
            found,
            whole=False,
            infinite=found.infinite and (x.range.infinite or not stays_finite),
            nan=not x.range.within(self.domain.low, self.domain.high)
            or (x.range.infinite and bool(np.isnan(at_infinity).any())),
        )


class Curve(FloatUnary, Monotonic):
    """A continuous activation with flat or linear tails, which a lookup table can approximate.

    It can therefore run in int8, either alone or fused into a convolution's task.
    """


@attributes
class Binary(Elementwise):
    """The base of element-wise operators with two inputs, which broadcast as in numpy."""

    @constraint("operand-dtypes")
    def dtypes_match(self, x1: TensorType, x2: TensorType) -> str | None:
        """The operands must have the same dtype."""
        return mixed_dtypes(x1, x2)

    @constraint("operand-kind", otherwise="x1 is {x1}")
    def operands_are_usable(self, x1: TensorType) -> bool:
        """The operands must hold numbers."""
        return x1.dtype is not DType.BOOL

    @constraint("operand-formats")
    def formats_match(self, x1: TensorType, x2: TensorType) -> str | None:
        """Operands that have a format must have the same one."""
        return mixed_formats(x1, x2)

    @constraint("broadcast", otherwise="they are {x1} and {x2}")
    def shapes_broadcast(self, x1: TensorType, x2: TensorType) -> bool:
        """Counting from the last axis, the operands' dims must be equal or 1."""
        return broadcast([x1.shape, x2.shape]) is not None

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        return broadcast_type(x1.dtype, x1, x2)

    def reference(self, x1: Tensor, x2: Tensor) -> Array:
        return self.apply(x1.values, x2.values)


def broadcast_type(dtype: DType, *operands: TensorType) -> TensorType:
    """Return the broadcast type of `operands`. Its format is that of a full-rank operand."""
    shape = broadcast([x.shape for x in operands])
    assert shape is not None
    full = (x for x in operands if shape == UNKNOWN_RANK or x.rank == len(shape))
    return TensorType(dtype, shape, first_format(full))
