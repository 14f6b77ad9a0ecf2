"""Defines the slot that runs the steps of one sequence and keeps the state between them.

Commands contain addresses, and ring addresses advance with each step. So each step of a period has
its own commands, which are prepared on first use.

Near the ends of a sequence, some frames of a ring's window are padding. The run then pauses once
that ring has its new frames. The host fills the padding with a constant, or has the NPU copy other
frames into it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from irc.npu.layout import Layout
from irc.npu.registers import BY_NAME
from irc.ops import npu
from irc.ops.npu.state import Memory
from irc.ops.shapes import with_dims
from irc.program.program import Program
from irc.program.reach import last_writers
from irc.program.rings import RingBuffer
from irc.program.steps import ON_DEMAND, Address, Batch, Compute, Relocation, Task, operands
from irc.program.templates import writes_to
from irc.runtime import jobs, kernels
from irc.runtime.casts import all_finite
from irc.runtime.device import Buffer, Device, Launch, Tick
from irc.runtime.script import Script
from irc.runtime.slot import Part, Plan, Slot
from irc.runtime.state_values import Store, read_states, stored_terms
from irc.runtime.timing import LayerTime
from irc.stepping.timing import Clock, Stepping
from irc.tensor import Array

_TARGET = BY_NAME["DPU.DST_BASE_ADDR"]


class StateSlot(Slot):
    def __init__(
        self, program: Program, device: Device, constants: Mapping[int, Buffer], owner: ExitStack
    ) -> None:
        self._on_host = Memory()
        self.is_mid_step = False  # whether an unfinished step may have changed the state
        self._rings = {ring.region: ring for ring in program.rings}
        # These rings hold one value that each step replaces, as opposed to a window of frames.
        self._carried = [
            ring
            for ring in program.rings
            if ring.op.holds and (ring.op.keep, ring.rows) == (ring.rate, 1)
        ]
        self._period = max((ring.period for ring in program.rings), default=1)
        self._padded = [ring for ring in program.rings if ring.op.border]
        self._last_writer = last_writers(program.tasks) if self._padded else {}
        batches = [s for s in program.steps if isinstance(s, Batch) and s.every == ON_DEMAND]
        self._frame_copies: dict[int, list[Task]] = defaultdict(list)
        for task in (task for batch in batches for task in batch.tasks):
            for region in {region for _, region in task.relocations}:
                self._frame_copies[region].append(task)
        sizes = (len(step.tasks) if isinstance(step, Batch) else 0 for step in program.steps)
        self._first_task = list(accumulate(sizes, initial=0))
        super().__init__(program, device, constants, owner)

    def reset(self, terms: Sequence[tuple[Store, Array]] = ()) -> None:
        """Start a sequence. The states are zero unless `terms`, from `first_terms`, sets them."""
        self.clock, self._on_host, self.is_mid_step = Clock(), Memory(), False
        self.explained, self.was_given_not_finite = set(), False
        for ring in self._rings.values():
            self._frames(ring)[:] = ring.op.filling(ring.frames.dtype)
        for store in self._stores(0):
            if isinstance(store.op, npu.Cache) and store.memory is not None:
                store.memory[:] = 0
        for store, term in terms:
            store.write(term, self._on_host.held)
            self.was_given_not_finite |= not np.isfinite(term).all()

    def first_terms(self, states: Mapping[str, Array]) -> list[tuple[Store, Array]]:
        """Convert initial states to their stored form. This may raise, but modifies nothing."""
        return stored_terms(self._stores(0), states)

    def end_step(self) -> None:
        self._on_host.end_step()
        self.clock, self.is_mid_step = Clock(self.clock.step + 1), False

    def state(self) -> dict[str, Array]:
        """Return the current value of each state input, which the next step will read.

        A pair of float16 terms can hold a little more than their float32 sum. So it is written back
        from that sum, and a feed that starts from the result then continues exactly as this one.
        """
        stores, on_host = self._stores(self.clock.step), self._on_host.held
        states = read_states(stores, (self._program.stepping or Stepping()).states, on_host)
        counts = Counter(store.op.holds for store in stores)
        for store, term in stored_terms([s for s in stores if counts[s.op.holds] > 1], states):
            store.write(term, on_host)
        return states

    def not_finite_state(self) -> str | None:
        for ring in self._rings.values():
            kept = self._window(ring)[: ring.op.keep]
            if not all_finite(kept[kept != ring.op.filling(ring.frames.dtype)]):
                return ring.op.holds or ring.op.state
        return None

    def _run(
        self,
        script: Script,
        inputs: Mapping[str, Array],
        tick: Tick,
        times: Sequence[LayerTime] | None,
        plan: Plan,
    ) -> dict[str, Array]:
        outputs = super()._run(script, inputs, tick, times, plan)
        # An infinity in a recurrent state would stay for ever, and may never reach an output.
        if not (trace := self._trace):
            return outputs
        for ring in self._carried:
            size = ring.rate * ring.frame_bytes
            new = self._memory(Address(ring.region, size), size).view(ring.frames.dtype.numpy)
            trace.note_result(ring.op.holds, new)
        return outputs

    def _window(self, ring: RingBuffer) -> Array:
        """The frames that this step sees: those that were kept, and then its own."""
        return self._frames(ring)[ring.first(self.clock.step) :][: ring.op.keep + ring.rate]

    def _stores(self, next_step: int) -> list[Store]:
        """Return where the model's states are stored just before step `next_step`.

        A state is stored as one term, or as the sum of two scaled terms.
        """
        stores = []
        for ring in (ring for ring in self._rings.values() if ring.op.holds):
            first, keep = ring.first(next_step - 1) + ring.rate, ring.op.keep
            kept = self._frames(ring)[first : first + keep].swapaxes(0, 1)
            stores.append(Store(ring.op, ring.layout(keep), kept))
        for step in self._program.steps:
            if isinstance(step, Compute) and isinstance(
                op := step.op, npu.Ring | npu.Carry | npu.Cache
            ):
                type = with_dims(
                    step.result, [(op.axis, op.keep)] if isinstance(op, npu.Ring) else []
                )
                memory = self._memory(step.address, step.layout.nbytes) if step.address else None
                stores.append(Store(op, Layout(type.dtype, type.shape), memory))
        return [store for store in stores if store.op.holds]

    def _frames(self, ring: RingBuffer) -> Array:
        memory = self._buffers[ring.region].for_cpu()[: ring.nbytes]
        return (
            memory.view(ring.frames.dtype.numpy).reshape(ring.rows, ring.length, -1).swapaxes(0, 1)
        )

    def _needs_padding(self, ring: RingBuffer) -> bool:
        return any(ring.op.outside(ring.rate, self.clock))

    def _pad(self, ring: RingBuffer, tick: Tick) -> None:
        if ring.repeats_frames:
            self._repeat_frames(ring, tick)
        elif self._needs_padding(ring):
            ring.op.pad(self._window(ring), ring.op.filling(ring.frames.dtype), self.clock)

    def _repeat_frames(self, ring: RingBuffer, tick: Tick) -> None:
        """Pad a ring with copies of its own frames, for an "edge" or "reflect" border.

        The program has tasks that copy frame 0 to frame 1. They are relocated to each (source,
        target) pair of frames, and run in order on one core.
        """
        addresses, tasks = self._addresses(), []
        for place, source in ring.op.repeats(ring.rate, self.clock):
            for task in self._frame_copies[ring.region]:
                writes, relocations = writes_to(task.words, _TARGET), []
                for word, region in task.relocations:
                    # Give each frame a temporary region index, so that it can have its own address.
                    if region == ring.region:
                        frame = place - 1 if writes[word] else source
                        region = len(self._program.regions) + 1 + frame
                        addresses[region] = addresses[ring.region] + frame * ring.frame_bytes
                    relocations.append(Relocation(word, region))
                tasks.append(replace(task, core=0, relocations=tuple(relocations)))
        due = jobs.submissions(Batch(tuple(tasks)), self._device.limits, addresses)
        # These commands depend on the sequence's length, so none is kept.
        with ExitStack() as owner:
            for submission, launch in zip(due, self._launches(due, owner), strict=True):
                self._launch(Part(0, launch, submission), lambda _: tick(0), None, may_compare=True)

    def _variant(self) -> Hashable:
        return self.clock.step % self._period, any(map(self._needs_padding, self._padded))

    def _shift(self, region: int) -> int:
        return self._rings[region].shift(self.clock.step) if region in self._rings else 0

    def _parts(self, position: int, batch: Batch) -> Iterator[Batch | Launch]:
        if batch.every == ON_DEMAND or self.clock.step % batch.every:
            return
        first, start = self._first_task[position], 0
        padded = self._padded if any(map(self._needs_padding, self._padded)) else []
        ends = {ring: self._last_writer.get(ring.region, -1) + 1 - first for ring in padded}
        for ring in sorted(padded, key=ends.__getitem__):
            if 0 < ends[ring] <= len(batch.tasks):
                yield Batch(batch.tasks[start : ends[ring]])
                yield partial(self._pad, ring)
                start = ends[ring]
        yield Batch(batch.tasks[start:])

    def _submit(self, part: Part, tick: Tick, times: Sequence[LayerTime] | None) -> None:
        self.is_mid_step = True
        super()._submit(part, tick, times)

    def _compute(self, step: Compute, values: Mapping[str, Array]) -> Array:
        if step.address and isinstance(step.op, npu.Cache):
            updates, places = (values[name].ravel() for name in operands(step)[:2])
            numbers, self.is_mid_step = step.op.in_result(places), True
            step.layout.put(numbers, updates, self._memory(step.address, step.layout.nbytes))
            return updates
        if isinstance(step.op, npu.Stateful):
            return self._on_host.evaluate(step.op, kernels.operands(step, values)).array
        return super()._compute(step, values)
