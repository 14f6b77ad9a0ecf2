"""The lowered convolution that code generation handles, with its fused epilogue."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from irc.ops.activations import Clip
from irc.ops.base import Ints, attributes, constraint, operator
from irc.ops.conv import BIAS_DTYPES
from irc.ops.correlate import correlate
from irc.ops.npu.epilogue import Epilogue
from irc.ops.npu.geometry import Slides
from irc.ops.npu.links import Link
from irc.ops.shapes import along
from irc.ops.traits import Product
from irc.tensor import Array, DType, Format, Tensor, TensorType


@attributes
class Conv(Epilogue, Slides, Product):
    """Convolves x with the filter, adds the bias, applies the epilogue and rounds once to `dtype`.

    Zero points are subtracted from integer operands first, so x is in effect padded with its zero
    point. With `as_float16`, an int8 result keeps its values but is stored as float16.
    """

    groups: int = 1
    dtype: DType
    filter_zero_points: Ints = (0,)
    as_float16: bool = False

    rank: ClassVar[int]

    @property
    def is_quantized(self) -> bool:
        return self.dtype is DType.INT8 or bool(self.x_zero_point) or any(self.filter_zero_points)

    @property
    def is_bare(self) -> bool:
        """Whether every attribute but `groups` and `dtype` has its default."""
        return self == type(self)(groups=self.groups, dtype=self.dtype)

    def saturating(self) -> "Conv":
        """The same operator with a clamp to 256 steps from the zero point -128.

        A float16 result needs that, as it does not saturate by itself and the DPU clamps from 0.
        """
        clamp = Link(Clip(min=0, max=255 << self.output_shift))
        return replace(self.with_links([clamp]), zero_point=-128)

    @constraint("conv-operands")
    def operands_fit(self, x: TensorType, filter: TensorType) -> str | None:
        """x and the filter must be static and not empty, and agree in dtype, rank and channels."""
        fits = (
            x.rank == filter.rank == self.rank
            and min(*x.shape, *filter.shape, self.groups) > 0
            and x.dtype is filter.dtype
            and x.dtype in BIAS_DTYPES
            and x.dtype.is_float == self.dtype.is_float
            and x.shape[1] == filter.shape[1] * self.groups
            and filter.shape[0] % self.groups == 0
        )
        return None if fits else f"x is {x}, the filter is {filter} and groups is {self.groups}"

    @constraint("conv-window", needs=["conv-operands"])
    def window_fits(self, x: TensorType, filter: TensorType) -> str | None:
        """The strides, dilations and pads must be valid for x and the kernel."""
        return self.misfit(x.shape[2:], filter.shape[2:])

    @constraint("conv-epilogue", needs=["conv-window"])
    def epilogue_fits(
        self,
        x: TensorType,
        filter: TensorType,
        bias: TensorType | None,
        residual: TensorType | None,
    ) -> str | None:
        """The bias must match the output channels, and the epilogue must be valid for the
        result.
        """
        y = self.infer(x, filter).with_dtype(self.dtype)
        if self.as_float16 and (residual or y.dtype is not DType.INT8 or self != self.saturating()):
            return "as_float16 needs an int8 result whose chain is just a clamp to int8's range"
        if bias and (bias.shape, bias.dtype.is_float) != (y.shape[1:2], y.dtype.is_float):
            return f"the bias is {bias} and the result is {y}"
        return self.epilogue_misfit(y, residual)

    @constraint("conv-zero-points", needs=["conv-operands"])
    def filter_zero_points_fit(self, filter: TensorType) -> str | None:
        """An int8 filter may have one int8 zero point, or one for each kernel."""
        points = self.filter_zero_points
        low, high = (-128, 127) if filter.dtype is DType.INT8 else (0, 0)
        fits = len(points) in (1, filter.shape[0]) and low <= min(points) <= max(points) <= high
        return None if fits else f"the filter is {filter} and there are {len(points)}"

    def infer(
        self,
        x: TensorType,
        filter: TensorType,
        bias: TensorType | None = None,
        residual: TensorType | None = None,
    ) -> TensorType:
        sizes = (axis.outputs for axis in self.slidings(x.shape[2:], filter.shape[2:]))
        shape = (x.shape[0], filter.shape[0], *sizes)
        return TensorType(
            DType.FLOAT16 if self.as_float16 else self.dtype,
            shape,
            Format.channels_first(self.rank),
        )

    def reference(
        self, x: Tensor, filter: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Array:
        axes = self.slidings(x.type.shape[2:], filter.type.shape[2:])
        values, weights = x.values, filter.values
        if self.is_quantized:
            values = values - self.x_zero_point
            weights = weights - np.reshape(self.filter_zero_points, along(0, -1, self.rank))
        sums = correlate(values, weights, bias.values if bias else None, axes, self.groups)
        return self.finished(sums, residual, self.dtype)


@operator
class Conv2D(Conv):
    """A convolution over H and W, with its epilogue."""

    rank = 4


@operator
class Conv3D(Conv):
    """A convolution over D, H and W, with its epilogue."""

    rank = 5
