"""Types that the decoders of all units share: elements, cubes in memory, windows and converters."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from irc.npu.decode.refusals import TOO_LARGE
from irc.npu.registers import BY_NAME, Register
from irc.tensor import ceil_div

ATOM = 16  # An atom holds some channels of one pixel, in this many bytes.
MAX_OPERAND_BYTES = 1 << 28
MAX_PADDED_VALUES = 1 << 26


class Element(Enum):
    """An element type. Its value is the code that the precision fields use."""

    INT8, INT16, FLOAT16, BFLOAT16, INT32, FLOAT32, INT4, TF32 = range(8)

    def __init__(self, code: int) -> None:
        self.bits = (8, 16, 16, 16, 32, 32, 4, 32)[code]
        self.lanes = 8 * ATOM // self.bits  # the number of channels in an atom
        self.is_float = code in (2, 3, 5, 7)

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Walk:
    """The access pattern of one DMA, relative to the address in `register`.

    It covers `planes` planes of `rows` rows, each of `run` contiguous bytes.
    """

    register: Register
    run: int
    rows: int = 1
    row_stride: int = 0
    planes: int = 1
    plane_stride: int = 0
    offset: int = 0

    def __post_init__(self) -> None:
        if self.size > MAX_OPERAND_BYTES:
            raise TOO_LARGE.error(f"{self.register} leads to {self.size} bytes")

    @staticmethod
    def dense(register: str, size: int) -> Walk:
        return Walk(BY_NAME[register], size)

    @property
    def size(self) -> int:
        return self.planes * self.rows * self.run


class Source(NamedTuple):
    """The address register and strides of one DMA. The pitches and the offset are in atoms."""

    register: str
    row_pitch: int
    surface_pitch: int
    offset: int = 0


@dataclass(frozen=True)
class Cube:
    """A feature map in memory, and the DMA patterns that access it.

    If there are n walks, walk i covers the surfaces i, i + n, i + 2n and so on.
    """

    element: Element
    height: int
    width: int
    surfaces: int
    walks: tuple[Walk, ...]

    @staticmethod
    def at(element: Element, shape: tuple[int, int, int], *sources: Source) -> Cube:
        """Build a cube of (height, width, channels), whose surfaces alternate between `sources`."""
        height, width, channels = shape
        surfaces = ceil_div(channels, element.lanes)
        walks = tuple(
            Walk(
                BY_NAME[source.register],
                run=ATOM * width,
                rows=height,
                row_stride=ATOM * source.row_pitch,
                planes=ceil_div(surfaces - first, len(sources)),
                plane_stride=ATOM * source.surface_pitch,
                offset=ATOM * source.offset,
            )
            for first, source in enumerate(sources[:surfaces])
        )
        return Cube(element, height, width, surfaces, walks)

    @property
    def channels(self) -> int:
        return self.surfaces * self.element.lanes

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def has_row_gaps(self) -> bool:
        return self.height > 1 and any(walk.row_stride != walk.run for walk in self.walks)

    @property
    def has_surface_gaps(self) -> bool:
        dense = ATOM * self.area * len(self.walks)
        return any(walk.planes > 1 and walk.plane_stride != dense for walk in self.walks)


@dataclass(frozen=True)
class KernelAxis:
    """How a kernel slides along one axis."""

    size: int  # the length of the input
    outputs: int
    kernel: int
    stride: int
    pad: int  # the leading pad; the trailing pad is implied by `outputs`
    dilation: int = 1
    spread: int = 1  # A deconvolution spaces the inputs this far apart, with padding between.

    @property
    def span(self) -> int:
        """The length of padded input that the outputs cover."""
        return (self.outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def reads_padding(self) -> bool:
        return self.pad > 0 or self.spread > 1 or self.span > self.size


@dataclass(frozen=True)
class Converter:
    """An integer conversion, which multiplies by `scale`, shifts right and adds `offset`."""

    scale: int
    shift: int
    offset: int
    offset_first: bool
    ties_away: bool


def limit_padded_size(y: KernelAxis, x: KernelAxis, channels: int) -> None:
    under_one_row = x.outputs * y.kernel * x.kernel
    if max(y.span * x.span, under_one_row) * channels > MAX_PADDED_VALUES:
        raise TOO_LARGE.error(f"the windows cover {y.span} x {x.span} x {channels} inputs")
