"""Reductions over whole axes: sums, means, extrema, global pools, ArgMax and ArgMin."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from irc.ops.base import Op, attributes, constraint, operator
from irc.ops.common_constraints import AlongAxes, AlongAxis, OnNumbers
from irc.ops.interval import Interval
from irc.ops.shapes import dim_at, spatial_axes, with_dims
from irc.ops.traits import (
    Averaging,
    Bounded,
    ChannelsFirst,
    Operand,
    Permutable,
    Selecting,
    Types,
)
from irc.tensor import UNKNOWN_DIM, UNKNOWN_RANK, Array, DType, Shape, Tensor, TensorType


@attributes
class Reduction(AlongAxes, Permutable):
    """By default every axis is reduced. With `keep_dims` the reduced axes remain, with size 1."""

    keep_dims: bool = False

    def reduced_axes(self, x: TensorType) -> Shape:
        """Return the reduced axes as sorted, non-negative numbers."""
        axes = range(x.rank) if self.axes is None else self.axes
        return tuple(sorted(axis % x.rank for axis in axes))

    def named_axes(self, x: TensorType) -> Shape:
        return self.reduced_axes(x)

    def renumbered(self, x: TensorType, axes: Mapping[int, int], rank: int) -> Op:
        return replace(self, axes=tuple(sorted(axes.values())), keep_dims=True)

    def infer(self, x: TensorType) -> TensorType:
        return _reduced_type(x, self.reduced_axes(x), self.keep_dims)

    def _reduced(self, by: np.ufunc, x: Tensor, **how: Any) -> Array:
        how.update(axis=self.reduced_axes(x.type), keepdims=self.keep_dims)
        return np.asarray(by.reduce(x.values, **how))

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        reduced = self.reduced_axes(types[0])
        dropped = 0 if self.keep_dims else sum(other < axis for other in reduced)
        return None if axis in reduced else axis - dropped


@operator
class ReduceSum(Reduction, OnNumbers, Bounded):
    """The sum along `axes`."""

    def reference(self, x: Tensor) -> Array:
        work = np.float64 if x.type.dtype.is_float else np.int64
        return self._reduced(np.add, x, dtype=work)

    def bounds(self, x: Operand) -> Interval:
        dims = [x.type.shape[axis] for axis in self.reduced_axes(x.type)]
        return x.range.summed(math.prod(dims) if x.type.is_static else UNKNOWN_DIM)


@operator
class ReduceMean(Reduction, OnNumbers, Averaging):
    """The mean along `axes`. Integers are averaged in float64 and truncated toward zero."""

    def reference(self, x: Tensor) -> Array:
        count = math.prod(x.type.shape[axis] for axis in self.reduced_axes(x.type))
        return self._reduced(np.add, x, dtype=np.float64) / count


@operator
class ReduceProd(Reduction, OnNumbers):
    """The product along `axes`."""

    def reference(self, x: Tensor) -> Array:
        return self._reduced(np.multiply, x)


@operator
class ReduceMax(Reduction, Selecting):
    """The greatest element along `axes`."""

    def reference(self, x: Tensor) -> Array:
        return self._reduced(np.maximum, x, initial=x.type.dtype.bounds[0])


@operator
class ReduceMin(Reduction, Selecting):
    """The least element along `axes`."""

    def reference(self, x: Tensor) -> Array:
        return self._reduced(np.minimum, x, initial=x.type.dtype.bounds[1])


@attributes
class GlobalPool(ChannelsFirst):
    """The result has one value for each channel of each sample. Its spatial axes have size 1."""

    @constraint("x-rank", otherwise="x is {x}")
    def x_has_spatial_axes(self, x: TensorType) -> bool:
        """x must have a batch axis, a channel axis and at least one more."""
        return not x.has_rank or x.rank >= 3

    def infer(self, x: TensorType) -> TensorType:
        return _reduced_type(x, spatial_axes(x), keep_dims=True)

    def as_reduction(self, x: TensorType) -> Reduction:
        kind = ReduceMean if isinstance(self, Averaging) else ReduceMax
        return kind(axes=spatial_axes(x), keep_dims=True)

    def reference(self, x: Tensor) -> Array:
        return self.as_reduction(x.type).reference(x)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return self.as_reduction(types[0]).result_axis(axis, position, types)


@operator
class GlobalAveragePool(GlobalPool, OnNumbers, Averaging):
    """The mean of each channel over all the spatial axes. Integers round as in AvgPool."""

    def reference(self, x: Tensor) -> Array:
        means = super().reference(x)
        return means if x.type.dtype.is_float else np.rint(means)


@operator
class GlobalMaxPool(GlobalPool, Selecting):
    """The maximum of each channel over all the spatial axes."""


@attributes
class ArgReduction(AlongAxis, Bounded):
    """The result is int64. Of equal elements the first is chosen, or with `last` the last."""

    keep_dims: bool = False
    last: bool = False

    find: ClassVar[Callable[..., Any]]

    @constraint("axis-empty", needs=["axis-range"], otherwise="x is {x} and axis is {axis}")
    def axis_has_elements(self, x: TensorType) -> bool:
        """The axis must not be empty."""
        return dim_at(x, self.axis) != 0

    def infer(self, x: TensorType) -> TensorType:
        return _reduced_type(x.with_dtype(DType.INT64), (self.axis % x.rank,), self.keep_dims)

    def reference(self, x: Tensor) -> Array:
        if self.last:
            found = x.type.shape[self.axis] - 1 - self.find(np.flip(x.values, self.axis), self.axis)
        else:
            found = self.find(x.values, self.axis)
        return np.reshape(found, self.infer(x.type).shape)

    def bounds(self, x: Operand) -> Interval:
        return Interval.of_indices(dim_at(x.type, self.axis))


@operator
class ArgMax(ArgReduction):
    """The index of the greatest element along `axis`."""

    find = staticmethod(np.argmax)


@operator
class ArgMin(ArgReduction):
    """The index of the least element along `axis`."""

    find = staticmethod(np.argmin)


def _reduced_type(x: TensorType, axes: Shape, keep_dims: bool) -> TensorType:
    if keep_dims or (x.has_rank and not axes):
        return with_dims(x, ((axis, 1) for axis in axes))
    kept = tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)
    return TensorType(x.dtype, kept if x.has_rank else UNKNOWN_RANK)
