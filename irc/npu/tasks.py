"""Typed descriptions of tasks: what is computed, and apart from that, where."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple, TypeAlias

from irc.npu.cubes import Cube, Grid, Ref
from irc.npu.pipeline import PER_CHANNEL, Pipeline

MAX_CHANNELS = 8128  # of one task: whole groups of any kind, and under 8191
MAX_DEPTHWISE_CHANNELS = 1792  # the most that a source reports; frames join only up to that
MIN_OPERAND_PIXELS = 4  # of a convolution that takes a tensor in EW: one fails, and four pass
MAX_NOTCH = 8191  # atoms that the writer can skip after a row
MAX_CUBE_BYTES = 32 << 20  # aimed at for each operand, to keep a task far from any time-out


class Port(Enum):
    """The places in memory that a task may touch."""

    INPUT = "input"
    WEIGHTS = "weights"
    BS_TABLE = "BS table"
    BN_TABLE = "BN table"
    OPERAND = "EW operand"
    OUTPUT = "output"


class WindowSpec(NamedTuple):
    """How a task's kernel moves along one axis. Trailing padding follows from the output's size."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    upsampling: int = 1

    @property
    def span(self) -> int:
        """The inputs from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1


class ConvSpec(NamedTuple):
    """CNA, CORE and DPU: a 2-D convolution whose sums pass through the pipeline."""

    input: Grid
    output: Grid
    rows: WindowSpec
    columns: WindowSpec
    weight_banks: int
    pipeline: Pipeline = Pipeline()
    depthwise: bool = False
    pad_value: int = 0
    reuse: Port | None = None  # what the previous task left in the CBUF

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
    """The DPU alone: a cube with dense rows, from memory through the pipeline."""

    input: Grid
    output: Grid
    pipeline: Pipeline = Pipeline()


class Pooling(Enum):
    AVERAGE = 0
    MAXIMUM = 1


class PoolSpec(NamedTuple):
    """The PPU. The output has dense rows; an average is the sum over both `divisors`."""

    input: Grid
    output: Grid
    rows: WindowSpec
    columns: WindowSpec
    method: Pooling
    divisors: tuple[float, float] = (1, 1)
    pad_value: int = 0  # of an int8 average


Spec: TypeAlias = ConvSpec | ElementwiseSpec | PoolSpec


class TaskDescription(NamedTuple):
    """Tasks that differ only in `refs` share one encoding."""

    spec: Spec
    refs: dict[Port, Ref]


Chain: TypeAlias = list[TaskDescription]  # tasks that must run in order, on one core


def elementwise_task(
    source: Cube, target: Cube, pipeline: Pipeline, operands: dict[Port, Ref] | None = None
) -> TaskDescription:
    refs = {Port.INPUT: source.ref, Port.OUTPUT: target.ref, **(operands or {})}
    return TaskDescription(ElementwiseSpec(source.grid, target.grid, pipeline), refs)


def extents(spec: Spec) -> dict[Port, int]:
    """How many bytes from each port's address the task may touch."""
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
