"""The layout of tensors in the NPU's memory: `[N][D][C1][H][W][C2]`, a stack of NC1HWC2 frames."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from irc.tensor import Array, DType, Shape, round_up

ATOM = 16  # An atom holds the C2 channels of one pixel, in this many bytes.
MAX_RANK = 5
BATCH, CHANNELS, DEPTH, HEIGHT, WIDTH = range(MAX_RANK)  # the axes of `Layout.volume`


def lanes(dtype: DType) -> int:
    """Return C2, the number of channels in one 16-byte atom."""
    return ATOM // dtype.itemsize


def channel_alignment(dtype: DType) -> int:
    """Return the multiple to which channels are padded.

    A convolution always writes whole groups of kernels, so every frame needs room for them.
    """
    return 16 if dtype.is_float else 32


def channel_count(shape: Shape) -> int:
    """Return the size of the channel axis: axis 1, or the length of a vector, or 1 for a scalar."""
    return shape[1] if len(shape) > 1 else math.prod(shape)


def map_shape(shape: Shape) -> Shape:
    """Extend a shape of rank 2 or 3 to the N, C, H, W shape that has the same memory layout.

    A shape of higher rank is returned unchanged.
    """
    return shape[:2] + (1,) * (4 - len(shape)) + shape[2:]


@dataclass(frozen=True)
class Layout:
    """The way in which a tensor of this dtype and shape is stored in the NPU's memory.

    The first two axes are N and C, the last two are H and W, and any axes between them are merged
    into D.

    A vector is stored as the channels of one pixel. Each row of a matrix is a frame of one pixel,
    so a matrix is row-major. The padding channels of a frame hold zeros, or the result of applying
    activations to zeros.
    """

    dtype: DType
    shape: Shape

    @cached_property
    def volume(self) -> tuple[int, int, int, int, int]:
        """The shape, normalized to the five axes N, C, D, H, W."""
        batch = self.shape[0] if len(self.shape) > 1 else 1
        *outer, height, width = (1, 1, *self.shape[2:])
        depth = math.prod(outer)
        return batch, self.channels, depth, height, width

    @cached_property
    def frames(self) -> int:
        return self.volume[0] * self.volume[2]

    @cached_property
    def channels(self) -> int:
        return channel_count(self.shape)

    @cached_property
    def padded_channels(self) -> int:
        return round_up(self.channels, channel_alignment(self.dtype))

    @cached_property
    def surfaces(self) -> int:
        """C1, the number of planes of atoms in one frame."""
        return self.padded_channels // lanes(self.dtype)

    @cached_property
    def area(self) -> int:
        return math.prod(self.volume[3:])

    @cached_property
    def frame_bytes(self) -> int:
        return self.surfaces * self.area * ATOM

    @cached_property
    def nbytes(self) -> int:
        return self.frames * self.frame_bytes

    def pack(self, array: Array, memory: Array) -> None:
        """Write `array` into `memory` in the NPU's layout.

        `array` has as many elements as the shape, and `memory` is `nbytes` long.
        """
        batch, channels, depth, _, _ = self.volume
        per_atom = lanes(self.dtype)
        source = array.reshape(batch, channels, depth, self.area)
        target = self.by_channel(memory)
        whole, rest = divmod(channels, per_atom)
        target[:, whole:] = 0
        full_atoms = source[:, : whole * per_atom]
        target[:, :whole] = full_atoms.reshape(batch, whole, per_atom, depth, self.area)
        if rest:
            target[:, whole, :rest] = source[:, whole * per_atom :]

    def put(self, numbers: Array, values: Array, memory: Array) -> None:
        """Write `values` into `memory`, at the tensor's elements with the flat indices
        `numbers`.
        """
        item, channel, frame, pixel = np.unravel_index(numbers, (*self.volume[:3], self.area))
        surface, lane = np.divmod(channel, lanes(self.dtype))
        self.by_channel(memory)[item, surface, lane, frame, pixel] = values

    def unpack(self, memory: Array) -> Array:
        """Read the tensor from `memory`, which is `nbytes` long, into a new C-order array."""
        batch, channels, depth, _, _ = self.volume
        used = round_up(channels, lanes(self.dtype))
        planes = self.by_channel(memory)[:, : used // lanes(self.dtype)].copy()
        values = planes.reshape(batch, used, depth, self.area)[:, :channels]
        return np.ascontiguousarray(values).reshape(self.shape)

    def by_channel(self, memory: Array) -> Array:
        """Return a view of `memory` with the axes [N][C1][C2][D][H * W]."""
        batch, _, depth, _, _ = self.volume
        elements = memory.view(self.dtype.numpy)
        stored = elements.reshape(batch, depth, self.surfaces, self.area, lanes(self.dtype))
        return stored.transpose(0, 2, 4, 1, 3)
