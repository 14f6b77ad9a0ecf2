"""The chip's strict rules, applied to a whole program before it has addresses.

A session applies them task by task. Here each distinct template is decoded and checked once,
which makes it cheap enough for the compiler to check every program that it returns.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from irc.diagnostics import Diagnostic, IrcError
from irc.npu.decode import ATOM, decode
from irc.npu.decode.refusals import in_task
from irc.npu.hazards import Validator
from irc.npu.hazards.placement import OVERLAP, UNALIGNED
from irc.program.contents import Contents
from irc.program.steps import Batch
from irc.program.templates import Family, families


def check_strict_rules(program: Contents) -> None:
    """Raise at the first task that would hang the chip or corrupt a result."""
    checked = {}
    for family in families(program.tasks):
        decoded = decode(family.template.words)
        hazards = Validator().own_hazards(decoded)
        checked.update(dict.fromkeys(family.positions, (decoded.body, hazards)))
        for row, hazard in _misplaced(family):
            checked[family.positions[row]] = decoded.body, (*hazards, hazard)
    positions = count()
    for batch in (step for step in program.steps if isinstance(step, Batch)):
        jobs = [Validator() for _ in range(program.cores)]
        for task, position in zip(batch.tasks, positions, strict=False):
            try:
                jobs[task.core].admit(*checked[position])
            except IrcError as refusal:
                raise in_task(refusal, position, task.op) from None


def _misplaced(family: Family) -> Iterator[tuple[int, Diagnostic]]:
    """Yield each task of a family that has an unaligned address, or whose output overlaps an input.

    Only the distance between two operands matters, so each distance is tried once.
    """
    offsets, relocations = family.offsets, family.template.relocations
    for row in np.flatnonzero((offsets % ATOM).any(axis=1)):
        yield int(row), UNALIGNED.broken("an address is not aligned")
    operands = list(family.template.operands())
    for target, write in (operand for operand in operands if operand[1].writes):
        if write.overlaps_itself():
            yield 0, OVERLAP.broken(f"{write.register} writes some bytes twice")
        for source, read in operands:
            if read.writes or relocations[source].region != relocations[target].region:
                continue
            distances, rows = np.unique(offsets[:, source] - offsets[:, target], return_index=True)
            near = (write.low - read.high < distances) & (distances < write.high - read.low)
            for distance, row in zip(distances[near].tolist(), rows[near].tolist(), strict=True):
                if write.overlaps(replace(read, start=read.start + distance)):
                    yield row, OVERLAP.broken(f"{write.register} writes what {read.register} reads")
