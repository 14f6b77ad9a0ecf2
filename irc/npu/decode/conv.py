"""Decodes the convolution that a task's CNA and CORE registers describe."""

from dataclasses import dataclass

from irc.npu.decode.commands import Registers
from irc.npu.decode.data import (
    Converter,
    Cube,
    Element,
    KernelAxis,
    Source,
    Walk,
    limit_padded_size,
)
from irc.npu.decode.refusals import TOO_LARGE
from irc.npu.registers import BY_NAME
from irc.tensor import ceil_div

BANKS, BANK_BYTES, ENTRY_BYTES = 12, 32768, 64
MAX_ROW_OFFSET = 2047  # the most CBUF entries from a row's start to the start of its last channels
DEPTHWISE_MODE = 3
DEPTHWISE_GROUP_BYTES = 64
DECONV_SPREADS = (1, 2, 4, 8)
MAX_CYCLES = 500_000_000

_FEATURES = "CNA.FEATURE_DATA_ADDR"
_PACKED_BASE = 7  # The field ARGB_IN holds the channel count plus this base.
# For each element type, the MAC array takes this many (kernels, channels) at once. Packed weights
# are grouped in the same way.
_GROUPS = {
    Element.INT4: (64, 32),
    Element.INT8: (32, 32),
    Element.INT16: (16, 32),
    Element.FLOAT16: (16, 32),
    Element.BFLOAT16: (16, 32),
    Element.TF32: (16, 16),
}


@dataclass(frozen=True)
class Filter:
    """The shape of a task's packed weights. A depthwise filter counts as a single kernel."""

    element: Element
    depthwise: bool
    kernels: int
    height: int
    width: int
    channels: int

    @property
    def channel_group(self) -> int:
        if self.depthwise:
            return 8 * DEPTHWISE_GROUP_BYTES // self.element.bits
        return _GROUPS[self.element][1]

    @property
    def output_group(self) -> int:
        """The number of output channels that the MAC array computes at once."""
        return self.channel_group if self.depthwise else _GROUPS[self.element][0]

    @property
    def outputs(self) -> int:
        return self.channels if self.depthwise else self.kernels

    @property
    def kernel_bytes(self) -> int:
        return self.height * self.width * self.channels * self.element.bits // 8

    @property
    def size(self) -> int:
        return self.kernels * self.kernel_bytes

    @property
    def least_banks(self) -> int:
        """The fewest CBUF banks that the weights need.

        Depthwise weights must fit whole, but a direct convolution can stream its weights.
        """
        whole = ceil_div(self.size, BANK_BYTES)
        streaming = ceil_div(self.output_group * self.kernel_bytes, BANK_BYTES) + 1
        return whole if self.depthwise else min(whole, streaming)


@dataclass(frozen=True)
class Pixels:
    """An input image whose few channels are packed pixel by pixel, instead of in 16-byte atoms."""

    channels: int
    walk: Walk
    fetched: int  # the bytes that the DMA fetches, which run to the end of the last padded row
    # One converter for each channel of 8-bit pixels, or none.
    converters: tuple[Converter, ...] = ()
    signed: bool = True  # whether the converters read each byte as signed


