"""Checks that many operators' constraints share. Each describes a breach, or returns None."""

from collections.abc import Iterable, Sequence

from irc.ops.base import Op, attributes, constraint
from irc.tensor import Format, TensorType


def listed(types: Iterable[TensorType | None]) -> str:
    return "they are " + " and ".join(str(type) for type in types if type)


def mixed_dtypes(*types: TensorType | None) -> str | None:
    if len({type.dtype for type in types if type}) > 1:
        return f"{listed(types)}; Cast one of them"
    return None


def mixed_formats(*types: TensorType) -> str | None:
    if len({type.format for type in types} - {Format.ND}) > 1:
        return f"{listed(types)}; Transpose one of them"
    return None


def bad_axes(axes: Sequence[int], x: TensorType) -> str | None:
    """Axes count from the end when negative, and none may come twice."""
    if not x.has_rank:
        return None
    if len({axis % x.rank for axis in axes if -x.rank <= axis < x.rank}) < len(axes):
        named = f"the axis is {axes[0]}" if len(axes) == 1 else f"the axes are {list(axes)}"
        return f"{named} and x is {x}"
    return None


def not_among(value: str, choices: Iterable[str]) -> str | None:
    return None if value in choices else f'it is "{value}"'


@attributes
class OnFloats(Op):
    """An operator whose input `x` holds floats."""

    @constraint("x-dtype")
    def x_has_a_usable_dtype(self, x: TensorType) -> str | None:
        """x must have a floating-point dtype."""
        return None if x.dtype.is_float else f"x is {x}; Cast or Dequantize it first"


@attributes
class AlongAxis(Op):
    """An operator that works along one axis of its input `x`."""

    axis: int = -1

    @constraint("axis-range")
    def axis_exists(self, x: TensorType) -> str | None:
        """axis must be an axis of x; a negative one counts from the end."""
        return bad_axes([self.axis], x)
