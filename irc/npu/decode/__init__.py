"""Decodes a task's command words into register values and a description of each unit's work.

The decoder is independent of irc's encoder, so it also reads command streams from other tools.
"""

from irc.npu.decode.commands import Commands, Registers
from irc.npu.decode.conv import Conv
from irc.npu.decode.data import ATOM, Converter, Cube, Element, KernelAxis, Walk
from irc.npu.decode.dpu import Alu, Dpu, Elementwise, Lut, Operand, Stage, Table
from irc.npu.decode.pool import Pooling, Ppu
from irc.npu.decode.task import DecodedTask, TaskBody, decode

__all__ = [
    "ATOM",
    "Alu",
    "Commands",
    "Conv",
    "Converter",
    "Cube",
    "DecodedTask",
    "Dpu",
    "Element",
    "Elementwise",
    "KernelAxis",
    "Lut",
    "Operand",
    "Pooling",
    "Ppu",
    "Registers",
    "Stage",
    "Table",
    "TaskBody",
    "Walk",
    "decode",
]
