"""Parses a task's command words into register writes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from irc.diagnostics import Diagnostic, IrcError
from irc.npu.decode.refusals import MALFORMED, NOT_WRITTEN, UNMODELLED
from irc.npu.registers import (
    BY_NAME,
    BY_OFFSET,
    ENABLE_OFFSET,
    ENABLE_TARGET,
    NOP_TARGET,
    SYNC_TARGET,
    Block,
    Register,
    split_command,
)

MAX_WORDS = 131072
LUT_ENTRIES = 513  # the number of entries in each of the lookup table's two halves

# Fields are looked up by block and field name, as in "CNA.DECONV", which identifies the register.
FIELDS = {
    f"{register.block.name}.{name}": (register, field)
    for register in BY_OFFSET.values()
    for name, field in register.fields.items()
}

# Foreign streams that omit these registers expect these values. All other registers start at 0.
INITIAL_VALUES = {
    BY_NAME["DPU.BS_CFG"]: 0x53,
    BY_NAME["DPU.BN_CFG"]: 0x53,
    BY_NAME["DPU.EW_CVT_SCALE_VALUE"]: 1,
}

_LUT_CURSOR, _LUT_DATA = BY_NAME["DPU.LUT_ACCESS_CFG"], BY_NAME["DPU.LUT_ACCESS_DATA"]


def as_words(words: ArrayLike) -> NDArray[np.uint64]:
    """Validate a caller's task and convert it to a 1-D array of 64-bit words."""
    if isinstance(words, list | tuple) and all(isinstance(w, int | np.integer) for w in words):
        if not all(0 <= word < 1 << 64 for word in map(int, words)):
            raise MALFORMED.error("a word does not fit 64 bits")
        words = np.array(words, np.uint64)
    if not isinstance(words, np.ndarray):
        raise MALFORMED.error(f"got a {type(words).__name__} that is not a sequence of integers")
    if words.ndim != 1 or words.dtype.kind not in "iu" or words.itemsize != 8:
        raise MALFORMED.error(f"got an array of {words.dtype}{list(words.shape)}")
    if len(words) > MAX_WORDS:
        raise MALFORMED.error(f"got {len(words)} words")
    return words.astype(np.uint64, copy=False)


def signed(value: int, bits: int) -> int:
    """Interpret the low `bits` bits of `value` as a two's complement number."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


@dataclass(frozen=True, eq=False)
class Commands:
    """The register writes of one task. If a register is written twice, the last write counts."""

    values: dict[Register, int]
    positions: dict[Register, int]  # the index of the word that last wrote each register
    enable: int  # the bit mask of the hardware blocks that the task starts
    count: int
    synced: bool  # whether the last two words are the sync marker and the enable word
    strays: tuple[tuple[int, int], ...]  # the (index, word) of each write to an unknown register
    # The indices of the LUT entries that are written, numbered through table LE and then LO.
    lut_slots: NDArray[np.intp]
    lut_values: NDArray[np.int16]

    @staticmethod
    def parse(words: list[int]) -> Commands:
        values, positions, strays, enables = {}, {}, [], []
        lut: dict[int, int] = {}
        slots = iter(range(0))
        for index, word in enumerate(words):
            target, offset, value = split_command(word)
            register = BY_OFFSET.get(offset)
            if (target, offset) == (ENABLE_TARGET, ENABLE_OFFSET):
                enables.append(value)
            elif target in (NOP_TARGET, SYNC_TARGET):
                continue
            elif register is None or register.block.target != target:
                strays.append((index, word))
            elif enables and register.block is not Block.PC:
                raise MALFORMED.error(f"word {index} writes {register} after the enable")
            else:
                values[register], positions[register] = value, index
                if register is _LUT_CURSOR:
                    slots = iter(_lut_slots(value))
                elif register is _LUT_DATA and (slot := next(slots, None)) is not None:
                    lut[slot] = signed(value, 16)
        if len(enables) != 1:
            raise MALFORMED.error(f"found {len(enables)} enable words among {len(words)}")
        synced = [split_command(word)[0] for word in words[-2:]] == [SYNC_TARGET, ENABLE_TARGET]
        loaded = np.array(list(lut), np.intp), np.array(list(lut.values()), np.int16)
        return Commands(values, positions, enables[0], len(words), synced, tuple(strays), *loaded)

    def starts(self, block: Block) -> bool:
        return bool(self.enable & block.enable)


def _lut_slots(cursor: int) -> range:
    """Return the LUT entries that the data words fill after `LUT_ACCESS_CFG` is set to `cursor`."""
    fields = {name: field.read(cursor) for name, field in _LUT_CURSOR.fields.items()}
    first = fields["LUT_TABLE_ID"] * LUT_ENTRIES
    return range(first + fields["LUT_ADDR"], first + LUT_ENTRIES * fields["LUT_ACCESS_TYPE"])


class Registers:
    """Gives the values of a task's register fields, by names such as "CNA.DECONV".

    The decoder reads exactly the registers that the task uses. So if it reads one that the task did
    not write, the register is added to `unwritten`.
    """

    def __init__(
        self, commands: Commands, inherited: Mapping[Register, int] = INITIAL_VALUES
    ) -> None:
        self._written = commands.values
        self._inherited = inherited
        self.unwritten: set[Register] = set()

    def __getitem__(self, name: str) -> int:
        register, field = FIELDS[name]
        return field.read(self.value(register))

    def value(self, register: Register) -> int:
        if register in self._written:
            return self._written[register]
        self.unwritten.add(register)
        return self._inherited.get(register, 0)

    def signed(self, name: str) -> int:
        return signed(self[name], FIELDS[name][1].width)

    def show(self, name: str) -> str:
        """Format a field's full name and value for an error message."""
        register, field = FIELDS[name]
        return f"{register}.{field.name} is {self[name]}"

    def unmodelled(self, name: str, context: str = "") -> IrcError:
        return UNMODELLED.error(f"{self.show(name)} {context}".rstrip())

    def one_of(self, name: str, *modelled: int) -> int:
        """Return a field's value, or raise unless it is one of the `modelled` values."""
        if self[name] not in modelled:
            raise self.unmodelled(name)
        return self[name]

    def positive(self, name: str) -> int:
        if not self[name]:
            raise self.unmodelled(name)
        return self[name]

    def require_zero(self, block: str, names: str) -> None:
        """Raise unless each of the space-separated fields in `names` is 0, which turns it off."""
        for name in names.split():
            self.one_of(f"{block}.{name}", 0)


def not_written(registers: Iterable[Register]) -> list[Diagnostic]:
    """Return the diagnostic for registers that a task uses but never writes, if there are any."""
    names = ", ".join(map(str, sorted(registers, key=lambda register: register.offset)))
    return [NOT_WRITTEN.broken(f"no word writes {names}")] if names else []
