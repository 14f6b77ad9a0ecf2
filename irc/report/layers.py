"""Describes each layer of a program as a dict that is ready for JSON. All times are estimates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypedDict

from irc.npu.cost import TIMINGS, Timing, Work
from irc.npu.decode import decode
from irc.npu.modes import Mode
from irc.program.dataflow import task_modes
from irc.program.estimate import Event, timeline
from irc.program.program import Layer, Place, Program
from irc.program.steps import Compute, Task, Unpack
from irc.report.text import grouped, size


class CoreShare(TypedDict):
    tasks: int
    mac_cycles: int
    estimated_us: float


class LayerRow(TypedDict):
    index: int  # The layer's position in `Program.layers`.
    name: str
    origin: str  # The name of the source graph's node that this layer came from.
    operator: str
    type: str
    location: str
    place: str  # Where the layer runs: "npu", "host" or "edge" (as part of packing).
    route: str
    reason: str
    tasks: int
    useful_macs: int
    mac_cycles: int
    mac_use: float | None  # Useful MACs, as a share of what the array could do in those cycles.
    traffic_bytes: int
    unpacked_bytes: int  # The bytes of the result that the host reads from the NPU's memory.
    compute_us: float  # The time of its tasks on the busiest core, or of its kernel on the host.
    packing_us: float  # The host's time to convert and copy data to and from the NPU's memory.
    estimated_us: float  # The sum of `compute_us` and `packing_us`.
    # The bottleneck: "MACs", "memory", "task starts", "host" or "packing". It is None at zero cost.
    bound: str | None
    evidence: str | None  # The weakest evidence among its hardware modes; None with no task.
    modes: dict[str, str]  # The evidence for each hardware mode that its tasks use.
    per_core: list[CoreShare]


def layer_rows(program: Program, events: Sequence[Event] | None = None) -> list[LayerRow]:
    """Return a row for each layer.

    Pass the program's timeline as `events` to avoid recomputing it.
    """
    by_layer = grouped((e.step.layer, e) for e in (timeline(program) if events is None else events))
    used = task_modes(program)
    return [
        _row(index, layer, by_layer[index], program, used)
        for index, layer in enumerate(program.layers)
    ]


def _row(
    index: int,
    layer: Layer,
    events: list[Event],
    program: Program,
    used: Mapping[Task, frozenset[Mode]],
) -> LayerRow:
    cores, timing = program.cores, TIMINGS[program.target]
    tasks = [(event.step, event) for event in events if isinstance(event.step, Task)]
    per_core = [_share([e for task, e in tasks if task.core == core]) for core in range(cores)]
    on_host = sum(event.duration for event in events if not isinstance(event.step, Task))
    computing = sum(event.duration for event in events if isinstance(event.step, Compute))
    if layer.place is Place.EDGE:
        computing = 0.0
    packing_us = round(on_host - computing, 1)
    compute_us = round(computing + max(share["estimated_us"] for share in per_core), 1)
    modes = {mode for task, _ in tasks for mode in used[task]}
    capacity = sum(event.work.mac_cycles * _macs_per_cycle(task) for task, event in tasks)
    causes = _causes([event.work for _, event in tasks], timing) if tasks else {"host": computing}
    bound = "packing" if packing_us > compute_us else max(causes, key=causes.__getitem__)
    unpacked = sum(e.step.layout.nbytes for e in events if isinstance(e.step, Unpack))
    route, reason = layer.route, layer.reason
    if unpacked and layer.place is Place.NPU and (route == "view" or not tasks):
        route = "unpacking"
        reason = f"it computes nothing, but the host reads its {size(unpacked)} out of the NPU"
    return {
        "index": index,
        "name": layer.name,
        "origin": layer.origin,
        "operator": layer.operator,
        "type": str(layer.type),
        "location": layer.location,
        "place": str(layer.place),
        "route": route,
        "reason": reason,
        "tasks": len(tasks),
        "useful_macs": layer.useful_macs,
        "mac_cycles": sum(share["mac_cycles"] for share in per_core),
        "mac_use": round(layer.useful_macs / capacity, 4) if capacity else None,
        "traffic_bytes": sum(event.work.traffic for event in events),
        "unpacked_bytes": unpacked,
        "compute_us": compute_us,
        "packing_us": packing_us,
        "estimated_us": round(compute_us + packing_us, 1),
        "bound": bound if compute_us + packing_us else None,
        "evidence": str(max(mode.evidence for mode in modes)) if modes else None,
        "modes": dict(sorted((mode.name, str(mode.evidence)) for mode in modes)),
        "per_core": per_core,
    }


def _share(events: list[Event]) -> CoreShare:
    return {
        "tasks": len(events),
        "mac_cycles": sum(event.work.mac_cycles for event in events),
        "estimated_us": round(sum((event.duration for event in events), 0.0), 1),
    }


def _macs_per_cycle(task: Task) -> int:
    """Return the peak MACs a cycle of the whole array, at this task's dtype.

    A depthwise task uses only one row of the array, but is measured against all of it.
    """
    conv = decode(task.words).body.conv
    if conv is None:
        return 0
    dense = replace(conv.filter, depthwise=False)
    return dense.channel_group * dense.output_group


def _causes(works: list[Work], timing: Timing) -> dict[str, float]:
    """Return the time that MACs, memory and task starts would each take if the others were free."""
    start = timing.task(Work())
    causes = {"MACs": 0.0, "memory": 0.0, "task starts": start * len(works)}
    for work, count in Counter(works).items():
        causes["MACs"] += count * (timing.task(Work(work.mac_cycles)) - start)
        causes["memory"] += count * (timing.task(work._replace(mac_cycles=0)) - start)
    return causes
