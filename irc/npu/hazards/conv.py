"""Checks the hazards of a convolution's units: the CNA, the CBUF and the CORE."""

from irc.npu.decode import Conv, Cube, Element, Registers
from irc.npu.decode.conv import BANKS, DECONV_SPREADS, ENTRY_BYTES, MAX_ROW_OFFSET
from irc.npu.hazards.checks import Checks, Findings, expect

CHECKS = Checks[Conv]()

_ENOUGH_GRAIN_BYTES = 65536
_MAX_PAD_AT_SPREAD_2 = 11
_HANGING_KERNELS = 8192


@CHECKS.add("The CNA and the CORE must agree on the convolution's type and sizes.")
def conv_mismatch(r: Registers, conv: Conv) -> Findings:
    expected = {
        "CORE.PROC_PRECISION": conv.element.value,
        "CORE.DW_EN": conv.filter.depthwise,
        "CNA.WEIGHT_KERNELS": conv.filter.kernels,
        "CNA.KERNEL_GROUP": 0,
        "CNA.DATAOUT_WIDTH": conv.x.outputs,
        "CNA.DATAOUT_ATOMICS": conv.y.outputs * conv.x.outputs,
        "CNA.DMA_HEIGHT": conv.y.size,
        "CNA.DMA_WIDTH": conv.x.size,
        "CNA.DMA_CHANNEL": conv.filter.channels,
    }
    return expect(r, expected)


@CHECKS.add("The byte counts of the weights must be exact, or later kernels are corrupted.")
def weight_size(r: Registers, conv: Conv) -> Findings:
    sizes = {
        "CNA.WEIGHT_BYTES_PER_KERNEL": conv.filter.kernel_bytes,
        "CNA.WEIGHT_BYTES": conv.filter.size,
    }
    return expect(r, sizes)


@CHECKS.add("A convolution has fewer than 8192 kernels. With that many, a later job can hang.")
def kernel_count(r: Registers, conv: Conv) -> Findings:
    if conv.filter.kernels >= _HANGING_KERNELS:
        yield r.show("CNA.WEIGHT_KERNELS")


@CHECKS.add("Rows fetched four at a time must be dense; any other pitch needs GROUP_LINE_OFF.")
def line_stride(r: Registers, conv: Conv) -> Findings:
    if not r["CNA.GROUP_LINE_OFF"]:
        yield from expect(r, {"CNA.LINE_STRIDE": 4 * conv.x.size})


@CHECKS.add("Features and weights share the CBUF's 12 banks, and each has at least one.")
def bank_split(r: Registers, conv: Conv) -> Findings:
    banks = conv.data_banks, conv.weight_banks
    if sum(banks) != BANKS or 0 in banks:
        yield f"{r.show('CNA.DATA_BANK')} and {r.show('CNA.WEIGHT_BANK')}"
    yield from expect(r, {"CNA.FC_DATA_BANK": 0})


@CHECKS.add("The count of CBUF entries in a row must be exact, or the results are wrong.")
def data_entries(r: Registers, conv: Conv) -> Findings:
    if isinstance(conv.features, Cube):
        yield from expect(r, {"CNA.DATA_ENTRIES": conv.row_entries})


@CHECKS.add("The features must fit their banks whole, or the last rows come out wrong.")
def feature_banks(r: Registers, conv: Conv) -> Findings:
    if isinstance(conv.features, Cube) and conv.least_data_banks > conv.data_banks:
        yield f"{r.show('CNA.DATA_BANK')}, but the features take {conv.least_data_banks} banks"


@CHECKS.add(
    "A row's width, times one less than the CBUF entries of a pixel, is at most 2047. Past that, "
    "the last channels of each pixel silently come from the row's start."
)
def wide_row(r: Registers, conv: Conv) -> Findings:
    if isinstance(conv.features, Cube) and conv.row_offset > MAX_ROW_OFFSET:
        entries = f"a pixel takes {conv.pixel_entries} entries, which makes {conv.row_offset}"
        yield f"{r.show('CNA.DATAIN_WIDTH')} and {entries}"


@CHECKS.add(
    "Weights must fit their banks or, in a direct convolution, stream through one bank more than "
    "a group of kernels fills. With fewer the core hangs."
)
def weight_banks(r: Registers, conv: Conv) -> Findings:
    if (needed := conv.filter.least_banks) > conv.weight_banks:
        yield f"{r.show('CNA.WEIGHT_BANK')}, but the weights need {needed} banks"


@CHECKS.add("All rows, or 64 KiB of them, must be buffered before the MACs start.")
def feature_grains(r: Registers, conv: Conv) -> Findings:
    grains, row_bytes = r["CNA.FEATURE_GRAINS"], r["CNA.DATA_ENTRIES"] * ENTRY_BYTES
    if grains < conv.y.size and grains * row_bytes < _ENOUGH_GRAIN_BYTES:
        yield f"{r.show('CNA.FEATURE_GRAINS')}, for {conv.y.size} rows of {row_bytes} bytes"


@CHECKS.add("An int8 convolution hangs unless its kernels are a multiple of 32.")
def int8_kernels(r: Registers, conv: Conv) -> Findings:
    shape = conv.filter
    if conv.element is Element.INT8 and not shape.depthwise and shape.kernels % shape.output_group:
        yield r.show("CNA.WEIGHT_KERNELS")


@CHECKS.add("An int8 depthwise convolution hangs unless its channels are a multiple of 64.")
def int8_depthwise_channels(r: Registers, conv: Conv) -> Findings:
    shape = conv.filter
    if conv.element is Element.INT8 and shape.depthwise and shape.channels % shape.channel_group:
        yield r.show("CNA.DATAIN_CHANNEL")


@CHECKS.add("Channels take different bytes of an int8 pad value, so all four must be equal.")
def pad_bytes(r: Registers, conv: Conv) -> Findings:
    equal = conv.pad_value == (conv.pad_value & 0xFF) * 0x01010101
    if conv.element is Element.INT8 and conv.reads_padding and not equal:
        yield f"{r.show('CNA.PAD_VALUE')} ({conv.pad_value:#010x})"


@CHECKS.add(
    "A deconvolution enlarges by 2, 4 or 8 with a convolution stride of 1, and pads by at most 11 "
    "when it doubles. Other factors silently give a plain convolution."
)
def deconvolution(r: Registers, conv: Conv) -> Findings:
    if not r["CNA.DECONV"]:
        return
    for axis, side, window in (("Y", "TOP", conv.y), ("X", "LEFT", conv.x)):
        if r[f"CNA.DECONV_{axis}_STRIDE"] + 1 not in DECONV_SPREADS:
            yield r.show(f"CNA.DECONV_{axis}_STRIDE")
        if window.spread == 2 and window.pad > _MAX_PAD_AT_SPREAD_2:
            yield r.show(f"CNA.PAD_{side}")
        yield from expect(r, {f"CNA.CONV_{axis}_STRIDE": 1})


@CHECKS.add("A task may reuse the CBUF's features or its weights, but not both.")
def reuse_both(r: Registers, conv: Conv) -> Findings:
    if conv.reuses_data and conv.reuses_weights:
        yield f"{r.show('CNA.DATA_REUSE')} and {r.show('CNA.WEIGHT_REUSE')}"
