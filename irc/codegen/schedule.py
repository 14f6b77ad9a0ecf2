"""Groups tasks into batches, with a barrier only where data passes between cores."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, permutations
from typing import NamedTuple

import numpy as np

from irc.codegen.allocate import Memory
from irc.codegen.intervals import RunSet, Span
from irc.codegen.multicore import share_out
from irc.codegen.plan import LayerPhase
from irc.npu.cubes import Grid
from irc.npu.layout import ATOM
from irc.npu.split_task import grids
from irc.npu.tasks import Port, TaskDescription, extents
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

    def spans(self) -> dict[Port, Span]:
        """Return each operand's range from its first byte to its last, including any gaps."""
        sizes = extents(self.task.spec)
        return {port: Span(self.addresses[port], size) for port, size in sizes.items()}

    def runs(self, port: Port) -> tuple[Array, int]:
        """Return the exact bytes that an operand touches, as ascending run starts and a run
        size.
        """
        grid, offset = grids(self.task.spec).get(port), self.addresses[port].offset
        if grid is None:
            return np.array([offset]), self.spans()[port].size
        starts, size = _runs(grid)
        return starts + offset, size


@lru_cache(maxsize=1024)
def _runs(grid: Grid) -> tuple[Array, int]:
    starts, size = np.zeros(1, np.int64), grid.width
    loops = [(grid.row_pitch, grid.height), (grid.surface_pitch, grid.surfaces)]
    for pitch, count in sorted(loops):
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
    """
    batches: list[list[Scheduled]] = []
    cores = options.cores_per_layer
    touched: list[_Touched] = []  # the bytes that each core has accessed since the last barrier
    for phase, shares in zip(phases, share_out([p.chains for p in phases], options), strict=True):
        placed = [
            [Scheduled.placed(core, phase.layer, task, memory) for task in share]
            for core, share in enumerate(shares)
        ]
        placed += [[]] * (cores - len(placed))
        now = list(map(_Touched.by, placed)) if cores > 1 else []
        pairs = permutations(range(len(touched)), 2)
        if not batches or any(now[core].meets(touched[other]) for core, other in pairs):
            batches.append([])
            touched = now
        else:
            touched = list(map(_Touched.joined, touched, now))
        batches[-1] += chain.from_iterable(placed)
    return batches


class _Touched(NamedTuple):
    """The bytes that one core reads, excluding constants, and the bytes that it writes."""

    read: RunSet
    written: RunSet

    @staticmethod
    def by(tasks: list[Scheduled]) -> _Touched:
        def runs(writes: bool) -> RunSet:
            return RunSet.of(
                (task.addresses[port].region, *task.runs(port))
                for task in tasks
                for port, ref in task.task.refs.items()
                if not ref.buffer.fill and (port is Port.OUTPUT) == writes
            )

        return _Touched(runs(False), runs(True))

    def joined(self, other: _Touched) -> _Touched:
        return _Touched(self.read | other.read, self.written | other.written)

    def meets(self, other: _Touched) -> bool:
        return self.read.overlaps(other.written) or any(map(self.written.overlaps, other))
