"""Sets the registers of the DPU, and of the DMA block that reads its operands."""

from irc.npu.cubes import Grid
from irc.npu.encoder.convolution import BURST_LENGTH, DEPTHWISE_MODE
from irc.npu.encoder.template import Settings, float_bits, twos_complement
from irc.npu.layout import ATOM, lanes
from irc.npu.pipeline import (
    LOOKUP_SPAN,
    PER_CHANNEL,
    RELU,
    Combine,
    Lookup,
    Operation,
    Pipeline,
    Rescale,
    Stage,
    Table,
)
from irc.npu.tasks import ConvSpec, ElementwiseSpec, Port
from irc.npu.weights import depthwise_group, kernel_group
from irc.tensor import DType

_PRECISION = {
    DType.INT8: 0,
    DType.INT16: 1,
    DType.FLOAT16: 2,
    DType.BFLOAT16: 3,
    DType.INT32: 4,
    DType.FLOAT32: 5,
}
_ALU = {Operation.MAXIMUM: 0, Operation.MINIMUM: 1, Operation.ADD: 2, Operation.SUBTRACT: 4}
# This maps an EW operand's element size in bytes to its register code.
_WIDTH_CODE = {1: 1, 2: 2, 4: 3}
_TO_MEMORY = 2
_BOTH_READERS = 5  # This COMB_USE value makes MRDMA and ERDMA share the fetch of one operand.
_FETCH_ADDEND, _FETCH_ZERO_POINT, _FETCH_MULTIPLIER = 1, 2, 4
_LOOKUP_STEP_BITS = 5


def set_dpu(settings: Settings, spec: ConvSpec | ElementwiseSpec) -> None:
    pipeline, dtype = spec.pipeline, spec.input.dtype
    _set_feed(settings, spec)
    _set_stage(settings, "BS", "BRDMA", Port.BS_TABLE, pipeline.bs, dtype)
    _set_stage(settings, "BN", "NRDMA", Port.BN_TABLE, pipeline.bn, dtype)
    _set_combine(settings, pipeline, dtype)
    _set_operand_reader(settings, spec)
    _set_converter(settings, spec)
    _set_writer(settings, spec)


def _number(value: float, dtype: DType, bits: int) -> int:
    return float_bits(value, bits) if dtype.is_float else twos_complement(int(value), bits)


def _set_feed(settings: Settings, spec: ConvSpec | ElementwiseSpec) -> None:
    dtype, from_memory = spec.input.dtype, isinstance(spec, ElementwiseSpec)
    mode = {
        "BURST_LEN": BURST_LENGTH,
        "FLYING_MODE": from_memory,
        "CONV_MODE": DEPTHWISE_MODE * (isinstance(spec, ConvSpec) and spec.depthwise),
    }
    settings.set("DPU.FEATURE_MODE_CFG", OUTPUT_MODE=_TO_MEMORY, **mode)
    settings.set("DPU_RDMA.RDMA_FEATURE_MODE_CFG", **mode)
    settings.set("DPU_RDMA.RDMA_WEIGHT", M_WEIGHT=1, B_WEIGHT=1, N_WEIGHT=1, E_WEIGHT=1)
    precision = {"IN_PRECISION": _PRECISION[dtype], "PROC_PRECISION": _PRECISION[dtype]}
    settings.set("DPU.DATA_FORMAT", **precision)
    # The known working bfloat16 and tf32 convolutions leave the DMA's precision fields at 0.
    if from_memory or dtype is DType.FLOAT16:
        settings.set("DPU_RDMA.RDMA_FEATURE_MODE_CFG", **precision)
    if from_memory:
        assert spec.input.has_dense_rows
        settings.point("DPU_RDMA.RDMA_SRC_BASE_ADDR", Port.INPUT)
        settings.set_value("DPU_RDMA.RDMA_SURF_NOTCH", _surface_gap(spec.input))
        settings.set("DPU_RDMA.RDMA_FEATURE_MODE_CFG", MRDMA_FP16TOFP32_EN=dtype is DType.FLOAT16)


def _surface_gap(grid: Grid) -> int:
    return grid.surface_pitch - grid.area if grid.surfaces > 1 else 0


def _clamp_fields(settings: Settings, name: str, ceiling: float | None, dtype: DType) -> None:
    bounded = ceiling is not None and ceiling != RELU
    fields = {f"{name}_RELU_BYPASS": ceiling is None, f"{name}_RELUX_EN": bounded}
    settings.set(f"DPU.{name}_CFG", **fields)
    if ceiling is not None and bounded:
        settings.set_value(f"DPU.{name}_RELUX_CMP_VALUE", _number(ceiling, dtype, 32))


