"""Groups tasks that differ only in their addresses, so that each group is stored and
checked once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from irc.diagnostics import IrcError, error
from irc.npu.footprint import Access, accesses
from irc.npu.registers import BY_NAME, VALUE_SHIFT, Register
from irc.program.steps import Relocation, Task

ADVICE = "; compile the model again"
VALUE_BITS = 0xFFFFFFFF << VALUE_SHIFT
CBUF_CONTROL = BY_NAME["CNA.CBUF_CON0"]
_REUSE_BITS = np.uint64(CBUF_CONTROL.pack(DATA_REUSE=1, WEIGHT_REUSE=1) << VALUE_SHIFT)


def invalid(fault: str) -> IrcError:
    return error("invalid-program", fault + ADVICE)


def writes_to(words: NDArray[np.uint64], register: Register) -> NDArray[np.bool_]:
    return np.asarray(words | VALUE_BITS == register.word(0) | VALUE_BITS)


def without_reuse(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a task's words with the reuse bits cleared, so that it fetches both operands
    itself.
    """
    return np.where(writes_to(words, CBUF_CONTROL), words & ~_REUSE_BITS, words)


@dataclass(frozen=True)
class Template:
    """A task's words with every relocated value set to zero."""

    code: bytes
    relocations: tuple[Relocation, ...]

    @cached_property
    def words(self) -> NDArray[np.uint64]:
        return np.frombuffer(self.code, np.uint64)

    def operands(self) -> Iterator[tuple[int, Access]]:
        """Yield each memory access, with the index of the relocation that supplies its address."""
        columns: dict[int | None, int] = {word: n for n, (word, _) in enumerate(self.relocations)}
        # The runtime may start a new job at any task, which must then fetch the operand that it
        # would have reused.
        for access in accesses(without_reuse(self.words)):
            if access.word not in columns:
                raise invalid(f"the address in {access.register} is not relocated")
            yield columns[access.word], access

    def fill(self, offsets: NDArray[np.integer]) -> NDArray[np.uint64]:
        """Return the words of several tasks, given a row of relocation offsets for each task."""
        words = np.tile(self.words, (len(offsets), 1))
        columns = [word for word, _ in self.relocations]
        words[:, columns] |= offsets.astype(np.uint64) << np.uint64(VALUE_SHIFT)
        return words


@dataclass(frozen=True)
class Family:
    """The tasks that share a template: their indices in the task list, and their address
    offsets.
    """

    template: Template
    positions: list[int]
    offsets: NDArray[np.int64]


def families(tasks: Iterable[Task]) -> list[Family]:
    members: dict[Template, tuple[list[int], list[list[int]]]] = {}
    for position, task in enumerate(tasks):
        words, offsets = task.words.copy(), []
        for word, _ in task.relocations:
            value = words.item(word) & VALUE_BITS
            words[word] = words.item(word) ^ value
            offsets.append(value >> VALUE_SHIFT)
        positions, rows = members.setdefault(Template(words.tobytes(), task.relocations), ([], []))
        positions.append(position)
        rows.append(offsets)
    return [
        Family(template, positions, np.array(rows, np.int64))
        for template, (positions, rows) in members.items()
    ]
