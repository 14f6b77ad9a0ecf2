"""Predicates on the DPU's stages that several tables of modes share."""

from irc.npu.decode import Alu, Dpu, Element, Stage
from irc.npu.decode.dpu import AluStep, MulStep


def is_on(stage: Stage) -> bool:
    return bool(stage.steps or stage.relu)


def has_stages(dpu: Dpu) -> bool:
    return is_on(dpu.bs) or is_on(dpu.bn)


def keeps(dpu: Dpu, element: Element) -> bool:
    return dpu.element is dpu.output.element is element


def looks_up_bits(dpu: Dpu) -> bool:
    """Whether the LUT works in float16 and its results are written as int16."""
    types = dpu.element, dpu.output.element
    return dpu.ew.lut is not None and types == (Element.FLOAT16, Element.INT16)


def ew_op(dpu: Dpu) -> AluStep | MulStep | None:
    """Return the EW stage's operation, ignoring the maximum with 0 that lookups leave on."""
    step = dpu.ew.step
    idle = isinstance(step, AluStep) and step.op is Alu.MAX and set(step.bits) == {0}
    return None if dpu.ew.lut and idle else step


def ew_is(dpu: Dpu, *ops: Alu) -> bool:
    return isinstance(dpu.ew.step, AluStep) and dpu.ew.step.op in ops


def has_ew_gain(dpu: Dpu) -> bool:
    gain = dpu.ew.converter
    return gain is not None and (gain.scale, gain.shift, gain.offset) != (1, 0, 0)
