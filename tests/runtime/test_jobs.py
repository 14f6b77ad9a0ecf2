from dataclasses import replace

from irc.npu.cost import Timing
from irc.program.steps import Batch
from irc.runtime.device import JobLimits
from irc.runtime.jobs import by_layer, submissions
from tests.runtime.programs import affine, every_step, refused
from tests.runtime.stand_ins import register

ADDRESSES = dict.fromkeys(range(4), 0x1000)


def test_only_a_jobs_first_convolution_loses_its_reuse_bit():
    add, (fetches, reuses) = affine().tasks[0], every_step().tasks
    batch = Batch((fetches, reuses, add, add, reuses, reuses))
    jobs = [job for (job,) in submissions(batch, JobLimits(tasks=3), ADDRESSES)]
    bits = [[register(task.words, 0x1040) >> 13 & 1 for task in job] for job in jobs]
    assert bits == [[0, 1, 0], [0, 0, 1]]
    assert register(reuses.words, 0x1040) >> 13 & 1


def test_cores_with_fewer_jobs_sit_out_the_later_submissions():
    tasks = [replace(task, core=int(n > 0)) for n, task in enumerate(affine().tasks)]
    cut = submissions(Batch(tuple(tasks)), JobLimits(tasks=2), ADDRESSES)
    assert [[len(job) for job in submission] for submission in cut] == [[1, 2], [2], [1]]


def test_a_task_that_would_outlast_the_time_out_is_refused():
    with refused("task-too-long", "one task of y .* estimated"):
        submissions(
            Batch(tuple(every_step().tasks)),
            JobLimits(timing=Timing(clock_mhz=1), longest_us=30),
            ADDRESSES,
        )


def test_splitting_by_layer_keeps_each_cores_order():
    order = [(0, 2), (0, 1), (1, 1), (1, 1), (1, 2)]
    tasks = [replace(affine().tasks[0], core=core, layer=layer) for core, layer in order]
    parts = [[(t.core, t.layer) for t in part.tasks] for part in by_layer(Batch(tuple(tasks)))]
    assert parts == [[(1, 1), (1, 1)], [(0, 2), (1, 2)], [(0, 1)]]
