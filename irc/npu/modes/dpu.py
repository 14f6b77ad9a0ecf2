"""The modes of the DPU's stages, whatever feeds them, and of its LUT."""

from irc.npu.decode import Alu, Dpu, Element, Operand, TaskBody
from irc.npu.decode.commands import LUT_ENTRIES
from irc.npu.decode.dpu import MulStep
from irc.npu.modes.mode import COMPOSED, INFERRED, REPORTED, Modes
from irc.npu.modes.stages import ew_is, ew_op, has_ew_gain, is_on, keeps, looks_up_bits

ANY = Modes[[Dpu]]()
LUT = Modes[[Dpu, TaskBody]]()

_FLOAT16, _INT8 = Element.FLOAT16, Element.INT8
_LUT_SPAN = 16384  # the inputs that each of the two tables covers, at the usual index step of 32
_RELIABLE_LUT_VALUES = 4096
_FLOAT_ZEROS = (0, 1 << 31)  # the bits of 0.0 and -0.0


def _multipliers(dpu: Dpu) -> list[MulStep]:
    return [step for step in (dpu.bs.mul, dpu.bn.mul, dpu.ew.step) if isinstance(step, MulStep)]


@ANY.add(INFERRED, "The DPU reads a cube whose rows have gaps between them.", "TRM")
def line_notch(dpu: Dpu) -> bool:
    return any(cube and cube.has_row_gaps for cube in (dpu.source, dpu.ew.operand))


@ANY.add(
    COMPOSED,
    "The DPU applies a PReLU with a slope for each channel.",
    "the mode and the table each ran alone",
)
def prelu_table(dpu: Dpu) -> bool:
    return any(mul.prelu and mul.source is Operand.CHANNEL for mul in _multipliers(dpu))


@ANY.add(
    INFERRED,
    "The DPU applies a PReLU to integers.",
    "NVDLA's rule; open-rknpu runs it on the RV1103",
)
def prelu_integer(dpu: Dpu) -> bool:
    return not dpu.element.is_float and any(mul.prelu for mul in _multipliers(dpu))


@ANY.add(
    INFERRED,
    "On integers, EW shifts a product, or BN adds or multiplies, except to add a table before the "
    "LUT.",
    "TRM",
)
def integer_late_arithmetic(dpu: Dpu) -> bool:
    step = dpu.ew.step
    shifts = isinstance(step, MulStep) and (step.shift or step.negative_shift)
    # iree-rocket's softmax subtracts each row's maximum in this way.
    offsets_lookup = dpu.source and dpu.ew.lut and dpu.bn.table and not dpu.bn.mul
    return not dpu.element.is_float and bool(shifts or (dpu.bn.steps and not offsets_lookup))


@ANY.add(REPORTED, "The EW converter rescales an integer operand.", "iree-rocket; fed from memory")
def ew_gain(dpu: Dpu) -> bool:
    return has_ew_gain(dpu)


@ANY.add(
    INFERRED, "EW clamps its result from 0 to an upper limit (ReLUx).", "TRM; it ran in BS and BN"
)
def ew_relux(dpu: Dpu) -> bool:
    return dpu.ew.relu is not None and dpu.ew.relu.limit is not None


@ANY.add(
    INFERRED,
    "EW divides, or applies abs, negation, floor, ceiling or PReLU.",
    "TRM; matmul-open ran division",
)
def ew_other_operation(dpu: Dpu) -> bool:
    prelu = isinstance(dpu.ew.step, MulStep) and dpu.ew.step.prelu
    return prelu or ew_is(dpu, Alu.DIV, Alu.ABS, Alu.NEG, Alu.FLOOR, Alu.CEIL)


@ANY.add(
    COMPOSED,
    "The DPU multiplies in a task of bfloat16, tf32 or float32.",
    "only matmul-open, in float32; the factor is float16 there too",
)
def wide_float_multiply(dpu: Dpu) -> bool:
    return dpu.element.is_float and dpu.element is not _FLOAT16 and bool(_multipliers(dpu))


@ANY.add(
    INFERRED,
    "BS or BN reads a table that holds something other than addends, float16 factors, or a "
    "convolution's three columns for requantization.",
    "TRM",
)
def table_other_layout(dpu: Dpu) -> bool:
    known: list[tuple[str, ...]] = [("alu",)]
    if dpu.element.is_float:
        known.append(("mul",))
    elif not dpu.source:  # Only a convolution uses zero points, and an unused fetch can hang.
        known.append(("alu", "zero_point", "mul"))
    return any(stage.table and stage.table.columns not in known for stage in (dpu.bs, dpu.bn))


