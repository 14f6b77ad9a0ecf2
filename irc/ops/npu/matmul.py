"""The lowered matrix product of two run-time tensors, both in the NPU's feature-map layout."""

import numpy as np

from irc.index_map import IndexMap
from irc.ops.base import constraint, operator
from irc.ops.npu.epilogue import Epilogue
from irc.ops.npu.strided import Strided
from irc.ops.traits import ChannelsFirst, Product
from irc.tensor import Array, Format, Tensor, TensorType, round_up


@operator
class MatMul(Epilogue, ChannelsFirst, Product):
    """A batched matrix product, as a 1x1 convolution whose kernels are the pixels of `kernels`.

    x is [B, K, M, 1], `kernels` is [B, K, N, 1], and the result is [B, N, M, 1]. An x with B = 1 is
    shared by the whole batch. x may also be row-major, as [B * M, K, 1, 1]. It may then have more
    channels, up to the next multiple of 16, which are ignored.
    """

    @staticmethod
    def to_rows(y: TensorType) -> Strided:
        """The move that makes a result row-major, [B * M, N, 1, 1]. It needs no tasks."""
        frames, count, rows, _ = y.shape
        map = IndexMap.transposing((frames, count, rows), (0, 2, 1))
        return Strided.of(map, (frames * rows, count, 1, 1), Format.NCHW)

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
            and x.shape[3] == kernels.shape[3] == 1
            and (
                (x.shape[0] in (1, kernels.shape[0]) and x.shape[1] == kernels.shape[1])
                or (
                    x.shape[0] % kernels.shape[0] == 0
                    and x.shape[2] == 1
                    and kernels.shape[1] <= x.shape[1] <= round_up(kernels.shape[1], 16)
                )
            )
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
        return TensorType(
            x.dtype, (frames, count, max(x.shape[2], x.shape[0] // frames), 1), Format.NCHW
        )

    def reference(self, x: Tensor, kernels: Tensor, residual: Tensor | None = None) -> Array:
        frames, depth = kernels.type.shape[:2]
        rows = x.values[:, :depth, :, 0].mT.reshape(min(frames, x.type.shape[0]), -1, depth)
        sums = kernels.values[..., 0].mT @ rows.mT
        return self.finished(sums[..., np.newaxis], residual, x.type.dtype)
