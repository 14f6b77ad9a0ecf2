"""Skips fetching the weights or features that a core's previous task left in the CBUF."""

from collections.abc import Iterable, Iterator

from irc.npu import cbuf
from irc.npu.tasks import ConvSpec, Port, Spec, TaskDescription


def reusing(tasks: Iterable[TaskDescription]) -> Iterator[Spec]:
    """Yield the specs of one core's consecutive tasks, each with `reuse` set where possible."""
    before = None
    for task in tasks:
        port = before and _still_there(before, task)
        spec, before = task.spec, task
        yield spec._replace(reuse=port) if port and isinstance(spec, ConvSpec) else spec


def _still_there(before: TaskDescription, task: TaskDescription) -> Port | None:
    old, new = before.spec, task.spec
    if not (isinstance(old, ConvSpec) and isinstance(new, ConvSpec)):
        return None
    if old.weight_banks != new.weight_banks:
        return None

    def same(port: Port) -> bool:
        return before.refs[port] == task.refs[port]

    sizes = {}
    resident = cbuf.resident_banks(new.weight_bytes) <= new.weight_banks
    if same(Port.WEIGHTS) and resident and _filter_shape(old) == _filter_shape(new):
        sizes[Port.WEIGHTS] = new.weight_bytes
    if same(Port.INPUT) and _fetch(old) == _fetch(new):
        sizes[Port.INPUT] = new.input.nbytes
    # A task can reuse only one operand, so take the larger.
    return max(sizes, key=sizes.__getitem__, default=None)


def _filter_shape(spec: ConvSpec) -> tuple[int, ...]:
    return spec.stored_kernels, spec.input.channels, spec.rows.taps, spec.columns.taps


def _fetch(spec: ConvSpec) -> tuple[object, ...]:
    return spec.input, spec.rows, spec.columns, spec.depthwise
