"""Computes the statistics that `Program.summary()` returns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from irc.npu.measure import vendor_cycles
from irc.npu.modes import Evidence
from irc.ops import npu
from irc.options import Place
from irc.program.contents import Contents
from irc.program.dataflow import task_modes
from irc.program.estimate import Event, timeline
from irc.program.fixed import fixed_steps
from irc.program.measurement import Measurement
from irc.program.steps import Batch, Compute, RegionKind, Task
from irc.stepping.timing import Stepping


def summarize(program: Contents, fixed: Collection[str] = ()) -> dict[str, Any]:
    once = fixed_steps(program, fixed)
    repeated = tuple(step for at, step in enumerate(program.steps) if at not in once)
    events = timeline(replace(program, steps=repeated))
    microseconds = max((event.end for event in events), default=0.0)
    on_host = [layer for layer in program.layers if layer.place is Place.HOST]
    sizes: Counter[RegionKind] = Counter()
    for region in program.regions:
        sizes[region.kind] += region.size
    modes = Counter(mode for used in task_modes(program).values() for mode in used)
    host_weights = sum(array.nbytes for array in program.host_constants.values())
    return {
        "name": program.name,
        "target": str(program.target),
        "cores": program.cores,
        "precision": program.precision and str(program.precision),
        "inputs": {name: str(type) for name, type in program.inputs.items()},
        "outputs": {name: str(type) for name, type in program.outputs.items()},
        **({"variants": list(map(summarize, program.variants))} if program.variants else {}),
        "tasks": len(program.tasks),
        "batches": sum(isinstance(step, Batch) for step in program.steps),
        "host_ops": [layer.operator for layer in on_host],
        "host_steps": [
            {"name": layer.origin, "operator": layer.operator, "reason": layer.reason}
            for layer in on_host
        ],
        "wide_layers": [
            {"name": name, "reason": reason} for name, reason in _float32_layers(program).items()
        ],
        **_accuracy(program.measurement or Measurement()),
        "weight_bytes": sizes[RegionKind.CONSTANTS] + host_weights,
        "scratch_bytes": sizes[RegionKind.SCRATCH] + sizes[RegionKind.EXCHANGE],
        "packed_input_bytes": sizes[RegionKind.INPUTS],
        **(_stepping_summary(program, program.stepping, microseconds) if program.stepping else {}),
        "traffic_bytes": sum(event.work.traffic for event in events),
        "useful_macs": sum(layer.useful_macs for layer in program.layers),
        "mac_cycles": sum(event.work.mac_cycles for event in events),
        "vendor_formula_cycles": sum(vendor_cycles(task.words) for task in program.tasks),
        "estimated_us": round(microseconds, 1),
        "estimated_host_us": _microseconds([e for e in events if not isinstance(e.step, Task)]),
        "per_core": [_core_summary(events, core) for core in range(program.cores)],
        "unproven_modes": {
            mode.name: {"evidence": mode.evidence.name.lower(), "tasks": tasks}
            for mode, tasks in sorted(modes.items(), key=lambda item: item[0].name)
            if mode.evidence is not Evidence.REPORTED
        },
    }


def _accuracy(measurement: Measurement) -> dict[str, Any]:
    return {
        "measured_error": dict(measurement.errors),
        "measured_on": {"samples": measurement.samples, "probes": measurement.probes},
        "remedies": [
            {"remedy": str(x.kind), "layers": list(x.layers), "estimated_us": x.microseconds}
            for x in measurement.remedies
        ],
        "float16_estimated_us": measurement.float16_microseconds,
    }


def _float32_layers(program: Contents) -> dict[str, str]:
    """Map each of the user's layers that stays in float32 to the first reason recorded for it."""
    reasons: dict[str, str] = {}
    for layer in program.layers:
        if layer.precision and layer.place is not Place.EDGE:
            reasons.setdefault(layer.origin, layer.precision)
    return reasons


def _stepping_summary(program: Contents, stepping: Stepping, microseconds: float) -> dict[str, Any]:
    """Return the summary's entries for a program that runs in steps. Delays are in input frames."""
    tracks = stepping.tracks
    step = next((tracks[name].cadence.rate for name in program.inputs if name in tracks), None)
    cadences = [tracks[name].cadence for name in program.outputs if name in tracks]
    on_host = {
        step.op.state: step.result.nbytes
        for step in program.steps
        if isinstance(step, Compute) and isinstance(step.op, npu.Stateful)
    }
    return {
        "step": step,
        "time_axes": {name: track.axis for name, track in tracks.items()},
        "delay_frames": max(
            (math.ceil(c.delay * (step or 1) / c.rate) for c in cadences), default=0
        ),
        "estimated_us_per_frame": round(microseconds / (step or 1), 1),
        "state_bytes": sum(ring.nbytes for ring in program.rings) + sum(on_host.values()),
        "states": {name: str(type) for name, type in stepping.states.items()},
        "sliding": dict(stepping.sliding),
    }


def _core_summary(events: list[Event], core: int) -> dict[str, float]:
    own = [event for event in events if isinstance(event.step, Task) and event.step.core == core]
    cycles = sum(event.work.mac_cycles for event in own)
    return {"tasks": len(own), "mac_cycles": cycles, "estimated_us": _microseconds(own)}


def _microseconds(events: list[Event]) -> float:
    return round(sum(event.duration for event in events), 1)
