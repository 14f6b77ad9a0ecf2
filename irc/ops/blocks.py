"""DepthToSpace and SpaceToDepth, which move data between channels and blocks of pixels."""

from typing import ClassVar

from irc.index_map import IndexMap
from irc.ops.base import attributes, choice, constraint, operator
from irc.ops.shapes import channel_axis, spatial_axes, with_dims
from irc.ops.traits import Move, Types
from irc.tensor import Array, Format, Tensor, TensorType


@attributes
class BlockMove(Move):
    """In the mode "DCR" the channels are ordered by block row, block column, then channel. In "CRD"
    the channel comes first, as in PyTorch's pixel shuffle.
    """

    block_size: int
    mode: str = choice("block-mode", "DCR", "CRD", default="DCR")

    spreads: ClassVar[bool]  # Whether channels become pixels, as opposed to the reverse.

    @constraint("block-size")
    def blocks_have_pixels(self) -> str | None:
        """block_size must be 1 or more."""
        return f"it is {self.block_size}" if self.block_size < 1 else None

    @constraint("x-rank")
    def x_is_an_image(self, x: TensorType) -> str | None:
        """x must have four axes, in the format NCHW, NHWC or ND (which is read as NCHW)."""
        usable = x.format in (Format.ND, Format.NCHW, Format.NHWC)
        return None if usable and (x.rank == 4 or not x.has_rank) else f"x is {x}"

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

    @constraint("block-divides", needs=["block-size", "x-rank"])
    def channels_fill_blocks(self, x: TensorType) -> str | None:
        """The channels must be a multiple of block_size squared."""
        if x.has_rank and max(x.shape[channel_axis(x)], 0) % self.block_size**2:
            return f"x is {x} and block_size is {self.block_size}"
        return None


@operator
class SpaceToDepth(BlockMove):
    """Gathers each square of `block_size` by `block_size` pixels into one pixel's channels."""

    spreads = False

    @constraint("block-divides", needs=["block-size", "x-rank"])
    def blocks_fill_the_image(self, x: TensorType) -> str | None:
        """The height and the width must be multiples of block_size."""
        if x.has_rank and any(max(x.shape[a], 0) % self.block_size for a in spatial_axes(x)):
            return f"x is {x} and block_size is {self.block_size}"
        return None
