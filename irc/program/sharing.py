"""Combines the programs for several input shapes into one that stores equal weights once.

The first program's constants start a pool. Each range of bytes that a later program's tasks read is
looked up in the pool, or else appended to it, and the tasks' addresses are moved to match. Weights
are found by their bytes, so it does not matter that each program cuts its layers in its own way.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from irc.diagnostics import error
from irc.npu.registers import VALUE_SHIFT
from irc.options import MAX_REGION_BYTES
from irc.program.contents import Contents
from irc.program.runs import ROW
from irc.program.steps import Batch, Region, RegionKind, Task
from irc.program.templates import families, invalid
from irc.tensor import Array

P = TypeVar("P", bound=Contents)


def combined(programs: Sequence[P]) -> P:
    """Return one program that accepts the input shapes of any of `programs`."""
    first, *others = {_shapes(program): program for program in programs}.values()
    if not others:
        return first
    pool = bytearray(first.constants.data)
    moved = [first, *(_moved_into(pool, program) for program in others)]
    pool += bytes(-len(pool) % ROW)
    if len(pool) > MAX_REGION_BYTES or any(not r.on_device for p in moved for r in p.regions):
        message = "several shapes must fit the NPU's addresses together; compile each by itself"
        raise error("address-window", message)
    constants = np.frombuffer(pool, np.uint8)
    first, *others = (
        replace(
            program,
            constants=constants,
            regions=tuple(
                replace(region, size=len(pool)) if region.kind is RegionKind.CONSTANTS else region
                for region in program.regions
            ),
            host_constants={
                name: next((x for x in first.host_constants.values() if _same(x, array)), array)
                for name, array in program.host_constants.items()
            },
        )
        for program in moved
    )
    return replace(first, variants=tuple(others))


def with_room_for_variants(program: P) -> P:
    """Return the first shape's program, with its regions enlarged to fit every other shape."""
    if not program.variants:
        return program
    sizes: dict[RegionKind, int] = {}
    for region in (*program.regions, *(r for each in program.variants for r in each.regions)):
        sizes[region.kind] = max(region.size, sizes.get(region.kind, 0))
    return replace(program, regions=tuple(Region(kind, size) for kind, size in sizes.items()))


def check_variants(program: Contents) -> None:
    """Raise unless all the variants have the same interface and can share their buffers."""
    for each in (program, *program.variants) if program.variants else ():
        kinds = {region.kind for region in each.regions if region.on_device}
        ends = [(list(p.inputs), list(p.outputs), p.target, p.cores) for p in (program, each)]
        if each.stepping or len(kinds) < len(each.regions) or ends[0] != ends[1]:
            raise invalid("its shapes must have one interface, no state, and a region of each kind")


def _shapes(program: Contents) -> object:
    return tuple(type.shape for type in program.inputs.values())


def _same(a: Array, b: Array) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()


def _reads(program: Contents) -> Iterator[tuple[Task, int, int, int]]:
    """Yield each read of the constants, as (task, index of the address word, start, end)."""
    for family in families(program.tasks):
        for column, access in family.template.operands():
            word, region = family.template.relocations[column]
            if program.regions[region].kind is RegionKind.CONSTANTS:
                for position, at in zip(family.positions, family.offsets[:, column], strict=True):
                    yield program.tasks[position], word, at + access.low, at + access.high


def _moved_into(pool: bytearray, program: P) -> P:
    reads = sorted(_reads(program), key=lambda read: read[2])
    starts: list[int] = []
    ends: list[int] = []
    for _, _, start, end in reads:  # ranges that overlap must move together
        if ends and start < ends[-1]:
            ends[-1] = max(ends[-1], end)
        else:
            starts.append(int(start))
            ends.append(end)
    places = [0]
    for start, end in zip(starts, ends, strict=True):
        places.append(_place(pool, program.constants[start:end].tobytes(), start, places[-1]))
    words = {task: task.words.copy() for task in program.tasks}
    for task, word, start, _ in reads:
        index = bisect_right(starts, start) - 1
        shift = places[index + 1] - starts[index]
        words[task][word] = task.words.item(word) + (shift << VALUE_SHIFT)
    steps = (
        replace(step, tasks=tuple(replace(task, words=words[task]) for task in step.tasks))
        if isinstance(step, Batch)
        else step
        for step in program.steps
    )
    return replace(program, steps=tuple(steps))


def _place(pool: bytearray, content: bytes, offset: int, hint: int) -> int:
    """Return the offset of `content` in the pool, appending it if it is not there.

    The result has the same alignment within a row as `offset`.

    Weights come in the same order for every shape, so the search begins at `hint`.
    """
    for begin in (hint, 0):
        found = pool.find(content, begin)
        while found >= 0 and (gap := (offset - found) % ROW):
            found = pool.find(content, found + gap)
        if found >= 0:
            return found
    pool += bytes((offset - len(pool)) % ROW) + content
    return len(pool) - len(content)
