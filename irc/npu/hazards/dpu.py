"""Checks the hazards of the DPU and its read DMAs."""

from typing import NamedTuple

from irc.npu.decode import ATOM, Alu, Conv, Dpu, Element, Operand, Registers
from irc.npu.decode.conv import DEPTHWISE_MODE
from irc.npu.decode.dpu import BOTH_DMAS, TABLE_FIELDS, AluStep, MulStep
from irc.npu.hazards.checks import Checks, Findings, expect
from irc.tensor import ceil_div


class Path(NamedTuple):
    """A task's DPU settings, its convolution if it has one, and whether the read DMA is enabled."""

    dpu: Dpu
    conv: Conv | None
    has_dma: bool


CHECKS = Checks[Path]()

_MAX_WIDTH, _MAX_HEIGHT_OR_CHANNELS = 8176, 8190
_MAX_GROUP_SURFACES = 8


def _divides(dpu: Dpu) -> bool:
    """Whether the task divides. Division is the only operation that is not promoted to float32."""
    return isinstance(dpu.ew.step, AluStep) and dpu.ew.step.op is Alu.DIV


@CHECKS.add("The DPU, its DMAs and the CORE must agree on the cube's size and on what feeds it.")
def cube_mismatch(r: Registers, path: Path) -> Findings:
    dpu, conv, has_dma = path
    height, width, channels = dpu.output.height - 1, dpu.output.width - 1, dpu.channels - 1
    mode = DEPTHWISE_MODE if conv and conv.filter.depthwise else 0
    expected = {
        "DPU.HEIGHT_WDMA": height,
        "DPU.WIDTH_WDMA": width,
        "DPU.CHANNEL_WDMA": channels,
        "DPU.NOTCH_ADDR_1": r["DPU.NOTCH_ADDR_0"],
        "DPU.CONV_MODE": mode,
    }
    if conv:
        expected |= {"CORE.DATAOUT_WIDTH": width, "CORE.DATAOUT_CHANNEL": channels}
    if has_dma:
        expected |= {
            "DPU_RDMA.HEIGHT": height,
            "DPU_RDMA.WIDTH": width,
            "DPU_RDMA.CHANNEL": channels,
            "DPU_RDMA.CONV_MODE": mode,
            "DPU_RDMA.FLYING_MODE": conv is None,
        }
    return expect(r, expected)


@CHECKS.add("The DPU and its DMAs must be set to the type of the data that reaches them.")
def precision_mismatch(r: Registers, path: Path) -> Findings:
    dpu, conv, _ = path
    fed = conv.element if conv else Element(r["DPU.IN_PRECISION"])
    code = (Element.FLOAT32 if fed is Element.TF32 else fed).value
    codes = {"DPU.IN_PRECISION": code, "DPU.PROC_PRECISION": code}
    if dpu.source or dpu.ew.operand:
        codes |= {"DPU_RDMA.IN_PRECISION": code, "DPU_RDMA.PROC_PRECISION": code}
    if dpu.ew.operand:
        codes["DPU_RDMA.ERDMA_DATA_SIZE"] = r["DPU.EDATA_SIZE"]
        codes["DPU_RDMA.ERDMA_DATA_MODE"] = r["DPU.EW_DATA_MODE"]
    return expect(r, codes)


@CHECKS.add("A convolution writes whole groups of kernels, so the cube must hold them all.")
def output_channels(r: Registers, path: Path) -> Findings:
    if path.conv:
        shape, channels = path.conv.filter, path.dpu.channels
        if channels % shape.output_group or channels < shape.outputs:
            made = f"{shape.outputs} outputs in groups of {shape.output_group}"
            yield f"{r.show('DPU.CHANNEL')}, for {made}"


@CHECKS.add(
    "SIZE_E is one less than the surfaces that a group of kernels fills, at most 8. Other values "
    "lose output or hang the core."
)
def size_e(r: Registers, path: Path) -> Findings:
    dpu, conv, _ = path
    group = conv.filter.output_group if conv else dpu.element.lanes
    surfaces = ceil_div(group, dpu.output.element.lanes)
    if surfaces > _MAX_GROUP_SURFACES:
        yield f"{r.show('DPU.OUT_PRECISION')}, so a group fills {surfaces} surfaces"
    else:
        yield from expect(r, {f"DPU.SIZE_E_{index}": surfaces - 1 for index in range(3)})


