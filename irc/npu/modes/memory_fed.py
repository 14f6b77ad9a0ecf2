"""The modes of the DPU when it is fed from memory."""

from irc.npu.decode import Alu, Dpu, Element, Operand
from irc.npu.decode.dpu import MulStep
from irc.npu.modes.mode import COMPOSED, INFERRED, REPORTED, Modes
from irc.npu.modes.stages import ew_is, ew_op, has_stages, is_on, keeps, looks_up_bits

MEMORY_FED = Modes[[Dpu]]()

_FLOAT16, _INT8 = Element.FLOAT16, Element.INT8


def _stays(dpu: Dpu, element: Element) -> bool:
    return keeps(dpu, element) and dpu.source is not None and dpu.source.element is element


@MEMORY_FED.add(
    REPORTED, "The DPU reads float16 from memory, and writes float16.", "npu-notes, allbilly"
)
def memory_float16(dpu: Dpu) -> bool:
    return _stays(dpu, _FLOAT16)


@MEMORY_FED.add(REPORTED, "The DPU reads int8 from memory, and writes int8.", "npu-notes, allbilly")
def memory_int8(dpu: Dpu) -> bool:
    return _stays(dpu, _INT8)


@MEMORY_FED.add(REPORTED, "The DPU reads int32 from memory, and writes int32.", "npu-notes")
def memory_int32(dpu: Dpu) -> bool:
    return _stays(dpu, Element.INT32)


@MEMORY_FED.add(
    COMPOSED,
    "The DPU reads float32 from memory, and writes float32.",
    "the int32 stream with other type codes; only matmul-open ran it",
)
def memory_float32(dpu: Dpu) -> bool:
    return _stays(dpu, Element.FLOAT32)


def _converts_as_reported(dpu: Dpu) -> bool:
    types = dpu.source and dpu.source.element, dpu.output.element
    widens_lookup = dpu.ew.lut is not None and types == (_INT8, Element.INT16)
    return widens_lookup or types in ((_FLOAT16, Element.FLOAT32), (Element.INT16, _FLOAT16))


@MEMORY_FED.add(
    REPORTED,
    "The DPU converts data in memory from float16 to float32, from int16 to float16, or from int8 "
    "through the LUT to int16.",
    "iree-rocket",
)
def memory_other_types(dpu: Dpu) -> bool:
    return _converts_as_reported(dpu)


@MEMORY_FED.add(
    INFERRED,
    "The DPU reads from memory, in a combination of types that no other mode names.",
    "TRM; matmul-open ran int32 to float32",
)
def memory_untried_types(dpu: Dpu) -> bool:
    operand = dpu.ew.operand
    known = any(_stays(dpu, kept) for kept in (_FLOAT16, _INT8, Element.INT32, Element.FLOAT32))
    mixed = operand is not None and operand.element is not dpu.element
    return mixed or not (known or _converts_as_reported(dpu) or looks_up_bits(dpu))


@MEMORY_FED.add(REPORTED, "BS or BN works on floats that are read from memory.", "allbilly")
def memory_stages(dpu: Dpu) -> bool:
    return dpu.element.is_float and has_stages(dpu)


@MEMORY_FED.add(
    REPORTED,
    "A task that is fed from memory reads a table for BS or BN.",
    "allbilly, iree-rocket; to 1792 channels, and one that an earlier task of the job wrote",
)
def memory_table(dpu: Dpu) -> bool:
    return bool(dpu.bs.table or dpu.bn.table)


def _has_integer_stages(dpu: Dpu) -> bool:
    out = dpu.converter
    rescales = (out.scale, out.shift, out.offset) != (1, 0, 0)
    return not dpu.element.is_float and (has_stages(dpu) or rescales or dpu.ew.relu is not None)


