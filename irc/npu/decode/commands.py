"""A task's words as register writes."""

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
LUT_ENTRIES = 513  # in each of the two tables

# A block's name and a field's, as in "CNA.DECONV", are enough to find the register.
FIELDS = {
    f"{register.block.name}.{name}": (register, field)
    for register in BY_OFFSET.values()
    for name, field in register.fields.items()
}

# What streams that leave registers out count on finding. All others start as 0.
INITIAL_VALUES = {
    BY_NAME["DPU.BS_CFG"]: 0x53,
    BY_NAME["DPU.BN_CFG"]: 0x53,
    BY_NAME["DPU.EW_CVT_SCALE_VALUE"]: 1,
}

_LUT_CURSOR, _LUT_DATA = BY_NAME["DPU.LUT_ACCESS_CFG"], BY_NAME["DPU.LUT_ACCESS_DATA"]


def as_words(words: ArrayLike) -> NDArray[np.uint64]:
    """Whatever a caller passed as a task, as a row of 64-bit words."""
    if isinstance(words, list | tuple) and all(isinstance(w, int | np.integer) for w in words):
        if not all(0 <= word < 1 << 64 for word in map(int, words)):
            raise MALFORMED.error("a word does not fit 64 bits")
        words = np.array(words, np.uint64)
    if not isinstance(words, np.ndarray):
        raise MALFORMED.error(f"got a {type(words).__name__} that is no row of integers")
    if words.ndim != 1 or words.dtype.kind not in "iu" or words.itemsize != 8:
        raise MALFORMED.error(f"got an array of {words.dtype}{list(words.shape)}")
    if len(words) > MAX_WORDS:
        raise MALFORMED.error(f"got {len(words)} words")
    return words.astype(np.uint64, copy=False)


def signed(value: int, bits: int) -> int:
    """The low bits of `value`, read as two's complement."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


@dataclass(frozen=True, eq=False)
class Commands:
    """What a task's words write. Where a register is written twice, the last write counts."""

    values: dict[Register, int]
    positions: dict[Register, int]  # the index of the word that wrote each
    enable: int  # the mask of the blocks that start
    count: int
    synced: bool  # whether the words end with the marker and the enable
    strays: tuple[tuple[int, int], ...]  # the index and the word of each write to no register
    lut_slots: NDArray[np.intp]  # the entries loaded, counted through LE and then LO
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
    """The entries that the data words after this `LUT_ACCESS_CFG` go to."""
    fields = {name: field.read(cursor) for name, field in _LUT_CURSOR.fields.items()}
    first = fields["LUT_TABLE_ID"] * LUT_ENTRIES
    return range(first + fields["LUT_ADDR"], first + LUT_ENTRIES * fields["LUT_ACCESS_TYPE"])


class Registers:
    """The fields that a task sees, by names like "CNA.DECONV".

    Reading a register is what it means to use it, so those that the task did not write are noted.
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
        """A field's full name and its value, for messages."""
        register, field = FIELDS[name]
        return f"{register}.{field.name} is {self[name]}"

    def unmodelled(self, name: str, context: str = "") -> IrcError:
        return UNMODELLED.error(f"{self.show(name)} {context}".rstrip())

    def one_of(self, name: str, *modelled: int) -> int:
        """A field, of whose values only some have a known meaning."""
        if self[name] not in modelled:
            raise self.unmodelled(name)
        return self[name]

    def positive(self, name: str) -> int:
        if not self[name]:
            raise self.unmodelled(name)
        return self[name]

    def require_zero(self, block: str, names: str) -> None:
        """Refuse the features that these fields, with spaces between them, would turn on."""
        for name in names.split():
            self.one_of(f"{block}.{name}", 0)


def not_written(registers: Iterable[Register]) -> list[Diagnostic]:
    """The error, if any, of using these registers without writing them."""
    names = ", ".join(map(str, sorted(registers, key=lambda register: register.offset)))
    return [NOT_WRITTEN.broken(f"no word writes {names}")] if names else []
