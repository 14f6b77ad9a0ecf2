"""Runs jobs through the vendor's kernel driver. The structs follow its `rknpu_ioctl.h`."""

import errno
import mmap
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_int32, c_int64, c_uint32, c_uint64
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import NoReturn

import numpy as np

from irc.diagnostics import IrcError, error
from irc.npu.cost import Timing
from irc.npu.registers import BY_NAME, TRAILER_WORDS, Block, split_command
from irc.options import CORES
from irc.program.steps import Task
from irc.program.templates import writes_to
from irc.runtime import receipt
from irc.runtime.cores import FEWEST_CORES, Cores
from irc.runtime.device import TOO_FEW_CORES, Buffer, Device, JobLimits, Launch, Submission, Tick
from irc.runtime.drm import WORD, Commands, MappedBuffer, Node, Request, fields, hang
from irc.tensor import Array, round_up

_NON_CONTIGUOUS, _CACHEABLE, _KERNEL_MAPPING = 1, 2, 8
# Without this flag, the addresses of freed buffers are not available to other processes. Drivers
# before 0.9.7 ignore it.
_LIMIT_IOVA_ALIGNMENT = 0x400
_MEMORY_FLAGS = _NON_CONTIGUOUS | _CACHEABLE | _LIMIT_IOVA_ALIGNMENT
_TO_DEVICE, _FROM_DEVICE = 1, 2
_CACHE_LINE = 64
_PC_MODE, _PING_PONG = 1, 4
_DPU_DONE, _PPU_DONE, _ALL_INTERRUPTS = 0x300, 0xC00, 0x1FFFF
_TIMEOUT_MS = 6000
_THIRD_CORE = 4
_HANGS: dict[int | None, str] = {
    errno.ETIMEDOUT: f"the driver reset it after {_TIMEOUT_MS} ms",
    errno.EINVAL: "the driver reset it because of another job, perhaps another program's",
    errno.EINTR: "the wait for them was interrupted, and they may still be running",
}


class Submit(Request):
    index = 0x41
    _fields_ = fields(
        flags=c_uint32,
        timeout=c_uint32,
        task_start=c_uint32,
        task_number=c_uint32,
        task_counter=c_uint32,
        priority=c_int32,
        task_obj_addr=c_uint64,
        iommu_domain_id=c_uint32,
        task_base_addr=c_uint64,
        hw_elapse_time=c_int64,
        core_mask=c_uint32,
        fence_fd=c_int32,
        subcore_task=c_uint32 * 2 * 5,
    )


class MemCreate(Request):
    """The short version of this request, which both old and new drivers accept."""

    index = 0x42
    _fields_ = fields(
        handle=c_uint32,
        flags=c_uint32,
        size=c_uint64,
        obj_addr=c_uint64,
        dma_addr=c_uint64,
        sram_size=c_uint64,
    )


class MemMap(Request):
    index = 0x43
    _fields_ = fields(handle=c_uint32, offset=c_uint64)


class MemDestroy(Request):
    index = 0x44
    _fields_ = fields(handle=c_uint32, obj_addr=c_uint64)


class MemSync(Request):
    index = 0x45
    _fields_ = fields(flags=c_uint32, obj_addr=c_uint64, offset=c_uint64, size=c_uint64)


TASK = np.dtype(
    [
        ("flags", "<u4"),
        ("op_idx", "<u4"),
        ("enable_mask", "<u4"),
        ("int_mask", "<u4"),
        ("int_clear", "<u4"),
        ("int_status", "<u4"),
        ("regcfg_amount", "<u4"),
        ("regcfg_offset", "<u4"),
        ("regcmd_addr", "<u8"),
    ]
)


