"""Holds the code that both kernel drivers share, since both are DRM devices with mapped buffers."""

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

# These are the direction bits of an ioctl number, from the kernel's point of view.
IN, IN_OUT = 1, 3
WORD = 8
_TASK_ALIGNMENT = 64  # The program controller needs an alignment of only 16.
# This many extra bytes are mapped after each buffer, in case the NPU reads past its end.
_READ_AHEAD = 32 << 10
_BUFFER_LIMIT = 1 << 31  # Both kernels store a buffer's size in an int.
# rknpu reports a full address space as EFAULT.
_NO_MEMORY = (errno.ENOMEM, errno.ENOSPC, errno.EFAULT)


class Request(ctypes.Structure):
    """The argument struct of an ioctl. Each subclass can compute its own ioctl number."""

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
    """An open device node, which is closed when its `owner` is closed."""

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
        """Make an ioctl that must not be retried, with this thread's signals blocked meanwhile."""
        with kernel.signals_blocked():
            self._kernel.ioctl(self._descriptor, request.number(), request)

    def release(self, request: Request) -> None:
        """Make a clean-up ioctl and ignore its failure.

        A failure here must not hide an earlier error or stop the remaining clean-up.
        """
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
        """Wrap the allocation of a buffer, turning its failures into `IrcError`s.

        Yield the size to request, which adds the read-ahead margin and is rounded up to whole
        pages.
        """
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
    # A traceback may still hold a view of the mapping. It is then unmapped when the last view dies.
    with suppress(BufferError):
        mapping.close()


class MappedBuffer(Buffer):
    def __init__(self, node: Node, address: int, mapping: mmap.mmap) -> None:
        super().__init__(address, mapping)
        self.node = node
        self.size -= _READ_AHEAD  # No task may use the read-ahead margin.
        if address + len(mapping) > ADDRESS_SPACE:
            message = (
                f"{node.path} put a buffer at {address:#x}, which the NPU's 32-bit addresses do "
                "not reach; enable the NPU's IOMMU in the device tree"
            )
            raise error("driver-failure", message)


class Commands:
    """The command words of several jobs, concatenated for a driver.

    The constructor checks every task against `buffers` for hazards, so that no unchecked task
    reaches a board.
    """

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
