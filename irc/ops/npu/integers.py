"""Lowered element-wise operators on quantized values."""

from typing import ClassVar

import numpy as np

from irc.ops.base import constraint, operator
from irc.ops.npu.epilogue import Epilogue
from irc.ops.traits import Conversion
from irc.tensor import Array, DType, Shape, Tensor, TensorType

_OTHER_BYTE = {DType.INT8: DType.UINT8, DType.UINT8: DType.INT8}


def for_each_channel(x: TensorType) -> Shape:
    return (*x.shape[:2], *[1] * (x.rank - 2))


@operator
class Requantize(Epilogue):
    """Applies an int8 epilogue by itself, with no convolution, to int8 values or int32 sums.

    The residual may also be one value for each channel of each sample, as in
    squeeze-and-excitation.
    """

    @constraint("requantize-operands")
    def operands_fit(self, x: TensorType, residual: TensorType | None) -> str | None:
        """x must be static int8 or int32, and the epilogue must be valid for it."""
        if x.dtype not in (DType.INT8, DType.INT32) or not x.is_static:
            return f"x is {x}"
        if residual and residual.shape == for_each_channel(x):
            residual = residual.with_shape(x.shape)
        return self.epilogue_misfit(self.infer(x), residual)

    def infer(self, x: TensorType, residual: TensorType | None = None) -> TensorType:
        return x.with_dtype(DType.INT8)

    def reference(self, x: Tensor, residual: Tensor | None = None) -> Array:
        return self.finished(x.values - self.x_zero_point, residual, DType.INT8)


@operator
class LowByte(Conversion):
    """Rounds x, which must lie in 1408..1663, and subtracts 1536 to give an int8.

    The float16 numbers in that range are the integers, so the result is just x's low byte.
    """

    CENTRE: ClassVar[int] = 1536

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(DType.INT8)

    def reference(self, x: Tensor) -> Array:
        return np.rint(x.values) - self.CENTRE


@operator
class Recentre(Conversion):
    """Converts uint8 to int8 by subtracting 128, or back by adding it. The NPU has only int8."""

    @constraint("x-dtype")
    def x_holds_bytes(self, x: TensorType) -> str | None:
        """x must be int8 or uint8."""
        return None if x.dtype in _OTHER_BYTE else f"x is {x}"

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(_OTHER_BYTE[x.dtype])

    def reference(self, x: Tensor) -> Array:
        return np.asarray(x.array.view(np.uint8) ^ 0x80).view(_OTHER_BYTE[x.type.dtype].numpy)
