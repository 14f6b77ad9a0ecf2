"""Operators that wait for shapes to be known, and then settle into plain ones.

A model with symbolic dims computes on its own shapes. These operators carry that arithmetic until
the shapes are bound; no compiled program holds one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from irc.data.limits import check_tensor_size
from irc.ops.base import Ints, Op, attributes, constraint, operator
from irc.ops.common_constraints import AlongAxis, bad_axes
from irc.ops.indexing import Slice
from irc.ops.moves import Reshape
from irc.ops.shapes import dim_at
from irc.ops.sources import Const
from irc.tensor import (
    UNKNOWN_DIM,
    UNKNOWN_RANK,
    DType,
    Format,
    Tensor,
    TensorType,
    ceil_div,
)


class Deferred(Op):
    """It settles once enough is known of x's shape, and the values of its other inputs are."""

    def resolve_deferred(self, *known: Any) -> Op | None:
        """Given x's type and the other inputs, the plain operator: one of x alone, or a Const."""
        raise NotImplementedError

    def evaluate(self, operands: Sequence[Tensor | None]) -> Tensor:
        self.result_type([tensor.type if tensor else None for tensor in operands])
        named = zip(self.signature.names, filter(None, operands), strict=True)
        resolved = self.resolve_deferred(*(t.type if name == "x" else t for name, t in named))
        assert resolved, "a tensor's type is static"
        kept = operands[: len(resolved.signature.names)]
        check_tensor_size(resolved.result_type([t.type for t in kept if t]), f"A {self.name}")
        return resolved.evaluate(kept)


@operator
class Shape(Deferred):
    """The dims of x, as an int64 vector."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(DType.INT64, (x.rank if x.has_rank else UNKNOWN_DIM,))

    def resolve_deferred(self, x: TensorType) -> Op | None:
        return Const.of(np.array(x.shape, np.int64)) if x.is_static else None


@attributes
class Regrouping(Deferred):
    """`format` is that of the result."""

    format: Format = Format.ND

    def resolve_deferred(self, x: TensorType) -> Op | None:
        return Reshape(shape=self.infer(x).shape, format=self.format) if x.is_static else None


@operator
class Flatten(Regrouping):
    """x as a matrix, whose rows are the axes before `axis`."""

    axis: int = 1

    @constraint("axis-range")
    def axis_exists(self, x: TensorType) -> str | None:
        """axis must be an axis of x, or its rank; a negative one counts from the end."""
        return None if self.axis == x.rank else bad_axes([self.axis], x)

    def infer(self, x: TensorType) -> TensorType:
        parts = (x.shape[: self.axis], x.shape[self.axis :]) if x.has_rank else (x.shape, x.shape)
        shape = (UNKNOWN_DIM if min(dims, default=0) < 0 else math.prod(dims) for dims in parts)
        return TensorType(x.dtype, tuple(shape), self.format)


@operator
class Squeeze(Regrouping):
    """x without `axes`, or by default without every axis of size 1."""

    axes: Ints | None = None

    @constraint("squeeze-axes")
    def axes_have_size_one(self, x: TensorType) -> str | None:
        """The axes must be distinct axes of x, of size 1."""
        axes = self.axes or ()
        if bad_axes(axes, x) or (x.has_rank and any(abs(x.shape[axis]) != 1 for axis in axes)):
            return f"axes is {list(axes)} and x is {x}"
        return None

    def infer(self, x: TensorType) -> TensorType:
        if not (x.is_static if self.axes is None else x.has_rank):
            return TensorType(x.dtype, UNKNOWN_RANK, self.format)
        ones = (axis for axis, dim in enumerate(x.shape) if dim == 1)
        dropped = {axis % x.rank for axis in (ones if self.axes is None else self.axes)}
        shape = tuple(dim for axis, dim in enumerate(x.shape) if axis not in dropped)
        return TensorType(x.dtype, shape, self.format)


@operator
class Unsqueeze(Regrouping):
    """x with new axes of size 1, which are `axes` of the result."""

    axes: Ints

    @constraint("axis-range")
    def axes_exist(self, x: TensorType) -> str | None:
        """The axes must be distinct axes of the result; negative ones count from the end."""
        if x.has_rank and bad_axes(self.axes, x.with_shape(x.shape + (1,) * len(self.axes))):
            return f"axes is {list(self.axes)} and x is {x}"
        return None

    def infer(self, x: TensorType) -> TensorType:
        shape = list(x.shape)
        if x.has_rank:
            for axis in sorted(axis % (x.rank + len(self.axes)) for axis in self.axes):
                shape.insert(axis, 1)
        return TensorType(x.dtype, tuple(shape), self.format)


@operator
class Chunk(Deferred, AlongAxis):
    """Part `index` of x cut into `count` parts along `axis`, each as long as the first or
    what is left."""

    index: int
    count: int

    @constraint("chunk-index")
    def part_exists(self) -> str | None:
        """index must be at least 0 and below count."""
        exists = 0 <= self.index < self.count
        return None if exists else f"index is {self.index} and count is {self.count}"

    def infer(self, x: TensorType) -> TensorType:
        resolved = self.resolve_deferred(x)
        return resolved.infer(x) if resolved else x

    def resolve_deferred(self, x: TensorType) -> Op | None:
        if dim_at(x, self.axis) == UNKNOWN_DIM:
            return None
        size = ceil_div(x.shape[self.axis], self.count)
        return Slice(
            starts=(self.index * size,), ends=((self.index + 1) * size,), axes=(self.axis,)
        )
