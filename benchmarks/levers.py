"""Estimates the gain from each way of speeding up a model, alone and all together."""

import math

import irc
from irc.data.arrays import random_inputs
from irc.npu.cost import TIMINGS
from irc.program.estimate import timeline
from irc.program.steps import Batch, Task


def _estimated_us(program: irc.Program, *, native: bool = False, batched: bool = False) -> float:
    events = timeline(program)
    total = events[-1].end
    if native:  # A native input needs no packing, so drop the host steps before the first task.
        first = next(n for n, event in enumerate(events) if isinstance(event.step, Task))
        total -= sum(event.duration for event in events[:first])
    if not batched:
        timing = TIMINGS[program.target]
        batches = sum(isinstance(step, Batch) for step in program.steps)
        total += (len(program.tasks) - batches) * (timing.submit_us + timing.wake_us)
    return total


def int8_options(graph: irc.Graph) -> dict[str, object]:
    """The fastest int8 program. Its error is not limited, since the weights may be random."""
    samples = [random_inputs(graph.inputs)]
    return {"precision": "int8", "calibration": samples, "max_error": math.inf}


def levers(graph: irc.Graph) -> dict[str, float]:
    """Return the graph's estimated microseconds under each speed-up, including the host's time."""
    int8, plain = int8_options(graph), irc.compile(graph)
    together = irc.compile(graph, cores=3, **int8)
    return {
        "None: float16, one core, a submit for each task": _estimated_us(plain),
        "Native input layout": _estimated_us(plain, native=True),
        "Batched submission (the default)": _estimated_us(plain, batched=True),
        "int8": _estimated_us(irc.compile(graph, **int8)),
        "Three cores, batched": _estimated_us(irc.compile(graph, cores=3), batched=True),
        "All four": _estimated_us(together, native=True, batched=True),
    }
