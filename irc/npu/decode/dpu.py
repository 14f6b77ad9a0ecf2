"""Decodes the registers of the DPU, the element-wise unit, and of its read DMAs."""

from dataclasses import dataclass
from enum import Enum

from irc.npu.decode.commands import LUT_ENTRIES, Registers
from irc.npu.decode.conv import Conv
from irc.npu.decode.data import Converter, Cube, Element, Source, Walk
from irc.npu.decode.refusals import NOT_FETCHED
from irc.tensor import ceil_div

TABLE_GROUP = 8  # A per-channel table stores its columns in groups of this many channels.
# These are the bytes for each channel in a table's columns, in the order of the DATA_USE bits.
TABLE_COLUMNS = {"alu": 4, "zero_point": 2, "mul": 2}
TABLE_FIELDS = {"BS": "DPU_RDMA.BRDMA_DATA_USE", "BN": "DPU_RDMA.NRDMA_DATA_USE"}
# This COMB_USE value makes MRDMA and ERDMA fetch alternate surfaces of a convolution's tensor
# operand.
BOTH_DMAS = 5
# Boards have fetched a convolution's tensor operand correctly only with at least this many pixels.
MIN_OPERAND_PIXELS = 4
EW_REGISTERS = 8

# These name each read DMA's address, and the gaps that it skips after a row and after a surface.
_MAIN_DMA = ("RDMA_SRC_BASE_ADDR", "LINE_NOTCH_ADDR", "SURF_NOTCH_ADDR")
_OPERAND_DMA = ("RDMA_EW_BASE_ADDR", "EW_LINE_NOTCH_ADDR", "EW_SURF_NOTCH")
_TO_MEMORY = 2
_LUT_CFG = {"LO_LE_MUX": 2, "UFLOW_PRIORITY": 0, "OFLOW_PRIORITY": 1, "HYBRID_PRIORITY": 1}
_MAX_LUT_STEP_BITS = 8
_FLOAT_OPERANDS = {2: Element.FLOAT16, 3: Element.FLOAT32}
_INTEGER_OPERANDS = {1: Element.INT8, 2: Element.INT16, 3: Element.INT32}


class Alu(Enum):
    MAX, MIN, ADD, DIV, SUB, ABS, NEG, FLOOR, CEIL = range(9)


class Operand(Enum):
    """The source of a DPU stage's second operand."""

    REGISTER = "register"
    CHANNEL = "per-channel"
    TENSOR = "tensor"


@dataclass(frozen=True)
class Table:
    """A table of per-channel operands. Each group of 8 channels stores its columns in turn."""

    walk: Walk
    columns: tuple[str, ...]


@dataclass(frozen=True)
class AluStep:
    op: Alu
    source: Operand
    bits: tuple[int, ...]  # the raw register operands; successive channels cycle through them


@dataclass(frozen=True)
class MulStep:
    source: Operand
    bits: tuple[int, ...]
    prelu: bool
    shift: int  # the right shift of integer products that are not negative
    negative_shift: int


@dataclass(frozen=True)
class Relu:
    limit: int | None  # the raw bits of the upper bound, or None if there is no upper bound


@dataclass(frozen=True)
class Stage:
    """The decoded settings of the DPU's BS or BN stage."""

    alu: AluStep | None
    mul: MulStep | None
    relu: Relu | None
    table: Table | None

    @property
    def steps(self) -> list[AluStep | MulStep]:
        return [step for step in (self.alu, self.mul) if step]


@dataclass(frozen=True)
class Lut:
    """The input ranges of the lookup table's two halves, and the slopes outside them.

    Table LE covers `start` to `middle`, and table LO covers `middle` to `end`.
    """

    start: int
    middle: int
    end: int
    slope_below: float
    slope_above: float


@dataclass(frozen=True)
class Elementwise:
    """The decoded settings of the DPU's EW stage. A per-channel operand is a cube of one pixel."""

    lut: Lut | None = None
    step: AluStep | MulStep | None = None
    operand: Cube | None = None
    converter: Converter | None = None  # the conversion that is applied to the operand
    relu: Relu | None = None