def _set_stage(
    settings: Settings, name: str, reader: str, port: Port, stage: Stage, dtype: DType
) -> None:
    def set_fields(register: str, **fields: int) -> None:
        settings.set(register, **{f"{name}_{field}": value for field, value in fields.items()})

    add, multiply = stage.add, stage.multiply
    set_fields(
        f"DPU.{name}_CFG",
        BYPASS=stage == Stage(),
        ALU_BYPASS=add is None,
        ALU_SRC=add is PER_CHANNEL,
        ALU_ALGO=0 if add is None else _ALU[Operation.ADD],
        MUL_BYPASS=multiply is None,
        MUL_PRELU=stage.negatives_only,
    )
    _clamp_fields(settings, name, stage.ceiling, dtype)
    set_fields(
        f"DPU.{name}_MUL_CFG",
        MUL_SRC=multiply is PER_CHANNEL,
        MUL_SHIFT_VALUE=0 if stage.negatives_only else stage.shift,
    )
    set_fields("DPU.DATA_FORMAT", MUL_SHIFT_VALUE_NEG=stage.shift)
    if add is not None and not isinstance(add, Table):
        set_fields(f"DPU.{name}_ALU_CFG", ALU_OPERAND=_number(add, dtype, 32))
    if multiply is not None and not isinstance(multiply, Table):
        set_fields(f"DPU.{name}_MUL_CFG", MUL_OPERAND=_number(multiply, dtype, 16))
    if stage.table_bytes:
        addends, multipliers = add is PER_CHANNEL, multiply is PER_CHANNEL
        fetch = _FETCH_ADDEND * addends + _FETCH_MULTIPLIER * multipliers
        # The zero points are stored between the addends and the multipliers, so they are fetched
        # with both.
        fetch += _FETCH_ZERO_POINT * (addends and multipliers)
        settings.set_value(f"DPU_RDMA.RDMA_{reader}_CFG", fetch)
        settings.point(f"DPU_RDMA.RDMA_{name}_BASE_ADDR", port)


def _set_combine(settings: Settings, pipeline: Pipeline, dtype: DType) -> None:
    combine = pipeline.ew
    operation, operand = combine.operation, combine.operand
    # On boards, MINUS_EXP has only been run after a maximum with 0. Enabling the EW operation while
    # its other registers stay 0 selects that maximum.
    is_gate = combine.lookup is not None and pipeline.minus_exponent > 0
    multiplies = operation is Operation.MULTIPLY
    # The operand converter promotes int8 and float16 for the ALU, but a float multiplication hangs
    # if the converter is on.
    converts = dtype is DType.INT8 or (dtype is DType.FLOAT16 and not multiplies)
    settings.set(
        "DPU.EW_CFG",
        EW_BYPASS=combine == Combine(),
        EW_OP_BYPASS=operation is None and not is_gate,
        EW_LUT_BYPASS=combine.lookup is None,
        EW_OP_CVT_BYPASS=operation is None or not converts,
        EW_CVT_TYPE=combine.rescale is not None,
    )
    _clamp_fields(settings, "EW", combine.ceiling, dtype)
    scale, shift, offset = combine.rescale or Rescale()
    settings.set(
        "DPU.EW_CVT_SCALE_VALUE", EW_OP_CVT_SCALE=twos_complement(scale, 16), EW_OP_CVT_SHIFT=shift
    )
    settings.set_value("DPU.EW_CVT_OFFSET_VALUE", twos_complement(offset, 32))
    if combine.lookup:
        _set_lookup(settings, combine.lookup)
    if operation is None or operand is None:
        return
    settings.set(
        "DPU.EW_CFG",
        EW_OP_TYPE=multiplies,
        EW_ALU_ALGO=_ALU.get(operation, 0),
        EW_OP_SRC=isinstance(operand, Grid | Table),
        EDATA_SIZE=_WIDTH_CODE[dtype.itemsize],
        EW_DATA_MODE=operand is not PER_CHANNEL,
    )
    if not isinstance(operand, Grid | Table):
        for lane in range(8):
            bits = _number(operand, dtype, 16 if multiplies else 32)
            settings.set_value(f"DPU.EW_OP_VALUE_{lane}", bits)


def _set_lookup(settings: Settings, lookup: Lookup) -> None:
    for table, entries in enumerate((lookup.lower, lookup.upper)):
        settings.load_lookup(table, entries)
    settings.set("DPU.LUT_CFG", LUT_LO_LE_MUX=2, LUT_OFLOW_PRIORITY=1, LUT_HYBRID_PRIORITY=1)
    settings.set(
        "DPU.LUT_INFO", LUT_LE_INDEX_SELECT=_LOOKUP_STEP_BITS, LUT_LO_INDEX_SELECT=_LOOKUP_STEP_BITS
    )
    for edge, side in (("LE_START", -1), ("LE_END", 0), ("LO_START", 0), ("LO_END", 1)):
        index = lookup.middle + side * LOOKUP_SPAN
        settings.set_value(f"DPU.LUT_{edge}", twos_complement(index, 32))


