"""The lowered matrix product of two run-time tensors, both in the NPU's feature-map layout."""

import numpy as np

from irc.ops.base import constraint, operator
from irc.ops.npu.epilogue import Epilogue
from irc.ops.traits import ChannelsFirst, Product
from irc.tensor import Array, Format, Tensor, TensorType


@operator
class MatMul(Epilogue, ChannelsFirst, Product):
    """A batched matrix product, as a 1x1 convolution whose kernels are the pixels of `kernels`.

    x is [B, K, M, 1], `kernels` is [B, K, N, 1], and the result is [B, N, M, 1]. An x with B = 1 is
    shared by the whole batch.
    """

    @constraint("product-operands")
    def operands_fit(self, x: TensorType, kernels: TensorType) -> str | None:
        """Both operands must be static with width 1, and agree in float dtype, channels and
        batch.
        """
        fits = (
            x.rank == kernels.rank == 4
            and min(*x.shape, *kernels.shape) > 0
            and x.dtype is kernels.dtype
            and x.dtype.is_float
            and x.shape[0] in (1, kernels.shape[0])
            and x.shape[1] == kernels.shape[1]
            and x.shape[3] == kernels.shape[3] == 1
        )
        return None if fits else f"x is {x} and the kernels are {kernels}"

    @constraint("product-epilogue", needs=["product-operands"])
    def epilogue_fits(
        self, x: TensorType, kernels: TensorType, residual: TensorType | None
    ) -> str | None:
        """The epilogue and its residual must be valid for the result."""
        return self.epilogue_misfit(self.infer(x, kernels), residual)

    def infer(
        self, x: TensorType, kernels: TensorType, residual: TensorType | None = None
    ) -> TensorType:
        frames, _, count, _ = kernels.shape
        return TensorType(x.dtype, (frames, count, *x.shape[2:]), Format.NCHW)

    def reference(self, x: Tensor, kernels: Tensor, residual: Tensor | None = None) -> Array:
        sums = kernels.values[..., 0].mT @ x.values[..., 0]
        return self.finished(sums[..., np.newaxis], residual, x.type.dtype)
