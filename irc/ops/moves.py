"""Identity, Cast, Reshape and Transpose, which change only a tensor's shape, order or dtype."""

import math

from irc.index_map import IndexMap
from irc.ops.base import Ints, constraint, operator
from irc.ops.interval import Interval
from irc.ops.traits import Bounded, Conversion, Operand, Types, View
from irc.tensor import UNKNOWN_DIM, Array, DType, Format, Tensor, TensorType


@operator
class Identity(View):
    """Returns x unchanged."""

    def index_map(self, x: TensorType) -> IndexMap:
        return IndexMap.identity(x.size)

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Tensor) -> Array:
        return x.array

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return axis


@operator
class Cast(Conversion, Bounded):
    """Converts x to `dtype`. Floats round to nearest, and integers wrap around.

    A float that is converted to an integer is truncated, and NaN becomes 0. The result saturates at
    the limits of int32 or int64, and wraps around from int32 into the narrower dtypes.
    """

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)

    def reference(self, x: Tensor) -> Array:
        return x.array if x.type.dtype is self.dtype else self.dtype.narrow(x.values)

    def bounds(self, x: Operand) -> Interval:
        if self.dtype is DType.BOOL:
            return Interval.of_dtype(self.dtype)
        # Truncation to an integer moves values toward 0.
        return x.range if self.dtype.is_float else x.range | Interval.of([0])

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return axis


@operator
class Reshape(View):
    """Gives x's elements, in the same order, a new shape and format."""

    shape: Ints
    format: Format = Format.ND

    @constraint("reshape-size")
    def size_is_kept(self, x: TensorType) -> str | None:
        """The shape must hold as many elements as x; one dim may be -1, to take the rest."""
        known = math.prod(dim for dim in self.shape if dim != UNKNOWN_DIM)
        open_dims = [dim for dim in self.shape if dim < 0]
        if open_dims not in ([], [UNKNOWN_DIM]):
            return f"shape is {list(self.shape)}"
        if x.is_static and ((not known or x.size % known) if open_dims else x.size != known):
            return f"x has {x.size} elements and shape is {list(self.shape)}"
        return None

    def index_map(self, x: TensorType) -> IndexMap:
        return IndexMap.identity(x.size)

    def infer(self, x: TensorType) -> TensorType:
        shape = self.shape
        if x.is_static and UNKNOWN_DIM in shape:
            rest = x.size // -math.prod(shape)
            shape = tuple(rest if dim == UNKNOWN_DIM else dim for dim in shape)
        return TensorType(x.dtype, shape, self.format)

    def reference(self, x: Tensor) -> Array:
        return x.array.reshape(self.shape)


@operator
class Transpose(View):
    """Axis `i` of the result is axis `perm[i]` of the input."""

    perm: Ints
    format: Format = Format.ND

    @constraint("transpose-perm")
    def perm_is_a_permutation(self, x: TensorType) -> str | None:
        """perm must name each axis of x once."""
        if sorted(self.perm) != list(range(x.rank if x.has_rank else len(self.perm))):
            return f"perm is {list(self.perm)} and x is {x}"
        return None

    def index_map(self, x: TensorType) -> IndexMap:
        return IndexMap.transposing(x.shape, self.perm)

    def infer(self, x: TensorType) -> TensorType:
        shape = tuple(x.shape[axis] if x.has_rank else UNKNOWN_DIM for axis in self.perm)
        return TensorType(x.dtype, shape, self.format)

    def reference(self, x: Tensor) -> Array:
        return x.array.transpose(self.perm)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return self.perm.index(axis)
