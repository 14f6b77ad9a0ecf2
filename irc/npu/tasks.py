"""Typed descriptions of tasks. A spec says what a task computes, and its refs say where."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple, TypeAlias

from irc.npu.cubes import Cube, Grid, Ref
from irc.npu.pipeline import PER_CHANNEL, Pipeline

MAX_CHANNELS = 8128  # A task's channel count must be below 8191 and a multiple of every group size.
# No source reports more, so frames are merged into channels only up to this count.
MAX_DEPTHWISE_CHANNELS = 1792
# A convolution with a tensor operand needs this many output pixels. On boards, one failed and four
# passed.
MIN_OPERAND_PIXELS = 4
MAX_NOTCH = 8191  # the most atoms that the output DMA can skip after a row
# The tiler aims to keep operands this small, so that no task nears a time-out.
MAX_CUBE_BYTES = 32 << 20


class Port(Enum):
    """The memory operands that a task can have."""

    INPUT = "input"
    WEIGHTS = "weights"
    BS_TABLE = "BS table"
    BN_TABLE = "BN table"
    OPERAND = "EW operand"
    OUTPUT = "output"


class WindowSpec(NamedTuple):
    """How a task's kernel slides along one axis. The trailing pad is implied by the output size."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    upsampling: int = 1

    @property
    def span(self) -> int:
        """The number of input positions from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1


class ConvSpec(NamedTuple):
    """A 2-D convolution task. The CNA and the CORE compute sums, which pass through the DPU."""

    input: Grid
    output: Grid
    rows: WindowSpec
    columns: WindowSpec
    weight_banks: int
    pipeline: Pipeline = Pipeline()
    depthwise: bool = False
    pad_value: int = 0
    # The operand that is taken from the CBUF, where the previous task left it.
    reuse: Port | None = None

    @property
    def kernel_bytes(self) -> int:
        return self.rows.taps * self.columns.taps * self.input.channels * self.input.dtype.itemsize

    @property
    def stored_kernels(self) -> int:
        return 1 if self.depthwise else self.output.channels

    @property
    def weight_bytes(self) -> int:
        return self.kernel_bytes * self.stored_kernels


class ElementwiseSpec(NamedTuple):
    """An element-wise task, in which the DPU alone processes a cube with dense rows from memory."""

    input: Grid
    output: Grid
    pipeline: Pipeline = Pipeline()


class Pooling(Enum):
    AVERAGE = 0
    MAXIMUM = 1


class PoolSpec(NamedTuple):
    """A pooling task on the PPU.

    The output must have dense rows. An average is the window's sum, divided by both `divisors`.
    """

    input: Grid
    output: Grid
    rows: WindowSpec
    columns: WindowSpec
    method: Pooling
    divisors: tuple[float, float] = (1, 1)
    pad_value: int = 0  # the value with which an int8 average is padded


Spec: TypeAlias = ConvSpec | ElementwiseSpec | PoolSpec


class TaskDescription(NamedTuple):
    """A task before encoding: its spec and the location of each operand.

    Tasks that differ only in `refs` share one encoding.
    """

    spec: Spec
    refs: dict[Port, Ref]
    # A core runs its tasks of a phase by ascending rank, which can interleave chains.
    rank: int = 0


Chain: TypeAlias = list[TaskDescription]  # A chain's tasks must run in order, on one core.


def in_order(chains: Iterable[Chain]) -> list[TaskDescription]:
    """Return the tasks of independent chains in the order in which one core runs them."""
    return sorted((task for chain in chains for task in chain), key=lambda task: task.rank)


def elementwise_task(
    source: Cube, target: Cube, pipeline: Pipeline, operands: dict[Port, Ref] | None = None
) -> TaskDescription:
    refs = {Port.INPUT: source.ref, Port.OUTPUT: target.ref, **(operands or {})}
    return TaskDescription(ElementwiseSpec(source.grid, target.grid, pipeline), refs)


def extents(spec: Spec) -> dict[Port, int]:
    """Return, for each operand, how many bytes from its address the task may access."""
    sizes = {Port.INPUT: spec.input.extent, Port.OUTPUT: spec.output.extent}
    if isinstance(spec, PoolSpec):
        return sizes
    if isinstance(spec, ConvSpec):
        sizes[Port.WEIGHTS] = spec.weight_bytes
    channels, (bs, bn, ew, *_) = spec.output.channels, spec.pipeline
    sizes[Port.BS_TABLE] = bs.table_bytes * channels
    sizes[Port.BN_TABLE] = bn.table_bytes * channels
    if isinstance(ew.operand, Grid):
        sizes[Port.OPERAND] = ew.operand.extent
    elif ew.operand is PER_CHANNEL:
        sizes[Port.OPERAND] = channels * spec.input.dtype.itemsize
    return {port: size for port, size in sizes.items() if size}