@dataclass(frozen=True)
class Dpu:
    element: Element  # the type in which the DPU computes
    source: Cube | None  # the input in memory, or None if a convolution feeds the DPU
    # The sum of a window's inputs is multiplied by this to apply the weights' zero point. None
    # means that the BS table has a factor for each channel.
    window_gain: int | None
    bs: Stage
    bn: Stage
    ew: Elementwise
    converter: Converter
    minus_exp: int
    output: Cube
    channels: int
    real_channels: int
    filler: int  # the raw value that is written to the lanes past `real_channels`

    @property
    def reads(self) -> tuple[Walk, ...]:
        cubes = (cube for cube in (self.source, self.ew.operand) if cube)
        tables = (stage.table.walk for stage in (self.bs, self.bn) if stage.table)
        return (*(walk for cube in cubes for walk in cube.walks), *tables)


def decode_dpu(r: Registers, conv: Conv | None, has_dma: bool) -> Dpu:
    r.require_zero("DPU", "NONALIGN RGP_TYPE TP_EN COMB_USE MC_SURF_OUT MINMAX_CTL TP_ORG_EN")
    r.one_of("DPU.OUTPUT_MODE", _TO_MEMORY)
    if r["DPU.FLYING_MODE"] != (conv is None):
        raise r.unmodelled("DPU.FLYING_MODE", f"in a task {'with' if conv else 'without'} the CNA")
    if has_dma:
        r.require_zero("DPU_RDMA", "UNPOOLING_EN ERDMA_NONALIGN ERDMA_SURF_MODE")
    element = Element(r.one_of("DPU.PROC_PRECISION", *range(Element.TF32.value)))
    shape = r["DPU.HEIGHT"] + 1, r["DPU.WIDTH"] + 1, r["DPU.CHANNEL"] + 1
    source = None if conv else _source(r, shape)
    fed = conv or source
    if fed and fed.element.is_float != element.is_float:
        raise r.unmodelled("DPU.PROC_PRECISION", f"for an input of {fed.element}")
    if conv and conv.y.outputs * conv.x.outputs != shape[0] * shape[1]:
        made = f"the CORE makes {conv.y.outputs} rows of {conv.x.outputs}"
        raise r.unmodelled("DPU.WIDTH", f"and {r.show('DPU.HEIGHT')}, but {made}")
    bs, output = _stage(r, "BS", shape[2], has_dma), _output(r, shape)
    if element.is_float and output.element is not Element.FLOAT16:
        r.one_of("DPU.MINUS_EXP", 0)
    return Dpu(
        element,
        source,
        _window_gain(r, bs) if conv and conv.element is Element.INT8 else 0,
        bs,
        _stage(r, "BN", shape[2], has_dma),
        _elementwise(r, element, shape, conv is not None, has_dma),
        Converter(
            scale=r.signed("DPU.OUT_CVT_SCALE"),
            shift=r["DPU.OUT_CVT_SHIFT"],
            offset=r.signed("DPU.OUT_CVT_OFFSET"),
            offset_first=False,
            ties_away=bool(r["DPU.CVT_ROUND"]),
        ),
        r["DPU.MINUS_EXP"] if element.is_float else 0,
        output,
        channels=shape[2],
        real_channels=min(shape[2], r["DPU.ORIG_CHANNEL"] + 1),
        filler=r["DPU.OFFSET_PEND"],
    )


def _stored_element(r: Registers, name: str) -> Element:
    return Element(r.one_of(name, *range(Element.INT4.value)))


def _dma(r: Registers, fields: tuple[str, str, str], shape: tuple[int, int, int]) -> Source:
    address, line_notch, surface_notch = (f"DPU_RDMA.{name}" for name in fields)
    height, width, _ = shape
    return Source(address, width + r[line_notch], height * width + r.signed(surface_notch))


