"""Pages a program that is too large for the NPU's address space through one reused window.

All regions stay in host memory. Each batch is split into groups of consecutive tasks whose memory
fits the window. That memory is copied in before the group runs, and the written part is copied out
afterwards. A task that spans more than the window runs alone, on gap-free copies of its operands,
and in pieces if necessary.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import TypeAlias

from irc.codegen.allocate import ALIGNMENT, Memory
from irc.codegen.intervals import AddressSet, Span
from irc.codegen.schedule import Scheduled
from irc.diagnostics import error
from irc.npu.split_task import Along, cuts, gathered, piece, strides_far
from irc.npu.tasks import Port, Spec, TaskDescription, extents
from irc.program.program import Layer
from irc.program.steps import Address, Copy
from irc.tensor import round_up

Paged: TypeAlias = Iterator[Copy | list[Scheduled]]


def paged(batch: list[Scheduled], window: Span, memory: Memory, layers: list[Layer]) -> Paged:
    run: list[Scheduled] = []
    needed = AddressSet()
    for task in batch:
        _add(needed, task)
        far = strides_far(task.task.spec)
        if run and (far or needed.size > window.size):
            yield from _through(window, run)
            run, needed = [], AddressSet()
            _add(needed, task)
        if needed.size <= window.size and not far:
            run.append(task)
            continue
        for part in _fitting(task.task, window.size, layers[task.layer].origin):
            yield from _alone(window, Scheduled.placed(task.core, task.layer, part, memory))
        needed = AddressSet()
    if run:
        yield from _through(window, run)


def _add(addresses: AddressSet, task: Scheduled) -> None:
    for span in task.spans().values():
        addresses.add(span)


def _through(window: Span, run: list[Scheduled]) -> Paged:
    needed, written = AddressSet(), AddressSet()
    for task in run:
        _add(needed, task)
        written.add(task.spans()[Port.OUTPUT])
    starts = [span.start for span in needed]
    offsets = list(accumulate((span.size for span in needed), initial=0))

    def inside(address: Address) -> Address:
        index = bisect_right(starts, address) - 1
        return Address(window.start.region, offsets[index] + address.offset - starts[index].offset)

    # Outputs are copied in too, because the gaps in a task's output must be copied back unchanged.
    yield from (Copy(start, inside(start), size, run[0].layer) for start, size in needed)
    yield [
        task._replace(addresses={port: inside(address) for port, address in task.addresses.items()})
        for task in run
    ]
    yield from (Copy(inside(start), start, size, run[-1].layer) for start, size in written)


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


def _alone(window: Span, task: Scheduled) -> Paged:
    region, room = window.start.region, _room(task.task.spec)
    starts = dict(zip(room, accumulate(room.values(), initial=0), strict=False))

    def copies(port: Port) -> Iterator[tuple[Address, Address, int]]:
        offsets, size = task.runs(port)
        for index, offset in enumerate(offsets.tolist()):
            outside = task.addresses[port]._replace(offset=offset)
            yield outside, Address(region, starts[port] + index * size), size

    for port in room:
        if port is not Port.OUTPUT:
            yield from (Copy(*copy, task.layer) for copy in copies(port))
    addresses = {port: Address(region, start) for port, start in starts.items()}
    yield [
        task._replace(task=task.task._replace(spec=gathered(task.task.spec)), addresses=addresses)
    ]
    for outside, inside, size in copies(Port.OUTPUT):
        yield Copy(inside, outside, size, task.layer)