class _Object(MappedBuffer):
    def __init__(self, node: Node, created: MemCreate, mapping: mmap.mmap) -> None:
        super().__init__(node, created.dma_addr, mapping)
        self.kernel_pointer: int = created.obj_addr

    def _synced_span(self, start: int, stop: int) -> range:
        return range(start - start % _CACHE_LINE, round_up(stop, _CACHE_LINE))

    def _sync_for_cpu(self, span: range) -> None:
        self._sync(_FROM_DEVICE, span)

    def _sync_for_device(self, span: range) -> None:
        self._sync(_TO_DEVICE, span)

    def _sync(self, direction: int, span: range) -> None:
        request = MemSync(direction, self.kernel_pointer, span.start, len(span))
        with self.node.failing_to("sync a buffer"):
            self.node.call(request)


class Rknpu(Device):
    name = "rknpu"
    # The program controller counts at most 4095 tasks. Jobs are kept short because signals are
    # blocked during the wait, so Ctrl-C takes effect only after the job.
    limits = JobLimits(
        tasks=4095, timing=Timing(clock_mhz=300), usual_us=1e6, longest_us=_TIMEOUT_MS * 1e3 / 2
    )

    def __init__(self, node: Node, cores: int, chain: bool) -> None:
        self._node, self.version = node, node.version()
        # The device is busy with a run on each free set of cores, and one more being packed.
        self.depth = CORES // cores + 1
        self._cores = Cores.of_this_process()
        self._hang: IrcError | None = None
        if not chain:
            self.limits = replace(self.limits, tasks=1)
        if cores > FEWEST_CORES and (count := self._cores.count(self._has_third_core)) < cores:
            message = (
                f"this program's layers are split over {cores} cores, and this chip has {count}"
            )
            raise error(TOO_FEW_CORES, f"{message}; compile it with --cores {count}")

    def allocate(self, size: int, owner: ExitStack, flags: int = 0) -> _Object:
        with self._node.allocating(size) as pages:
            created = MemCreate(flags=_MEMORY_FLAGS | flags, size=pages)
            self._node.call(created)
            destroy = MemDestroy(handle=created.handle, obj_addr=created.obj_addr)
            owner.callback(self._node.release, destroy)
            place = MemMap(handle=created.handle)
            self._node.call(place)
            return _Object(self._node, created, self._node.map(pages, place.offset, owner))

    def prepare(
        self,
        submissions: Sequence[Submission],
        read: Sequence[Buffer],
        written: Sequence[Buffer],
        owner: ExitStack,
    ) -> list[Launch]:
        requests = self._requests(submissions, [*read, *written], owner)
        return [partial(self._launch, *each) for each in zip(requests, submissions, strict=True)]

    def _requests(
        self, submissions: Sequence[Submission], buffers: Sequence[Buffer], owner: ExitStack
    ) -> list[Submit]:
        jobs = [job for submission in submissions for job in submission]
        tasks = [task for job in jobs for task in job]
        ranges = [range(*ends) for ends in pairwise(accumulate(map(len, jobs), initial=0))]
        commands = Commands(jobs, buffers)
        words = self.allocate(commands.size, owner)
        table = self.allocate(len(tasks) * TASK.itemsize, owner, _KERNEL_MAPPING)
        commands.write(words.for_cpu())
        _link(words.for_cpu(), words.address, commands, ranges)
        _describe(table.for_cpu(), tasks, words.address, commands)
        words.for_device()
        table.for_device()
        spans = iter(ranges)
        return [_request(each, list(islice(spans, len(each))), table) for each in submissions]

    def _launch(self, request: Submit, submission: Submission, tick: Tick) -> None:
        with self._cores.holding(len(submission), self._has_third_core):
            if code := self._submit(request):
                self._stop(submission, code)
        tick(sum(map(len, submission)))

    def _submit(self, request: Submit) -> int | None:
        """Run the job. Return None if it finished, or else the errno.

        The submit is never retried. In an old driver a signal ends the wait while the job keeps
        running, and running the job twice is unsafe because it may have overwritten its own input.
        """
        if self._hang:  # Another job hung while this one was waiting for its cores.
            raise IrcError(*self._hang.diagnostics)
        with self._node.failing_to("run a job"):
            try:
                # Pass a copy, because the driver writes into the struct.
                self._node.call_once(Submit.from_buffer_copy(request))
            except OSError as failure:
                if failure.errno not in _HANGS:
                    raise
                return failure.errno
        return None

    def _stop(self, submission: Submission, code: int) -> NoReturn:
        self._hang = hang(submission, _HANGS[code])
        raise IrcError(*self._hang.diagnostics)

    def _has_third_core(self) -> bool:
        """Detect the third core by submitting a tiny job to it.

        No ioctl reports the number of cores, but the driver refuses a job for a core that the chip
        lacks.
        """
        with ExitStack() as owner:
            page = self.allocate(receipt.SIZE, owner)
            receipt.blank(page.for_cpu())
            page.for_device()
            submission = [[receipt.task(page.address)]]
            (request,) = self._requests([submission], [page], owner)
            request.core_mask = _THIRD_CORE
            code = self._submit(request)
            # A reset caused by another job also gives EINVAL. This job is safe to repeat, so try
            # once more.
            if code == errno.EINVAL:
                code = self._submit(request)
            if code and code != errno.EINVAL:
                self._stop(submission, code)
            return not code


