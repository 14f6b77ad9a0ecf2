"""Computes the "modelled" time, a fixed formula on which the project's speed targets are set.

    a convolution     2 us + features / 12.5 GB/s + max(MAC cycles, DPU cycles, the rest / 16 GB/s)
    any other task    2 us + max(all bytes / 13 GB/s, DPU cycles)
    a batch           7 us on one core or 22 on several + max(busiest core, all bytes / 22 GB/s)

A cycle is 1 ns, and loading a lookup table adds 2 us. The constants were fitted to layers that the
vendor's runtime timed on boards. The formula does not see the host, and the compiler never
consults it, so refitting the compiler's own cost model does not move a target.
"""

from collections import Counter

from irc.npu.cost import Work
from irc.npu.measure import work_of
from irc.program import Program
from irc.program.steps import Batch

MHZ, SWEEP_BYTES_PER_US = 1000, 13_000
_FEATURE_BYTES_PER_US, _STREAM_BYTES_PER_US, _DRAM_BYTES_PER_US = 12_500, 16_000, 22_000
_TASK_US, _TABLE_US, _SUBMIT_US, _BARRIER_US = 2, 2, 7, 22
_TABLE_WORDS = 1000  # Only a task that loads a table has so many commands.


def modelled_us(program: Program) -> float:
    return sum(_batch_us(step) for step in program.steps if isinstance(step, Batch))


def _batch_us(batch: Batch) -> float:
    busy, traffic = Counter(), 0
    for task in batch.tasks:
        work = work_of(task.words)
        busy[task.core] += _TASK_US + _TABLE_US * (len(task.words) > _TABLE_WORDS) + _work_us(work)
        traffic += work.traffic
    start = _BARRIER_US if len(busy) > 1 else _SUBMIT_US
    return start + max(*busy.values(), traffic / _DRAM_BYTES_PER_US)


def _work_us(work: Work) -> float:
    cycles = max(work.mac_cycles, work.dpu_cycles) / MHZ
    if not work.mac_cycles:
        return max(work.traffic / SWEEP_BYTES_PER_US, cycles)
    streams = (work.traffic - work.input_bytes) / _STREAM_BYTES_PER_US
    return work.input_bytes / _FEATURE_BYTES_PER_US + max(cycles, streams)
