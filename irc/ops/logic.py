"""Comparisons, Boolean operators and Select."""

from typing import Any

import numpy as np

from irc.ops.base import attributes, constraint, operator
from irc.ops.common_constraints import mixed_dtypes, mixed_formats
from irc.ops.elementwise import Binary, Elementwise, Unary, broadcast_type
from irc.ops.interval import Interval
from irc.ops.shapes import broadcast
from irc.ops.traits import Bounded, Operand
from irc.tensor import Array, DType, Tensor, TensorType


@attributes
class Comparison(Binary):
    """The base of comparisons, which take two operands of one dtype and give bool."""

    def operands_are_usable(self, x1: TensorType) -> Any:
        """Remove the inherited constraint against bool operands, since bools can be compared."""

    def infer(self, x1: TensorType, x2: TensorType) -> TensorType:
        return broadcast_type(DType.BOOL, x1, x2)


@operator
class Greater(Comparison):
    """x1 > x2."""

    apply = np.greater


@operator
class GreaterEqual(Comparison):
    """x1 >= x2."""

    apply = np.greater_equal


@operator
class Less(Comparison):
    """x1 < x2."""

    apply = np.less


@operator
class LessEqual(Comparison):
    """x1 <= x2."""

    apply = np.less_equal


@operator
class Equal(Comparison):
    """x1 == x2."""

    apply = np.equal


@operator
class NotEqual(Comparison):
    """x1 != x2."""

    apply = np.not_equal


@attributes
class Connective(Binary):
    """The base of Boolean operators with two inputs."""

    @constraint("operand-kind", otherwise="x1 is {x1}")
    def operands_are_usable(self, x1: TensorType) -> bool:
        """The operands must be bool."""
        return x1.dtype is DType.BOOL


@operator
class LogicalAnd(Connective):
    """True where both x1 and x2 are true."""

    apply = np.logical_and


@operator
class LogicalOr(Connective):
    """True where x1 or x2 is true."""

    apply = np.logical_or


@operator
class LogicalNot(Unary):
    """True where x is false."""

    apply = np.logical_not

    @constraint("x-dtype", otherwise="x is {x}")
    def x_has_a_usable_dtype(self, x: TensorType) -> bool:
        """x must be bool."""
        return x.dtype is DType.BOOL


@operator
class Select(Elementwise, Bounded):
    """x1 where the condition holds, and x2 elsewhere. All three broadcast as in numpy."""

    @constraint("condition-dtype", otherwise="it is {condition}")
    def condition_is_bool(self, condition: TensorType) -> bool:
        """The condition must be bool, such as the result of Greater."""
        return condition.dtype is DType.BOOL

    @constraint("operand-dtypes")
    def dtypes_match(self, x1: TensorType, x2: TensorType) -> str | None:
        """The two choices must have the same dtype."""
        return mixed_dtypes(x1, x2)

    @constraint("operand-formats")
    def formats_match(self, condition: TensorType, x1: TensorType, x2: TensorType) -> str | None:
        """Operands that have a format must have the same one."""
        return mixed_formats(condition, x1, x2)

    @constraint("broadcast", otherwise="they are {condition} and {x1} and {x2}")
    def shapes_broadcast(self, condition: TensorType, x1: TensorType, x2: TensorType) -> bool:
        """Counting from the last axis, the operands' dims must be equal or 1."""
        return broadcast([condition.shape, x1.shape, x2.shape]) is not None

    def infer(self, condition: TensorType, x1: TensorType, x2: TensorType) -> TensorType:
        return broadcast_type(x1.dtype, condition, x1, x2)

    def reference(self, condition: Tensor, x1: Tensor, x2: Tensor) -> Array:
        return np.where(condition.array, x1.array, x2.array)

    def bounds(self, condition: Operand, x1: Operand, x2: Operand) -> Interval:
        return x1.range | x2.range
