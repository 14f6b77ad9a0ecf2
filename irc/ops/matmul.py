"""The matrix product, MatMul."""

import numpy as np

from irc.ops.base import OPERATORS, constraint, operator
from irc.ops.common_constraints import listed, mixed_dtypes
from irc.ops.shapes import agree, broadcast
from irc.ops.traits import Product, Steppable, Types
from irc.tensor import UNKNOWN_RANK, Array, DType, Shape, Tensor, TensorType


@operator
class MatMul(Steppable, Product):
    """`x1 @ x2 + bias`, with vectors and batches as in numpy.

    `transpose_x1` and `transpose_x2` swap an operand's last two axes first. The product of int8
    operands is int32, and saturates.
    """

    transpose_x1: bool = False
    transpose_x2: bool = False

    @constraint("operand-dtypes")
    def dtypes_match(self, x1: TensorType, x2: TensorType) -> str | None:
        """The operands must have the same dtype, a floating-point one or int8."""
        usable = x1.dtype.is_float or x1.dtype is DType.INT8
        return mixed_dtypes(x1, x2) or (None if usable else listed([x1, x2]))

    @constraint("matmul-rank", otherwise="they are {x1} and {x2}")
    def operands_have_axes(self, x1: TensorType, x2: TensorType) -> bool:
        """Each operand must have an axis, and two if it is to be transposed."""
        operands = (x1, self.transpose_x1), (x2, self.transpose_x2)
        return all(not x.has_rank or x.rank > transposed for x, transposed in operands)

    @constraint("matmul-inner", needs=["matmul-rank"])
    def inner_dims_match(self, x1: TensorType, x2: TensorType) -> str | None:
        """After any transposing, x1 must have as many columns as x2 has rows."""
        if x1.has_rank and x2.has_rank:
            left, right = self.matrix_shapes(x1, x2)
            if not agree(left[-1], right[-2]):
                return f"{x1} has {left[-1]} columns and {x2} has {right[-2]} rows"
        return None

    @constraint("broadcast", otherwise="they are {x1} and {x2}")
    def batches_broadcast(self, x1: TensorType, x2: TensorType) -> bool:
        """The dims before the last two must be equal or 1."""
        return broadcast([x1.shape[:-2], x2.shape[:-2]]) is not None

    @constraint("matmul-bias", needs=["matmul-rank", "broadcast"])
    def bias_fits(self, x1: TensorType, x2: TensorType, bias: TensorType | None) -> str | None:
        """The bias must be a vector of the result's dtype, with one element for each column."""
        if bias is None:
            return None
        y = self.infer(x1, x2)
        has_columns = x2.rank > 1 or not x2.has_rank
        fits = has_columns and bias.rank == 1 and agree(bias.shape[0], y.shape[-1])
        if bias.dtype is not y.dtype or not fits:
            return f"the bias is {bias} and the product is {y}"
        return None

    def matrix_shapes(self, x1: TensorType, x2: TensorType) -> tuple[Shape, Shape]:
        """Return the operands' shapes as [..., M, K] and [..., K, N].

        The transposes are applied, and a vector becomes a matrix of one row or column.
        """
        left = _swapped(x1.shape) if self.transpose_x1 else x1.shape
        right = _swapped(x2.shape) if self.transpose_x2 else x2.shape
        return (1, *left) if x1.rank == 1 else left, (*right, 1) if x2.rank == 1 else right

    def infer(self, x1: TensorType, x2: TensorType, bias: TensorType | None = None) -> TensorType:
        dtype = x1.dtype.of_products
        if not (x1.has_rank and x2.has_rank):
            return TensorType(dtype, UNKNOWN_RANK)
        left, right = self.matrix_shapes(x1, x2)
        rows = left[-2:-1] if x1.rank > 1 else ()
        columns = right[-1:] if x2.rank > 1 else ()
        return TensorType(dtype, (broadcast([left[:-2], right[:-2]]) or ()) + rows + columns)

    def reference(self, x1: Tensor, x2: Tensor, bias: Tensor | None = None) -> Array:
        left = x1.values.mT if self.transpose_x1 else x1.values
        right = x2.values.mT if self.transpose_x2 else x2.values
        offset = bias.values if bias else 0
        if x1.type.dtype.is_float:
            return left @ right + offset
        # float64 sums are exact here, and far faster than int64 ones.
        sums = left.astype(np.float64) @ right.astype(np.float64) + offset
        return np.clip(sums, *DType.INT32.bounds)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        """Map batch axes, x1's rows and x2's columns to the result. The inner axis maps to None."""
        x1, x2, rank = types[0], types[1], self.infer(*types).rank
        from_end = axis - types[position].rank
        if position == 2 or types[position].rank == 1:
            return rank - 1 if position == 2 else None
        if from_end < -2:
            return rank + from_end + (min(x1.rank, x2.rank) == 1)
        if position == 0:
            return rank - 1 - (x2.rank > 1) if from_end == self.transpose_x1 - 2 else None
        return rank - 1 if from_end == -1 - self.transpose_x2 else None


BatchMatMul = OPERATORS["BatchMatMul"] = MatMul


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])
