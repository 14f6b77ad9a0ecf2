"""What the two kernel drivers share: both are DRM devices, with buffers that are mapped."""

import ctypes
import errno
import mmap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import c_int32, c_uint64
from typing import ClassVar

import numpy as np

from irc.diagnostics import IrcError, error
from irc.npu.hazards import Validator
from irc.npu.registers import ADDRESS_SPACE
from irc.runtime import kernel
from irc.runtime.device import HANG, Buffer, Job, Submission, out_of_memory
from irc.tensor import Array, round_up

IN, IN_OUT = 1, 3  # the directions of an ioctl's argument, as the kernel sees them
WORD = 8
_TASK_ALIGNMENT = 64  # the PC needs 16
_READ_AHEAD = 32 << 10  # mapped after each buffer, in case the NPU reads past its end
_BUFFER_LIMIT = 1 << 31  # the kernels keep a buffer's size in an int
_NO_MEMORY = (errno.ENOMEM, errno.ENOSPC, errno.EFAULT)  # the last is rknpu's full address space


class Request(ctypes.Structure):
    """The argument of an ioctl, which also knows its number."""

    direction: ClassVar[int] = IN_OUT
    index: ClassVar[int]

    @classmethod
    def number(cls) -> int:
        return cls.direction << 30 | ctypes.sizeof(cls) << 16 | ord("d") << 8 | cls.index


def fields(**types: type) -> list[tuple[str, type]]:
    return list(types.items())


class Version(Request):
    index = 0x00
    _fields_ = fields(
        version=c_int32 * 3,
        name_length=c_uint64,
        name=c_uint64,
        date_and_description=c_uint64 * 4,
    )


class Node:
    """An open descriptor, closed with its `owner`."""

    def __init__(self, path: str, owner: ExitStack) -> None:
        self.path = path
        self._kernel = kernel.SYSTEM
        self._descriptor = self._kernel.open(path)
        owner.callback(self._kernel.close, self._descriptor)

    def driver(self) -> str:
        name = ctypes.create_string_buffer(64)
        self.call(Version(name_length=len(name) - 1, name=ctypes.addressof(name)))
        return name.value.decode(errors="replace")

    def version(self) -> str:
        answer = Version()
        with self.failing_to("give its version"):
            self.call(answer)
        return ".".join(map(str, answer.version))

    def call(self, request: Request) -> None:
        while True:
            with suppress(InterruptedError):
                return self._kernel.ioctl(self._descriptor, request.number(), request)

    def call_once(self, request: Request) -> None:
        """For a call that must not be repeated. This thread's signals wait until it is over."""
        with kernel.signals_blocked():
            self._kernel.ioctl(self._descriptor, request.number(), request)

    def release(self, request: Request) -> None:
        """A call made on the way out, where a failure must not hide an error or stop the rest."""
        with suppress(OSError):
            self.call(request)

    def map(self, size: int, offset: int, owner: ExitStack) -> mmap.mmap:
        mapping = self._kernel.mmap(self._descriptor, size, offset)
        owner.callback(_unmap, mapping)
        return mapping

    @contextmanager
    def failing_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as failure:
            reason = f"{failure.strerror} ({errno.errorcode.get(failure.errno or 0, 'no errno')})"
            message = f"{self.path} failed to {action}: {reason}; `dmesg` may say why"
            raise error("driver-failure", message) from None

    @contextmanager
    def allocating(self, size: int) -> Iterator[int]:
        """Around the making of a buffer; gives the size to ask for, in whole pages."""
        pages = round_up(max(size, 1) + _READ_AHEAD, mmap.PAGESIZE)
        if pages >= _BUFFER_LIMIT:
            message = (
                f"the program needs a buffer of {pages / 2**30:.2f} GiB, and {self.path} makes "
                "none of 2 GiB or more; compile it again, and it will use smaller ones"
            )
            raise error("buffer-too-large", message)
        with self.failing_to("make a buffer"):
            try:
                yield pages
            except OSError as failure:
                if failure.errno in _NO_MEMORY:
                    raise out_of_memory(size, f"on {self.path}") from None
                raise


def _unmap(mapping: mmap.mmap) -> None:
    with suppress(BufferError):  # a traceback may still hold a view; it is unmapped with the last
        mapping.close()


class MappedBuffer(Buffer):
    def __init__(self, node: Node, address: int, mapping: mmap.mmap) -> None:
        super().__init__(address, mapping)
        self.node = node
        self.size -= _READ_AHEAD  # which no task may use
        if address + len(mapping) > ADDRESS_SPACE:
            message = (
                f"{node.path} put a buffer at {address:#x}, which the NPU's 32-bit addresses do "
                "not reach; enable the NPU's IOMMU in the device tree"
            )
            raise error("driver-failure", message)


class Commands:
    """The words of jobs over `buffers`, laid end to end. No hazard gets past this."""

    def __init__(self, jobs: Sequence[Job], buffers: Sequence[Buffer]) -> None:
        validator = Validator({buffer.address: buffer.size for buffer in buffers})
        for job in jobs:
            validator.begin_job()
            for task in job:
                validator.check(task.words, task.op)
        self._tasks = [task for job in jobs for task in job]
        self.counts = np.array([len(task.words) for task in self._tasks], np.int64)
        sizes = np.array([round_up(task.words.nbytes, _TASK_ALIGNMENT) for task in self._tasks])
        self.offsets = np.cumsum(sizes) - sizes
        self.size = int(sizes.sum())

    def write(self, memory: Array) -> None:
        words = memory[: self.size].view(np.uint64)
        words[:] = 0
        for task, start in zip(self._tasks, self.offsets // WORD, strict=True):
            words[start : start + len(task.words)] = task.words


def hang(submission: Submission, symptom: str) -> IrcError:
    ops = list(dict.fromkeys(task.op for job in submission for task in job))
    layers = ops[0] if len(ops) == 1 else f"{ops[0]} to {ops[-1]}"
    message = (
        f"the NPU did not finish the tasks of {layers}: {symptom}. This session submits nothing "
        "more, since repeated hangs can lock the NPU until a power cycle; see `dmesg`, and run "
        "`irc selftest` to find the hardware mode at fault"
    )
    return error(HANG, message)
