"""Operators that change only a tensor's shape, the order of its elements, or its dtype."""

import math
from typing import ClassVar

from irc.index_map import IndexMap
from irc.ops.base import Ints, attributes, choice, constraint, operator
from irc.ops.interval import Interval
from irc.ops.shapes import channel_axis, dim_at, divides, spatial_axes, with_dims
from irc.ops.traits import Bounded, Conversion, Move, Operand, Types, View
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

    @constraint("transpose-perm", otherwise="perm is {perm} and x is {x}")
    def perm_is_a_permutation(self, x: TensorType) -> bool:
        """perm must name each axis of x once."""
        return sorted(self.perm) == list(range(x.rank if x.has_rank else len(self.perm)))

    def index_map(self, x: TensorType) -> IndexMap:
        return IndexMap.transposing(x.shape, self.perm)

    def infer(self, x: TensorType) -> TensorType:
        shape = tuple(x.shape[axis] if x.has_rank else UNKNOWN_DIM for axis in self.perm)
        return TensorType(x.dtype, shape, self.format)

    def reference(self, x: Tensor) -> Array:
        return x.array.transpose(self.perm)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return self.perm.index(axis)


@attributes
class BlockMove(Move):
    """In the mode "DCR" the channels are ordered by block row, block column, then channel. In "CRD"
    the channel comes first, as in PyTorch's pixel shuffle.
    """

    block_size: int
    mode: str = choice("block-mode", "DCR", "CRD", default="DCR")

    spreads: ClassVar[bool]  # Whether channels become pixels, as opposed to the reverse.

    @constraint("block-size", otherwise="it is {block_size}")
    def blocks_have_pixels(self) -> bool:
        """block_size must be 1 or more."""
        return self.block_size >= 1

    @constraint("x-rank", otherwise="x is {x}")
    def x_is_an_image(self, x: TensorType) -> bool:
        """x must have four axes, in the format NCHW, NHWC or ND (which is read as NCHW)."""
        return x.format in (Format.ND, Format.NCHW, Format.NHWC) and (x.rank == 4 or not x.has_rank)

    def infer(self, x: TensorType) -> TensorType:
        if not x.has_rank:
            return x
        up, down = (self.block_size, 1) if self.spreads else (1, self.block_size)
        ratios = dict.fromkeys(spatial_axes(x), (up, down)) | {channel_axis(x): (down**2, up**2)}
        dims = ((a, x.shape[a] * n // d) for a, (n, d) in ratios.items() if x.shape[a] >= 0)
        return with_dims(x, dims)

    def index_map(self, x: TensorType) -> IndexMap:
        """Express the move as a transpose of six axes.

        The letters y and x index within a block. C, H and W each take the smaller of their sizes in
        the input and in the result.
        """
        last, y = x.format is Format.NHWC, self.infer(x)
        sizes = {"y": self.block_size, "x": self.block_size}
        sizes |= zip("NHWC" if last else "NCHW", map(min, x.shape, y.shape), strict=True)
        channels = "yxC" if self.mode == "DCR" else "Cyx"
        deep, wide = (f"NHW{channels}", "NHyWxC") if last else (f"N{channels}HW", "NCHyWx")
        source, target = (deep, wide) if self.spreads else (wide, deep)
        return IndexMap.transposing(
            tuple(map(sizes.__getitem__, source)), map(source.index, target)
        )

    def reference(self, x: Tensor) -> Array:
        return self.index_map(x.type).view(x.array).reshape(self.infer(x.type).shape)

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        return None if axis else 0


@operator
class DepthToSpace(BlockMove):
    """Spreads each pixel's channels over a square of `block_size` by `block_size` pixels."""

    spreads = True

    @constraint(
        "block-divides",
        needs=["block-size", "x-rank"],
        otherwise="x is {x} and block_size is {block_size}",
    )
    def channels_fill_blocks(self, x: TensorType) -> bool:
        """The channels must be a multiple of block_size squared."""
        return divides(self.block_size**2, dim_at(x, channel_axis(x)))


@operator
class SpaceToDepth(BlockMove):
    """Gathers each square of `block_size` by `block_size` pixels into one pixel's channels."""

    spreads = False

    @constraint(
        "block-divides",
        needs=["block-size", "x-rank"],
        otherwise="x is {x} and block_size is {block_size}",
    )
    def blocks_fill_the_image(self, x: TensorType) -> bool:
        """The height and the width must be multiples of block_size."""
        return all(divides(self.block_size, dim_at(x, axis)) for axis in spatial_axes(x))
