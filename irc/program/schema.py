"""The manifest of a `.npu` file, format version 3.

These structs define the file format, as do the string values of the enumerations that they use. The
compiler's own types may change freely, but these must stay compatible.
"""

from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Struct

from irc.options import Driver, Place, Precision
from irc.program.kernels import Kernel
from irc.program.measurement import RemedyKind
from irc.program.steps import RegionKind
from irc.tensor import DType, Format

CHIP = "rk3588"

Count: TypeAlias = Annotated[int, Meta(ge=0, le=1 << 62)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 62)]
Signed: TypeAlias = Annotated[int, Meta(ge=-(1 << 48), le=1 << 48)]
Dims: TypeAlias = Annotated[tuple[Count, ...], Meta(max_length=32)]
Address: TypeAlias = tuple[Count, Count]  # An address is (region index, byte offset).
Taps: TypeAlias = tuple[Count, Positive, Positive]  # Taps are (first, length, step).


class Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Type(Record, frozen=True, array_like=True):
    dtype: DType
    shape: Dims
    format: Format


class Region(Record, frozen=True):
    kind: RegionKind
    size: Count
    on_device: bool


class TemplateEntry(Record, frozen=True, array_like=True):
    words: Positive
    relocations: tuple[tuple[Count, Count], ...]  # the (word index, region index) of each address


class Batch(Record, frozen=True, tag="batch"):
    tasks: Count  # the number of rows that this batch takes next from the task table
    every: Count = 1


class Loops(Record, frozen=True):
    # Each loop's (size, stride), outermost first.
    digits: Annotated[tuple[tuple[Positive, Signed], ...], Meta(max_length=48)]
    offset: Count = 0


class Border(Record, frozen=True):
    shape: Dims
    pads: tuple[tuple[Count, Count], ...]
    value: float | tuple[float, ...]
    loops: Loops


class StridedCopy(Record, frozen=True):
    source: Type
    dtype: DType
    loops: Loops
    border: Border | None = None
    table: bytes = b""
    affine: tuple[float, Signed] | None = None  # the (scale, zero point) of a quantizing conversion


class Transfer(Record, frozen=True):
    value: str
    dtype: DType
    shape: Dims
    address: Address
    layer: Count
    copy: StridedCopy | None = None


class Pack(Transfer, frozen=True, tag="pack"):
    pass


class Unpack(Transfer, frozen=True, tag="unpack"):
    pass


class PackWeights(Record, frozen=True, tag="pack-weights"):
    value: str
    dtype: DType
    filter_shape: tuple[Positive, Positive, Positive, Positive, Positive]
    groups: Positive
    taps: tuple[Taps, Taps, Taps]
    first_kernel: Count
    kernels: Positive
    first_channel: Count
    channels: Positive
    depthwise: bool
    address: Address
    layer: Count


class Compute(Record, frozen=True, tag="compute"):
    value: str
    kernel: Kernel
    operator: str
    attributes: dict[str, Any]
    inputs: tuple[tuple[str, Type] | None, ...]
    result: Type
    layer: Count
    address: Address | None = None


class Copy(Record, frozen=True, tag="copy"):
    source: Address
    target: Address
    size: Count
    layer: Count


Step: TypeAlias = Batch | Pack | Unpack | PackWeights | Compute | Copy


class Layer(Record, frozen=True):
    name: str
    origin: str
    operator: str
    result: Type
    location: str
    place: Place
    route: str
    reason: str
    useful_macs: Count
    layout: str = ""
    precision: str = ""


class Allocation(Record, frozen=True, array_like=True):
    name: str
    region: Count
    offset: Count
    size: Count
    first_layer: int
    last_layer: int


class Track(Record, frozen=True):
    axis: Count
    rate: Positive
    delay: Count
    lengths: Annotated[tuple[Signed, ...], Meta(min_length=2)]


class Stepping(Record, frozen=True):
    tracks: dict[str, Track]
    clock: str | None
    states: dict[str, Type]
    sliding: dict[str, Positive]


class Ring(Record, frozen=True):
    region: Count
    period: Positive
    frames: Type
    attributes: dict[str, Any]  # the attributes of the npu.Ring operator


class Remedy(Record, frozen=True):
    kind: RemedyKind
    layers: tuple[str, ...]
    microseconds: float


class Measurement(Record, frozen=True):
    errors: dict[str, Annotated[float, Meta(ge=0)]]
    probes: Count
    samples: Count
    remedies: list[Remedy]
    float16_microseconds: Annotated[float, Meta(gt=0)] | None = None


class Manifest(Record, frozen=True):
    producer: str
    name: str
    chip: str
    target: Driver
    cores: Positive
    precision: Precision | None
    inputs: dict[str, Type]
    outputs: dict[str, Type]
    regions: tuple[Region, ...]
    host_constants: dict[str, Type]
    templates: tuple[TemplateEntry, ...]
    task_ops: tuple[str, ...]
    steps: tuple[Step, ...]
    layers: tuple[Layer, ...]
    allocations: tuple[Allocation, ...]
    stepping: Stepping | None = None
    rings: tuple[Ring, ...] = ()
    bgr_inputs: tuple[str, ...] = ()
    measurement: Measurement | None = None
    variants: Count = 0
    shared_constants: dict[str, str] = {}
