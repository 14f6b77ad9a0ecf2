"""Lowered operators that always run on the host: pixel normalization and norm statistics."""

import numpy as np

from irc.ops.base import Floats, Op, attributes, constraint, operator
from irc.ops.interval import Interval
from irc.ops.traits import Bounded, Conversion, Operand, Types
from irc.tensor import Array, DType, Tensor, TensorType


@operator
class Normalize(Conversion, Bounded):
    """Computes `(pixel - mean) / std` for channels-last uint8 pixels, through a lookup table."""

    mean: Floats
    std: Floats
    dtype: DType

    @constraint("image-channels")
    def statistics_fit(self, x: TensorType) -> str | None:
        """x must be uint8, with one mean and one deviation, or one of each for every channel."""
        lengths = {len(self.mean), len(self.std)}
        if x.dtype is DType.UINT8 and x.rank and lengths <= {1, x.shape[-1]} - {0}:
            return None
        return f"x is {x}, mean is {list(self.mean)} and std is {list(self.std)}"

    @constraint("image-range", needs=["image-channels"])
    def results_are_finite(self) -> str | None:
        """Every pixel value must be finite once it is normalized."""
        finite = np.isfinite(self.dtype.widen(self._table())).all()
        return None if finite else f"std is {list(self.std)} and the dtype is {self.dtype}"

    def _table(self) -> Array:
        with np.errstate(all="ignore"):
            return self.dtype.narrow((np.arange(256.0)[:, None] - self.mean) / self.std)

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)

    def reference(self, x: Tensor) -> Array:
        table = self._table()
        return table[x.array, np.arange(table.shape[1])]

    def bounds(self, x: Operand) -> Interval:
        return Interval.of(self.dtype.widen(self._table()))

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return axis if axis < types[0].rank - 1 else None


@attributes
class NormStatistic(Op):
    """Computes a statistic over each of `groups` groups of channels. The result is [N, C, 1...],
    with a group's value repeated for each of its channels.
    """

    groups: int

    @constraint("norm-groups")
    def groups_divide_channels(self, x: TensorType) -> str | None:
        """x must hold floats, and groups must divide its channels."""
        fits = x.dtype.is_float and x.rank > 1 and self.groups > 0 and x.shape[1] % self.groups == 0
        return None if fits else f"x is {x} and groups is {self.groups}"

    def of_groups(self, groups: Array) -> Array:
        raise NotImplementedError

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(x.shape[:2] + (1,) * (x.rank - 2))

    def reference(self, x: Tensor) -> Array:
        batch, channels = x.type.shape[:2]
        statistics = self.of_groups(x.values.reshape(batch, self.groups, -1))
        return statistics.repeat(channels // self.groups, 1).reshape(self.infer(x.type).shape)


@operator
class NormMean(NormStatistic):
    """The mean that an instance or group norm subtracts."""

    def of_groups(self, groups: Array) -> Array:
        return np.asarray(groups.mean(-1))


@operator
class NormScale(NormStatistic):
    """`1 / sqrt(variance + epsilon)`, the factor that an instance or group norm multiplies by."""

    epsilon: float

    def of_groups(self, groups: Array) -> Array:
        return np.asarray(1 / np.sqrt(groups.var(-1) + self.epsilon))


@operator
class CheckFinite(Conversion):
    """x, which the host reads back only to look for infinities and NaNs.

    The graph lists the result among its outputs, but no caller is given it.
    """

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor) -> Array:
        return x.array
