"""The Softmax and LogSoftmax operators."""

import math

import numpy as np

from irc.ops.base import OPERATORS, operator
from irc.ops.common_constraints import AlongAxis, OnFloats
from irc.ops.interval import Interval
from irc.ops.traits import AlongOneAxis, Bounded, Operand
from irc.tensor import Array, Tensor, TensorType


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
