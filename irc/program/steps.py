"""Defines the steps of a program and the memory regions that they use.

Host steps pass arrays by name. A name refers to a graph input, a host constant, or the result of an
earlier step. After the last step, the graph's outputs are looked up by their names.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from irc.index_map import IndexMap
from irc.npu.layout import Layout
from irc.npu.weights import WeightBlock
from irc.ops.base import Op
from irc.ops.npu.strided import Strided
from irc.program.strided_copy import StridedCopy
from irc.tensor import NamedEnum, TensorType

ON_DEMAND = 0


class RegionKind(NamedEnum):
    CONSTANTS = "constants"  # initialized from `Program.constants`, and never written
    SCRATCH = "scratch"  # intermediate values that only tasks access
    INPUTS = "inputs"  # values that the host packs before the first batch
    OUTPUTS = "outputs"  # values that the host unpacks after the last batch
    EXCHANGE = "exchange"  # values that pass between tasks and host operators
    STATE = "state"  # one ring buffer, which keeps its frames from one step to the next
    WINDOW = "window"  # the staging buffer through which an oversized program is paged


@dataclass(frozen=True)
class Region:
    """One buffer that the runtime allocates.

    Tasks can address it only if it is `on_device`. Otherwise it is ordinary host memory.
    """

    kind: RegionKind
    size: int
    on_device: bool = True


class Address(NamedTuple):
    region: int  # an index into `Program.regions`
    offset: int


class Relocation(NamedTuple):
    """Says that the runtime must add a region's address to the value in one of a task's words."""

    word: int
    region: int


@dataclass(frozen=True, eq=False)
class Task:
    """The register commands of one task, before they are relocated or linked to the next task."""

    core: int
    op: str  # the name of the node in the user's graph that the task computes
    words: NDArray[np.uint64]
    relocations: tuple[Relocation, ...]
    layer: int  # an index into `Program.layers`
    batch: int = 0  # the index of the task's batch in the program, from 0


@dataclass(frozen=True)
class Batch:
    """Tasks that are submitted together.

    Each core runs its own tasks in order, and the end of the batch is a barrier.

    In a sequence, the batch runs only in steps whose number is a multiple of `every`, which is how
    rings are rewound. If `every` is `ON_DEMAND`, the batch copies frame 0 of a ring to frame 1. The
    runtime offsets its addresses and runs it whenever a border needs a frame copied.
    """

    tasks: tuple[Task, ...]
    every: int = 1


@dataclass(frozen=True)
class Pack:
    """A host step that writes an array to NPU memory in `layout`.

    The array first passes through `copy` if there is one, and is reshaped and promoted as needed.
    """

    value: str
    layout: Layout
    address: Address
    layer: int
    copy: StridedCopy | None = None


@dataclass(frozen=True)
class PackWeights:
    """A host step that packs one block of a filter whose values are known only at run time."""

    value: str
    block: WeightBlock
    address: Address
    layer: int


@dataclass(frozen=True)
class Unpack:
    """A host step that reads an array from NPU memory, and then applies `copy` if there is one."""

    value: str
    layout: Layout
    address: Address
    layer: int
    copy: StridedCopy | None = None


@dataclass(frozen=True)
class Compute:
    """A host step that computes one operator with one of the host's kernels.

    If `address` is set, the operator is `npu.Cache`. Its result is then not a host array but a
    tensor at that address in NPU memory, which the step updates in place.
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
    def is_reshape(self) -> bool:
        """Whether the result has the elements of the only operand, in the same order."""
        x, op = self.input_types[0], self.op
        return bool(x and isinstance(op, Strided) and op.index_map(x) == IndexMap.identity(x.size))

    @cached_property
    def layout(self) -> Layout:
        """The NPU layout of the result, for a step that has an `address`."""
        return Layout(self.result.dtype, self.result.shape)


@dataclass(frozen=True)
class Copy:
    """A host step that pages bytes between the device's window and a region in host memory."""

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