def _link(memory: Array, address: int, commands: Commands, jobs: Sequence[range]) -> None:
    """Point each task's trailer at the next task of its job.

    The driver starts only a job's first task, and the hardware follows these links.
    """
    words = memory[: commands.size].view(np.uint64)
    offsets, counts = commands.offsets.tolist(), commands.counts.tolist()
    for job in jobs:
        for task, following in pairwise(job):
            trailer = offsets[task] // WORD + counts[task] - TRAILER_WORDS
            words[trailer] = BY_NAME["PC.BASE_ADDRESS"].word(address + offsets[following])
            words[trailer + 1] = BY_NAME["PC.REGISTER_AMOUNTS"].word(counts[following] // 2 - 1)


def _describe(memory: Array, tasks: Sequence[Task], address: int, commands: Commands) -> None:
    table = memory[: len(tasks) * TASK.itemsize].view(TASK)
    table[:] = 0
    table["op_idx"] = [task.layer for task in tasks]
    table["enable_mask"] = [split_command(task.words.item(-1))[2] for task in tasks]
    table["int_mask"] = np.where(table["enable_mask"] & Block.PPU.enable, _PPU_DONE, _DPU_DONE)
    table["int_clear"] = _ALL_INTERRUPTS
    table["regcfg_amount"] = commands.counts - TRAILER_WORDS
    table["regcfg_offset"] = commands.offsets
    table["regcmd_addr"] = address + commands.offsets


def _request(submission: Submission, spans: Sequence[range], table: _Object) -> Submit:
    # Among linked tasks, loading a lookup table races with the previous task unless ping-pong mode
    # is off.
    lut = BY_NAME["DPU.LUT_ACCESS_DATA"]
    races = any(
        len(job) > 1 and writes_to(t.words, lut).sum() > 1 for job in submission for t in job
    )
    # The only multi-core masks that the driver accepts are 3 and 7, so jobs take the lowest cores.
    # With mask 0 it picks the least busy core. It reads a core's task range from
    # `subcore_task[core]`, or from `subcore_task[core + 2]` if three cores are used.
    cores = len(spans)
    request = Submit(
        flags=_PC_MODE if races else _PC_MODE | _PING_PONG,
        timeout=_TIMEOUT_MS,
        task_start=spans[0].start,
        task_number=sum(map(len, spans)),
        task_obj_addr=table.kernel_pointer,
        core_mask=0 if cores == 1 else (1 << cores) - 1,
        fence_fd=-1,
    )
    for pair, span in enumerate(
        [*spans] * CORES if cores == 1 else spans, 2 if cores == CORES else 0
    ):
        request.subcore_task[pair][:] = span.start, len(span)
    return request
