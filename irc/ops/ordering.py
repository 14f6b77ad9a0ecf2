"""Operators that depend on the order of the elements along an axis."""

import numpy as np

from irc.ops.base import constraint, operator
from irc.ops.common_constraints import AlongAxis, OnNumbers
from irc.ops.interval import Interval
from irc.ops.shapes import dim_at, with_dims
from irc.ops.traits import Bounded, Operand
from irc.tensor import UNKNOWN_DIM, Array, DType, Tensor, TensorType


@operator
class CumSum(AlongAxis, OnNumbers, Bounded):
    """The running sum along `axis`, which includes the current element."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor) -> Array:
        return np.cumsum(x.values, self.axis, np.float64 if x.type.dtype.is_float else np.int64)

    def bounds(self, x: Operand) -> Interval:
        return x.range | x.range.summed(dim_at(x.type, self.axis))


@operator
class ArgTopK(AlongAxis, OnNumbers, Bounded):
    """The int64 indices of the `k` greatest elements along `axis`, greatest first. If `largest` is
    false, the least elements are taken instead. Equal elements keep their order.
    """

    k: int
    largest: bool = True

    @constraint("top-k-count", needs=["axis-range"])
    def axis_has_enough(self, x: TensorType) -> str | None:
        """k must be from 0 to the length of the axis."""
        size = dim_at(x, self.axis)
        fits = self.k >= 0 and (size == UNKNOWN_DIM or self.k <= size)
        return None if fits else f"k is {self.k}, axis is {self.axis} and x is {x}"

    def infer(self, x: TensorType) -> TensorType:
        return with_dims(x.with_dtype(DType.INT64), [(self.axis, self.k)])

    def reference(self, x: Tensor) -> Array:
        keys = x.values
        # Integers are complemented, as negating the most negative one would overflow.
        if self.largest:
            keys = -keys if x.type.dtype.is_float else ~keys
        return np.argsort(keys, self.axis, kind="stable").take(range(self.k), self.axis)

    def bounds(self, x: Operand) -> Interval:
        return Interval.of_indices(dim_at(x.type, self.axis))