@dataclass(frozen=True)
class Conv:
    features: Cube | Pixels
    filter: Filter
    weights: Walk
    y: KernelAxis
    x: KernelAxis
    pad_value: int  # the raw 32 bits of the pad register
    data_banks: int
    weight_banks: int
    reuses_data: bool
    reuses_weights: bool
    truncate: int  # the right shift that is applied to integer sums
    ties_away: bool

    @property
    def element(self) -> Element:
        return self.filter.element

    @property
    def reads_padding(self) -> bool:
        return self.y.reads_padding or self.x.reads_padding

    @property
    def feature_walks(self) -> tuple[Walk, ...]:
        return self.features.walks if isinstance(self.features, Cube) else (self.features.walk,)

    @property
    def pixel_entries(self) -> int:
        """The number of CBUF entries, of four atoms each, that one pixel's channels occupy."""
        return ceil_div(self.filter.channels, 4 * self.element.lanes)

    @property
    def row_offset(self) -> int:
        """The offset in a CBUF row, in entries, at which the last channels start.

        A row holds the first entry of every pixel, then the second entry of every pixel, and so on.
        """
        return (self.pixel_entries - 1) * self.x.size

    @property
    def row_entries(self) -> int:
        """The number of CBUF entries that one row of an input cube takes.

        If a pixel has one or two atoms left over, several pixels share an entry for them.
        """
        whole, rest = divmod(self.filter.channels // self.element.lanes, 4)
        width = self.x.size
        return whole * width + (0, ceil_div(width, 4), ceil_div(width, 2), width)[rest]

    @property
    def least_data_banks(self) -> int:
        return ceil_div(self.y.size * self.row_entries * ENTRY_BYTES, BANK_BYTES)

    @property
    def weights_resident(self) -> bool:
        return self.filter.size <= self.weight_banks * BANK_BYTES

    @property
    def reads(self) -> tuple[Walk, ...]:
        features = () if self.reuses_data else self.feature_walks
        return features if self.reuses_weights else (*features, self.weights)

    @property
    def mac_cycles(self) -> int:
        """The MAC array's cycles.

        A partly filled group of channels or kernels costs a full cycle.
        """
        shape = self.filter
        groups = ceil_div(shape.channels, shape.channel_group)
        groups *= ceil_div(shape.kernels, shape.output_group)
        return self.y.outputs * self.x.outputs * shape.height * shape.width * groups


def decode_conv(r: Registers) -> Conv:
    r.require_zero("CNA", "NN_MODE SURF_MODE FC_SKIP_EN DATA_OFFSET WEIGHT_OFFSET")
    r.require_zero("CNA", "DECOMP_CONTROL CSC_DO_EN CSC_WO_EN CMD_FIFO_SRST")
    shape = _filter(r)
    height, width = r.positive("CNA.DATAIN_HEIGHT"), r.positive("CNA.DATAIN_WIDTH")
    features: Cube | Pixels
    if r["CNA.NONALIGN_DMA"]:
        # DATAIN_WIDTH also counts the padding at the end of a row.
        width = min(width, r.positive("CNA.DMA_WIDTH"))
        features = _pixels(r, shape, height, width)
    else:
        features = _cube(r, shape, height, width)
    conv = Conv(
        features,
        shape,
        Walk.dense("CNA.DCOMP_ADDR0", shape.size),
        y=_window(r, "Y", height, r["CORE.DATAOUT_HEIGHT"] + 1, shape.height, r["CNA.PAD_TOP"]),
        x=_window(r, "X", width, r["CORE.DATAOUT_WIDTH"] + 1, shape.width, r["CNA.PAD_LEFT"]),
        pad_value=r["CNA.PAD_VALUE"],
        data_banks=r["CNA.DATA_BANK"],
        weight_banks=r["CNA.WEIGHT_BANK"],
        reuses_data=bool(r["CNA.DATA_REUSE"]),
        reuses_weights=bool(r["CNA.WEIGHT_REUSE"]),
        truncate=r.one_of("CORE.CLIP_TRUNCATE", *range(1 if shape.element.is_float else 32)),
        ties_away=bool(r["CORE.ROUND_TYPE"]),
    )
    limit_padded_size(conv.y, conv.x, shape.channels)
    if conv.mac_cycles > MAX_CYCLES:
        raise TOO_LARGE.error(f"the convolution takes {conv.mac_cycles} cycles")
    return conv


def _filter(r: Registers) -> Filter:
    element = Element(r.one_of("CNA.PROC_PRECISION", *(element.value for element in _GROUPS)))
    if r["CNA.IN_PRECISION"] != element.value:
        raise r.unmodelled("CNA.IN_PRECISION", f"in a convolution of {element}")
    depthwise = r.one_of("CNA.CONV_MODE", 0, DEPTHWISE_MODE) == DEPTHWISE_MODE
    if depthwise and element not in (Element.INT8, Element.FLOAT16):
        raise r.unmodelled("CNA.CONV_MODE", f"(depthwise) in a convolution of {element}")
    channels = r.positive("CNA.DATAIN_CHANNEL")
    if channels % element.lanes:
        raise r.unmodelled("CNA.DATAIN_CHANNEL", f"and an atom holds {element.lanes} channels")
    kernels = 1 if depthwise else r.positive("CNA.WEIGHT_KERNELS")
    height, width = r.positive("CNA.WEIGHT_HEIGHT"), r.positive("CNA.WEIGHT_WIDTH")
    return Filter(element, depthwise, kernels, height, width, channels)


def _window(r: Registers, axis: str, size: int, outputs: int, kernel: int, pad: int) -> KernelAxis:
    spread = r[f"CNA.DECONV_{axis}_STRIDE"] + 1
    if not r["CNA.DECONV"] or spread not in DECONV_SPREADS:
        spread = 1
    stride, dilation = r.positive(f"CNA.CONV_{axis}_STRIDE"), r[f"CNA.ATROUS_{axis}_DILATION"] + 1
    return KernelAxis(size, outputs, kernel, stride, pad, dilation, spread)


def _cube(r: Registers, shape: Filter, height: int, width: int) -> Cube:
    r.one_of("CNA.ARGB_IN", 0)
    r.one_of("CNA.CVT_BYPASS", 1)
    rows_at_once = 1 if r["CNA.GROUP_LINE_OFF"] else 4
    row_pitch = r["CNA.LINE_STRIDE"] // rows_at_once
    surface_pitch = r.signed("CNA.SURF_STRIDE") + rows_at_once * width
    source = Source(_FEATURES, row_pitch, surface_pitch)
    return Cube.at(shape.element, (height, width, shape.channels), source)


def _pixels(r: Registers, shape: Filter, height: int, width: int) -> Pixels:
    if shape.depthwise or shape.element not in (Element.INT8, Element.FLOAT16):
        raise r.unmodelled("CNA.NONALIGN_DMA", "outside a direct int8 or float16 convolution")
    r.one_of("CNA.GROUP_LINE_OFF", 1)
    channels = r.one_of("CNA.ARGB_IN", *range(_PACKED_BASE + 1, _PACKED_BASE + 5)) - _PACKED_BASE
    pixel = channels * shape.element.bits // 8
    walk = Walk(BY_NAME[_FEATURES], width * pixel, height, r["CNA.LINE_STRIDE"] * pixel)
    fetched = r["CNA.DATA_ENTRIES"] * pixel
    if r["CNA.CVT_BYPASS"]:
        return Pixels(channels, walk, fetched)
    if shape.element.is_float:
        raise r.unmodelled("CNA.CVT_BYPASS", "for float pixels")
    converters = tuple(_pixel_converter(r, lane) for lane in range(channels))
    return Pixels(channels, walk, fetched, converters, signed=bool(r["CNA.DATA_SIGN"]))


def _pixel_converter(r: Registers, lane: int) -> Converter:
    return Converter(
        scale=r.signed(f"CNA.CVT_SCALE{lane}"),
        shift=r[f"CNA.CVT_TRUNCATE_{lane}"],
        offset=r.signed(f"CNA.CVT_OFFSET{lane}"),
        offset_first=bool(r["CNA.CVT_TYPE"]),
        ties_away=bool(r["CNA.ROUND_TYPE"]),
    )
