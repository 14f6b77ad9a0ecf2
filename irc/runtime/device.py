"""Defines the interface between a session and a device: allocating memory and running tasks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from mmap import mmap
from typing import ClassVar, TypeAlias

import numpy as np

from irc.diagnostics import IrcError, error
from irc.npu.cost import Timing
from irc.program.steps import Task
from irc.tensor import Array

# A job is relocated tasks that one core runs in order, without interruption.
Job: TypeAlias = Sequence[Task]
# A submission has one job for each core. The jobs are started and awaited together.
Submission: TypeAlias = Sequence[Job]
# A tick is called with a count of newly finished tasks, and may raise to stop the run.
Tick: TypeAlias = Callable[[int], None]
# A launch runs one submission and waits until it has finished.
Launch: TypeAlias = Callable[[Tick], None]

HANG = "npu-hang"
OUT_OF_MEMORY = "out-of-memory"
TOO_FEW_CORES = "too-few-cores"


class Buffer:
    """Device memory that the CPU and the NPU own in turn.

    This base class needs no cache syncs. The drivers' subclasses add them.
    """

    def __init__(self, address: int, data: Array | mmap) -> None:
        self.address = address
        self.size = len(data)
        self._data = data
        self.with_cpu: list[range] = []  # The spans of bytes that the CPU owns.

    def for_cpu(self, start: int = 0, size: int | None = None) -> Array:
        """Give some bytes to the CPU and return them. They are valid until `for_device`."""
        stop = self.size if size is None else start + size
        span = self._synced_span(start, stop)
        met = [held for held in self.with_cpu if held.start < span.stop and span.start < held.stop]
        if not any(held.start <= span.start and span.stop <= held.stop for held in met):
            if met:  # Syncing these bytes again would discard what the CPU has written to them.
                self.for_device()
            self._sync_for_cpu(span)
            self.with_cpu.append(span)
        return np.frombuffer(self._data, np.uint8)[start:stop]

    def for_device(self) -> None:
        while self.with_cpu:
            self._sync_for_device(self.with_cpu[-1])
            self.with_cpu.pop()

    def _synced_span(self, start: int, stop: int) -> range:
        """Return the range of bytes that the driver must sync to cover `start` to `stop`."""
        return range(self.size)

    def _sync_for_cpu(self, span: range) -> None:
        """Make the NPU's writes visible to the CPU."""

    def _sync_for_device(self, span: range) -> None:
        """Make the CPU's writes visible to the NPU."""


@dataclass(frozen=True)
class JobLimits:
    tasks: int | None = None
    timing: Timing | None = None
    usual_us: float = math.inf  # Batches are split into jobs of at most this estimated time.
    longest_us: float = math.inf  # A single task with a longer estimated time is refused.


class Device(ABC):
    """One address space of the NPU.

    Each resource that a device hands out is freed when the `owner` passed with it is closed.
    """

    name: ClassVar[str]
    version = ""  # the version of the kernel driver
    limits = JobLimits()
    depth = 1  # the number of concurrent runs that keep the device busy

    @abstractmethod
    def allocate(self, size: int, owner: ExitStack) -> Buffer: ...

    @abstractmethod
    def prepare(
        self,
        submissions: Sequence[Submission],
        read: Sequence[Buffer],
        written: Sequence[Buffer],
        owner: ExitStack,
    ) -> list[Launch]:
        """Return a function for each submission that runs it.

        The tasks may read the buffers in `read`, and may read and write those in `written`.
        """


def out_of_memory(size: int, where: str) -> IrcError:
    message = (
        f"cannot allocate {size / 2**20:,.1f} MiB {where}; close other sessions and programs, "
        "or compile for smaller shapes"
    )
    return error(OUT_OF_MEMORY, message)
