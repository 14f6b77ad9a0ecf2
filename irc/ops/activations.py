"""Activation functions."""

import math

import numpy as np

from irc.ops.base import OPERATORS, choice, constraint, operator
from irc.ops.common_constraints import (
    OnFloats,
    mixed_dtypes,
    mixed_formats,
    not_an_element,
)
from irc.ops.elementwise import Curve, Elementwise, FloatUnary, Monotonic
from irc.ops.functions import Erf
from irc.ops.interval import Interval
from irc.ops.shapes import along, channel_axis, padded, stretches_to
from irc.ops.traits import Bounded, Operand, Types
from irc.tensor import Array, DType, Shape, Tensor, TensorType


@operator
class Relu(Monotonic):
    """max(x, 0)."""

    def apply(self, x: Array) -> Array:
        return np.maximum(x, 0)


@operator
class Relu6(Monotonic):
    """x clamped to the range 0 to 6."""

    def apply(self, x: Array) -> Array:
        return np.clip(x, 0, 6)


@operator
class Clip(Monotonic):
    """x clamped to the range `min` to `max`. Either may be omitted. If `min` is above `max`, the
    result is `max`.
    """

    min: float | None = None
    max: float | None = None

    @constraint("clip-bounds", needs=["x-dtype"])
    def bounds_fit(self, x: TensorType) -> str | None:
        """Neither bound may be NaN, and for an integer x a bound within its range must be whole."""
        for name, bound in zip(("min", "max"), self._within(*x.dtype.bounds), strict=True):
            if math.isnan(bound) or not_an_element(bound, x):
                return f"{name} is {bound} and x is {x}"
        return None

    def _within(self, least: float, most: float) -> tuple[float, float]:
        low = least if self.min is None else max(self.min, least)
        return low, most if self.max is None else min(self.max, most)

    def apply(self, x: Array) -> Array:
        low, high = map(x.dtype.type, self._within(*DType.of(x).bounds))
        return np.minimum(np.maximum(x, low), high)


@operator
class LeakyRelu(FloatUnary, Monotonic):
    """x where it is positive, and `negative_slope * x` elsewhere."""

    turns = (0,)

    negative_slope: float = 0.01

    def apply(self, x: Array) -> Array:
        return np.where(x < 0, x * self.negative_slope, x)


@operator
class PRelu(OnFloats, Elementwise, Bounded):
    """x where it is positive, and `slope * x` elsewhere.

    A 1-D slope goes along the channel axis: C of x's format, or axis 1 if it has none. Any other
    slope broadcasts as in numpy.
    """

    @constraint("operand-dtypes")
    def dtypes_match(self, x: TensorType, slope: TensorType) -> str | None:
        """x and slope must have the same dtype."""
        return mixed_dtypes(x, slope)

    @constraint("operand-formats")
    def formats_match(self, x: TensorType, slope: TensorType) -> str | None:
        """A slope of x's rank must not have another format."""
        return mixed_formats(x, slope) if slope.rank == x.rank else None

    @constraint("prelu-slope", otherwise="x is {x} and slope is {slope}")
    def slope_fits(self, x: TensorType, slope: TensorType) -> bool:
        """A 1-D slope must have one element, or one a channel; any other must broadcast to x."""
        return not (x.has_rank and slope.has_rank) or stretches_to(
            self.slope_shape(x, slope), x.shape
        )

    @staticmethod
    def slope_shape(x: TensorType, slope: TensorType) -> Shape:
        """Return the slope's shape, padded with 1s to x's rank so that it broadcasts correctly."""
        if slope.rank == 1 and x.rank:
            return along(channel_axis(x), slope.shape[0], x.rank)
        return padded(slope.shape, x.rank)

    def apply(self, x: Array, slope: Array) -> Array:
        return np.where(x < 0, x * slope, x)

    def infer(self, x: TensorType, slope: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor, slope: Tensor) -> Array:
        return self.apply(x.values, slope.values.reshape(self.slope_shape(x.type, slope.type)))

    def bounds(self, x: Operand, slope: Operand) -> Interval:
        return x.range | x.range * slope.range

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        if position and types[1].rank == 1:
            return channel_axis(types[0])
        return super().result_axis(axis, position, types)


@operator
class Sigmoid(Curve):
    """1 / (1 + exp(-x))."""

    def apply(self, x: Array) -> Array:
        decay = np.exp(-np.abs(x))  # The exponent is never positive, so this cannot overflow.
        return np.where(x < 0, decay, 1) / (1 + decay)


@operator
class Tanh(Curve):
    """The hyperbolic tangent."""

    apply = np.tanh


@operator
class SiLU(Curve):
    """x * sigmoid(x)."""

    turns = (-1.278464542761074,)

    def apply(self, x: Array) -> Array:
        return x * Sigmoid().apply(x)


Swish = OPERATORS["Swish"] = SiLU


@operator
class HardSigmoid(Curve):
    """`alpha * x + beta`, clamped to the range 0 to 1. The defaults match PyTorch's and those of
    CANN's Graph Engine.
    """

    alpha: float = 1 / 6
    beta: float = 0.5

    def apply(self, x: Array) -> Array:
        return np.clip(self.alpha * x + self.beta, 0, 1)


@operator
class HardSwish(Curve):
    """x * relu6(x + 3) / 6."""

    turns = (-1.5,)

    def apply(self, x: Array) -> Array:
        return x * HardSigmoid().apply(x)


@operator
class Gelu(Curve):
    """x times the normal distribution function of x, exactly or in its tanh approximation."""

    # The minima of the exact form and of the tanh approximation.
    turns = (-0.7517915246935645, -0.7524614220710163)

    approximate: str = choice("gelu-approximate", "none", "tanh", default="none")

    def apply(self, x: Array) -> Array:
        if self.approximate == "tanh":
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return x / 2 * (1 + Erf().apply(x / math.sqrt(2)))


@operator
class Elu(Curve):
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    turns = (0,)

    alpha: float = 1.0

    def apply(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * np.expm1(np.minimum(x, 0)), x)


@operator
class Selu(FloatUnary, Monotonic):
    """`gamma * Elu(x)`, where the Elu uses this operator's `alpha`."""

    turns = (0,)

    alpha: float = 1.6732632423543772
    gamma: float = 1.0507009873554805

    def apply(self, x: Array) -> Array:
        return self.gamma * Elu(alpha=self.alpha).apply(x)


@operator
class Softplus(FloatUnary, Monotonic):
    """log(1 + exp(x))."""

    def apply(self, x: Array) -> Array:
        return np.logaddexp(x, 0)


@operator
class Softsign(FloatUnary, Monotonic):
    """x / (1 + |x|)."""

    def apply(self, x: Array) -> Array:
        return x / (1 + np.abs(x))


@operator
class Mish(Curve):
    """x * tanh(softplus(x))."""

    turns = (-1.1924312145154952,)

    def apply(self, x: Array) -> Array:
        return x * np.tanh(Softplus().apply(x))
