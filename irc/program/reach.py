"""Computes the memory that tasks can touch, decoding each template of words only once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from irc.diagnostics import IrcError
from irc.npu.decode.refusals import in_task
from irc.npu.decode.task import ADDRESS_REGISTERS
from irc.npu.registers import (
    BY_NAME,
    BY_OFFSET,
    SYNC_TARGET,
    TARGET_SHIFT,
    TRAILER_WORDS,
    Block,
    command,
    split_command,
)
from irc.program.steps import Address, Task
from irc.program.templates import Family, Template, families, invalid

_UNLINKED = [0, BY_NAME["PC.REGISTER_AMOUNTS"].word(0), command(SYNC_TARGET, 0, 0)]


class Extent(NamedTuple):
    task: int
    address: Address
    size: int
    writes: bool


def reaches(tasks: Sequence[Task]) -> Iterator[Extent]:
    """Yield the lowest and the highest range of bytes that each operand of each template touches.

    Tasks of one template differ only in their addresses, so a bounds check of these two covers them
    all.
    """
    for family in families(tasks):
        try:
            _check_words(family.template)
            yield from _extremes(family)
        except IrcError as refusal:
            first = family.positions[0]
            raise in_task(refusal, first, tasks[first].op) from None


def last_writers(tasks: Sequence[Task]) -> dict[int, int]:
    """Map each region that tasks write to the index of the last task that writes it."""
    last: dict[int, int] = {}
    for family in families(tasks):
        for column in (column for column, access in family.template.operands() if access.writes):
            region = family.template.relocations[column].region
            last[region] = max(last.get(region, 0), family.positions[-1])
    return last


def _check_words(template: Template) -> None:
    body, trailer = np.split(template.words, [-TRAILER_WORDS])
    if trailer[:-1].tolist() != _UNLINKED or (body >> TARGET_SHIFT == Block.PC.target).any():
        raise invalid("it must end in an unlinked trailer, and write no PC register before that")
    relocated = [word for word, _ in template.relocations]
    offsets = (split_command(template.words.item(word))[1] for word in relocated)
    if len(set(relocated)) < len(relocated) or any(
        BY_OFFSET.get(offset) not in ADDRESS_REGISTERS for offset in offsets
    ):
        raise invalid("it relocates a word twice, or one that holds no address")


def _extremes(family: Family) -> Iterator[Extent]:
    relocations = family.template.relocations
    for column, access in family.template.operands():
        offsets = family.offsets[:, column]
        for row in {int(offsets.argmin()), int(offsets.argmax())}:
            address = Address(relocations[column].region, int(offsets[row]) + access.low)
            yield Extent(family.positions[row], address, access.high - access.low, access.writes)
