"""Skipping the fetch of weights or features that a core's previous task left in the CBUF."""

from collections.abc import Iterator

from irc.codegen.routes import doubts
from irc.codegen.schedule import Scheduled
from irc.npu import cbuf
from irc.npu.tasks import ConvSpec, Port
from irc.options import Options


def with_reuse(batch: list[Scheduled], options: Options) -> Iterator[Scheduled]:
    previous: dict[int, Scheduled] = {}
    for task in batch:
        before, previous[task.core] = previous.get(task.core), task
        if before and isinstance(task.spec, ConvSpec) and (port := _still_there(before, task)):
            reusing = task.spec._replace(reuse=port)
            if doubts([reusing], options) == doubts([task.spec], options):
                task = task._replace(spec=reusing)
        yield task


def _still_there(before: Scheduled, task: Scheduled) -> Port | None:
    old, new = before.spec, task.spec
    if not (isinstance(old, ConvSpec) and isinstance(new, ConvSpec)):
        return None
    if before.layer != task.layer or old.weight_banks != new.weight_banks:
        return None

    def same(port: Port) -> bool:
        return before.addresses[port] == task.addresses[port]

    resident = cbuf.resident_banks(new.weight_bytes) <= new.weight_banks
    if same(Port.WEIGHTS) and resident and _filter_shape(old) == _filter_shape(new):
        return Port.WEIGHTS
    return Port.INPUT if same(Port.INPUT) and old.input == new.input else None


def _filter_shape(spec: ConvSpec) -> tuple[int, ...]:
    return spec.stored_kernels, spec.input.channels, spec.rows.taps, spec.columns.taps
