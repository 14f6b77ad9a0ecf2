"""Decodes the registers of the PPU, the pooling unit, and of its read DMA."""

from dataclasses import dataclass
from enum import Enum

from irc.npu.decode.commands import Registers
from irc.npu.decode.data import Cube, Element, KernelAxis, Source, limit_padded_size
from irc.tensor import ceil_div

_ELEMENTS = (Element.INT8, Element.INT16, Element.FLOAT16)


class Pooling(Enum):
    AVERAGE, MAX, MIN = range(3)


@dataclass(frozen=True)
class Ppu:
    method: Pooling
    source: Cube
    output: Cube
    y: KernelAxis
    x: KernelAxis
    pad_value: int  # the raw bits of the pad register
    reciprocals: tuple[float, ...]  # the two factors by which an average multiplies its sum

    @property
    def element(self) -> Element:
        return self.source.element

    @property
    def reads_padding(self) -> bool:
        return self.y.reads_padding or self.x.reads_padding

    @property
    def geometry(self) -> tuple[int, int, int, int]:
        """The window's height and width, and then its strides."""
        return self.y.kernel, self.x.kernel, self.y.stride, self.x.stride

    @property
    def widest_output(self) -> int:
        """The most outputs that a row can have, which falls as more windows overlap vertically.

        The PPU keeps a row of partial results for each window that covers the current input row.
        """
        sharing = ceil_div(self.y.kernel, self.y.stride)
        return 64 if sharing <= 2 else 32 if sharing <= 4 else 16


def decode_pool(r: Registers) -> Ppu:
    r.require_zero("PPU", "INDEX_EN DPU_FLYIN NONALIGN MC_SURF_OUT")
    r.one_of("PPU.FLYING_MODE", 1)
    method = Pooling(r.one_of("PPU.POOLING_METHOD", *range(len(Pooling))))
    element = Element(r.one_of("PPU.PROC_PRECISION", *(element.value for element in _ELEMENTS)))
    y, x = _window(r, "HEIGHT", "TOP"), _window(r, "WIDTH", "LEFT")
    channels = r["PPU.CUBE_IN_CHANNEL"] + 1
    pitches = r["PPU_RDMA.SRC_LINE_STRIDE"], r["PPU_RDMA.SRC_SURF_STRIDE"]
    source = Source("PPU_RDMA.RDMA_SRC_BASE_ADDR", *pitches)
    target = Source("PPU.DST_BASE_ADDR", x.outputs + r["PPU.NOTCH_ADDR"], r["PPU.DST_SURF_STRIDE"])
    padded = y.reads_padding or x.reads_padding
    if padded:
        limit_padded_size(y, x, channels)
    axes = ("HEIGHT", "WIDTH") if method is Pooling.AVERAGE else ()
    return Ppu(
        method,
        Cube.at(element, (y.size, x.size, channels), source),
        Cube.at(element, (y.outputs, x.outputs, channels), target),
        y,
        x,
        r["PPU.PAD_VALUE_0"] if padded else 0,
        tuple(_reciprocal(r[f"PPU.RECIP_KERNEL_{axis}"], element) for axis in axes),
    )


def _window(r: Registers, axis: str, side: str) -> KernelAxis:
    return KernelAxis(
        size=r[f"PPU.CUBE_IN_{axis}"] + 1,
        outputs=r[f"PPU.CUBE_OUT_{axis}"] + 1,
        kernel=r[f"PPU.KERNEL_{axis}"] + 1,
        stride=r[f"PPU.KERNEL_STRIDE_{axis}"] + 1,
        pad=r[f"PPU.PAD_{side}"],
    )


def _reciprocal(bits: int, element: Element) -> float:
    """Decode one of an average's reciprocal registers.

    For integer pools it is fixed point with 16 fraction bits. For float pools it has a sign, 6
    exponent bits and 10 mantissa bits.
    """
    if not element.is_float:
        return bits / (1 << 16)
    sign, exponent, mantissa = bits >> 16, bits >> 10 & 0x3F, bits & 0x3FF
    magnitude = (mantissa / 1024 + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 31)
    return -magnitude if sign else magnitude
