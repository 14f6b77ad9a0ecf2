"""From a batch to what a device is given: relocated tasks, cut into jobs."""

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
    """The tasks of each core that has any."""
    cores = sorted({task.core for task in batch.tasks})
    return [[task for task in batch.tasks if task.core == core] for core in cores]


def by_layer(batch: Batch) -> Iterator[Batch]:
    """The same work, with a barrier wherever the layer changes."""
    queues = [
        deque((layer, tuple(tasks)) for layer, tasks in groupby(core, lambda task: task.layer))
        for core in by_core(batch)
    ]
    while queues := [queue for queue in queues if queue]:
        layer = min(queue[0][0] for queue in queues)
        due = [queue.popleft()[1] for queue in queues if queue[0][0] == layer]
        yield Batch(tuple(task for tasks in due for task in tasks))


def submissions(batch: Batch, limits: JobLimits, addresses: Mapping[int, int]) -> list[Submission]:
    """The batch within the device's limits, with each region at its address."""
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
    cbuf_is_ours = False  # what an earlier job left there may be gone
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
