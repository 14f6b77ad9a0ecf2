"""Pages a program that is too large for the NPU's address space through one reused window.

All regions stay in host memory. Each batch is split into groups of consecutive tasks whose memory
fits the window. That memory is copied in before the group runs, and the written part is copied out
afterwards. A task that spans more than the window runs alone, on gap-free copies of its operands,
and in pieces if necessary.
"""

from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import TypeAlias

from irc.codegen.allocate import ALIGNMENT, Memory
from irc.codegen.intervals import RunSet
from irc.codegen.schedule import Scheduled, runs_of
from irc.diagnostics import error
from irc.npu.split_task import Along, cuts, gathered, piece, strides_far
from irc.npu.tasks import Port, Spec, TaskDescription, extents
from irc.options import MAX_REGION_BYTES
from irc.program.program import Layer
from irc.program.steps import Address, Copy, Region, RegionKind
from irc.tensor import round_up

Paged: TypeAlias = Iterator[Copy | list[Scheduled]]


class Pager:
    """Pages a program's batches if its memory exceeds the address window, and else keeps them."""

    def __init__(self, memory: Memory, layers: list[Layer], address_window: int) -> None:
        self._memory, self._layers = memory, layers
        self._window, self._room = len(memory.regions), min(address_window, MAX_REGION_BYTES)
        self._used = 0  # the bytes of the window that some batch needs
        sizes = [region.size for region in memory.regions]
        self._fits = sum(sizes) <= address_window and max(sizes, default=0) <= MAX_REGION_BYTES
        if not self._fits and any(region.kind is RegionKind.STATE for region in memory.regions):
            message = (
                f"a step with state must fit the NPU's addresses, and needs {sum(sizes):,} bytes"
            )
            raise error("address-window", f"{message}; take a shorter step or smaller frames")

    def regions(self) -> tuple[Region, ...]:
        """Return the program's regions, once all its batches have been paged."""
        regions = tuple(replace(region, on_device=self._fits) for region in self._memory.regions)
        return regions if self._fits else (*regions, Region(RegionKind.WINDOW, self._used))

    def paged(self, batches: list[list[Scheduled]]) -> Paged:
        for batch in batches:
            yield from [batch] if self._fits else self._in_groups(batch)

    def _in_groups(self, batch: list[Scheduled]) -> Paged:
        group: list[Scheduled] = []
        needed = _spanned([])
        for entry in batch:
            own, far = _spanned([entry]), strides_far(entry.task.spec)
            needed |= own
            if group and (far or needed.nbytes > self._room):
                yield from self._together(group)
                group, needed = [], own
            if needed.nbytes <= self._room and not far:
                group.append(entry)
                continue
            for part in _fitting(entry.task, self._room, self._layers[entry.layer].origin):
                yield from self._alone(
                    Scheduled.placed(entry.core, entry.layer, part, self._memory)
                )
            needed = _spanned([])
        if group:
            yield from self._together(group)

    def _places(self, sizes: Iterable[int]) -> list[Address]:
        """Return the addresses of blocks of these sizes, one after another in the window."""
        *offsets, end = accumulate(sizes, initial=0)
        self._used = max(self._used, end)
        return [Address(self._window, offset) for offset in offsets]

    def _together(self, group: list[Scheduled]) -> Paged:
        needed, written = _spanned(group).runs(), _spanned(group, [Port.OUTPUT]).runs()
        starts, places = [start for start, _ in needed], self._places(size for _, size in needed)

        def inside(address: Address) -> Address:
            index = bisect_right(starts, address) - 1
            return _plus(places[index], address.offset - starts[index].offset)

        # Outputs are copied in too, because the gaps in an output must be copied back unchanged.
        yield from (Copy(start, inside(start), size, group[0].layer) for start, size in needed)
        yield [
            entry._replace(addresses={port: inside(at) for port, at in entry.addresses.items()})
            for entry in group
        ]
        yield from (Copy(inside(start), start, size, group[-1].layer) for start, size in written)

    def _alone(self, entry: Scheduled) -> Paged:
        spec, room = entry.task.spec, _room(entry.task.spec)
        places = dict(zip(room, self._places(room.values()), strict=True))

        def copies(port: Port) -> Iterator[Copy]:
            offsets, size = runs_of(spec, port)
            for index, offset in enumerate(offsets.tolist()):
                ends = _plus(entry.addresses[port], offset), _plus(places[port], index * size)
                source, target = reversed(ends) if port is Port.OUTPUT else ends
                yield Copy(source, target, size, entry.layer)

        yield from (copy for port in room if port is not Port.OUTPUT for copy in copies(port))
        yield [entry._replace(task=entry.task._replace(spec=gathered(spec)), addresses=places)]
        yield from copies(Port.OUTPUT)


def _plus(address: Address, count: int) -> Address:
    return Address(address.region, address.offset + count)


def _spanned(entries: list[Scheduled], ports: Container[Port] = tuple(Port)) -> RunSet:
    """Return the memory of the tasks' operands, each from its first byte to its last."""
    return RunSet.of(
        (entry.addresses[port], [0], size)
        for entry in entries
        for port, size in extents(entry.task.spec).items()
        if port in ports
    )


def _room(spec: Spec) -> dict[Port, int]:
    return {port: round_up(size, ALIGNMENT) for port, size in extents(gathered(spec)).items()}


def _fitting(task: TaskDescription, room: int, name: str) -> Iterator[TaskDescription]:
    """Halve a task repeatedly until each piece fits in `room` bytes.

    Each split is along the axis that duplicates the least data.
    """

    def size(task: TaskDescription) -> int:
        return sum(_room(task.spec).values())

    if size(task) <= room:
        yield task
        return
    halvings = []
    for along in Along:
        if places := cuts(task.spec, along):
            half, length = places[len(places) // 2], along.length(task.spec.output)
            halvings.append([piece(task, along, 0, half), piece(task, along, half, length - half)])
    if not halvings:
        message = f"the smallest task of {name} needs {size(task):,} bytes"
        raise error("address-window", f"{message}, and the window has {room:,}")
    for part in min(halvings, key=lambda halves: sum(map(size, halves))):
        yield from _fitting(part, room, name)
