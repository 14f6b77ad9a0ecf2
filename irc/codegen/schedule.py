"""Sharing tasks out among the cores, with a barrier only where data crosses between them."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from irc.codegen.allocate import Memory
from irc.codegen.intervals import AddressSet, Span
from irc.codegen.plan import LayerPhase
from irc.codegen.routes import chain_time
from irc.npu.tasks import Port, Spec, extents
from irc.program.steps import Address


class Scheduled(NamedTuple):
    core: int
    layer: int
    spec: Spec
    addresses: dict[Port, Address]

    def spans(self) -> dict[Port, Span]:
        return {port: Span(self.addresses[port], size) for port, size in extents(self.spec).items()}


def schedule(phases: Iterable[LayerPhase], memory: Memory, cores: int) -> list[list[Scheduled]]:
    """Batches, each in an order in which one core alone could run it."""
    batches: list[list[Scheduled]] = []
    touched = _Touched(cores)
    for phase in phases:
        tasks = list(_assigned(phase, memory, cores))
        if not batches or (cores > 1 and any(map(touched.crosses_cores, tasks))):
            batches.append([])
            touched = _Touched(cores)
        batches[-1] += tasks
        for task in tasks if cores > 1 else ():
            touched.add(task)
    return batches


def _assigned(phase: LayerPhase, memory: Memory, cores: int) -> Iterator[Scheduled]:
    """Each core takes a run of neighbouring chains, which tend to share weights and inputs."""
    times = [chain_time(chain) for chain in phase.chains]
    share = sum(times) / min(cores, len(times))
    for chain, time, end in zip(phase.chains, times, accumulate(times), strict=True):
        core = int((end - time / 2) / share)
        for spec, refs in chain:
            addresses = {port: memory.address(ref, core) for port, ref in refs.items()}
            yield Scheduled(core, phase.layer, spec, addresses)


class _Touched:
    """What each core has read and written since the last barrier."""

    def __init__(self, cores: int) -> None:
        self._used = [AddressSet() for _ in range(cores)]
        self._written = [AddressSet() for _ in range(cores)]

    def add(self, task: Scheduled) -> None:
        spans = task.spans()
        self._written[task.core].add(spans[Port.OUTPUT])
        for span in spans.values():
            self._used[task.core].add(span)

    def crosses_cores(self, task: Scheduled) -> bool:
        return any(
            theirs.overlaps(span)
            for port, span in task.spans().items()
            for core, theirs in enumerate(self._used if port is Port.OUTPUT else self._written)
            if core != task.core
        )
