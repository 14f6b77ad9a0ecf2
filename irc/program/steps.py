"""What a program does, step by step, and the memory that it does it in.

Host steps pass arrays by name: the graph's inputs, the program's host constants, and the results
of earlier steps. The graph's outputs are the arrays of their names after the last step.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from irc.npu.layout import Layout
from irc.npu.weights import WeightBlock
from irc.ops.base import Op
from irc.program.strided_copy import StridedCopy
from irc.tensor import NamedEnum, TensorType

ON_DEMAND = 0


class RegionKind(NamedEnum):
    CONSTANTS = "constants"  # starts as `Program.constants`, and is never written
    SCRATCH = "scratch"  # only tasks touch it
    INPUTS = "inputs"  # packed before the first batch
    OUTPUTS = "outputs"  # unpacked after the last batch
    EXCHANGE = "exchange"  # packed and unpacked around host operators
    STATE = "state"  # one ring, which keeps its frames from one step to the next
    WINDOW = "window"  # what a program too large for the address space passes through


@dataclass(frozen=True)
class Region:
    """One buffer. Tasks can address it only if it is `on_device`; else it is host memory."""

    kind: RegionKind
    size: int
    on_device: bool = True


class Address(NamedTuple):
    region: int  # an index into `Program.regions`
    offset: int


class Relocation(NamedTuple):
    """The value of a task's word number `word` is an offset, to be added to a region's address."""

    word: int
    region: int


@dataclass(frozen=True, eq=False)
class Task:
    """The register commands of one task: unrelocated, with an unlinked trailer."""

    core: int
    op: str  # the name of the user's node
    words: NDArray[np.uint64]
    relocations: tuple[Relocation, ...]
    layer: int  # an index into `Program.layers`
    batch: int = 0  # the number of its batch; the program's first batch is 0


@dataclass(frozen=True)
class Batch:
    """Tasks submitted together. Each core runs its own in order; the end is a barrier.

    It runs only in steps that are multiples of `every`, as a rewind of rings does. With
    `ON_DEMAND` it copies frame 0 of rings to frame 1, and is moved to where a border needs that.
    """

    tasks: tuple[Task, ...]
    every: int = 1


@dataclass(frozen=True)
class Pack:
    """Write an array to memory through `copy`, reshaped and widened to the layout if need be."""

    value: str
    layout: Layout
    address: Address
    layer: int
    copy: StridedCopy | None = None


@dataclass(frozen=True)
class PackWeights:
    """Write a block of a filter that is known only at run time."""

    value: str
    block: WeightBlock
    address: Address
    layer: int


@dataclass(frozen=True)
class Unpack:
    """Read an array from memory, through `copy`."""

    value: str
    layout: Layout
    address: Address
    layer: int
    copy: StridedCopy | None = None


@dataclass(frozen=True)
class Compute:
    """Run one of the host's kernels.

    With an `address` the kernel is `npu.Cache`, and its result is no array. It lies at that
    address in the NPU's memory, where the kernel replaces some of its elements.
    """

    value: str
    op: Op
    inputs: tuple[str | None, ...]
    input_types: tuple[TensorType | None, ...]
    layer: int
    address: Address | None = None

    @cached_property
    def result(self) -> TensorType:
        return self.op.result_type(self.input_types)

    @cached_property
    def layout(self) -> Layout:
        """The layout of a result that lies in the NPU's memory."""
        return Layout(self.result.dtype, self.result.shape)


@dataclass(frozen=True)
class Copy:
    """Move bytes between the window and a region that is not on the device."""

    source: Address
    target: Address
    size: int
    layer: int


HostStep: TypeAlias = Pack | PackWeights | Unpack | Compute | Copy
Step: TypeAlias = Batch | HostStep


def operands(step: Step) -> list[str]:
    """The names of the host arrays that a step reads."""
    if isinstance(step, Compute):
        return [name for name in step.inputs if name is not None]
    return [step.value] if isinstance(step, Pack | PackWeights) else []
