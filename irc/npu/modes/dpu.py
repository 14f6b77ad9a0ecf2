"""The modes of the DPU's stages."""

from irc.npu.decode import Alu, Conv, Dpu, Element, Operand, Stage, TaskBody
from irc.npu.decode.commands import LUT_ENTRIES
from irc.npu.decode.dpu import AluStep, MulStep
from irc.npu.modes.mode import COMPOSED, INFERRED, REPORTED, Modes

CONV_FED = Modes[[Conv, Dpu]]()
MEMORY_FED = Modes[[Dpu]]()
ANY = Modes[[Dpu]]()
LUT = Modes[[Dpu, TaskBody]]()

_FLOAT16, _INT8 = Element.FLOAT16, Element.INT8
_REPORTED_LUT = (-16384, 0, 16384)
_RELIABLE_LUT_VALUES = 4096


def _is_on(stage: Stage) -> bool:
    return bool(stage.steps or stage.relu)


def _has_stages(dpu: Dpu) -> bool:
    return _is_on(dpu.bs) or _is_on(dpu.bn)


def _has_bias(dpu: Dpu) -> bool:
    alu = dpu.bs.alu
    return alu is not None and (alu.op, alu.source) == (Alu.ADD, Operand.CHANNEL)


def _keeps(dpu: Dpu, element: Element) -> bool:
    return dpu.element is dpu.output.element is element


def _ew_op(dpu: Dpu) -> AluStep | MulStep | None:
    """EW's operation, unless it is the maximum with 0 that LUT streams leave on."""
    step = dpu.ew.step
    idle = isinstance(step, AluStep) and step.op is Alu.MAX and set(step.bits) == {0}
    return None if dpu.ew.lut and idle else step


def _ew_is(dpu: Dpu, *ops: Alu) -> bool:
    return isinstance(dpu.ew.step, AluStep) and dpu.ew.step.op in ops


def _multipliers(dpu: Dpu) -> list[MulStep]:
    return [step for step in (dpu.bs.mul, dpu.bn.mul, dpu.ew.step) if isinstance(step, MulStep)]


def _scales_by_channel(dpu: Dpu) -> bool:
    mul = dpu.bs.mul
    return _keeps(dpu, _INT8) and mul is not None and mul.source is Operand.CHANNEL


def _plain_operand(conv: Conv, dpu: Dpu) -> bool:
    operand = dpu.ew.operand
    alone = not (_has_stages(dpu) or dpu.ew.relu or conv.filter.depthwise)
    whole = operand is not None and operand.element is _FLOAT16 and not operand.has_surface_gaps
    return alone and whole and _keeps(dpu, _FLOAT16)


@CONV_FED.add(
    REPORTED, "A float16 or int8 convolution adds a bias in BS.", "iree-rocket, npu-notes"
)
def conv_bias(conv: Conv, dpu: Dpu) -> bool:
    return _has_bias(dpu) and (_keeps(dpu, _FLOAT16) or _keeps(dpu, _INT8))


@CONV_FED.add(REPORTED, "A float16 convolution ends with ReLU or ReLUx in BN.", "iree-rocket")
def conv_relu(conv: Conv, dpu: Dpu) -> bool:
    return dpu.bn.relu is not None and _keeps(dpu, _FLOAT16)


@CONV_FED.add(
    COMPOSED,
    "An int8 convolution has ReLU or ReLUx in BN.",
    "iree-rocket and librocketnpu emit it; the stage ran in float16",
)
def conv_relu_int8(conv: Conv, dpu: Dpu) -> bool:
    return dpu.bn.relu is not None and _keeps(dpu, _INT8)


@CONV_FED.add(
    COMPOSED,
    "A convolution with int32 or float32 output has a bias or an activation.",
    "the stages ran with int8 and float16 output",
)
def conv_wide_epilogue(conv: Conv, dpu: Dpu) -> bool:
    active = _has_stages(dpu) or dpu.ew.relu or dpu.ew.step or dpu.ew.lut
    return bool(active) and not (_keeps(dpu, _FLOAT16) or _keeps(dpu, _INT8))


