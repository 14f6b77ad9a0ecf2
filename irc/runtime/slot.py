"""Defines `Slot`, which holds the buffers and commands for one run at a time and performs
the run.
"""

import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from irc.program.program import Place, Program
from irc.program.steps import (
    Address,
    Batch,
    Compute,
    Copy,
    HostStep,
    Pack,
    PackWeights,
    RegionKind,
    Unpack,
)
from irc.runtime import jobs, kernels
from irc.runtime.casts import Float16Overflow
from irc.runtime.device import Buffer, Device, Launch, Submission, Tick
from irc.runtime.lockstep import run_in_lockstep
from irc.runtime.script import Line, Script
from irc.runtime.timing import LayerTime, microseconds_since
from irc.runtime.trace import Trace
from irc.runtime.transfers import Transfer
from irc.stepping.timing import Clock
from irc.tensor import Array, DType


class Part(NamedTuple):
    """One submission of a batch, or host work between two submissions (`submission` is None)."""

    layer: int  # the layer of the part's first task
    launch: Launch
    submission: Submission | None = None


Plan = dict[int, list[Part]]  # A plan is keyed by each batch's index in the program's steps.


class Slot:
    """One set of buffers and prepared commands, on which one run at a time can execute.

    `constants` maps each region of constants to its buffer, which all slots of the device share.
    """

    def __init__(
        self, program: Program, device: Device, constants: Mapping[int, Buffer], owner: ExitStack
    ) -> None:
        self._program, self._device, self._owner = program, device, owner
        self.clock = Clock()  # The clock advances only if the slot belongs to a feed.
        # The infinities and NaNs that the simulator has shown to be no overflow.
        self.explained: set[Hashable] = set()
        self.was_given_not_finite = False
        self._trace: Trace | None = None  # the trace of the run in progress
        self._buffers = dict(constants)
        for index, region in enumerate(program.regions):
            if index in constants:
                continue
            if region.on_device:
                self._buffers[index] = device.allocate(region.size, owner)
            elif region.kind is RegionKind.CONSTANTS:
                self._buffers[index] = Buffer(0, program.constants)
            else:
                self._buffers[index] = Buffer(0, np.zeros(region.size, np.uint8))
        steps = enumerate(program.steps)
        self._transfers = {at: Transfer(s) for at, s in steps if isinstance(s, Pack | Unpack)}
        self._plans: dict[Hashable, Plan] = {}
        self._plan(by_layer=False)
        self._variants: dict[Program, Slot] = {}

    def for_variant(self, variant: Program) -> "Slot":
        """Return a slot that runs the program of another shape in this slot's buffers."""
        if variant not in self._variants:
            by_kind = {r.kind: self._buffers[i] for i, r in enumerate(self._program.regions)}
            buffers = {i: by_kind[region.kind] for i, region in enumerate(variant.regions)}
            self._variants[variant] = Slot(variant, self._device, buffers, self._owner)
        return self._variants[variant]

    def run(
        self,
        script: Script,
        inputs: Mapping[str, Array],
        tick: Tick,
        times: Sequence[LayerTime] | None = None,
        trace: Trace | None = None,
    ) -> dict[str, Array]:
        """Run the script and return its outputs, which share no memory with anything else.

        If `times` is given, the layers run one at a time and their measured times are added to it.
        """
        self._trace = trace
        try:
            with ExitStack() as owner:  # a replay is rare, so its commands are not kept
                if trace and trace.is_replay:
                    return self._run(script, inputs, tick, None, self._prepare(True, owner))
                return self._run(script, inputs, tick, times, self._plan(times is not None))
        finally:
            self._trace = None

    def not_finite_state(self) -> str | None:
        """The name of a ring in which an earlier step left an infinity or a NaN."""
        return None

    def _run(
        self,
        script: Script,
        inputs: Mapping[str, Array],
        tick: Tick,
        times: Sequence[LayerTime] | None,
        plan: Plan,
    ) -> dict[str, Array]:
        is_replay = bool(self._trace and self._trace.is_replay)
        values = {**self._program.host_constants, **inputs}
        unpacked = set()
        for line in script.lines:
            tick(0)
            if isinstance(line.step, Batch):
                is_rewind = line.step.every != 1
                if not (is_rewind and is_replay):
                    for part in plan[line.position]:
                        self._launch(part, tick, times, may_compare=is_rewind or is_replay)
                continue
            start = time.perf_counter()
            try:
                self._run_on_host(line, values)
            except Float16Overflow as overflow:
                raise overflow.of(self._program.layers[line.step.layer].origin) from None
            if self._trace:
                self._note(self._trace, line.step, values, inputs)
            if times is not None:
                elapsed, entry = microseconds_since(start), times[line.step.layer]
                if isinstance(line.step, Compute) and entry.layer.place is not Place.EDGE:
                    entry.host_us += elapsed
                else:
                    entry.packing_us += elapsed
            if isinstance(line.step, Unpack):
                unpacked.add(line.step.value)
            for name in line.frees:
                del values[name]
        # Copy computed outputs, because an operator may return a view of an input, a constant or
        # another output.
        return {
            name: (values[name] if name in unpacked else values[name].copy()).reshape(type.shape)
            for name, type in script.outputs.items()
        }

    def _variant(self) -> Hashable:
        """Return the cache key of this run's commands.

        A subclass must give different keys to runs whose `_shift` or `_parts` differ.
        """
        return None

    def _shift(self, region: int) -> int:
        """Return the byte offset that this run adds to every address in a region."""
        return 0

    def _parts(self, position: int, batch: Batch) -> Iterator[Batch | Launch]:
        """Yield what to run for a batch. A subclass may split it and insert host work."""
        yield batch

    def _compute(self, step: Compute, values: Mapping[str, Array]) -> Array:
        return kernels.run(step, values)

    def _plan(self, by_layer: bool) -> Plan:
        if (key := (self._variant(), by_layer)) not in self._plans:
            self._plans[key] = self._prepare(by_layer, self._owner)
        return self._plans[key]

    def _prepare(self, by_layer: bool, owner: ExitStack) -> Plan:
        addresses = self._addresses()

        def work(position: int, batch: Batch) -> Iterator[tuple[int, Submission | Launch]]:
            layer = 0
            for part in self._parts(position, batch):
                if not isinstance(part, Batch):
                    yield layer, part
                    continue
                for piece in jobs.by_layer(part) if by_layer else [part]:
                    for submission in jobs.submissions(piece, self._device.limits, addresses):
                        layer = submission[0][0].layer
                        yield layer, submission

        steps = enumerate(self._program.steps)
        batches = {at: list(work(at, step)) for at, step in steps if isinstance(step, Batch)}
        due = [item for batch in batches.values() for _, item in batch if not callable(item)]
        launches = iter(self._launches(due, owner))
        return {
            position: [
                Part(layer, item) if callable(item) else Part(layer, next(launches), item)
                for layer, item in batch
            ]
            for position, batch in batches.items()
        }

    def _addresses(self) -> dict[int, int]:
        regions = enumerate(self._program.regions)
        return {i: self._buffers[i].address + self._shift(i) for i, r in regions if r.on_device}

    def _launches(self, due: Sequence[Submission], owner: ExitStack) -> list[Launch]:
        kinds = {self._buffers[i]: self._program.regions[i].kind for i in self._addresses()}
        read = [buffer for buffer, kind in kinds.items() if kind is RegionKind.CONSTANTS]
        written = [buffer for buffer in kinds if buffer not in read]
        return self._device.prepare(due, read, written, owner) if due else []

    def _launch(
        self, part: Part, tick: Tick, times: Sequence[LayerTime] | None, may_compare: bool
    ) -> None:
        submit = partial(self._submit, part, tick, times)
        if may_compare and part.submission and self._trace and self._trace.compares:
            run_in_lockstep(self._program, self._buffers, part.submission, submit)
        else:
            submit()

    def _submit(self, part: Part, tick: Tick, times: Sequence[LayerTime] | None) -> None:
        held = [buffer for buffer in self._buffers.values() if buffer.with_cpu]
        start = time.perf_counter()
        for buffer in held:
            buffer.for_device()
        synced = time.perf_counter()
        part.launch(tick)
        if times is not None:
            times[part.layer].npu_us += microseconds_since(synced)
            times[part.layer].packing_us += (synced - start) * 1e6 if held else 0

    def _note(
        self, trace: Trace, step: HostStep, values: Mapping[str, Array], inputs: Mapping[str, Array]
    ) -> None:
        """Record a value that has just crossed between the host and the NPU."""
        if isinstance(step, Pack | PackWeights) and step.value not in inputs:
            trace.note_given(step.value, values[step.value])
        elif isinstance(step, Unpack):
            array, layout = values[step.value], step.layout
            if trace.compares:
                trace.unpacked[step.value] = array.copy()
            # A copy that crops or quantizes hides infinities, so the memory is read instead.
            is_whole = array.size >= math.prod(layout.shape) and DType.of(array).is_float
            if layout.dtype.is_float and not is_whole:
                array = self._memory(step.address, layout.nbytes).view(layout.dtype.numpy)
            if layout.dtype.is_float:
                trace.note_result(step.value, array)

    def _run_on_host(self, line: Line, values: dict[str, Array]) -> None:
        match line.step:
            case Pack(name, layout, address) if line.native:
                target = self._memory(address, layout.nbytes).view(layout.dtype.numpy)
                target.reshape(values[name].shape)[:] = values[name]
            case Unpack(name, layout, address) if line.native:
                values[name] = self._memory(address, layout.nbytes).view(layout.dtype.numpy).copy()
            case Unpack(name, layout, address) if name in line.frees:
                # No step reads the value. It is there to be checked for an overflow.
                values[name] = self._memory(address, layout.nbytes).view(layout.dtype.numpy)
            case Pack(name, layout, address):
                self._transfers[line.position].pack(
                    values[name], self._memory(address, layout.nbytes)
                )
            case PackWeights(name, block, address):
                block.pack(values[name], self._memory(address, block.nbytes))
            case Unpack(name, layout, address):
                values[name] = self._transfers[line.position].unpack(
                    self._memory(address, layout.nbytes)
                )
            case Compute() as step:
                values[step.value] = self._compute(step, values)
            case Copy(source, destination, size):
                self._memory(destination, size)[:] = self._memory(source, size)

    def _memory(self, address: Address, size: int) -> Array:
        if not size:
            return np.empty(0, np.uint8)
        start = address.offset + self._shift(address.region)
        return self._buffers[address.region].for_cpu(start, size)