def _set_operand_reader(settings: Settings, spec: ConvSpec | ElementwiseSpec) -> None:
    """Set up the DMAs that fetch the EW operand.

    Unused DMAs are disabled, because an enabled DMA with nothing to read hangs the core.
    """
    operand, conv_fed = spec.pipeline.ew.operand, isinstance(spec, ConvSpec)
    if not isinstance(operand, Grid | Table):
        settings.set("DPU_RDMA.RDMA_ERDMA_CFG", ERDMA_DISABLE=1)
        settings.set("DPU_RDMA.RDMA_FEATURE_MODE_CFG", MRDMA_DISABLE=conv_fed)
        return
    settings.set(
        "DPU_RDMA.RDMA_ERDMA_CFG",
        ERDMA_DATA_SIZE=_WIDTH_CODE[spec.input.dtype.itemsize],
        ERDMA_DATA_MODE=operand is not PER_CHANNEL,
    )
    if isinstance(operand, Table):
        assert not conv_fed
        settings.point("DPU_RDMA.RDMA_EW_BASE_ADDR", Port.OPERAND)
        settings.set_value("DPU_RDMA.RDMA_EW_SURF_STRIDE", 1)
        return
    assert operand.has_dense_rows
    settings.set_value("DPU_RDMA.RDMA_EW_SURF_STRIDE", operand.surface_pitch)
    if conv_fed:  # MRDMA fetches the even surfaces, and ERDMA fetches the odd ones.
        settings.set("DPU_RDMA.RDMA_FEATURE_MODE_CFG", COMB_USE=_BOTH_READERS)
        settings.point("DPU_RDMA.RDMA_SRC_BASE_ADDR", Port.OPERAND)
        settings.point("DPU_RDMA.RDMA_EW_BASE_ADDR", Port.OPERAND, operand.surface_pitch * ATOM)
        for register in ("RDMA_SURF_NOTCH", "RDMA_EW_SURF_NOTCH"):
            settings.set_value(f"DPU_RDMA.{register}", 2 * operand.surface_pitch - operand.area)
    else:
        settings.point("DPU_RDMA.RDMA_EW_BASE_ADDR", Port.OPERAND)
        settings.set_value("DPU_RDMA.RDMA_EW_SURF_NOTCH", _surface_gap(operand))


def _set_converter(settings: Settings, spec: ConvSpec | ElementwiseSpec) -> None:
    scale, shift, offset = spec.pipeline.output
    written = DType.INT16 if spec.pipeline.writes_bits else spec.output.dtype
    settings.set("DPU.DATA_FORMAT", OUT_PRECISION=_PRECISION[written])
    settings.set(
        "DPU.OUT_CVT_SCALE",
        OUT_CVT_SCALE=twos_complement(scale, 16),
        FP32TOFP16_EN=written is DType.FLOAT16,
    )
    settings.set("DPU.OUT_CVT_SHIFT", OUT_CVT_SHIFT=shift, MINUS_EXP=spec.pipeline.minus_exponent)
    settings.set_value("DPU.OUT_CVT_OFFSET", twos_complement(offset, 32))


def _set_writer(settings: Settings, spec: ConvSpec | ElementwiseSpec) -> None:
    cube = spec.output
    width, height, channel = cube.width - 1, cube.height - 1, cube.channels - 1
    settings.point("DPU.DST_BASE_ADDR", Port.OUTPUT)
    for prefix in ("DPU.", "DPU_RDMA.RDMA_"):
        settings.set(f"{prefix}DATA_CUBE_WIDTH", WIDTH=width)
        settings.set(f"{prefix}DATA_CUBE_HEIGHT", HEIGHT=height)
        settings.set(f"{prefix}DATA_CUBE_CHANNEL", CHANNEL=channel)
    settings.set("DPU.DATA_CUBE_CHANNEL", ORIG_CHANNEL=channel)
    settings.set("DPU.WDMA_SIZE_0", CHANNEL_WDMA=channel)
    settings.set("DPU.WDMA_SIZE_1", WIDTH_WDMA=width, HEIGHT_WDMA=height)
    notch = cube.row_pitch - cube.width
    settings.set("DPU.DATA_CUBE_NOTCH_ADDR", NOTCH_ADDR_0=notch, NOTCH_ADDR_1=notch)
    # The output DMA writes surfaces in groups. A group is the surfaces that one group of kernels
    # fills.
    group, requantizes = 1, False
    if isinstance(spec, ConvSpec):
        kernels = (depthwise_group if spec.depthwise else kernel_group)(spec.input.dtype)
        group, requantizes = kernels // lanes(cube.dtype), cube.dtype is DType.INT8
    sizes = {f"SIZE_E_{index}": group - 1 for index in range(3)}
    settings.set("DPU.BS_OW_CFG", OD_BYPASS=not requantizes, **sizes)
    settings.set("DPU.BS_OW_CFG", OW_SRC=spec.pipeline.bs.centres_weights)
    settings.set_value("DPU.DST_SURF_STRIDE", cube.surface_pitch)
    settings.set_value("DPU.SURFACE_ADD", group * cube.surface_pitch)
