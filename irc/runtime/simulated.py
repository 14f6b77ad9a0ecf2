"""Adapts the simulator to the `Device` interface."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from irc.npu.hazards import LATE_RULES
from irc.npu.registers import ADDRESS_SPACE
from irc.runtime.device import Buffer, Device, Launch, Submission, Tick, out_of_memory
from irc.runtime.simulator import Simulator
from irc.runtime.simulator.weights import WeightCache
from irc.tensor import round_up

_PAGE = 4096
# New memory is filled with this NaN pattern, so that a read of unwritten memory shows in the
# result.
_GARBAGE = 0x7FFF


class SimulatedDevice(Device):
    name = "simulator"

    def __init__(self, owner: ExitStack) -> None:
        # Each step of a feed's period is prepared by itself, and all read the same weights.
        self._weights = WeightCache()
        owner.callback(self._weights.clear)
        self._next_address = _PAGE

    def allocate(self, size: int, owner: ExitStack) -> Buffer:
        address = self._next_address
        if address + size > ADDRESS_SPACE:
            raise out_of_memory(size, "more in the NPU's 4 GiB of addresses")
        # An unmapped page follows each buffer, so that an overrun is caught.
        self._next_address = round_up(address + size, _PAGE) + _PAGE
        return Buffer(address, np.full(size // 2 + 1, _GARBAGE, np.uint16).view(np.uint8)[:size])

    def prepare(
        self,
        submissions: Sequence[Submission],
        read: Sequence[Buffer],
        written: Sequence[Buffer],
        owner: ExitStack,
    ) -> list[Launch]:
        memory = {buffer.address: buffer.for_cpu() for buffer in (*read, *written)}
        for buffer in read:
            memory[buffer.address].flags.writeable = False
        cores = [Simulator.over(memory, strict=True, waived=LATE_RULES, weights=self._weights)]
        cores += [cores[0].another_core() for _ in range(1, max(map(len, submissions)))]
        return [partial(_launch, cores, submission) for submission in submissions]


def _launch(cores: list[Simulator], submission: Submission, tick: Tick) -> None:
    for core, job in zip(cores, submission, strict=False):
        core.begin_job()
        for task in job:
            core.execute(task.words, task.op)
            tick(1)
