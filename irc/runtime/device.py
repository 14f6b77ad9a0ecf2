"""What a session needs of a device: memory, and a way to run tasks over it."""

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

Job: TypeAlias = Sequence[Task]  # relocated; one core runs them in order, with nothing in between
Submission: TypeAlias = Sequence[Job]  # a job for each core, started and awaited together
Tick: TypeAlias = Callable[[int], None]  # is told of finished tasks, and may raise to stop the run
Launch: TypeAlias = Callable[[Tick], None]  # runs one submission to its end

HANG = "npu-hang"
OUT_OF_MEMORY = "out-of-memory"
TOO_FEW_CORES = "too-few-cores"


class Buffer:
    """Memory that the CPU and the NPU take turns to own. This one needs no syncing."""

    def __init__(self, address: int, data: Array | mmap) -> None:
        self.address = address
        self.size = len(data)
        self._data = data
        self._with_cpu = False

    def for_cpu(self) -> Array:
        """The bytes, to read and write until `for_device`."""
        if not self._with_cpu:
            self._sync_for_cpu()
            self._with_cpu = True
        return np.frombuffer(self._data, np.uint8)

    def for_device(self) -> None:
        if self._with_cpu:
            self._sync_for_device()
            self._with_cpu = False

    def _sync_for_cpu(self) -> None:
        """Make the NPU's writes visible."""

    def _sync_for_device(self) -> None:
        """Make the CPU's writes visible."""


@dataclass(frozen=True)
class JobLimits:
    tasks: int | None = None
    timing: Timing | None = None
    usual_us: float = math.inf  # jobs are cut to this
    longest_us: float = math.inf  # a task that takes more is refused


class Device(ABC):
    """One address space of the NPU. What it hands out lives until its `owner` is closed."""

    name: ClassVar[str]
    version = ""  # of the kernel driver
    limits = JobLimits()
    depth = 1  # the runs in flight that it takes to keep it busy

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
        """A launch for each submission, whose tasks only read `read` and may write `written`."""


def out_of_memory(size: int, where: str) -> IrcError:
    message = (
        f"cannot allocate {size / 2**20:,.1f} MiB {where}; close other sessions and programs, "
        "or compile for smaller shapes"
    )
    return error(OUT_OF_MEMORY, message)
