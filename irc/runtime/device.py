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
        self._with_cpu = False

    def for_cpu(self) -> Array:
        """Give the buffer to the CPU and return its bytes, which are valid until `for_device`."""
        if not self._with_cpu:
            self._sync_for_cpu()
            self._with_cpu = True
        return np.frombuffer(self._data, np.uint8)

    def for_device(self) -> None:
        if self._with_cpu:
            self._sync_for_device()
            self._with_cpu = False

    def _sync_for_cpu(self) -> None:
        """Make the NPU's writes visible to the CPU."""

    def _sync_for_device(self) -> None:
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
