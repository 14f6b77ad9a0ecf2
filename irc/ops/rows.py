"""Operators whose results depend on a whole row along one axis: softmaxes, CumSum and ArgTopK."""

import math

import numpy as np

from irc.ops.base import OPERATORS, constraint, operator
from irc.ops.common_constraints import AlongAxis, OnFloats, OnNumbers
from irc.ops.interval import Interval
from irc.ops.shapes import dim_at, with_dims
from irc.ops.traits import AlongOneAxis, Bounded, Operand
from irc.tensor import UNKNOWN_DIM, Array, DType, Tensor, TensorType


@operator
class Softmax(OnFloats, AlongAxis, AlongOneAxis, Bounded):
    """exp(x), scaled to sum to 1 along `axis`."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor) -> Array:
        powers = np.exp(_minus_max(x.values, self.axis))
        return powers / powers.sum(self.axis, keepdims=True)

    def bounds(self, x: Operand) -> Interval:
        """Bound the result to 0..1. This assumes that no row is entirely -inf, which gives NaN."""
        return x.range.between(0, 1)


@operator
class LogSoftmax(OnFloats, AlongAxis, AlongOneAxis, Bounded):
    """The logarithm of Softmax."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor) -> Array:
        shifted = _minus_max(x.values, self.axis)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def bounds(self, x: Operand) -> Interval:
        return x.range.between(-math.inf, 0)


SoftmaxV2 = OPERATORS["SoftmaxV2"] = Softmax
LogSoftmaxV2 = OPERATORS["LogSoftmaxV2"] = LogSoftmax


def _minus_max(x: Array, axis: int) -> Array:
    return x - x.max(axis, keepdims=True)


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

    @constraint(
        "top-k-count", needs=["axis-range"], otherwise="k is {k}, axis is {axis} and x is {x}"
    )
    def axis_has_enough(self, x: TensorType) -> bool:
        """k must be from 0 to the length of the axis."""
        size = dim_at(x, self.axis)
        return self.k >= 0 and (size == UNKNOWN_DIM or self.k <= size)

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
