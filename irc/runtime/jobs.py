"""Turns a batch into what a device runs: relocated tasks, split into jobs."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest

from irc.diagnostics import error
from irc.npu.measure import work_of
from irc.npu.registers import VALUE_SHIFT
from irc.program.steps import Batch, Task
from irc.program.templates import CBUF_CONTROL, VALUE_BITS, without_reuse, writes_to
from irc.runtime.device import Job, JobLimits, Submission


def by_core(batch: Batch) -> list[list[Task]]:
    """Group a batch's tasks by core, leaving out idle cores."""
    cores = sorted({task.core for task in batch.tasks})
    return [[task for task in batch.tasks if task.core == core] for core in cores]


def by_layer(batch: Batch) -> Iterator[Batch]:
    """Split a batch into one batch for each layer, so that each layer can be timed."""
    queues = [
        deque((layer, tuple(tasks)) for layer, tasks in groupby(core, lambda task: task.layer))
        for core in by_core(batch)
    ]
    while queues := [queue for queue in queues if queue]:
        layer = min(queue[0][0] for queue in queues)
        due = [queue.popleft()[1] for queue in queues if queue[0][0] == layer]
        yield Batch(tuple(task for tasks in due for task in tasks))


def submissions(batch: Batch, limits: JobLimits, addresses: Mapping[int, int]) -> list[Submission]:
    """Split a batch into submissions that keep the device's limits, and relocate their tasks.

    `addresses` maps each region to its address on the device.
    """
    cores = [[_relocated(job, addresses) for job in _cut(core, limits)] for core in by_core(batch)]
    return [[job for job in jobs if job] for jobs in zip_longest(*cores)]


def _cut(tasks: Sequence[Task], limits: JobLimits) -> Iterator[Job]:
    job: list[Task] = []
    elapsed = 0.0
    for task in tasks:
        cost = limits.timing.task(work_of(task.words)) if limits.timing else 0
        if cost > limits.longest_us:
            message = (
                f"one task of {task.op} would take an estimated {cost / 1e3:.0f} ms at the "
                "slowest clock, too near the driver's time-out; split that layer"
            )
            raise error("task-too-long", message)
        if job and (len(job) == limits.tasks or elapsed + cost > limits.usual_us):
            yield job
            job, elapsed = [], 0
        job.append(task)
        elapsed += cost
    yield job


def _relocated(job: Job, addresses: Mapping[int, int]) -> Job:
    tasks = []
    # What an earlier job left in the CBUF may be gone, so the job's first convolution must not
    # reuse it.
    cbuf_is_ours = False
    for task in job:
        words = task.words.copy()
        if not cbuf_is_ours and writes_to(words, CBUF_CONTROL).any():
            words, cbuf_is_ours = without_reuse(words), True
        for index, region in task.relocations:
            word = words.item(index)
            moved = word + (addresses.get(region, 0) << VALUE_SHIFT)
            words[index] = word & ~VALUE_BITS | moved & VALUE_BITS
        tasks.append(replace(task, words=words, relocations=()))
    return tasks