@CHECKS.add("Groups of surfaces must follow one another at the pitch of the surfaces.")
def surface_add(r: Registers, path: Path) -> Findings:
    return expect(r, {"DPU.SURF_ADD": (r["DPU.SIZE_E_0"] + 1) * r["DPU.DST_SURF_STRIDE"]})


@CHECKS.add("int8 to int8 needs QD_EN; int32 and float results need OD_BYPASS.")
def int8_output_path(r: Registers, path: Path) -> Findings:
    if path.conv and path.conv.element is Element.INT8:
        quantized = path.dpu.output.element is Element.INT8
        yield from expect(r, {"CORE.QD_EN" if quantized else "DPU.OD_BYPASS": 1})


@CHECKS.add(
    "Behind a convolution, MRDMA must be off unless there is a tensor operand, which it and ERDMA "
    "fetch together (COMB_USE 5). Anything else hangs the core."
)
def conv_fed_dma(r: Registers, path: Path) -> Findings:
    dpu, conv, has_dma = path
    if conv and dpu.ew.operand:
        together = {"DPU_RDMA.COMB_USE": BOTH_DMAS, "DPU.EW_DATA_MODE": 1}
        yield from expect(r, {"DPU_RDMA.MRDMA_DISABLE": 0, **together})
    elif conv and has_dma:
        yield from expect(r, {"DPU_RDMA.MRDMA_DISABLE": 1, "DPU_RDMA.COMB_USE": 0})


@CHECKS.add("A task fed from memory hangs if its DMAs are combined.")
def memory_fed_dma(r: Registers, path: Path) -> Findings:
    if path.dpu.source:
        yield from expect(r, {"DPU_RDMA.COMB_USE": 0})


@CHECKS.add("A DMA that fetches what no stage takes hangs the core, at once or on a later job.")
def unused_fetch(r: Registers, path: Path) -> Findings:
    dpu = path.dpu
    if path.has_dma and not dpu.ew.operand:
        yield from expect(r, {"DPU_RDMA.ERDMA_DISABLE": 1})
    for name, stage in (("BS", dpu.bs), ("BN", dpu.bn)):
        for column, step in (("alu", stage.alu), ("mul", stage.mul)):
            taken = step is not None and step.source is Operand.CHANNEL
            if stage.table and column in stage.table.columns and not taken:
                yield f"{r.show(TABLE_FIELDS[name])}, but {name} takes no {column.upper()} table"


@CHECKS.add("Only BS has a table of weight zero points; asking NRDMA for one hangs the core.")
def bn_table(r: Registers, path: Path) -> Findings:
    table = path.dpu.bn.table
    if table and "zero_point" in table.columns:
        yield r.show(TABLE_FIELDS["BN"])


@CHECKS.add(
    "A convolution cannot take an int32 operand: it reads halves, or hangs. Partial sums are added "
    "by a task fed from memory."
)
def conv_int32_operand(r: Registers, path: Path) -> Findings:
    operand = path.dpu.ew.operand
    if path.conv and operand and operand.element is Element.INT32:
        yield r.show("DPU.EDATA_SIZE")


@CHECKS.add(
    "A float32 operand behind a tf32 convolution hangs the core. A second task must add it."
)
def conv_float32_operand(r: Registers, path: Path) -> Findings:
    operand = path.dpu.ew.operand
    if path.conv and operand and operand.element is Element.FLOAT32:
        yield r.show("DPU.EDATA_SIZE")


@CHECKS.add(
    "A convolution with one output pixel cannot take a tensor operand: nearly every value comes "
    "out wrong, with no error. A second task must apply it."
)
def one_pixel_operand(r: Registers, path: Path) -> Findings:
    if path.conv and path.dpu.ew.operand and path.dpu.output.area == 1:
        yield f"{r.show('DPU.WIDTH')}, {r.show('DPU.HEIGHT')} and {r.show('DPU.EW_OP_SRC')}"