@CONV_FED.add(REPORTED, "int8 sums are scaled by channel from a table in BS.", "npu-notes")
def conv_channel_scales(conv: Conv, dpu: Dpu) -> bool:
    return _scales_by_channel(dpu)


@CONV_FED.add(REPORTED, "int8 weights have a zero point.", "Mesa, npu-notes")
def weight_zero_point(conv: Conv, dpu: Dpu) -> bool:
    return dpu.window_gain != 0


@CONV_FED.add(
    COMPOSED,
    "A convolution has other arithmetic in its stages, such as a leaky ReLU.",
    "the stages ran fed from memory",
)
def conv_arithmetic(conv: Conv, dpu: Dpu) -> bool:
    in_bs = (dpu.bs.alu and not _has_bias(dpu)) or (dpu.bs.mul and not _scales_by_channel(dpu))
    in_bn = dpu.bn.steps and not dpu.ew.lut
    in_ew = not dpu.ew.operand and (_ew_op(dpu) or dpu.ew.relu)
    return bool(in_bs or dpu.bs.relu or in_bn or in_ew)


@CONV_FED.add(INFERRED, "BN reads a table behind a convolution.", "TRM")
def conv_bn_table(conv: Conv, dpu: Dpu) -> bool:
    return dpu.bn.table is not None


@CONV_FED.add(
    REPORTED,
    "A plain float16 convolution takes a whole tensor in EW.",
    "npu-notes; only a 1 x 1 kernel, one pixel wide, up to 512 rows and 384 channels",
)
def conv_operand(conv: Conv, dpu: Dpu) -> bool:
    return _plain_operand(conv, dpu)


@CONV_FED.add(
    COMPOSED,
    "That operand with a bias or an activation, as a tile, or behind a depthwise convolution.",
    "each ran alone",
)
def conv_operand_combined(conv: Conv, dpu: Dpu) -> bool:
    operand = dpu.ew.operand
    return operand is not None and operand.element is _FLOAT16 and not _plain_operand(conv, dpu)


@CONV_FED.add(
    COMPOSED,
    "An int8 convolution takes an int8 tensor in EW.",
    "Mesa ships it; the fetch ran in float16, and the arithmetic fed from memory",
)
def conv_operand_int8(conv: Conv, dpu: Dpu) -> bool:
    return dpu.ew.operand is not None and dpu.ew.operand.element is _INT8


@CONV_FED.add(INFERRED, "A convolution takes a tensor of another type in EW.", "TRM")
def conv_operand_other(conv: Conv, dpu: Dpu) -> bool:
    return dpu.ew.operand is not None and dpu.ew.operand.element not in (_FLOAT16, _INT8)


def _stays(dpu: Dpu, element: Element) -> bool:
    return _keeps(dpu, element) and dpu.source is not None and dpu.source.element is element


@MEMORY_FED.add(REPORTED, "The DPU alone, in float16.", "npu-notes, allbilly")
def memory_float16(dpu: Dpu) -> bool:
    return _stays(dpu, _FLOAT16)


@MEMORY_FED.add(REPORTED, "The DPU alone, in int8.", "npu-notes, allbilly")
def memory_int8(dpu: Dpu) -> bool:
    return _stays(dpu, _INT8)


@MEMORY_FED.add(REPORTED, "The DPU alone, in int32.", "npu-notes")
def memory_int32(dpu: Dpu) -> bool:
    return _stays(dpu, Element.INT32)


@MEMORY_FED.add(INFERRED, "The DPU alone, in float32.", "the int32 stream with other type codes")
def memory_float32(dpu: Dpu) -> bool:
    return _stays(dpu, Element.FLOAT32)


