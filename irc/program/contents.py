"""What a compiled graph consists of."""

from dataclasses import dataclass
from functools import cached_property

from irc.options import Driver, Place, Precision
from irc.program.rings import RingBuffer
from irc.program.steps import Batch, Region, Step, Task
from irc.stepping.timing import Stepping
from irc.tensor import Array, TensorType


@dataclass(frozen=True)
class Layer:
    """One node of the lowered graph, and what the compiler decided for it."""

    name: str
    origin: str  # the name of the user's node
    operator: str
    type: TensorType
    location: str  # as file:line:column, or as much of that as is known
    place: Place
    route: str  # how it is computed
    reason: str  # why so: what the other routes would cost, or why it is not on the NPU
    useful_macs: int = 0
    layout: str = ""  # which axes of the user's value are the channels, and why
    precision: str = ""  # why it is wider than was asked for


@dataclass(frozen=True)
class Allocation:
    """Where a buffer lies, and the first and last layers that need it."""

    name: str
    region: int
    offset: int
    size: int
    first_layer: int
    last_layer: int


@dataclass(frozen=True, eq=False)
class Contents:
    """The data of a `Program`, which is all that saving, checking and estimating it need."""

    name: str
    target: Driver
    cores: int
    precision: Precision | None  # of the graph's float32 parts; None if it has none
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    regions: tuple[Region, ...]
    steps: tuple[Step, ...]
    constants: Array  # uint8
    host_constants: dict[str, Array]
    layers: tuple[Layer, ...]
    allocations: tuple[Allocation, ...]
    stepping: Stepping | None = None  # if a run is one step of a sequence
    rings: tuple[RingBuffer, ...] = ()

    @cached_property
    def tasks(self) -> list[Task]:
        return [task for step in self.steps if isinstance(step, Batch) for task in step.tasks]