@CHECKS.add("A task that reads int32 from memory and writes int8 hangs the core.")
def memory_int32_to_int8(r: Registers, path: Path) -> Findings:
    source, output = path.dpu.source, path.dpu.output
    if source and (source.element, output.element) == (Element.INT32, Element.INT8):
        yield r.show("DPU.OUT_PRECISION")


@CHECKS.add(
    "A float16 operand from memory needs the EW converter, at gain 1, for the ALU. It must bypass "
    "it to divide or to multiply, which otherwise hangs."
)
def ew_converter(r: Registers, path: Path) -> Findings:
    dpu = path.dpu
    if dpu.ew.operand and dpu.ew.operand.element is Element.FLOAT16:
        bypassed = isinstance(dpu.ew.step, MulStep) or _divides(dpu)
        yield from expect(r, {"DPU.EW_OP_CVT_BYPASS": bypassed})
    if dpu.ew.converter and dpu.element.is_float:
        unit = {"DPU.EW_OP_CVT_SCALE": 1, "DPU.EW_OP_CVT_SHIFT": 0, "DPU.EW_OP_CVT_OFFSET": 0}
        yield from expect(r, unit)


@CHECKS.add("The EW operand's stride must be the pitch of the surfaces that its notches give.")
def ew_surface_stride(r: Registers, path: Path) -> Findings:
    operand = path.dpu.ew.operand
    if operand and operand.surfaces > len(operand.walks):
        for stride in {walk.plane_stride for walk in operand.walks}:
            pitch = stride // (ATOM * len(operand.walks))
            yield from expect(r, {"DPU_RDMA.EW_SURF_STRIDE": pitch})


@CHECKS.add("On integers, EW's ReLU does nothing after the LUT; the table must do the clamping.")
def relu_after_lut(r: Registers, path: Path) -> Findings:
    dpu = path.dpu
    if dpu.ew.lut and dpu.ew.relu and not dpu.element.is_float:
        yield f"{r.show('DPU.EW_LUT_BYPASS')} and {r.show('DPU.EW_RELU_BYPASS')}"


@CHECKS.add("Lanes take different EW operand registers, so all eight must be equal.")
def ew_registers(r: Registers, path: Path) -> Findings:
    bits = path.dpu.ew.step.bits if path.dpu.ew.step else ()
    return expect(r, {f"DPU.EW_OPERAND_{lane}": bits[0] for lane in range(len(bits))})


@CHECKS.add(
    "Floats are computed in float32, so float16 is widened on the way in and narrowed on the way "
    "out, unless it is divided. The integer shifts and gain do not apply to them."
)
def float_conversion(r: Registers, path: Path) -> Findings:
    dpu = path.dpu
    if not dpu.element.is_float:
        return
    converts = not _divides(dpu)
    fields = {"DPU.FP32TOFP16_EN": int(converts and dpu.output.element is Element.FLOAT16)}
    if dpu.source:
        fields["DPU_RDMA.MRDMA_FP16TOFP32_EN"] = converts and dpu.source.element is Element.FLOAT16
    for name, stage in (("BS", dpu.bs), ("BN", dpu.bn)):
        if stage.mul:
            fields |= {f"DPU.{name}_MUL_SHIFT_VALUE": 0, f"DPU.{name}_MUL_SHIFT_VALUE_NEG": 0}
    yield from expect(r, fields | {"DPU.OUT_CVT_SHIFT": 0})
    if dpu.converter.scale not in (0, 1):
        yield r.show("DPU.OUT_CVT_SCALE")


@CHECKS.add(
    "A cube fed from memory is at most 8176 wide, past which the core hangs, and has at most 8190 "
    "rows and channels."
)
def cube_size(r: Registers, path: Path) -> Findings:
    if path.dpu.source:
        most = _MAX_HEIGHT_OR_CHANNELS
        limits = {"DPU.WIDTH": _MAX_WIDTH, "DPU.HEIGHT": most, "DPU.CHANNEL": most}
        yield from (r.show(name) for name, limit in limits.items() if r[name] + 1 > limit)
