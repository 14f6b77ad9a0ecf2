"""Operators that move a kernel's taps into the channels (im2col), along depth or any axis."""

import itertools
import math

import numpy as np

from irc.index_map import IndexMap
from irc.ops.base import Floats, Ints, attributes, constraint, operator
from irc.ops.npu.geometry import Slides
from irc.ops.shapes import along
from irc.ops.traits import Move
from irc.ops.window import Sliding
from irc.tensor import Array, DType, Format, Tensor, TensorType


@attributes
class Windows(Slides, Move):
    """Channel `c * taps + t` of the result holds the input that tap `t` reads from channel `c`."""

    taps: Ints
    pad_value: int = 0

    @constraint("pad-value")
    def pad_value_fits(self, x: TensorType) -> str | None:
        """pad_value must be 0, unless x is int8 and the value fits in int8."""
        fits = not self.pad_value or (x.dtype is DType.INT8 and -128 <= self.pad_value <= 127)
        return None if fits else f"x is {x} and pad_value is {self.pad_value}"

    def _unfolded(self, x: Array, axes: list[Sliding], padding: Array) -> Array:
        """Move the taps of x's leading spatial axes, which slide as `axes` say, into the
        channels. `padding` has one constant, or one for each channel.
        """
        outputs = (*(axis.outputs for axis in axes), *x.shape[2 + len(axes) :])
        y = np.empty((*x.shape[:2], *self.taps, *outputs), x.dtype)
        y[...] = np.reshape(padding, along(1, -1, y.ndim))
        reaches = [
            [(tap, *reach) for tap in range(taps) if (reach := axis.reach(tap, size))]
            for axis, size, taps in zip(axes, x.shape[2:], self.taps, strict=False)
        ]
        every_channel = (slice(None), slice(None))
        for position in itertools.product(*reaches):
            tap, targets, sources = zip(*position, strict=True)
            y[every_channel + tap + targets] = x[every_channel + sources]
        return y.reshape(len(x), -1, *outputs)


@operator
class Unfold(Windows):
    """Copies each window of `taps` into the channels (im2col), while the host packs an input.

    With `interleaved`, tap `t` of channel `c` is the channel `t * channels + c` instead, as in a
    row of a camera frame. `channel_pads` replaces `pad_value` with a number for each channel.
    """

    interleaved: bool = False
    channel_pads: Floats = ()

    @property
    def fills(self) -> bool:
        return bool(self.channel_pads)

    @property
    def padding(self) -> Floats:
        return self.channel_pads or (self.pad_value,)

    @constraint("channel-pads", needs=["unfold-window"])
    def channel_pads_fit(self, x: TensorType) -> str | None:
        """With channel_pads, x must hold floats, and have a channel for each of them."""
        fits = x.dtype.is_float and len(self.channel_pads) == x.shape[1]
        return None if fits or not self.fills else f"x is {x} and they are {list(self.padding)}"

    @constraint("unfold-window")
    def window_fits(self, x: TensorType) -> str | None:
        """The strides, dilations and pads must be valid for x and the taps."""
        return self.misfit(x.shape[2:], self.taps) if x.rank > 2 else f"x is {x}"

    def infer(self, x: TensorType) -> TensorType:
        sizes = (axis.outputs for axis in self.slidings(x.shape[2:], self.taps))
        shape = (x.shape[0], x.shape[1] * math.prod(self.taps), *sizes)
        return TensorType(x.dtype, shape, Format.channels_first(x.rank))

    def reference(self, x: Tensor) -> Array:
        padding = x.type.dtype.narrow(np.array(self.padding))
        y = self._unfolded(x.array, self.slidings(x.type.shape[2:], self.taps), padding)
        by_channel = y.reshape(*x.type.shape[:2], math.prod(self.taps), -1)
        return by_channel.swapaxes(1, 2).reshape(y.shape) if self.interleaved else y


@operator
class DepthWindow(Windows):
    """Stacks the input frames under each output frame along the channels, giving one 2-D map for
    each output frame. The output frames become the batch.

    Nothing is copied, because those frames are already contiguous in the NPU's memory.
    """

    taps: Ints = (1,)

    @property
    def fills(self) -> bool:
        return any(self.pads)

    @property
    def is_each_frame(self) -> bool:
        """Whether each window is a single frame, in order, so that this only moves D into the
        batch.
        """
        return self == DepthWindow()

    @constraint("depth-window")
    def window_fits(self, x: TensorType) -> str | None:
        """x must be static with five axes, and the window must be valid for its depth."""
        is_volume = x.rank == 5 and x.is_static
        return self.misfit(x.shape[2:3], self.taps) if is_volume else f"x is {x}"

    def sliding(self, x: TensorType) -> Sliding:
        return self.slidings(x.shape[2:3], self.taps)[0]

    def index_map(self, x: TensorType) -> IndexMap | None:
        return IndexMap.transposing(x.shape, (0, 2, 1, 3, 4)) if self.is_each_frame else None

    def infer(self, x: TensorType) -> TensorType:
        batch, channels, _, height, width = x.shape
        shape = (batch * self.sliding(x).outputs, channels * self.taps[0], height, width)
        return TensorType(x.dtype, shape, Format.NCHW)

    def reference(self, x: Tensor) -> Array:
        windows = self._unfolded(x.array, [self.sliding(x.type)], np.array(self.pad_value))
        return windows.swapaxes(1, 2).reshape(self.infer(x.type).shape)


@operator
class StackFrames(Move):
    """Regroups a batch of 2-D maps into volumes of `depth` frames each. Nothing is copied."""

    depth: int

    @constraint("stack-depth")
    def depth_divides_batch(self, x: TensorType) -> str | None:
        """x must be static with four axes, and `depth` must divide its batch."""
        fits = x.rank == 4 and x.is_static and self.depth > 0 and x.shape[0] % self.depth == 0
        return None if fits else f"x is {x} and depth is {self.depth}"

    def index_map(self, x: TensorType) -> IndexMap:
        clips = (x.shape[0] // self.depth, self.depth, *x.shape[1:])
        return IndexMap.transposing(clips, (0, 2, 1, 3, 4))

    def infer(self, x: TensorType) -> TensorType:
        frames, channels, height, width = x.shape
        shape = (frames // self.depth, channels, self.depth, height, width)
        return TensorType(x.dtype, shape, Format.NCDHW)

    def reference(self, x: Tensor) -> Array:
        return x.array.reshape(-1, self.depth, *x.array.shape[1:]).swapaxes(1, 2)
