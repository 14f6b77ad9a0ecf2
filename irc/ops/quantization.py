"""Quantize and Dequantize, which relate floats to integers by `real = (q - zero_point) * scale`."""

from functools import cached_property

import numpy as np

from irc.ops.base import Floats, Ints, attributes, constraint, operator
from irc.ops.common_constraints import bad_axes, not_positive
from irc.ops.interval import Interval
from irc.ops.shapes import agree, along, dim_at
from irc.ops.traits import AlongOneAxis, Bounded, Conversion, Operand
from irc.tensor import Array, DType, Tensor, TensorType

_QUANTIZED = (DType.INT8, DType.UINT8, DType.INT16, DType.INT32)


@attributes
class Quantization(Conversion, AlongOneAxis):
    """`scale` and `zero_point` each have one entry, or one for each index along `axis`.

    Scales are rounded to float32. `dtype` is the result's dtype.
    """

    scale: Floats
    zero_point: Ints = (0,)
    axis: int | None = None
    dtype: DType

    def sides(self, x: TensorType) -> tuple[DType, DType]:
        """Return the floating-point dtype and the integer dtype that this converts between."""
        raise NotImplementedError

    @constraint("quantization-dtypes", otherwise="x is {x} and dtype is {dtype}")
    def dtypes_are_usable(self, x: TensorType) -> bool:
        """The real side must be a float, and the quantized side int8, uint8, int16 or int32."""
        real, quantized = self.sides(x)
        return real.is_float and quantized in _QUANTIZED

    @constraint("quantization-scale")
    def scales_are_positive(self) -> str | None:
        """Each scale must be positive and finite as a float32."""
        return not_positive(self.scale)

    @constraint("quantization-zero-point", needs=["quantization-dtypes"])
    def zero_points_fit(self, x: TensorType) -> str | None:
        """Each zero point must be a value of the quantized dtype."""
        dtype = self.sides(x)[1]
        low, high = dtype.bounds
        return next(
            (f"{z} is not a valid {dtype}" for z in self.zero_point if not low <= z <= high), None
        )

    @constraint("quantization-axis")
    def lists_fit_the_axis(self, x: TensorType) -> str | None:
        """scale and zero_point must each have one entry, or one for each index along axis."""
        if self.axis is not None and (violation := bad_axes([self.axis], x)):
            return violation
        size = 1 if self.axis is None else dim_at(x, self.axis)
        lengths = {"scale": len(self.scale), "zero_point": len(self.zero_point)}
        lengths = {name: length for name, length in lengths.items() if length != 1}
        if not agree(size, *lengths.values()):
            odd = [name for name in lengths if not agree(size, lengths[name])] or lengths
            counts = ", ".join(f"{name} has {lengths[name]}" for name in odd)
            return f"{counts}, axis is {self.axis} and x is {x}"
        return None

    def parameters(self, rank: int) -> tuple[Array, Array]:
        """Return the scales and zero points, shaped to broadcast against `rank` axes."""
        shape = () if self.axis is None else along(self.axis, -1, rank)
        scales, zero_points = self._arrays
        return scales.reshape(shape), zero_points.reshape(shape)

    @cached_property
    def _arrays(self) -> tuple[Array, Array]:
        return np.array(self.scale, np.float32), np.array(self.zero_point)

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)


@operator
class Quantize(Quantization):
    """`x / scale`, rounded to nearest with ties to even, plus `zero_point`, and saturated."""

    dtype: DType = DType.INT8

    def sides(self, x: TensorType) -> tuple[DType, DType]:
        return x.dtype, self.dtype

    def reference(self, x: Tensor) -> Array:
        scale, zero_point = self.parameters(x.type.rank)
        return np.clip(np.rint(x.values / scale) + zero_point, *self.dtype.bounds)


@operator
class Dequantize(Quantization, Bounded):
    """`(x - zero_point) * scale`."""

    dtype: DType = DType.FLOAT32

    def sides(self, x: TensorType) -> tuple[DType, DType]:
        return self.dtype, x.dtype

    def reference(self, x: Tensor) -> Array:
        scale, zero_point = self.parameters(x.type.rank)
        return (x.values - zero_point).astype(np.float32) * scale

    def bounds(self, x: Operand) -> Interval:
        return (x.range - Interval.of(self.zero_point)) * Interval.of(self.scale)