@MEMORY_FED.add(
    REPORTED,
    "BS, a ReLU or the output converter works on integers that are read from memory.",
    "iree-rocket; an int8 add with zero points, to 56 x 56 x 256 and 7 x 7 x 2048, with scales in "
    "ratios from 0.08 to 12",
)
def memory_integer_stages(dpu: Dpu) -> bool:
    return _has_integer_stages(dpu)


@MEMORY_FED.add(
    COMPOSED,
    "BS, a ReLU or the output converter works on int32 that is read from memory.",
    "they ran on int8, and int32 ran without them",
)
def memory_int32_stages(dpu: Dpu) -> bool:
    return _has_integer_stages(dpu) and dpu.element is Element.INT32


@MEMORY_FED.add(
    REPORTED,
    "A task that is fed from memory uses EW plainly: with a tensor alone; on floats, to add a "
    "tensor before a ReLU, to add a vector, or to add or multiply by a number; in int8, to add a "
    "tensor between BS and a ReLU.",
    "npu-notes, allbilly, iree-rocket",
)
def memory_elementwise(dpu: Dpu) -> bool:
    return _reported_elementwise(dpu)


@MEMORY_FED.add(
    COMPOSED,
    "A task that is fed from memory uses EW together with BS or BN, or with an operand and an "
    "operation that no source reports together.",
    "each ran alone; matmul-open multiplied float32 by a vector",
)
def memory_elementwise_combined(dpu: Dpu) -> bool:
    return _combined_elementwise(dpu)


@MEMORY_FED.add(
    COMPOSED,
    "An int8 task that is fed from memory combines EW with other stages in an unreported way, as "
    "for a product or a leaky ReLU.",
    "each ran alone",
)
def memory_int8_combined(dpu: Dpu) -> bool:
    return _combined_elementwise(dpu) and dpu.element is _INT8


@MEMORY_FED.add(
    COMPOSED,
    "EW takes an int8 value for each channel, as in squeeze-and-excitation.",
    "such a vector ran in float16, and a tensor in int8",
)
def memory_int8_vector(dpu: Dpu) -> bool:
    step = ew_op(dpu)
    return step is not None and step.source is Operand.CHANNEL and dpu.element is _INT8


def _combined_elementwise(dpu: Dpu) -> bool:
    return bool(ew_op(dpu) or dpu.ew.relu) and not _reported_elementwise(dpu)


def _reported_elementwise(dpu: Dpu) -> bool:
    step, adds = ew_op(dpu), ew_is(dpu, Alu.ADD)
    if step is None:
        return False
    if step.source is Operand.TENSOR and adds and dpu.element is _INT8:
        return not (is_on(dpu.bn) or dpu.bs.relu)
    if has_stages(dpu):
        return False
    if step.source is Operand.TENSOR:
        return (adds and dpu.element.is_float) or not dpu.ew.relu
    scales = isinstance(step, MulStep) and bool(step.bits)
    return (adds or scales) and dpu.element.is_float and not dpu.ew.relu


@MEMORY_FED.add(
    REPORTED,
    "A task that is fed from memory reads its input's surfaces out of a larger cube.",
    "iree-rocket, on one pixel of 32 channels; matmul-open, on one row",
)
def memory_surface_notch(dpu: Dpu) -> bool:
    return dpu.source is not None and dpu.source.has_surface_gaps


@MEMORY_FED.add(
    COMPOSED,
    "A task that is fed from memory reads its EW operand's surfaces out of a larger cube.",
    "that notch ran behind a convolution",
)
def memory_operand_notch(dpu: Dpu) -> bool:
    return dpu.ew.operand is not None and dpu.ew.operand.has_surface_gaps


@MEMORY_FED.add(
    COMPOSED,
    "A task that is fed from memory writes into a larger cube.",
    "the pitches ran behind a convolution; only matmul-open ran them fed from memory",
)
def memory_strided_output(dpu: Dpu) -> bool:
    return dpu.output.has_row_gaps or dpu.output.has_surface_gaps
