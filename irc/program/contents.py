"""Defines the data that a compiled program consists of."""

from dataclasses import dataclass
from functools import cached_property

from irc.options import Driver, Place, Precision
from irc.program.measurement import Measurement
from irc.program.rings import RingBuffer
from irc.program.steps import Batch, Region, Step, Task
from irc.stepping.timing import Stepping
from irc.tensor import Array, TensorType


@dataclass(frozen=True)
class Layer:
    """One node of the lowered graph, and what the compiler decided for it."""

    name: str
    origin: str  # the name of the node in the user's graph that this layer came from
    operator: str
    type: TensorType
    location: str  # the source location as file:line:column, or as much of that as is known
    place: Place
    route: str  # a description of how the layer is computed
    reason: str  # why this route was chosen: the cost of other routes, or why the NPU is not used
    useful_macs: int = 0
    layout: str = ""  # which axes of the user's value are the channels, and why
    precision: str = ""  # why the layer is computed in a higher precision than was asked for


@dataclass(frozen=True)
class Allocation:
    """The place of one buffer in a region, and the first and last layers that use the buffer."""

    name: str
    region: int
    offset: int
    size: int
    first_layer: int
    last_layer: int


@dataclass(frozen=True, eq=False)
class Contents:
    """The data of a `Program` without its methods, for the modules that save, check and time it."""

    name: str
    target: Driver
    cores: int
    # The precision in which float32 values are computed, or None if there are none.
    precision: Precision | None
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    regions: tuple[Region, ...]
    steps: tuple[Step, ...]
    constants: Array  # the bytes of the constants region, as uint8
    host_constants: dict[str, Array]
    layers: tuple[Layer, ...]
    allocations: tuple[Allocation, ...]
    stepping: Stepping | None = None  # the frame timing, if a run is one step of a sequence
    rings: tuple[RingBuffer, ...] = ()
    bgr_inputs: tuple[str, ...] = ()  # the image inputs that are fed in BGR order
    measurement: Measurement | None = None  # Files from before version 3 have none.
    # The programs for other input shapes. They share `constants`, and one buffer of each kind.
    variants: tuple["Contents", ...] = ()

    @cached_property
    def tasks(self) -> list[Task]:
        return [task for step in self.steps if isinstance(step, Batch) for task in step.tasks]
