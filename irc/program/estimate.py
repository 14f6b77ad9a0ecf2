"""Estimates when each task and host step of a program runs, using the cost model."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from irc.npu.cost import TIMINGS, Timing, Work, host_us, packing_us
from irc.npu.layout import Layout, lanes
from irc.npu.measure import work_of
from irc.ops import IndexPut
from irc.program.contents import Contents
from irc.program.kernels import kernel_us
from irc.program.steps import (
    Address,
    Batch,
    Compute,
    Copy,
    HostStep,
    PackWeights,
    Task,
)
from irc.program.strided_copy import BYTES, StridedCopy, adjacent_channels
from irc.tensor import TensorType


@dataclass(frozen=True)
class Event:
    """A task or a host step on the estimated timeline. Times are in microseconds."""

    step: Task | HostStep
    start: float
    duration: float
    work: Work

    @property
    def end(self) -> float:
        return self.start + self.duration


def timeline(program: Contents) -> list[Event]:
    """Return the estimated start and duration of every task and host step.

    The first task of each core in a batch includes the driver's time to submit it.

    The first host step between two batches includes the time that the host's thread takes to wake.
    A batch that runs only in every n-th step of a sequence is counted at 1/n of its time.
    """
    timing = TIMINGS[program.target]
    events: list[Event] = []
    now = 0.0
    batches = (n for n, step in enumerate(program.steps) if isinstance(step, Batch) and step.every)
    last_batch = max(batches, default=0)
    for number, step in enumerate(program.steps):
        if isinstance(step, Batch):
            added = list(_batch_events(step, now, timing))
        else:
            waits = number < last_batch and bool(events) and isinstance(events[-1].step, Task)
            added = [Event(step, now, step_us(step) + waits * timing.wake_us, Work())]
        events += added
        now = max((event.end for event in added), default=now)
    return events


def _batch_events(batch: Batch, start: float, timing: Timing) -> Iterator[Event]:
    works = [work_of(task.words) for task in batch.tasks]
    alone = [timing.task(work) for work in works]
    busy: dict[int, float] = defaultdict(float)
    for task, time in zip(batch.tasks, alone, strict=True):
        busy[task.core] += time
    if not busy:
        return
    # If the DRAM bandwidth is the bottleneck, every task is slowed by the same factor.
    stretch = timing.together(busy.values(), sum(w.traffic for w in works)) / max(busy.values())
    clocks = dict.fromkeys(busy, start)
    start_us = timing.barrier_us if len(busy) > 1 else timing.submit_us
    for task, time, work in zip(batch.tasks, alone, works, strict=True):
        duration = time * stretch + (start_us if clocks[task.core] == start else 0)
        duration = duration / batch.every if batch.every else 0
        yield Event(task, clocks[task.core], duration, work)
        clocks[task.core] += duration


def step_us(step: HostStep) -> float:
    match step:
        case Compute(address=Address(), input_types=[TensorType() as updates, *_]):
            # A cache update touches only the new elements.
            return kernel_us(IndexPut(), [updates], updates)
        case Compute():
            return kernel_us(step.op, step.input_types, step.result)
        case Copy():
            return host_us(step.size)
        case PackWeights():
            return host_us(step.block.nbytes)
    return transfer_us(step.layout, step.copy) if step.copy else packing_us(step.layout.nbytes)


def transfer_us(layout: Layout, copy: StridedCopy) -> float:
    """Estimate a pack or an unpack that applies `copy`.

    The moves and the conversion take one pass over the data. Adding a border takes a second pass,
    and gathering its windows as planes takes a third.
    """
    run = adjacent_channels(layout, copy.staging(layout).map)
    read = min(copy.source.size, copy.map.size) * copy.source.dtype.itemsize  # A crop reads less.
    nbytes = max(read, copy.result.nbytes, layout.nbytes)
    if border := copy.border:
        padded = math.prod(border.padded_shape) * copy.dtype.itemsize
        nbytes = max(read, padded) + layout.nbytes + (not run) * copy.result.nbytes
    if run and copy.source.dtype in BYTES:
        nbytes //= 2  # Interleaved bytes are only copied, which is twice as fast.
    lookups = copy.source.size if copy.columns > 1 else 0
    if run in (0, layout.channels) or run % lanes(layout.dtype) == 0:
        return packing_us(nbytes, lookups)
    # A pixel's channels are copied in pieces, which end with each run and with each atom.
    pieces = layout.channels // run + layout.channels // lanes(layout.dtype)
    return packing_us(nbytes, lookups, layout.frames * layout.area * pieces)
