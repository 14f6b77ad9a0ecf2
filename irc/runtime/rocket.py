"""Runs jobs through the mainline kernel's driver. The structs follow its `rocket_accel.h`."""

import ctypes
import errno
import mmap
import time
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_int64, c_uint32, c_uint64
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from irc.diagnostics import error
from irc.npu.cost import TIMINGS
from irc.options import Driver
from irc.runtime import receipt
from irc.runtime.device import HANG, Buffer, Device, JobLimits, Launch, Submission, Tick
from irc.runtime.drm import IN, Commands, MappedBuffer, Node, Request, fields, hang
from irc.tensor import Array

# The kernel aborts a job after half a second, but the wait is longer because other programs' jobs
# may be queued first.
_PATIENCE_SECONDS = 10


class GemClose(Request):
    direction, index = IN, 0x09
    _fields_ = fields(handle=c_uint32, pad=c_uint32)


class CreateBo(Request):
    index = 0x40
    _fields_ = fields(size=c_uint32, handle=c_uint32, dma_address=c_uint64, offset=c_uint64)


class Submit(Request):
    direction, index = IN, 0x41
    _fields_ = fields(
        jobs=c_uint64, job_count=c_uint32, job_struct_size=c_uint32, reserved=c_uint64
    )


class PrepBo(Request):
    direction, index = IN, 0x42
    _fields_ = fields(handle=c_uint32, reserved=c_uint32, timeout_ns=c_int64)


class FiniBo(Request):
    direction, index = IN, 0x43
    _fields_ = fields(handle=c_uint32, reserved=c_uint32)


class JobRecord(ctypes.Structure):
    _fields_ = fields(
        tasks=c_uint64,
        in_bo_handles=c_uint64,
        out_bo_handles=c_uint64,
        task_count=c_uint32,
        task_struct_size=c_uint32,
        in_bo_handle_count=c_uint32,
        out_bo_handle_count=c_uint32,
        zero_tail=c_uint64,  # Patched kernels read flags here, and stock kernels ignore the field.
    )


class _Object(MappedBuffer):
    def __init__(self, node: Node, created: CreateBo, mapping: mmap.mmap) -> None:
        super().__init__(node, created.dma_address, mapping)
        self.handle: int = created.handle

    def wait_request(self) -> PrepBo:
        """Build the request that waits for this buffer.

        Its deadline is absolute, so the request can be repeated unchanged after a signal.
        """
        deadline = time.clock_gettime_ns(time.CLOCK_MONOTONIC) + _PATIENCE_SECONDS * 10**9
        return PrepBo(handle=self.handle, timeout_ns=deadline)

    def _sync_for_cpu(self, span: range) -> None:
        with self.node.failing_to("wait for a buffer"):
            try:
                self.node.call(self.wait_request())
            except OSError as failure:
                if failure.errno in (errno.ETIMEDOUT, errno.EBUSY):
                    message = (
                        f"{self.node.path} has not finished a job in {_PATIENCE_SECONDS} s, so "
                        "this session submits nothing more; see `dmesg`, and power-cycle the board "
                        "if the NPU stays stuck"
                    )
                    raise error(HANG, message) from None
                raise

    def _sync_for_device(self, span: range) -> None:
        with self.node.failing_to("sync a buffer"):
            self.node.call(FiniBo(handle=self.handle))


class Rocket(Device):
    """One open descriptor of the `rocket` driver, which keeps one core busy."""

    name = "rocket"
    limits = JobLimits(timing=TIMINGS[Driver.ROCKET], usual_us=100e3, longest_us=400e3)
    depth = 2

    def __init__(self, node: Node) -> None:
        self._node, self.version = node, node.version()

    def allocate(self, size: int, owner: ExitStack) -> _Object:
        with self._node.allocating(size) as pages:
            created = CreateBo(size=pages)
            self._node.call(created)
            owner.callback(self._node.release, GemClose(handle=created.handle))
            return _Object(self._node, created, self._node.map(pages, created.offset, owner))

    def prepare(
        self,
        submissions: Sequence[Submission],
        read: Sequence[Buffer],
        written: Sequence[Buffer],
        owner: ExitStack,
    ) -> list[Launch]:
        page = self.allocate(receipt.SIZE, owner)
        signature = receipt.task(page.address)
        jobs = [[*job, signature] for (job,) in submissions]
        commands = Commands(jobs, [page, *read, *written])
        words = self.allocate(commands.size, owner)
        commands.write(words.for_cpu())
        words.for_device()
        # Wait for the last job at clean-up, because closing a descriptor during a job can crash the
        # kernel.
        owner.callback(lambda: self._node.release(page.wait_request()))
        tasks = np.column_stack([words.address + commands.offsets, commands.counts])
        tasks = tasks.astype(np.uint32)
        # No handle may appear in both the input list and the output list.
        lists = _handles([words, *read]), _handles([page, *written])
        bounds = pairwise(accumulate(map(len, jobs), initial=0))
        return [
            partial(self._launch, tasks[start:stop], *lists, page, submission)
            for (start, stop), submission in zip(bounds, submissions, strict=True)
        ]

    def _launch(
        self,
        tasks: Array,
        read: Array,
        written: Array,
        page: Buffer,
        submission: Submission,
        tick: Tick,
    ) -> None:
        """Submit one job and wait for it, so that no job is ever queued behind one that hangs."""
        receipt.blank(page.for_cpu())
        page.for_device()
        job = JobRecord(
            tasks=tasks.ctypes.data,
            in_bo_handles=read.ctypes.data,
            out_bo_handles=written.ctypes.data,
            task_count=len(tasks),
            task_struct_size=tasks[0].nbytes,
            in_bo_handle_count=len(read),
            out_bo_handle_count=len(written),
        )
        with self._node.failing_to("take a job"):
            size = ctypes.sizeof(job)
            self._node.call(Submit(jobs=ctypes.addressof(job), job_count=1, job_struct_size=size))
        if not receipt.is_signed(page.for_cpu()):
            raise hang(submission, "the kernel dropped the job, or reset the core during it")
        tick(len(submission[0]))


def _handles(buffers: Sequence[Buffer]) -> Array:
    return np.array([b.handle for b in buffers if isinstance(b, _Object)], np.uint32)
