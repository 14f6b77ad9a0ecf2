"""Computes which bytes of memory a task reads and writes, from its command words."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from irc.npu.decode import DecodedTask, Walk, decode
from irc.npu.registers import Register


@dataclass(frozen=True, slots=True)
class Access:
    """A strided read or write of memory by one of a task's DMAs.

    It covers `run` contiguous bytes from `start`, repeated by each (count, stride) loop of
    `repeats`.
    """

    register: Register  # the register that holds the base address
    word: int | None  # the index of the word that sets that register, or None if no word does
    writes: bool
    start: int
    run: int
    repeats: tuple[tuple[int, int], ...]  # the loops, innermost first

    @property
    def low(self) -> int:
        """The lowest address that is accessed."""
        return self.start + sum((count - 1) * step for count, step in self.repeats if step < 0)

    @property
    def high(self) -> int:
        """One past the highest address that is accessed."""
        reach = sum((count - 1) * step for count, step in self.repeats if step > 0)
        return self.start + reach + self.run

    @property
    def size(self) -> int:
        """The number of bytes that are transferred."""
        size = self.run
        for count, _ in self.repeats:
            size *= count
        return size

    def starts(self) -> NDArray[np.int64]:
        """Return the start address of each contiguous run, in ascending order."""
        starts = np.array([self.start], np.int64)
        for count, step in self.repeats:
            starts = np.add.outer(np.arange(count) * step, starts).ravel()
        return np.sort(starts, kind="stable")

    def overlaps(self, other: Access) -> bool:
        """Whether the two accesses share a byte. Runs that interleave without touching do not."""
        if self.high <= other.low or other.high <= self.low:
            return False
        mine, theirs = self.starts(), other.starts()
        ended = np.searchsorted(theirs, mine - other.run, side="right")
        begun = np.searchsorted(theirs, mine + self.run, side="left")
        return bool((begun > ended).any())

    def overlaps_itself(self) -> bool:
        reach = self.run
        for count, step in sorted(self.repeats, key=lambda repeat: abs(repeat[1])):
            if abs(step) < reach:
                return bool((np.diff(self.starts()) < self.run).any())
            reach += (count - 1) * abs(step)
        return False


def accesses(words: ArrayLike) -> tuple[Access, ...]:
    """Return a task's reads, followed by its writes.

    An operand that is reused from the CBUF does not count as a read.
    """
    return accesses_of(decode(words))


def accesses_of(task: DecodedTask) -> tuple[Access, ...]:
    reads = (locate(task, walk) for walk in task.body.reads)
    return (*reads, *(locate(task, walk, writes=True) for walk in task.body.writes))


def locate(task: DecodedTask, walk: Walk, writes: bool = False) -> Access:
    """Turn one of a task's DMA patterns into an `Access` at its address, merging adjacent runs."""
    run = walk.run
    repeats: list[tuple[int, int]] = []
    loops = ((walk.rows, walk.row_stride), (walk.planes, walk.plane_stride))
    for count, step in sorted(loops, key=lambda loop: abs(loop[1])):
        if step == run and not repeats:
            run *= count
        elif count > 1:
            repeats.append((count, step))
    word = task.body.commands.positions.get(walk.register)
    start = task.addresses[walk.register] + walk.offset
    return Access(walk.register, word, writes, start, run, tuple(repeats))
