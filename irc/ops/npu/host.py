"""Lowered operators that always run on the host: pixel normalization and norm statistics."""

from dataclasses import fields, replace

import numpy as np

from irc.ops.base import Floats, Ints, Op, attributes, constraint, operator
from irc.ops.interval import Interval
from irc.ops.resize import Resize, Sampling
from irc.ops.shapes import along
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


@operator
class ResizePixels(Sampling, Conversion, Bounded):
    """`(Resize(x) - mean) / std` for integers, of which only those that are read become floats.

    `mean` and `std` have one entry, or one for each place of the last axis.
    """

    sizes: Ints | None = None
    scales: Floats | None = None
    mean: Floats = (0.0,)
    std: Floats = (1.0,)
    dtype: DType

    @property
    def resize(self) -> Resize:
        return Resize(**{field.name: getattr(self, field.name) for field in fields(Resize)})

    @constraint("resize-target")
    def resize_fits(self, x: TensorType) -> str | None:
        """The attributes must suit a Resize of x, and mean and std its last axis."""
        fits = x.is_static and x.rank and not self.resize.violations([x.with_dtype(self.dtype)])
        if fits and {len(self.mean), len(self.std)} <= {1, self.infer(x).shape[-1]}:
            return None
        return f"x is {x} and the attributes are {self.attributes()}"

    @constraint("x-dtype", otherwise="x is {x}")
    def only_floats_are_blended(self, x: TensorType) -> bool:
        """x must hold integers, and dtype must be float32."""
        return x.dtype.is_integer and self.dtype is DType.FLOAT32

    def infer(self, x: TensorType) -> TensorType:
        return self.resize.infer(x).with_dtype(self.dtype)

    def taps(self, x: TensorType) -> dict[int, list[tuple[Array, Array]]]:
        """Return each resized axis's taps, without those whose weights are all zero."""
        resize = self.resize
        axes = sorted(resize.named_axes(x))
        return {axis: [tap for tap in resize.taps(x, axis) if tap[1].any()] for axis in axes}

    def reference(self, x: Tensor) -> Array:
        y = x.array
        for axis, taps in self.taps(x.type).items():
            if len(taps) == 1:  # A whole, odd factor only picks pixels, which can stay integers.
                y = y.take(taps[0][0], axis)
            else:
                shape = along(axis, -1, y.ndim)
                terms = (y.take(i, axis) * weights.reshape(shape) for i, weights in taps)
                y = sum(terms, next(terms))
        # Rows of whole pixels make numpy's loops long.
        rows = y.astype(np.float32, copy=False).reshape(-1, np.prod(y.shape[-2:]))
        mean, std = (
            np.tile(np.array(each, np.float32), rows.shape[1] // len(each))
            for each in (self.mean, self.std)
        )
        return ((rows - mean) / std).reshape(y.shape)

    def bounds(self, x: Operand) -> Interval:
        if self.mode == "cubic":  # Its weights can be negative, so that it overshoots.
            return Interval()
        ends = np.array([[x.range.low], [x.range.high]])
        return replace(Interval.of((ends - self.mean) / self.std), whole=False)
