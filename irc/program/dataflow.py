"""Proves from the tasks' words that cores never race and that live data is never overwritten.

The proof shares no code with the scheduler or the allocator. It steps through the program, labels
each byte with the buffer that last wrote it, and checks the labels that each read finds.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from irc.diagnostics import IrcError, error
from irc.npu.modes import WRITTEN_WEIGHTS, Mode, modes_of
from irc.npu.registers import BY_NAME
from irc.program.contents import Contents
from irc.program.labels import Labels
from irc.program.rings import RingBuffer
from irc.program.steps import (
    ON_DEMAND,
    Batch,
    Compute,
    Copy,
    HostStep,
    PackWeights,
    RegionKind,
    Task,
    Unpack,
)
from irc.program.templates import Template, families

# For each task or host step, the compiler lists the buffer that each address is meant to reach.
Intents: TypeAlias = Mapping[Task | HostStep, Sequence[Hashable]]

CONSTANT = "a constant"  # All constants share this label, because equal constants are stored once.
STATE = "state"  # All rings share this label, because each ring has a region to itself.
_ANY = "any data"
_BLAME = "this is a fault of the compiler that made the program"
_MANY_RUNS = 100  # Fewer runs are painted faster than numpy can join them.
_BY_TASK = "a task's result"
_WEIGHTS_ADDRESS = BY_NAME["CNA.DCOMP_ADDR0"]
# Finding the modes walks the whole program, and a summary, a listing and a report each need them.
_MODES: WeakKeyDictionary[Contents, Mapping[Task, frozenset[Mode]]] = WeakKeyDictionary()


class _Use(NamedTuple):
    """One read or write: runs of `run` bytes, at each of the ascending `starts` after `base`."""

    region: int
    base: int
    starts: Sequence[int]
    run: int
    writes: bool
    operand: int = 0
    is_weights: bool = False


class _Labels:
    """A label for each byte. Writes of one label are collected, and joined before they are painted.

    Four tasks may each write 16 bytes of every 64, in 100,000 runs. Together they write one run.
    """

    def __init__(self) -> None:
        self._painted = Labels()
        self._pending: list[_Use] = []
        self._label: Hashable = None
        self._low, self._high = math.inf, -math.inf  # the span of the pending writes

    def mark(self, use: _Use, label: Hashable) -> None:
        if label != self._label:
            self._paint_pending()
        if use.starts:
            self._pending.append(use)
            self._label = label
            self._low = min(self._low, use.base + use.starts[0])
            self._high = max(self._high, use.base + use.starts[-1] + use.run)

    def _paint_pending(self) -> None:
        for low, high in _joined_runs(self._pending):
            self._painted.paint(low, high, self._label)
        self._pending, self._low, self._high = [], math.inf, -math.inf

    def stretches(self, low: int, high: int) -> Iterator[tuple[int, int, Hashable]]:
        if low < self._high and self._low < high:
            self._paint_pending()
        return self._painted.stretches(low, high)

    def first_unexpected(self, use: _Use, *expected: Hashable) -> tuple[int, Hashable] | None:
        """Return the first byte of `use` that has an unexpected label, and that label, or None."""
        index, known = 0, use.base + use.starts[0]  # the bytes below `known` are as expected
        end = use.base + use.starts[-1] + use.run
        while index < len(use.starts) and use.run:
            low = max(known, use.base + use.starts[index])
            _, known, label = next(self.stretches(low, end))
            if label not in expected:
                return low, label
            index = bisect_right(use.starts, known - use.base - use.run, index)
        return None


def _joined_runs(uses: Sequence[_Use]) -> Iterable[tuple[int, int]]:
    """Return the start and the end of runs that together cover just the bytes of these uses."""
    if sum(len(use.starts) for use in uses) < _MANY_RUNS:
        return ((x.base + start, x.base + start + x.run) for x in uses for start in x.starts)
    lows = np.concatenate([np.add(use.starts, use.base) for use in uses])
    highs = lows + np.repeat([use.run for use in uses], [len(use.starts) for use in uses])
    lows, highs = np.sort(lows), np.sort(highs)
    gaps = lows[1:] > highs[:-1]
    return zip(lows[np.r_[True, gaps]].tolist(), highs[np.r_[gaps, True]].tolist(), strict=True)


def prove_dataflow(program: Contents, intents: Intents | None = None) -> None:
    """Raise an error if two cores race, or if a step reads bytes that nothing wrote.

    The compiler also passes `intents`. It is then an error too if a read finds the data of a
    different buffer than it was meant to.
    """
    uses = _uses(program.tasks)
    contents: dict[int, _Labels] = defaultdict(_Labels)
    for index, region in enumerate(program.regions):
        if region.kind is RegionKind.CONSTANTS:
            whole = _Use(index, 0, [0], region.size, True)
            contents[index].mark(whole, CONSTANT if intents else _ANY)

    rings = _Rings(program, contents, STATE if intents else _ANY)
    # Only a cache's own update step may write it. Before that step, the cache counts as unwritten.
    caches = {s.address.region: s for s in program.steps if isinstance(s, Compute) and s.address}

    def follow(step: Task | HostStep, use: _Use) -> None:
        meant = intents[step][use.operand] if intents else _ANY
        if use.writes and caches.get(use.region, step) is not step:
            raise _fault("state-lost", program, step, "overwrites a cache", use)
        if use.writes:
            contents[use.region].mark(use, meant)
        elif found := contents[use.region].first_unexpected(use, meant):
            byte, label = found
            rule, what = ("live-overlap", "another buffer") if label else ("unwritten", "nothing")
            raise _fault(rule, program, step, f"reads byte {byte}, where {what} was written", use)

    for step in program.steps:
        if isinstance(step, Batch):
            _exclude_races(program, step, uses)
    for user, use in _in_order(program, uses, contents):
        if not rings.is_border_copy(user, use):
            rings.check_access(user, use)
            follow(user, use)
    rings.require_new_frames()


class _Rings:
    """Proves that the ring buffers keep their frames, by induction over the steps of a sequence.

    A step may assume only that the kept frames are valid. It must leave them unchanged and write
    all its new frames, which makes the next step's kept frames valid.

    A rewind may assume the frames that the last step of a period keeps, and must copy all of them
    to the start of the ring. A copy that pads a border may run between any two tasks, so it may
    touch only constants and two frames, and must write the whole of one of them.
    """

    def __init__(self, program: Contents, contents: dict[int, _Labels], label: Hashable) -> None:
        self._program, self._contents, self._label = program, contents, label
        self._rings = {ring.region: ring for ring in program.rings}
        self._own: dict[int, _Labels] = defaultdict(_Labels)  # the frames that a step may write
        self._rewound: set[RingBuffer] = set()
        self._copied: dict[int, _Labels] = defaultdict(_Labels)
        batches = (step for step in program.steps if isinstance(step, Batch) and step.every != 1)
        self._every: dict[object, int] = {t: batch.every for batch in batches for t in batch.tasks}
        for ring in program.rings:
            contents[ring.region].mark(
                _frames(ring, ring.length - ring.op.keep, ring.op.keep), label
            )
            self._own[ring.region].mark(_frames(ring, ring.op.keep, ring.rate), label)

    def is_border_copy(self, step: Task | HostStep, use: _Use) -> bool:
        is_constant = self._program.regions[use.region].kind is RegionKind.CONSTANTS
        if self._every.get(step) != ON_DEMAND or (is_constant and not use.writes):
            return False
        frame = _Labels()
        if ring := self._rings.get(use.region):
            frame.mark(_frames(ring, int(use.writes), 1), self._label)
        if frame.first_unexpected(use, self._label):
            raise _fault("state-lost", self._program, step, "copies more than a frame", use)
        self._copied[use.region].mark(use, self._label if use.writes else None)
        return True

    def check_access(self, step: Task | HostStep, use: _Use) -> None:
        if not (ring := self._rings.get(use.region)):
            return
        if step in self._every:
            if self._every[step] != ring.period or ring in self._rewound:
                raise _fault("state-lost", self._program, step, "rewinds out of turn", use)
            return
        if ring not in self._rewound:
            self._rewound.add(ring)
            self._require(self._contents, ring, 0, ring.op.keep)
            later = _frames(ring, ring.op.keep, ring.length - ring.op.keep)
            self._contents[ring.region].mark(later, None)
        if use.writes and (found := self._own[use.region].first_unexpected(use, self._label)):
            fault = f"writes byte {found[0]}, which belongs to another step's frames"
            raise _fault("state-lost", self._program, step, fault, use)

    def require_new_frames(self) -> None:
        for ring in self._rings.values():
            self._require(self._contents, ring, ring.op.keep, ring.rate)
            self._require(self._copied, ring, 1, int(ring.repeats_frames))

    def _require(
        self, written: dict[int, _Labels], ring: RingBuffer, first: int, count: int
    ) -> None:
        frames = _frames(ring, first, count)
        if count and (found := written[ring.region].first_unexpected(frames, self._label)):
            message = f"nothing writes byte {found[0]} of the ring {ring.op.state}; {_BLAME}"
            raise error("unwritten", message)


def _frames(ring: RingBuffer, first: int, count: int) -> _Use:
    rows = range(0, ring.nbytes, ring.nbytes // ring.rows) if count else ()
    return _Use(ring.region, first * ring.frame_bytes, rows, count * ring.frame_bytes, True)


def task_modes(program: Contents) -> Mapping[Task, frozenset[Mode]]:
    """Return the hardware modes of each task.

    Most modes show in the task's words. `written-weights` is added if an earlier task wrote the
    weights.
    """
    if program in _MODES:
        return _MODES[program]
    modes = {task: modes_of(task.words) for task in program.tasks}
    writers: dict[int, _Labels] = defaultdict(_Labels)
    for step, use in _in_order(program, _uses(program.tasks), writers):
        if use.writes:
            writers[use.region].mark(use, _BY_TASK if isinstance(step, Task) else None)
        elif (
            isinstance(step, Task)
            and use.is_weights
            and writers[use.region].first_unexpected(use, None)
        ):
            modes[step] |= {WRITTEN_WEIGHTS}
    return _MODES.setdefault(program, modes)


def _in_order(
    program: Contents, uses: Mapping[Task, list[_Use]], contents: Mapping[int, _Labels]
) -> Iterator[tuple[Task | HostStep, _Use]]:
    """Yield every read and write of the program, in execution order.

    A host `Copy` is not yielded. It just copies the labels in `contents` to its target.
    """
    for step in program.steps:
        if isinstance(step, Batch):
            yield from ((task, use) for task in step.tasks for use in uses[task])
        elif isinstance(step, Copy):
            (source, start), (target, offset) = step.source, step.target
            for low, high, label in list(contents[source].stretches(start, start + step.size)):
                contents[target].mark(_Use(target, offset, [low - start], high - low, True), label)
        # An update counts as writing the whole cache, because the other elements stay valid.
        elif step.address:
            size = step.block.nbytes if isinstance(step, PackWeights) else step.layout.nbytes
            if size:
                yield step, _Use(*step.address, [0], size, not isinstance(step, Unpack))


def _exclude_races(program: Contents, batch: Batch, uses: Mapping[Task, list[_Use]]) -> None:
    """Raise an error if a core touches a byte that another core writes in the same batch."""
    if len({task.core for task in batch.tasks}) < 2:
        return
    by_region: dict[int, list[tuple[Task, _Use]]] = defaultdict(list)
    for task in batch.tasks:
        for use in uses[task]:
            by_region[use.region].append((task, use))
    for touches in by_region.values():
        writers = sorted({task.core for task, use in touches if use.writes})
        if not writers:
            continue
        # The arrays below have one entry for each contiguous run of bytes.
        owner = np.repeat(np.arange(len(touches)), [len(use.starts) for _, use in touches])
        cores, writes, runs = np.array([(t.core, u.writes, u.run) for t, u in touches])[owner].T
        starts = np.concatenate([np.add(use.starts, use.base) for _, use in touches])
        for writer in writers:
            own = (cores == writer) & (writes == 1)
            lows, highs = np.sort(starts[own]), np.sort((starts + runs)[own])
            ended = np.searchsorted(highs, starts, "right")
            meets = (ended < np.searchsorted(lows, starts + runs)) & (cores != writer)
            if meets.any():
                row = int(meets.argmax())
                (task, use), byte = touches[owner[row]], max(starts[row], lows[ended[row]])
                fault = f"on core {task.core} races with core {writer} for byte {byte}"
                raise _fault("core-race", program, task, fault, use)


def _uses(tasks: Sequence[Task]) -> dict[Task, list[_Use]]:
    """Return each task's reads, followed by its writes.

    An operand that is reused from the CBUF still counts as a read.
    """
    uses = {}
    for family in families(tasks):
        shapes = list(_shapes(family.template))
        for position, offsets in zip(family.positions, family.offsets.tolist(), strict=True):
            uses[tasks[position]] = [use._replace(base=offsets[use.operand]) for use in shapes]
    return uses


def _shapes(template: Template) -> Iterator[_Use]:
    relocations = template.relocations
    for operand, access in template.operands():
        starts = access.starts().tolist()
        region, is_weights = relocations[operand].region, access.register is _WEIGHTS_ADDRESS
        yield _Use(region, 0, starts, access.run, access.writes, operand, is_weights)


def _fault(rule: str, program: Contents, step: Task | HostStep, fault: str, use: _Use) -> IrcError:
    who = f"task {program.tasks.index(step)}" if isinstance(step, Task) else "a host step"
    where = f"in the {program.regions[use.region].kind} region"
    message = f"{who} of {program.layers[step.layer].origin} {fault}, {where}"
    return error(rule, f"{message}; {_BLAME}")
