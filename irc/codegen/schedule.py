"""Groups tasks into batches, with a barrier only where data passes between cores."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, permutations
from operator import add
from typing import NamedTuple

import numpy as np

from irc.codegen.allocate import Memory
from irc.codegen.intervals import RunSet
from irc.codegen.multicore import Spread, spreads
from irc.codegen.plan import LayerPhase
from irc.npu.cost import TIMINGS, Timing
from irc.npu.layout import ATOM
from irc.npu.split_task import grids
from irc.npu.tasks import Port, Spec, TaskDescription, extents
from irc.options import Options
from irc.program.steps import Address
from irc.tensor import Array


class Scheduled(NamedTuple):
    core: int
    layer: int
    task: TaskDescription
    addresses: dict[Port, Address]

    @staticmethod
    def placed(core: int, layer: int, task: TaskDescription, memory: Memory) -> Scheduled:
        addresses = {port: memory.address(ref, core) for port, ref in task.refs.items()}
        return Scheduled(core, layer, task, addresses)


@lru_cache(maxsize=4096)
def runs_of(spec: Spec, port: Port) -> tuple[Array, int]:
    """Return the exact bytes that an operand touches, as ascending run offsets and a run size."""
    starts = np.zeros(1, np.int64)
    if (grid := grids(spec).get(port)) is None:
        return starts, extents(spec)[port]
    size = grid.width
    for pitch, count in sorted(
        [(grid.row_pitch, grid.height), (grid.surface_pitch, grid.surfaces)]
    ):
        if pitch == size and len(starts) == 1:
            size *= count
        else:
            starts = np.add.outer(np.arange(count) * pitch, starts).ravel()
    return starts * ATOM, size * ATOM


def schedule(
    phases: Sequence[LayerPhase], memory: Memory, options: Options
) -> list[list[Scheduled]]:
    """Assign the phases' tasks to cores and split them into batches.

    Each batch lists its tasks in an order that would also be valid on a single core.

    Whether a phase needs a barrier depends on how it and the phases before it are split. As in the
    Viterbi algorithm, each way to split the current phase keeps the fastest schedule that ends in
    it.
    """
    if options.cores_per_layer == 1:
        return [[Scheduled.placed(0, p.layer, task, memory) for p in phases for task in p.tasks]]
    timing = TIMINGS[options.target]
    paths = [_Path()]
    for phase in phases:
        ways = spreads(phase.chains, options)
        paths = [_fastest_with(paths, way, phase.layer, memory, timing) for way in ways]
    path, backwards = min(paths, key=lambda path: path.microseconds), []
    while path.before:
        backwards.append(path)
        path = path.before
    batches: list[list[Scheduled]] = []
    for path in reversed(backwards):
        batches += [[]] * path.opens_batch
        batches[-1] += path.tasks
    return batches


class _Path(NamedTuple):
    """A partial schedule, which ends with one phase's `tasks` and continues back through
    `before`.
    """

    microseconds: float = 0
    before: _Path | None = None
    tasks: Sequence[Scheduled] = ()
    opens_batch: bool = False
    # The remaining fields describe the last batch, which later phases may still join.
    start_us: float = 0
    busy: Sequence[float] = ()
    traffic: int = 0
    touched: Sequence[_Touched] = ()


def _fastest_with(
    paths: list[_Path], spread: Spread, layer: int, memory: Memory, timing: Timing
) -> _Path:
    """Append a phase to each of the schedules, and return the fastest result."""
    placed = [
        [Scheduled.placed(core, layer, task, memory) for task in share]
        for core, share in enumerate(spread.shares)
    ]
    tasks, now = list(chain.from_iterable(placed)), list(map(_Touched.by, placed))

    def extended(path: _Path) -> _Path:
        pairs = permutations(range(len(path.touched)), 2)
        opens = not path.before or any(now[core].meets(path.touched[n]) for core, n in pairs)
        start, busy, traffic, touched = path.microseconds, spread.busy, spread.traffic, now
        if not opens:
            start, traffic = path.start_us, path.traffic + traffic
            busy = list(map(add, path.busy, busy))
            touched = list(map(_Touched.joined, path.touched, now))
        submit_us = timing.barrier_us if sum(map(bool, busy)) > 1 else timing.submit_us
        end = start + submit_us + timing.together(busy, traffic)
        return _Path(end, path, tasks, opens, start, busy, traffic, touched)

    return min(map(extended, paths), key=lambda path: path.microseconds)


class _Touched(NamedTuple):
    """The bytes that one core reads, excluding constants, and the bytes that it writes."""

    read: RunSet
    written: RunSet

    @staticmethod
    def by(tasks: list[Scheduled]) -> _Touched:
        def runs(writes: bool) -> RunSet:
            return RunSet.of(
                (task.addresses[port], *runs_of(task.task.spec, port))
                for task in tasks
                for port, ref in task.task.refs.items()
                if not ref.buffer.fill and (port is Port.OUTPUT) == writes
            )

        return _Touched(runs(False), runs(True))

    def joined(self, other: _Touched) -> _Touched:
        return _Touched(self.read | other.read, self.written | other.written)

    def meets(self, other: _Touched) -> bool:
        return self.read.overlaps(other.written) or any(map(self.written.overlaps, other))
