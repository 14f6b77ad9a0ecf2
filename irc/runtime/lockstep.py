"""Running one layer on a board and on the simulator, and comparing what the two write.

The simulator starts each layer from the board's own memory. Rounding differences therefore cannot
build up along a network, and the first layer that disagrees is the one at fault.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from irc.npu.decode import DecodedTask, Element, decode
from irc.npu.footprint import accesses_of
from irc.npu.hazards import LATE_RULES
from irc.npu.hazards.placement import Extents
from irc.program.program import Program
from irc.program.steps import RegionKind
from irc.runtime.device import Buffer, Submission
from irc.runtime.mismatch import Tolerance, layer_mismatch, peak_of
from irc.runtime.simulator import Simulator
from irc.runtime.simulator.cubes import load
from irc.runtime.simulator.memory import Memory
from irc.tensor import Array

_TABLE_ERROR = 2.0**-13  # a lookup table's results come in steps of 2^-15
_COMPARISON_GAIN = 0x7BFF  # 65504 as a float16; the DPU compares by multiplying by it and clamping
_NEAR_TIES = 0.01  # the share of a comparison's results that rounding may flip


class _Result(NamedTuple):
    """One task's output on the board (`found`) and on the simulator (`expected`)."""

    layer: int
    element: Element
    found: Array
    expected: Array


def run_in_lockstep(
    program: Program,
    buffers: Mapping[int, Buffer],
    submission: Submission,
    launch: Callable[[], None],
) -> None:
    """Simulate `submission`, start it on the board with `launch`, and raise if the two differ.

    `buffers` holds the board's memory by region. The simulator raises if a value overflows.
    """
    tasks = [task for job in submission for task in job]
    decoded = [decode(task.words) for task in tasks]
    mirror = _Mirror(program, buffers, decoded)
    mirror.copy_operands()
    core = Simulator.over(mirror.simulated, waived=LATE_RULES)
    for job in submission:
        core.begin_job()
        for task in job:
            core.execute(task.words, task.op)
    launch()
    results = list(mirror.results([task.layer for task in tasks]))[::-1]
    peaks: dict[Element, float] = {}
    for result in results:
        peaks[result.element] = max(peaks.get(result.element, 0), peak_of(result.expected))
    tolerances = {element: _tolerance(element, peak, decoded) for element, peak in peaks.items()}
    for result in results:
        if difference := tolerances[result.element].difference(result.found, result.expected):
            raise layer_mismatch(program, result.layer, difference)


def _tolerance(element: Element, peak: float, tasks: Sequence[DecodedTask]) -> Tolerance:
    """How far the results of these tasks may differ because the chip sums in another order."""
    dpus = [task.body.dpu for task in tasks if task.body.dpu]
    if not element.is_float:
        return Tolerance(int(any(dpu.element.is_float for dpu in dpus)))
    error = Tolerance.of_floats(peak, is_bfloat16=element is Element.BFLOAT16).error
    steps = (step for dpu in dpus for step in (dpu.bs.mul, dpu.bn.mul, dpu.ew.step) if step)
    compares = any(_COMPARISON_GAIN in step.bits for step in steps)
    return Tolerance(error + _TABLE_ERROR * any(dpu.ew.lut for dpu in dpus), _NEAR_TIES * compares)


class _Mirror:
    """The board's buffers that some tasks touch, and a copy of each for the simulator."""

    def __init__(
        self, program: Program, buffers: Mapping[int, Buffer], tasks: Sequence[DecodedTask]
    ) -> None:
        self._tasks = tasks
        self._buffers: list[Buffer] = []
        self._constants: dict[int, Array] = {}
        on_device = [(buffers[i], r) for i, r in enumerate(program.regions) if r.on_device]
        extents = Extents({buffer.address: buffer.size for buffer, _ in on_device})
        touched = {extents.holding(access) for task in tasks for access in accesses_of(task)}
        for buffer, region in on_device:
            if region.kind is RegionKind.CONSTANTS:
                self._constants[buffer.address] = np.broadcast_to(program.constants, region.size)
            elif buffer.address in touched:
                self._buffers.append(buffer)
        # The operating system backs these zeros with memory only where the tasks touch them.
        copies = {buffer.address: np.zeros(buffer.size, np.uint8) for buffer in self._buffers}
        self.simulated = copies | self._constants

    def copy_operands(self) -> None:
        """Give the simulator the bytes that the tasks will read on the board."""
        board, simulator = self._board(), Memory(self.simulated)
        for task in self._tasks:
            sources, targets = board.views(task), simulator.views(task)
            for walk in task.body.reads:
                if targets[walk].flags.writeable:
                    targets[walk][...] = sources[walk]

    def results(self, layers: Sequence[int]) -> Iterator[_Result]:
        """What each task wrote, from the last task to the first.

        A later task may have reused an earlier one's bytes for another type. So the bytes that
        have been reported once are made equal, and cannot differ a second time.
        """
        board, simulator = self._board(), Memory(self.simulated)
        for task, layer in zip(self._tasks[::-1], layers[::-1], strict=True):
            unit = task.body.dpu or task.body.pool
            assert unit
            channels = task.body.dpu.real_channels if task.body.dpu else None
            sources, targets = board.views(task), simulator.views(task)
            found, expected = (load(unit.output, v)[..., :channels] for v in (sources, targets))
            yield _Result(layer, unit.output.element, found, expected)
            for walk in task.body.writes:
                targets[walk][...] = sources[walk]

    def _board(self) -> Memory:
        mapped = {buffer.address: buffer.for_cpu() for buffer in self._buffers}
        return Memory(mapped | self._constants)
