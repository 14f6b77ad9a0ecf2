"""Running a program that is too large for the address space through one reused window.

All regions stay in host memory. Each batch is cut into runs of tasks whose memory fits the
window, and that memory is copied in before a run and, where it was written, out after it.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from irc.codegen.intervals import AddressSet, Span
from irc.codegen.schedule import Scheduled
from irc.diagnostics import error
from irc.npu.tasks import Port
from irc.program.program import Layer
from irc.program.steps import Address, Copy


def paged(
    batch: list[Scheduled], window: Span, layers: list[Layer]
) -> Iterator[Copy | list[Scheduled]]:
    run: list[Scheduled] = []
    needed = AddressSet()
    for task in batch:
        _add(needed, task)
        if needed.size > window.size and run:
            yield from _through(window, run)
            run, needed = [], AddressSet()
            _add(needed, task)
        if needed.size > window.size:
            message = f"one task of {layers[task.layer].origin} spans {needed.size:,} bytes"
            raise error("address-window", f"{message}, and the window has {window.size:,}")
        run.append(task)
    yield from _through(window, run)


def _add(addresses: AddressSet, task: Scheduled) -> None:
    for span in task.spans().values():
        addresses.add(span)


def _through(window: Span, run: list[Scheduled]) -> Iterator[Copy | list[Scheduled]]:
    needed, written = AddressSet(), AddressSet()
    for task in run:
        _add(needed, task)
        written.add(task.spans()[Port.OUTPUT])
    starts = [span.start for span in needed]
    offsets = list(accumulate((span.size for span in needed), initial=0))

    def inside(address: Address) -> Address:
        index = bisect_right(starts, address) - 1
        return Address(window.start.region, offsets[index] + address.offset - starts[index].offset)

    # Outputs are copied in too: a task's span has gaps, which must come back as they were.
    yield from (Copy(start, inside(start), size, run[0].layer) for start, size in needed)
    yield [
        task._replace(addresses={port: inside(address) for port, address in task.addresses.items()})
        for task in run
    ]
    yield from (Copy(inside(start), start, size, run[-1].layer) for start, size in written)
