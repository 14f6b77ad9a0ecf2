"""The register table, and the 64-bit command words that write to it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from importlib import resources

NOP_TARGET, SYNC_TARGET, ENABLE_TARGET = 0x0000, 0x0041, 0x0081
ENABLE_OFFSET = 0x0008
TRAILER_WORDS = 4
ADDRESS_SPACE = 1 << 32  # the number of bytes that an address register can reach
VALUE_SHIFT, TARGET_SHIFT = 16, 48


class Block(Enum):
    """A hardware unit, given by the target id in its commands and its bit in the enable mask."""

    PC = (0x0101, 0)
    CNA = (0x0201, 1 << 0)
    CORE = (0x0801, 1 << 2)
    DPU = (0x1001, 1 << 3)
    DPU_RDMA = (0x2001, 1 << 4)
    PPU = (0x4001, 1 << 5)
    PPU_RDMA = (0x8001, 1 << 6)
    GLOBAL = (ENABLE_TARGET, 0)

    def __init__(self, target: int, enable: int) -> None:
        self.target = target
        self.enable = enable


@dataclass(frozen=True)
class Field:
    name: str
    lsb: int
    width: int

    @property
    def limit(self) -> int:
        """The largest value that fits the field."""
        return (1 << self.width) - 1

    def read(self, value: int) -> int:
        return (value >> self.lsb) & self.limit


@dataclass(frozen=True, eq=False)
class Register:
    block: Block
    name: str
    offset: int
    fields: dict[str, Field]

    def __str__(self) -> str:
        return f"{self.block.name}.{self.name}"

    def pack(self, **values: int) -> int:
        """Return the register's value with these fields set, or raise if a value does not fit."""
        packed = 0
        for name, value in values.items():
            field = self.fields[name]
            if not 0 <= value <= field.limit:
                raise OverflowError(f"{value} does not fit {self}.{name} ({field.width} bits)")
            packed |= int(value) << field.lsb
        return packed

    def word(self, value: int) -> int:
        """Return the 64-bit command that writes `value` to this register."""
        return command(self.block.target, self.offset, value)


def command(target: int, offset: int, value: int) -> int:
    return target << TARGET_SHIFT | value << VALUE_SHIFT | offset


def split_command(word: int) -> tuple[int, int, int]:
    """Split a command word into its target, register offset and value."""
    return word >> TARGET_SHIFT, word & 0xFFFF, (word >> VALUE_SHIFT) & 0xFFFFFFFF


def _read_table() -> list[Register]:
    registers, block = [], Block.PC
    for line in resources.files("irc.npu").joinpath("registers.txt").read_text().splitlines():
        if line.startswith("["):
            block = Block[line.strip("[]")]
        elif line and not line.startswith("#"):
            offset, name, *entries = line.split()
            parts = (entry.split(":") for entry in entries)
            fields = {field: Field(field, int(lsb), int(width)) for field, lsb, width in parts}
            registers.append(Register(block, name, int(offset, 16), fields))
    return registers


BY_OFFSET = {register.offset: register for register in _read_table()}
# The keys look like "CNA.CONV_CON1".
BY_NAME = {str(register): register for register in BY_OFFSET.values()}
