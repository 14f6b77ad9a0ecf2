"""Simulates one core, by decoding each task and running the units that it enables."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from irc.diagnostics import Diagnostic, IrcError
from irc.npu.decode import DecodedTask, decode
from irc.npu.decode.commands import INITIAL_VALUES, as_words
from irc.npu.decode.refusals import in_task
from irc.npu.hazards import Validator
from irc.runtime.simulator.cna import Cna
from irc.runtime.simulator.core import accumulate, window_sums
from irc.runtime.simulator.cubes import load, store
from irc.runtime.simulator.dpu import Pipeline
from irc.runtime.simulator.lut import LookupTable
from irc.runtime.simulator.memory import Memory, Views, check_buffer
from irc.runtime.simulator.ppu import run_pool
from irc.runtime.simulator.weights import WeightCache
from irc.tensor import Array

# Plans are cached for this many bytes of commands, which is about 60,000 convolutions.
_MOST_PLANNED_BYTES = 1 << 26


@dataclass(frozen=True, slots=True)
class _Plan:
    """The cached result of decoding and checking a task, which is the same on every run."""

    task: DecodedTask
    hazards: tuple[Diagnostic, ...]
    views: Views


class Simulator:
    """One simulated core, whose tasks modify `memory`, a uint8 array at the address `base`.

    If `strict`, a task that would hang the chip or corrupt a result raises `IrcError` and writes
    nothing. Command streams from other generators may need `strict=False`.
    """

    def __init__(self, memory: Array, base: int = 0, strict: bool = True) -> None:
        check_buffer(base, memory)  # Check first, so that an unhashable `base` gets a clear error.
        self._start(Memory({base: memory}), WeightCache(), strict, waived=())

    @classmethod
    def over(
        cls,
        buffers: Mapping[int, Array],
        strict: bool = True,
        *,
        waived: Collection[str] = (),
        weights: WeightCache | None = None,
    ) -> Simulator:
        """Make a core over several buffers, keyed by address.

        Each access must lie inside one buffer.

        A read-only array is assumed never to change, so its decoded weights are reused without a
        comparison. `waived` names strict rules to ignore, among those that concern a single task.
        `weights` is a cache of decoded weights, to share with other simulators of the same
        addresses.
        """
        return cls.__new__(cls)._start(Memory(buffers), weights or WeightCache(), strict, waived)

    def another_core(self) -> Simulator:
        """Return a new core over the same buffers, which shares this core's decoded weights."""
        core = Simulator.__new__(Simulator)
        return core._start(self._memory, self._weights, self._strict, self._waived)

    def _start(
        self, memory: Memory, weights: WeightCache, strict: bool, waived: Collection[str]
    ) -> Simulator:
        self._memory, self._weights, self._strict, self._waived = memory, weights, strict, waived
        self._validator = Validator(memory.sizes)
        self._registers = dict(INITIAL_VALUES)
        self._plans: dict[bytes, _Plan] = {}
        self._planned_bytes = 0
        self.begin_job()
        return self

    def begin_job(self) -> None:
        """Start a new job. The CBUF and the LUT are cleared, since the chip may lose them."""
        self._validator.begin_job()
        self._cna, self._lut = Cna(self._weights), LookupTable()
        self._tasks_in_job = 0

    def execute(self, words: ArrayLike, label: str | None = None) -> None:
        """Run one task, which `label` names in errors. Registers keep their values afterwards."""
        number, self._tasks_in_job = self._tasks_in_job, self._tasks_in_job + 1
        try:
            plan = self._plan(as_words(words))
            if self._strict:
                self._validator.admit(plan.task.body, plan.hazards)
            else:
                self._registers |= plan.task.written
            # Memory may hold any bit pattern, and the chip raises no floating-point traps.
            with np.errstate(all="ignore"):
                self._run(plan.task, plan.views)
        except IrcError as error:
            raise in_task(error, number, label) from None

    def _plan(self, words: Array) -> _Plan:
        key = words.tobytes()
        if plan := self._plans.get(key):
            return plan
        task = decode(words, None if self._strict else self._registers)
        found = self._validator.own_hazards(task) if self._strict else ()
        hazards = tuple(hazard for hazard in found if hazard.rule not in self._waived)
        plan = _Plan(task, hazards, {} if hazards else self._memory.views(task))
        # A task that relies on registers that it does not write may behave differently next time,
        # so it is not cached.
        if not task.body.unwritten and self._planned_bytes < _MOST_PLANNED_BYTES:
            self._plans[key] = plan
            self._planned_bytes += len(key)
        return plan

    def _run(self, task: DecodedTask, views: Views) -> None:
        body = task.body
        self._lut.load(body.commands)
        if pool := body.pool:
            store(pool.output, views, run_pool(pool, load(pool.source, views), self._strict))
        if dpu := body.dpu:
            pipeline = Pipeline(dpu, views, self._lut)
            values = load(dpu.source, views) if dpu.source else self._sums(task, views, pipeline)
            store(dpu.output, views, pipeline.run(values, self._strict))

    def _sums(self, task: DecodedTask, views: Views, pipeline: Pipeline) -> Array:
        conv = task.body.conv
        assert conv is not None  # If the DPU reads no cube from memory, a convolution feeds it.
        canvas = self._cna.features(conv, views)
        weights = self._cna.weights(conv, views, task.addresses[conv.weights.register])
        sums = accumulate(conv, canvas, weights.values)
        return pipeline.correct_zero_point(sums, lambda: window_sums(conv, canvas))
