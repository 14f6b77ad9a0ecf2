"""Selects and packs the weights that one convolution task reads."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from irc.npu.layout import channel_alignment
from irc.tensor import Array, DType, round_up

GROUP_BYTES = 64  # the bytes in one group of depthwise channels
# This factor undoes the average loss from truncating a value to tf32.
_TF32_GAIN = np.float32(1.00035)
_TF32_DROPPED_BITS = (1 << 13) - 1
_PAST_FIVE_BITS = (1 << 19) - 1  # the part of a float32 below its five leading significant bits


def compensated_for_tf32(weights: Array) -> Array:
    """The float32 weights to store for a chip that truncates both factors to tf32.

    Truncation shrinks a value by 0.035% on average, which adds up over the layers of a network.
    The weights are enlarged by that much for the inputs' sake, and then rounded to tf32 so that
    they lose nothing themselves: 0.1 is stored as 0.100037. A weight of at most five significant
    bits, such as 3 or 0.75, is stored as it is, so that filters of small integers stay exact.
    """
    weights = np.asarray(weights, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        bits = (weights * _TF32_GAIN).view(np.uint32) + np.uint32(_TF32_DROPPED_BITS // 2)
    rounded = (bits & ~np.uint32(_TF32_DROPPED_BITS)).view(np.float32)
    is_long = weights.view(np.uint32) & _PAST_FIVE_BITS != 0
    return np.where(is_long & np.isfinite(weights) & np.isfinite(rounded), rounded, weights)


def kernel_group(dtype: DType) -> int:
    """Return the number of kernels that the MAC array processes at once."""
    return channel_alignment(dtype)


def channel_group(dtype: DType) -> int:
    """Return the number of input channels that the MAC array processes at once."""
    return 16 if dtype is DType.FLOAT32 else 32


def depthwise_group(dtype: DType) -> int:
    return GROUP_BYTES // dtype.itemsize


class Taps(NamedTuple):
    """Evenly spaced taps of a kernel along one axis."""

    first: int
    length: int
    step: int = 1

    @property
    def slice(self) -> slice:
        return slice(self.first, self.first + (self.length - 1) * self.step + 1, self.step)


@dataclass(frozen=True)
class WeightBlock:
    """The part of a filter [O, C / groups, D, H, W] that one task multiplies by.

    The task reads `channels` channels that are consecutive in memory. They start at `first_channel`
    of the frame under the first depth tap, and continue into the frames under the other taps. The
    weights are zero for padding channels and kernels, and for a channel and a kernel from different
    groups.
    """

    dtype: DType
    filter_shape: tuple[int, int, int, int, int]
    groups: int
    taps: tuple[Taps, Taps, Taps]
    first_kernel: int
    kernels: int
    first_channel: int
    channels: int
    depthwise: bool = False

    @property
    def nbytes(self) -> int:
        per_tap = self.channels * (1 if self.depthwise else self.kernels)
        return per_tap * self.taps[1].length * self.taps[2].length * self.dtype.itemsize

    def select(self, filter: Array) -> Array:
        """Extract this block from the whole filter, as [kernels, channels, H, W].

        For a depthwise task the shape is [kernels, 1, H, W].
        """
        total, group_channels = self.filter_shape[:2]
        first, stop = self.first_kernel, min(total, self.first_kernel + self.kernels)
        depth, height, width = (taps.slice for taps in self.taps)
        source = filter.reshape(self.filter_shape)[first:stop, :, depth, height, width]
        shape = (self.kernels, 1 if self.depthwise else self.channels, *source.shape[3:])
        block = np.zeros(shape, filter.dtype)
        if self.depthwise:
            block[: stop - first] = source[:, :, 0]
            return block
        frame_channels = round_up(group_channels * self.groups, channel_alignment(self.dtype))
        group_kernels = total // self.groups
        for group in range(first // group_kernels, (stop - 1) // group_kernels + 1):
            kernels = slice(
                max(0, group * group_kernels - first),
                min(stop, (group + 1) * group_kernels) - first,
            )
            for frame in range(source.shape[2]):
                start = frame * frame_channels + group * group_channels - self.first_channel
                low, high = max(0, start), min(self.channels, start + group_channels)
                if low < high:
                    block[kernels, low:high] = source[kernels, low - start : high - start, frame]
        return block

    def pack(self, filter: Array, memory: Array) -> None:
        self.arrange(self.select(filter), memory)

    def arrange(self, block: Array, memory: Array) -> None:
        """Write `block` into `memory`, which is `nbytes` long, in the order that the chip reads."""
        packed = memory.view(self.dtype.numpy)
        block = compensated_for_tf32(block) if self.dtype is DType.FLOAT32 else block
        taps = block.shape[2] * block.shape[3]
        if self.depthwise:
            groups = block.reshape(-1, depthwise_group(self.dtype), taps)
            packed.reshape(len(groups), taps, -1)[:] = groups.transpose(0, 2, 1)
            return
        # From the outermost, the order is kernel group, channel group, tap, kernel, channel. The
        # last channel group may be short.
        kernels, width = kernel_group(self.dtype), channel_group(self.dtype)
        grouped = block.reshape(-1, kernels, self.channels, taps)
        rows = packed.reshape(len(grouped), -1)
        whole = self.channels // width * width
        for low, high, size in ((0, whole, width), (whole, self.channels, self.channels - whole)):
            if low < high:
                part = grouped[:, :, low:high].reshape(len(grouped), kernels, -1, size, taps)
                ordered = part.transpose(0, 2, 4, 1, 3).reshape(len(grouped), -1)
                rows[:, low * kernels * taps : high * kernels * taps] = ordered