def _source(r: Registers, shape: tuple[int, int, int]) -> Cube:
    if r["DPU_RDMA.MRDMA_DISABLE"]:
        raise NOT_FETCHED.error(f"{r.show('DPU_RDMA.MRDMA_DISABLE')} in a task fed from memory")
    return Cube.at(_stored_element(r, "DPU.IN_PRECISION"), shape, _dma(r, _MAIN_DMA, shape))


def _output(r: Registers, shape: tuple[int, int, int]) -> Cube:
    element = _stored_element(r, "DPU.OUT_PRECISION")
    row_pitch = shape[1] + r["DPU.NOTCH_ADDR_0"]
    group, pitch, group_pitch = r["DPU.SIZE_E_0"] + 1, r["DPU.DST_SURF_STRIDE"], r["DPU.SURF_ADD"]
    if group_pitch == group * pitch:
        return Cube.at(element, shape, Source("DPU.DST_BASE_ADDR", row_pitch, pitch))
    sources = (Source("DPU.DST_BASE_ADDR", row_pitch, group_pitch, i * pitch) for i in range(group))
    return Cube.at(element, shape, *sources)


def _window_gain(r: Registers, bs: Stage) -> int | None:
    if r["DPU.OD_BYPASS"]:
        return 0
    if not r["DPU.OW_SRC"]:
        return r.signed("DPU.OW_OP")
    _require_column(r, "DPU.OW_SRC", bs.table, "zero_point")
    return None


def _require_column(r: Registers, name: str, table: Table | None, column: str) -> None:
    if table is None or column not in table.columns:
        raise NOT_FETCHED.error(f"{r.show(name)}, but DPU_RDMA reads no such table")


def _table(r: Registers, stage: str, channels: int) -> Table | None:
    use = r.one_of(TABLE_FIELDS[stage], *range(8))
    columns = tuple(column for bit, column in enumerate(TABLE_COLUMNS) if use >> bit & 1)
    if not columns:
        return None
    if len(columns) > 1:
        channels = ceil_div(channels, TABLE_GROUP) * TABLE_GROUP
    size = channels * sum(TABLE_COLUMNS[column] for column in columns)
    return Table(Walk.dense(f"DPU_RDMA.RDMA_{stage}_BASE_ADDR", size), columns)


def _stage(r: Registers, name: str, channels: int, has_dma: bool) -> Stage:
    table, field = _table(r, name, channels) if has_dma else None, f"DPU.{name}_"
    if r[field + "BYPASS"]:
        return Stage(None, None, None, table)

    def operand(column: str) -> tuple[Operand, tuple[int, ...]]:
        step = field + column.upper()
        if not r[step + "_SRC"]:
            return Operand.REGISTER, (r[step + "_OPERAND"],)
        _require_column(r, step + "_SRC", table, column)
        return Operand.CHANNEL, ()

    alu = mul = None
    if not r[field + "ALU_BYPASS"]:
        op = Alu(r.one_of(field + "ALU_ALGO", Alu.ADD.value, Alu.SUB.value))
        alu = AluStep(op, *operand("alu"))
    if not r[field + "MUL_BYPASS"]:
        r.one_of(field + "TRUNCATE_SRC", 0)
        shifts = r[field + "MUL_SHIFT_VALUE"], r[field + "MUL_SHIFT_VALUE_NEG"]
        mul = MulStep(*operand("mul"), bool(r[field + "MUL_PRELU"]), *shifts)
    return Stage(alu, mul, _relu(r, field), table)


def _relu(r: Registers, field: str) -> Relu | None:
    if r[field + "RELU_BYPASS"]:
        return None
    return Relu(r[field + "RELUX_CMP_DAT"] if r[field + "RELUX_EN"] else None)


