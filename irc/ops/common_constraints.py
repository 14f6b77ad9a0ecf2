"""Checks that many operators' constraints share. Each returns a violation's text, or None."""

from collections.abc import Iterable, Sequence

import numpy as np

from irc.ops.base import Ints, Op, attributes, constraint
from irc.ops.traits import Steppable, Types
from irc.tensor import DType, Format, TensorType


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
    """Report `axes` that are repeated or out of x's range. Negative axes count from the end."""
    if not x.has_rank:
        return None
    if len({axis % x.rank for axis in axes if -x.rank <= axis < x.rank}) < len(axes):
        named = f"the axis is {axes[0]}" if len(axes) == 1 else f"the axes are {list(axes)}"
        return f"{named} and x is {x}"
    return None


def not_an_element(value: float, x: TensorType) -> str | None:
    """Report a `value` that x's integer dtype cannot hold exactly. Any value suits a float x."""
    least, most = x.dtype.bounds
    fits = x.dtype.is_float or (least <= value <= most and value == int(value))
    return None if fits else f"{value} is not a valid {x.dtype}"


def not_positive(scales: Sequence[float]) -> str | None:
    stored = DType.FLOAT32.narrow(np.array(scales))
    strays = np.flatnonzero(~((stored > 0) & np.isfinite(stored)))
    return f"one is {scales[strays[0]]}" if strays.size else None


def not_among(value: str, choices: Iterable[str]) -> str | None:
    return None if value in choices else f'it is "{value}"'


@attributes
class OnNumbers(Op):
    """The base of operators whose input `x` may have any dtype but bool."""

    @constraint("x-dtype", otherwise="x is {x}")
    def x_has_a_usable_dtype(self, x: TensorType) -> bool:
        """x must hold numbers."""
        return x.dtype is not DType.BOOL


@attributes
class OnFloats(OnNumbers):
    """The base of operators whose input `x` must be floating-point."""

    @constraint("x-dtype", otherwise="x is {x}; Cast or Dequantize it first")
    def x_has_a_usable_dtype(self, x: TensorType) -> bool:
        """x must have a floating-point dtype."""
        return x.dtype.is_float


@attributes
class AlongAxis(Steppable):
    """A negative `axis` counts from the end."""

    axis: int = -1

    @constraint("axis-range")
    def axis_exists(self, x: TensorType) -> str | None:
        """axis must be an axis of x."""
        return bad_axes([self.axis], x)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        """Map an input axis to the result. Axes after `self.axis` shift if the rank changes."""
        own = self.axis % types[0].rank
        if position or axis == own:
            return None
        return axis if axis < own else axis + self.infer(*types).rank - types[0].rank


@attributes
class AlongAxes(Op):
    """Negative `axes` count from the end."""

    axes: Ints | None = None

    @constraint("axis-range")
    def axes_exist(self, x: TensorType) -> str | None:
        """The axes must be distinct axes of x."""
        return bad_axes(self.axes or (), x)
