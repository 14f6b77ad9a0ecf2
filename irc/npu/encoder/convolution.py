"""Sets the registers of the CNA, which fetches features and weights, and of the CORE's MAC
array.
"""

from irc.npu import cbuf
from irc.npu.encoder.template import Settings, twos_complement
from irc.npu.tasks import ConvSpec, Port
from irc.tensor import DType

DEPTHWISE_MODE = 3
BURST_LENGTH = 15
_PRECISION = {DType.INT8: 0, DType.FLOAT16: 2, DType.BFLOAT16: 3, DType.FLOAT32: 7}


def set_convolution(settings: Settings, spec: ConvSpec) -> None:
    _set_features(settings, spec)
    _set_weights(settings, spec)
    _set_window(settings, spec)
    _set_banks(settings, spec)
    _set_arithmetic(settings, spec)


def _set_features(settings: Settings, spec: ConvSpec) -> None:
    cube = spec.input
    settings.point("CNA.FEATURE_DATA_ADDR", Port.INPUT)
    settings.set("CNA.DATA_SIZE0", DATAIN_WIDTH=cube.width, DATAIN_HEIGHT=cube.height)
    settings.set(
        "CNA.DATA_SIZE1", DATAIN_CHANNEL=cube.channels, DATAIN_CHANNEL_REAL=cube.channels - 1
    )
    settings.set("CNA.FC_DATA_SIZE0", DMA_WIDTH=cube.width, DMA_HEIGHT=cube.height)
    settings.set("CNA.FC_DATA_SIZE1", DMA_CHANNEL=cube.channels)
    settings.set("CNA.DMA_CON0", DATA_BURST_LEN=BURST_LENGTH, WEIGHT_BURST_LEN=BURST_LENGTH)
    # Dense rows are fetched four at a time, and other rows one at a time. Both stride registers are
    # relative to one such fetch.
    rows_fetched = 4 if cube.has_dense_rows else 1
    settings.set("CNA.CONV_CON1", GROUP_LINE_OFF=not cube.has_dense_rows)
    settings.set("CNA.DMA_CON1", LINE_STRIDE=rows_fetched * cube.row_pitch)
    surface_stride = cube.surface_pitch - rows_fetched * cube.width
    settings.set("CNA.DMA_CON2", SURF_STRIDE=twos_complement(surface_stride, 28))
    settings.set("CNA.CVT_CON0", CVT_BYPASS=1, CVT_TYPE=1, DATA_SIGN=1)
    for lane in range(4):
        settings.set(f"CNA.CVT_CON{lane + 1}", **{f"CVT_SCALE{lane}": 1})


def _set_weights(settings: Settings, spec: ConvSpec) -> None:
    settings.point("CNA.DCOMP_ADDR0", Port.WEIGHTS)
    settings.set("CNA.WEIGHT_SIZE0", WEIGHT_BYTES=spec.weight_bytes)
    settings.set("CNA.WEIGHT_SIZE1", WEIGHT_BYTES_PER_KERNEL=spec.kernel_bytes)
    settings.set(
        "CNA.WEIGHT_SIZE2",
        WEIGHT_WIDTH=spec.columns.taps,
        WEIGHT_HEIGHT=spec.rows.taps,
        WEIGHT_KERNELS=spec.stored_kernels,
    )


def _set_window(settings: Settings, spec: ConvSpec) -> None:
    rows, columns, output = spec.rows, spec.columns, spec.output
    settings.set("CNA.CONV_CON1", DECONV=max(rows.upsampling, columns.upsampling) > 1)
    settings.set(
        "CNA.CONV_CON3",
        CONV_X_STRIDE=columns.stride,
        CONV_Y_STRIDE=rows.stride,
        DECONV_X_STRIDE=columns.upsampling - 1,
        DECONV_Y_STRIDE=rows.upsampling - 1,
        ATROUS_X_DILATION=columns.dilation - 1,
        ATROUS_Y_DILATION=rows.dilation - 1,
    )
    settings.set("CNA.PAD_CON0", PAD_TOP=rows.before, PAD_LEFT=columns.before)
    # Different channels take different bytes of this register, so the byte is repeated four times.
    settings.set("CNA.PAD_CON1", PAD_VALUE=twos_complement(spec.pad_value, 8) * 0x01010101)
    settings.set("CNA.DATA_SIZE2", DATAOUT_WIDTH=output.width)
    settings.set("CNA.DATA_SIZE3", DATAOUT_ATOMICS=output.area)
    settings.set(
        "CORE.DATAOUT_SIZE_0", DATAOUT_WIDTH=output.width - 1, DATAOUT_HEIGHT=output.height - 1
    )
    settings.set("CORE.DATAOUT_SIZE_1", DATAOUT_CHANNEL=output.channels - 1)


def _set_banks(settings: Settings, spec: ConvSpec) -> None:
    cube = spec.input
    settings.set(
        "CNA.CBUF_CON0",
        DATA_BANK=cbuf.BANKS - spec.weight_banks,
        WEIGHT_BANK=spec.weight_banks,
        DATA_REUSE=spec.reuse is Port.INPUT,
        WEIGHT_REUSE=spec.reuse is Port.WEIGHTS,
    )
    settings.set("CNA.CBUF_CON1", DATA_ENTRIES=cbuf.row_entries(cube.width, cube.surfaces))
    settings.set("CNA.CONV_CON2", FEATURE_GRAINS=cube.height + spec.rows.taps + spec.rows.before)


def _set_arithmetic(settings: Settings, spec: ConvSpec) -> None:
    precision = _PRECISION[spec.input.dtype]
    settings.set(
        "CNA.CONV_CON1",
        CONV_MODE=DEPTHWISE_MODE * spec.depthwise,
        IN_PRECISION=precision,
        PROC_PRECISION=precision,
    )
    settings.set(
        "CORE.MISC_CFG",
        PROC_PRECISION=precision,
        DW_EN=spec.depthwise,
        QD_EN=spec.output.dtype is not DType.INT32,
    )
