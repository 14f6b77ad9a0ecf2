"""How a ring lies in the NPU's memory, and how the addresses of a step move through it.

A ring is a buffer several steps long. Each step sees a window of it, one step's frames further on
than the last, so no frame is moved. With two frames kept, one new one and a period of 4:

    step 0   [a b C] . . .
    step 1    a[b c D] . .
    step 3    a b c[d e F]
    step 4   [e f G] . . .       the kept frames are first copied back: the ring is rewound
"""

import math
from dataclasses import dataclass
from functools import cached_property

from irc.npu.layout import Layout
from irc.ops import npu
from irc.ops.shapes import with_dims
from irc.tensor import TensorType

LONGEST_PERIOD = 32  # each step of a period has commands of its own
_STEPS_A_COPY = 4  # a rewind copies at most one frame for so many new ones, if the period allows


def period_of(keep: int, rate: int) -> int:
    """A power of two, so that the longest period of a program is a multiple of all the others."""
    if not keep:
        return 1
    steps = max(math.ceil(_STEPS_A_COPY * keep / rate), 2)
    return min(1 << (steps - 1).bit_length(), LONGEST_PERIOD)


@dataclass(frozen=True)
class RingBuffer:
    """A region that holds `rows` runs of `length` frames, each of `frame_bytes`."""

    op: npu.Ring
    frames: TensorType  # one step's new ones, as N, C, D, H, W
    period: int
    region: int = -1

    @property
    def rate(self) -> int:
        return self.frames.shape[self.op.axis]

    @property
    def length(self) -> int:
        return self.op.keep + self.period * self.rate

    @property
    def repeats_frames(self) -> bool:
        """Whether its border is made of copies."""
        return self.op.border in ("edge", "reflect") and self.length > 1

    def layout(self, frames: int) -> Layout:
        return Layout(self.frames.dtype, with_dims(self.frames, [(self.op.axis, frames)]).shape)

    @cached_property
    def rows(self) -> int:
        """More than 1 where other axes lie outside the frames, as surfaces do outside a row."""
        batch, _, depth, height, _ = self.frames.shape
        planes = batch * depth * self.layout(1).surfaces
        return {0: 1, 2: batch, 3: planes, 4: planes * height}[self.op.axis]

    @cached_property
    def frame_bytes(self) -> int:
        return self.layout(1).nbytes // self.rows

    @property
    def nbytes(self) -> int:
        return self.rows * self.length * self.frame_bytes

    def first(self, step: int) -> int:
        """The frame of the buffer at which a step's window starts."""
        return step % self.period * self.rate

    def shift(self, step: int) -> int:
        """The bytes that a step adds to every address in the region."""
        return self.first(step) * self.frame_bytes
