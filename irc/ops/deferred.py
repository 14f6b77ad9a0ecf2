"""Operators whose attributes depend on shapes, and so resolve only once shapes are bound.

A model with symbolic dims computes on its own shapes. These operators hold that computation until
they can be replaced by ordinary ones. A compiled program never contains one.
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
from irc.ops.shapes import agree, dim_at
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
    """An operator that is replaced by an ordinary one once x's shape is sufficiently known and its
    other inputs are constants.
    """

    def resolve_deferred(self, *known: Any) -> Op | None:
        """Return the ordinary operator that replaces this one, or None if too little is known.

        The arguments are x's type and the other inputs' values. The replacement is a Const, or
        takes only x.
        """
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
    """The result has the format `format`."""

    format: Format = Format.ND

    def resolve_deferred(self, x: TensorType) -> Op | None:
        return Reshape(shape=self.infer(x).shape, format=self.format) if x.is_static else None


@operator
class Flatten(Regrouping):
    """Reshapes x to a matrix: the axes before `axis` become its rows, and the rest its columns."""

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
    """Removes `axes`, which must have size 1, from x. By default it removes every such axis."""

    axes: Ints | None = None

    @constraint("squeeze-axes", otherwise="axes is {axes} and x is {x}")
    def axes_have_size_one(self, x: TensorType) -> bool:
        """The axes must be distinct axes of x, of size 1."""
        axes = self.axes or ()
        return not bad_axes(axes, x) and all(agree(dim_at(x, axis), 1) for axis in axes)

    def infer(self, x: TensorType) -> TensorType:
        if not (x.is_static if self.axes is None else x.has_rank):
            return TensorType(x.dtype, UNKNOWN_RANK, self.format)
        ones = (axis for axis, dim in enumerate(x.shape) if dim == 1)
        dropped = {axis % x.rank for axis in (ones if self.axes is None else self.axes)}
        shape = tuple(dim for axis, dim in enumerate(x.shape) if axis not in dropped)
        return TensorType(x.dtype, shape, self.format)


@operator
class Unsqueeze(Regrouping):
    """Inserts axes of size 1 into x. `axes` gives their positions in the result."""

    axes: Ints

    @constraint("axis-range", otherwise="axes is {axes} and x is {x}")
    def axes_exist(self, x: TensorType) -> bool:
        """The axes must be distinct axes of the result; negative ones count from the end."""
        return not (
            x.has_rank and bad_axes(self.axes, x.with_shape(x.shape + (1,) * len(self.axes)))
        )

    def infer(self, x: TensorType) -> TensorType:
        shape = list(x.shape)
        if x.has_rank:
            for axis in sorted(axis % (x.rank + len(self.axes)) for axis in self.axes):
                shape.insert(axis, 1)
        return TensorType(x.dtype, tuple(shape), self.format)


@operator
class Chunk(Deferred, AlongAxis):
    """Splits x into `count` parts along `axis`, and returns part `index`. Each part has the length
    `ceil(size / count)`, except that the last ones may be shorter.
    """

    index: int
    count: int

    @constraint("chunk-index", otherwise="index is {index} and count is {count}")
    def part_exists(self) -> bool:
        """index must be at least 0 and below count."""
        return 0 <= self.index < self.count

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
