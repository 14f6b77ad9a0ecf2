"""Collects a task's register values, and emits them as words with holes for the addresses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from irc.npu.registers import (
    BY_NAME,
    ENABLE_OFFSET,
    ENABLE_TARGET,
    NOP_TARGET,
    SYNC_TARGET,
    VALUE_SHIFT,
    Block,
    Register,
    command,
)
from irc.npu.tasks import Port

_ADDRESS_BITS = 32
_PING_PONG = {"POINTER_PP_EN": 1, "EXECUTER_PP_EN": 1, "POINTER_PP_MODE": 1}
# irc never writes these registers. The kernel driver owns them, and writing some of them hangs the
# core.
_DRIVER_OWNED = ("S_STATUS", "S_POINTER", "OPERATION_ENABLE", "CLK_GATE", "MAC_GATING")
_BODY = [register for register in BY_NAME.values() if not register.name.endswith(_DRIVER_OWNED)]
_POINTERS = [
    register
    for register in BY_NAME.values()
    if register.name.endswith("S_POINTER") and register.block not in (Block.CNA, Block.CORE)
]
_LUT_ADDRESS, _LUT_DATA = BY_NAME["DPU.LUT_ACCESS_CFG"], BY_NAME["DPU.LUT_ACCESS_DATA"]


class Hole(NamedTuple):
    word: int
    port: Port
    addend: int


@dataclass(frozen=True)
class EncodedTask:
    words: NDArray[np.uint64]  # the commands, encoded as if every operand's address were 0
    holes: tuple[Hole, ...]

    def filled(self, offsets: Mapping[Port, int]) -> NDArray[np.uint64]:
        words = self.words.copy()
        for word, port, addend in self.holes:
            if (offsets[port] + addend) >> _ADDRESS_BITS:
                raise OverflowError(f"the {port.value}'s address does not fit its register")
            words[word] += offsets[port] << VALUE_SHIFT
        return words


def twos_complement(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise OverflowError(f"{value} does not fit {bits} signed bits")
    return value % (1 << bits)


def float_bits(value: float, bits: int) -> int:
    return int(np.array(value, f"f{bits // 8}").view(f"u{bits // 8}"))


class Settings:
    """The register values of one task. A register that is never set is written as 0."""

    def __init__(self, *blocks: Block) -> None:
        self._blocks = blocks
        self._values: dict[Register, int] = {}
        self._ports: dict[Register, Port] = {}
        self._lookup_words: list[int] = []

    def set(self, register: str, **fields: int) -> None:
        """Set fields of the register named `BLOCK.NAME`, keeping the fields that are
        already set.
        """
        key = BY_NAME[register]
        self._values[key] = self._values.get(key, 0) | key.pack(**fields)

    def set_value(self, register: str, value: int) -> None:
        """Set the value of a register that has a single field."""
        (field,) = BY_NAME[register].fields
        self.set(register, **{field: value})

    def point(self, register: str, port: Port, addend: int = 0) -> None:
        self._ports[BY_NAME[register]] = port
        self._values[BY_NAME[register]] = addend

    def load_lookup(self, table: int, entries: Sequence[int]) -> None:
        self._lookup_words += [
            _LUT_ADDRESS.word(_LUT_ADDRESS.pack(LUT_ACCESS_TYPE=1, LUT_TABLE_ID=table)),
            *(_LUT_DATA.word(twos_complement(entry, 16)) for entry in entries),
        ]

    def template(self) -> EncodedTask:
        words = [r.word(r.pack(**_PING_PONG)) for r in _POINTERS if r.block in self._blocks]
        holes = []
        # The LUT is loaded where known working streams load it: before all other registers, or in
        # register order if the task is a convolution.
        loads_first = Block.CNA not in self._blocks
        words += self._lookup_words if loads_first else []
        for register in _BODY:
            if self._lookup_words and register in (_LUT_ADDRESS, _LUT_DATA):
                words += self._lookup_words if register is _LUT_ADDRESS and not loads_first else []
            elif register.block in self._blocks:
                value = self._values.get(register, 0)
                if register in self._ports:
                    holes.append(Hole(len(words), self._ports[register], value))
                words.append(register.word(value))
        nothing = command(NOP_TARGET, 0, 0)
        # The chip fetches words in pairs, so the count must be even.
        words += [nothing] * (len(words) % 2)
        words += [
            nothing,
            BY_NAME["PC.REGISTER_AMOUNTS"].word(0),
            command(SYNC_TARGET, 0, 0),
            command(ENABLE_TARGET, ENABLE_OFFSET, sum(block.enable for block in self._blocks)),
        ]
        return EncodedTask(np.array(words, np.uint64), tuple(holes))
