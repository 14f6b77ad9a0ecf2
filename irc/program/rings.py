"""Describes a ring buffer's layout in NPU memory, and how its addresses advance with each step.

A ring is several steps long. Each step sees a window of it, which starts one step's frames after
the previous window, so no frame has to be moved. This example keeps two frames, adds one new frame
(the capital) in each step, and has a period of 4:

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

# The period is limited because each of its steps needs its own copy of the commands.
LONGEST_PERIOD = 32
# The period is chosen so that a rewind copies at most one frame for this many new frames.
_STEPS_A_COPY = 4


def period_of(keep: int, rate: int) -> int:
    """Return the steps between rewinds, for a ring that keeps `keep` frames and adds `rate` a step.

    The period is a power of two, so that a program's longest period is a multiple of all the
    others.
    """
    if not keep:
        return 1
    steps = max(math.ceil(_STEPS_A_COPY * keep / rate), 2)
    return min(1 << (steps - 1).bit_length(), LONGEST_PERIOD)


@dataclass(frozen=True)
class RingBuffer:
    """The memory of one ring: `rows` runs, each of `length` frames of `frame_bytes` bytes."""

    op: npu.Ring
    frames: TensorType  # the type of one step's new frames, as N, C, D, H, W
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
        """Whether the ring is padded with copies of its own frames, and not with a constant."""
        return self.op.border in ("edge", "reflect") and self.length > 1

    def layout(self, frames: int) -> Layout:
        return Layout(self.frames.dtype, with_dims(self.frames, [(self.op.axis, frames)]).shape)

    @cached_property
    def rows(self) -> int:
        """The number of separate runs of frames in memory.

        It is the product of the axes that are stored outside the time axis. For example, if time is
        the height, each surface has a run of its own.
        """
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
        """Return the index in the buffer of the first frame of this step's window."""
        return step % self.period * self.rate

    def shift(self, step: int) -> int:
        """Return the byte offset that this step adds to every address in the ring's region."""
        return self.first(step) * self.frame_bytes
