"""Operators that trade channels for blocks of pixels."""

from irc.ops.base import Op, attributes, constraint, operator
from irc.ops.breaches import not_among
from irc.ops.shapes import channel_axis, spatial_axes, with_dims
from irc.tensor import Array, Format, Shape, Tensor, TensorType


@attributes
class BlockMove(Op):
    """The channels are ordered by block row, block column, then channel ("DCR"), or by channel
    first ("CRD", as in PyTorch's pixel shuffle)."""

    block_size: int
    mode: str = "DCR"

    @constraint("block-mode")
    def mode_is_known(self) -> str | None:
        """mode must be "DCR" or "CRD"."""
        return not_among(self.mode, ("DCR", "CRD"))

    @constraint("block-size")
    def blocks_have_pixels(self) -> str | None:
        """block_size must be 1 or more."""
        return f"it is {self.block_size}" if self.block_size < 1 else None

    @constraint("x-rank")
    def x_is_an_image(self, x: TensorType) -> str | None:
        """x must have four axes, as NCHW (which ND is taken for) or NHWC."""
        usable = x.format in (Format.ND, Format.NCHW, Format.NHWC)
        return None if usable and (x.rank == 4 or not x.has_rank) else f"x is {x}"

    def _resized(self, x: TensorType, up: int, down: int) -> TensorType:
        """`x` with its height and width scaled by `up / down`, and as many elements."""
        if not x.has_rank:
            return x
        ratios = dict.fromkeys(spatial_axes(x), (up, down)) | {channel_axis(x): (down**2, up**2)}
        dims = ((a, x.shape[a] * n // d) for a, (n, d) in ratios.items() if x.shape[a] >= 0)
        return with_dims(x, dims)

    def as_transpose(self, nchw: Shape) -> tuple[Shape, Shape]:
        """The six axes that an input of this shape splits into, and the order that they take."""
        raise NotImplementedError

    @property
    def _deep_axes(self) -> str:
        """The axes of the tensor with more channels; y and x count within a block."""
        return "NyxCHW" if self.mode == "DCR" else "NCyxHW"

    def _reordering(self, nchw: Shape, source: str, target: str) -> tuple[Shape, Shape]:
        sizes = dict(zip("NCHWyx", (*nchw, self.block_size, self.block_size), strict=True))
        return tuple(sizes[axis] for axis in source), tuple(map(source.index, target))

    def reference(self, x: Tensor) -> Array:
        maps = x.array.transpose(0, 3, 1, 2) if x.type.format is Format.NHWC else x.array
        split, order = self.as_transpose(maps.shape)
        moved = maps.reshape(split).transpose(order)
        y = self.infer(x.type)
        if y.format is not Format.NHWC:
            return moved.reshape(y.shape)
        return moved.reshape([y.dim(axis) for axis in "NCHW"]).transpose(0, 2, 3, 1)


@operator
class DepthToSpace(BlockMove):
    """Each pixel's channels, spread over a square of `block_size` pixels a side."""

    @constraint("block-divides", needs=["block-size", "x-rank"])
    def channels_fill_blocks(self, x: TensorType) -> str | None:
        """The channels must be a multiple of block_size squared."""
        if x.has_rank and max(x.shape[channel_axis(x)], 0) % self.block_size**2:
            return f"x is {x} and block_size is {self.block_size}"
        return None

    def infer(self, x: TensorType) -> TensorType:
        return self._resized(x, self.block_size, 1)

    def as_transpose(self, nchw: Shape) -> tuple[Shape, Shape]:
        (n, c, h, w), b = nchw, self.block_size
        return self._reordering((n, c // b**2, h, w), self._deep_axes, "NCHyWx")


@operator
class SpaceToDepth(BlockMove):
    """Each square of `block_size` pixels a side, gathered into one pixel's channels."""

    @constraint("block-divides", needs=["block-size", "x-rank"])
    def blocks_fill_the_image(self, x: TensorType) -> str | None:
        """The height and the width must be multiples of block_size."""
        if x.has_rank and any(max(x.shape[a], 0) % self.block_size for a in spatial_axes(x)):
            return f"x is {x} and block_size is {self.block_size}"
        return None

    def infer(self, x: TensorType) -> TensorType:
        return self._resized(x, 1, self.block_size)

    def as_transpose(self, nchw: Shape) -> tuple[Shape, Shape]:
        (n, c, h, w), b = nchw, self.block_size
        return self._reordering((n, c, h // b, w // b), "NCHyWx", self._deep_axes)