@MEMORY_FED.add(INFERRED, "The DPU alone, in another type or from one type to another.", "TRM")
def memory_other_types(dpu: Dpu) -> bool:
    operand = dpu.ew.operand
    known = any(_stays(dpu, kept) for kept in (_FLOAT16, _INT8, Element.INT32, Element.FLOAT32))
    return not known or (operand is not None and operand.element is not dpu.element)


@MEMORY_FED.add(REPORTED, "BS and BN on floats, with registers or tables.", "allbilly")
def memory_stages(dpu: Dpu) -> bool:
    return dpu.element.is_float and _has_stages(dpu)


@MEMORY_FED.add(
    COMPOSED,
    "BS, a ReLU or the output's gain on integers fed from memory.",
    "unknown on a board: they ran only behind a convolution, or in float16, and the gains are "
    "deduced; iree-rocket emits them",
)
def memory_integer_stages(dpu: Dpu) -> bool:
    out = dpu.converter
    rescales = (out.scale, out.shift, out.offset) != (1, 0, 0)
    return not dpu.element.is_float and (_has_stages(dpu) or rescales or dpu.ew.relu is not None)


@MEMORY_FED.add(
    REPORTED,
    "EW alone on a tensor, or on floats a ReLU after an add, a vector's add, or a scalar's add or "
    "multiply.",
    "npu-notes, allbilly, iree-rocket",
)
def memory_elementwise(dpu: Dpu) -> bool:
    return _reported_elementwise(dpu)


@MEMORY_FED.add(
    COMPOSED, "EW with any other operand and operation, or with BS or BN.", "each ran alone"
)
def memory_elementwise_combined(dpu: Dpu) -> bool:
    return bool(_ew_op(dpu) or dpu.ew.relu) and not _reported_elementwise(dpu)


def _reported_elementwise(dpu: Dpu) -> bool:
    step, adds_floats = _ew_op(dpu), _ew_is(dpu, Alu.ADD) and dpu.element.is_float
    if step is None or _has_stages(dpu):
        return False
    if step.source is Operand.TENSOR:
        return adds_floats or not dpu.ew.relu
    scales_floats = isinstance(step, MulStep) and bool(step.bits) and dpu.element.is_float
    return (adds_floats or scales_floats) and not dpu.ew.relu


@MEMORY_FED.add(
    COMPOSED,
    "The DPU alone reads surfaces out of a larger cube.",
    "the notches ran behind a convolution",
)
def memory_surface_notch(dpu: Dpu) -> bool:
    return any(cube and cube.has_surface_gaps for cube in (dpu.source, dpu.ew.operand))


@MEMORY_FED.add(
    COMPOSED, "The DPU alone writes into a larger cube.", "the pitches ran behind a convolution"
)
def memory_strided_output(dpu: Dpu) -> bool:
    return dpu.output.has_row_gaps or dpu.output.has_surface_gaps


@ANY.add(INFERRED, "MRDMA or ERDMA skips atoms after each row.", "TRM")
def line_notch(dpu: Dpu) -> bool:
    return any(cube and cube.has_row_gaps for cube in (dpu.source, dpu.ew.operand))


@ANY.add(COMPOSED, "PReLU with a table of slopes.", "the mode and the table each ran alone")
def prelu_table(dpu: Dpu) -> bool:
    return any(mul.prelu and mul.source is Operand.CHANNEL for mul in _multipliers(dpu))


@ANY.add(INFERRED, "PReLU on integers.", "NVDLA's rule; open-rknpu runs it on the RV1103")
def prelu_integer(dpu: Dpu) -> bool:
    return not dpu.element.is_float and any(mul.prelu for mul in _multipliers(dpu))


@ANY.add(INFERRED, "BN adds to or multiplies integers, or EW shifts their product.", "TRM")
def integer_late_arithmetic(dpu: Dpu) -> bool:
    step = dpu.ew.step
    shifts = isinstance(step, MulStep) and (step.shift or step.negative_shift)
    return not dpu.element.is_float and bool(dpu.bn.steps or shifts)