@ANY.add(
    INFERRED,
    "The output converter offsets a float or lowers its exponent, in a task with no LUT.",
    "TRM",
)
def float_output_offset(dpu: Dpu) -> bool:
    return dpu.element.is_float and bool(dpu.converter.offset or dpu.minus_exp) and not dpu.ew.lut


@LUT.add(
    REPORTED,
    "The LUT works in float16, fed from memory or by a convolution.",
    "npu-notes, allbilly; one flat task of 32768 values hung once for matmul-open",
)
def lut(dpu: Dpu, body: TaskBody) -> bool:
    return keeps(dpu, _FLOAT16)


@LUT.add(
    REPORTED,
    "The LUT works on fewer than 4096 values.",
    "npu-notes and allbilly ran it, but a first job of 128 values sometimes timed out",
)
def lut_small(dpu: Dpu, body: TaskBody) -> bool:
    return dpu.output.height * dpu.output.width * dpu.channels < _RELIABLE_LUT_VALUES


@LUT.add(
    COMPOSED,
    "The LUT follows a bias or other work in BS, or a ReLU in BN.",
    "each ran alone; only matmul-open ran a bias before the LUT",
)
def lut_combined(dpu: Dpu, body: TaskBody) -> bool:
    return is_on(dpu.bs) or bool(dpu.bn.relu)


@LUT.add(
    INFERRED,
    "EW applies an operation or a ReLU to the LUT's result.",
    "the order is deduced from LUT streams; in int8 the ReLU does nothing",
)
def lut_then_operation(dpu: Dpu, body: TaskBody) -> bool:
    return bool(ew_op(dpu) or dpu.ew.relu)


@LUT.add(
    COMPOSED,
    "The LUT works in float16, and gives int16.",
    "allbilly wrote int16 from float16 without the LUT, and iree-rocket from the LUT in int8; only "
    "matmul-open ran the two together, behind a convolution",
)
def lut_float16_to_int16(dpu: Dpu, body: TaskBody) -> bool:
    return looks_up_bits(dpu)


def _looks_up_int8(dpu: Dpu) -> bool:
    from_memory = dpu.source is not None and dpu.element is _INT8
    return from_memory and dpu.output.element in (_INT8, Element.INT16)


@LUT.add(REPORTED, "The LUT takes int8 from memory, and gives int8 or int16.", "iree-rocket")
def lut_other(dpu: Dpu, body: TaskBody) -> bool:
    return _looks_up_int8(dpu)


def _follows_int8_convolution(dpu: Dpu) -> bool:
    return dpu.source is None and keeps(dpu, _INT8)


@LUT.add(
    REPORTED,
    "The LUT follows an int8 convolution, and gives int8.",
    "ork-driver; the vendor's SiLU, replayed bit for bit",
)
def conv_lut_int8(dpu: Dpu, body: TaskBody) -> bool:
    return _follows_int8_convolution(dpu)


@LUT.add(
    INFERRED,
    "The LUT works in a type that no other mode names, or with an index step other than 32, "
    "unless it takes int8 from memory.",
    "TRM; matmul-open ran float32, and a step of 64",
)
def lut_untried(dpu: Dpu, body: TaskBody) -> bool:
    table = dpu.ew.lut
    usual = (
        table is not None and table.end - table.middle == table.middle - table.start == _LUT_SPAN
    )
    known = keeps(dpu, _FLOAT16) or _follows_int8_convolution(dpu) or looks_up_bits(dpu)
    return not (_looks_up_int8(dpu) or (usual and known))


@LUT.add(
    COMPOSED,
    "The LUT uses tables that an earlier task of the job loaded.",
    "the vendor's streams do so; only matmul-open ran it, within a chain",
)
def lut_kept(dpu: Dpu, body: TaskBody) -> bool:
    return len(body.commands.lut_slots) < 2 * LUT_ENTRIES


@LUT.add(
    COMPOSED,
    "The LUT's two tables meet at an index other than 0.",
    "npu-notes measured entries from a table's start; only matmul-open moved it, for exp",
)
def lut_moved(dpu: Dpu, body: TaskBody) -> bool:
    return dpu.ew.lut is not None and dpu.ew.lut.middle != 0


@LUT.add(
    INFERRED,
    "BN adds something other than 0 to a float before the LUT.",
    "disputed: npu-notes saw the index move, and matmul-open did not",
)
def lut_addend(dpu: Dpu, body: TaskBody) -> bool:
    alu = dpu.bn.alu
    adds = alu is not None and (not alu.bits or alu.bits[0] not in _FLOAT_ZEROS)
    return adds and dpu.element.is_float