def _elementwise(
    r: Registers, element: Element, shape: tuple[int, int, int], conv_fed: bool, has_dma: bool
) -> Elementwise:
    if r["DPU.EW_BYPASS"]:
        return Elementwise()
    lut, relu = None if r["DPU.EW_LUT_BYPASS"] else _lut(r), _relu(r, "DPU.EW_")
    if r["DPU.EW_OP_BYPASS"]:
        return Elementwise(lut, relu=relu)
    r.one_of("DPU.EW_BINARY_EN", 0)
    if not r["DPU.EW_OP_SRC"]:
        bits = tuple(r[f"DPU.EW_OPERAND_{lane}"] for lane in range(EW_REGISTERS))
        return Elementwise(lut, _ew_step(r, element, Operand.REGISTER, bits), relu=relu)

    if not has_dma or r["DPU_RDMA.ERDMA_DISABLE"]:
        raise NOT_FETCHED.error(f"{r.show('DPU.EW_OP_SRC')}, but DPU_RDMA's ERDMA is off")
    elements = _FLOAT_OPERANDS if element.is_float else _INTEGER_OPERANDS
    stored = elements[r.one_of("DPU.EDATA_SIZE", *elements)]
    if stored is Element.FLOAT16 and element is not Element.FLOAT16:
        raise r.unmodelled("DPU.EDATA_SIZE", f"in a task of {element}")
    if r.one_of("DPU.EW_DATA_MODE", 0, 1):
        both = conv_fed and r["DPU_RDMA.COMB_USE"] == BOTH_DMAS
        dmas = (_MAIN_DMA, _OPERAND_DMA) if both else (_OPERAND_DMA,)
        source, operand = Operand.TENSOR, Cube.at(stored, shape, *(_dma(r, d, shape) for d in dmas))
    else:
        vector = Source("DPU_RDMA.RDMA_EW_BASE_ADDR", 1, 1)
        source, operand = Operand.CHANNEL, Cube.at(stored, (1, 1, shape[2]), vector)
    converter = None if r["DPU.EW_OP_CVT_BYPASS"] else _operand_converter(r)
    return Elementwise(lut, _ew_step(r, element, source, ()), operand, converter, relu)


def _ew_step(
    r: Registers, element: Element, source: Operand, bits: tuple[int, ...]
) -> AluStep | MulStep:
    if r["DPU.EW_OP_TYPE"]:
        shifts = r["DPU.EW_TRUNCATE"], r["DPU.EW_TRUNCATE_NEG"]
        return MulStep(source, bits, bool(r["DPU.EW_MUL_PRELU"]), *shifts)
    op = Alu(r.one_of("DPU.EW_ALU_ALGO", *range(len(Alu))))
    if op in (Alu.DIV, Alu.FLOOR, Alu.CEIL) and not element.is_float:
        raise r.unmodelled("DPU.EW_ALU_ALGO", f"in a task of {element}")
    return AluStep(op, source, bits)


def _operand_converter(r: Registers) -> Converter:
    return Converter(
        scale=r.signed("DPU.EW_OP_CVT_SCALE"),
        shift=r["DPU.EW_OP_CVT_SHIFT"],
        offset=r.signed("DPU.EW_OP_CVT_OFFSET"),
        offset_first=bool(r["DPU.EW_CVT_TYPE"]),
        ties_away=bool(r["DPU.EW_CVT_ROUND"]),
    )


def _lut(r: Registers) -> Lut:
    r.require_zero("DPU", "LUT_ROAD_SEL LUT_EXPAND_EN LUT_CAL_SEL")
    for name, value in _LUT_CFG.items():
        r.one_of(f"DPU.LUT_{name}", value)
    edges = [r.signed("DPU.LUT_LE_START")]
    for table in ("DPU.LUT_LE_", "DPU.LUT_LO_"):
        step_bits = r.one_of(table + "INDEX_SELECT", *range(_MAX_LUT_STEP_BITS + 1))
        edges.append(edges[-1] + ((LUT_ENTRIES - 1) << step_bits))
        for name, edge in zip(("START", "END"), edges[-2:], strict=True):
            if r.signed(table + name) != edge:
                raise r.unmodelled(table + name, f"but the tables' entries put it at {edge}")
    below, above = (
        r.signed(f"DPU.LUT_{side}_SCALE") / 2 ** r[f"DPU.LUT_{side}_SHIFT"]
        for side in ("LE_SLOPE_UFLOW", "LO_SLOPE_OFLOW")
    )
    return Lut(edges[0], edges[1], edges[2], below, above)