@ANY.add(
    COMPOSED,
    "The EW converter rescales an integer operand.",
    "Mesa ships it; the converter ran at gain 1",
)
def ew_gain(dpu: Dpu) -> bool:
    gain = dpu.ew.converter
    return gain is not None and (gain.scale, gain.shift, gain.offset) != (1, 0, 0)


@ANY.add(INFERRED, "ReLUx in EW.", "TRM; it ran in BS and BN")
def ew_relux(dpu: Dpu) -> bool:
    return dpu.ew.relu is not None and dpu.ew.relu.limit is not None


@ANY.add(INFERRED, "Division, abs, negation, floor, ceiling or PReLU in EW.", "TRM")
def ew_other_operation(dpu: Dpu) -> bool:
    prelu = isinstance(dpu.ew.step, MulStep) and dpu.ew.step.prelu
    return prelu or _ew_is(dpu, Alu.DIV, Alu.ABS, Alu.NEG, Alu.FLOOR, Alu.CEIL)


@ANY.add(
    INFERRED,
    "A multiplier in a task of bfloat16, tf32 or float32.",
    "its operand is taken to be float16 there too",
)
def wide_float_multiply(dpu: Dpu) -> bool:
    return dpu.element.is_float and dpu.element is not _FLOAT16 and bool(_multipliers(dpu))


@ANY.add(
    INFERRED,
    "A table other than addends, float16 factors, or requantization's three columns behind a "
    "convolution.",
    "TRM",
)
def table_other_layout(dpu: Dpu) -> bool:
    known: list[tuple[str, ...]] = [("alu",)]
    if dpu.element.is_float:
        known.append(("mul",))
    elif not dpu.source:  # only a convolution takes the zero points, and an unused fetch can hang
        known.append(("alu", "zero_point", "mul"))
    return any(stage.table and stage.table.columns not in known for stage in (dpu.bs, dpu.bn))


@ANY.add(INFERRED, "A float output's offset or exponent shift, with no LUT.", "TRM")
def float_output_offset(dpu: Dpu) -> bool:
    return dpu.element.is_float and bool(dpu.converter.offset or dpu.minus_exp) and not dpu.ew.lut


@LUT.add(REPORTED, "The LUT in float16, alone or behind a convolution.", "npu-notes, allbilly")
def lut(dpu: Dpu, body: TaskBody) -> bool:
    return _keeps(dpu, _FLOAT16)


@LUT.add(
    REPORTED,
    f"The LUT on fewer than {_RELIABLE_LUT_VALUES} values.",
    "npu-notes and allbilly ran it, but a first job of 128 values sometimes timed out",
)
def lut_small(dpu: Dpu, body: TaskBody) -> bool:
    return dpu.output.height * dpu.output.width * dpu.channels < _RELIABLE_LUT_VALUES


@LUT.add(COMPOSED, "The LUT after a bias or other work in BS, or before a ReLU.", "each ran alone")
def lut_combined(dpu: Dpu, body: TaskBody) -> bool:
    return _is_on(dpu.bs) or bool(dpu.bn.relu or dpu.ew.relu)


@LUT.add(INFERRED, "An EW operation on the LUT's result.", "the order is deduced from LUT streams")
def lut_then_operation(dpu: Dpu, body: TaskBody) -> bool:
    return _ew_op(dpu) is not None


@LUT.add(INFERRED, "The LUT in another type, or over another range.", "TRM")
def lut_other(dpu: Dpu, body: TaskBody) -> bool:
    table = dpu.ew.lut
    usual = table is not None and (table.start, table.middle, table.end) == _REPORTED_LUT
    return not (usual and _keeps(dpu, _FLOAT16))


@LUT.add(INFERRED, "The LUT holds tables from an earlier task.", "the vendor's streams do so")
def lut_kept(dpu: Dpu, body: TaskBody) -> bool:
    return len(body.commands.lut_slots) < 2 * LUT_ENTRIES
