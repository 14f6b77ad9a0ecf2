"""The buffers and commands for one run at a time, and the run itself."""

import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from irc.program.program import Place, Program
from irc.program.steps import Address, Batch, Compute, Copy, Pack, PackWeights, RegionKind, Unpack
from irc.runtime import host, jobs
from irc.runtime.device import Buffer, Device, Launch, Submission, Tick
from irc.runtime.script import Line, Script
from irc.runtime.timing import LayerTime, microseconds_since
from irc.tensor import Array

_Plan = dict[int, list[tuple[int, Launch]]]  # a batch's position -> (first layer, launch), in order


class Slot:
    """`constants` holds the buffers that all slots of the device share, by region."""

    def __init__(
        self, program: Program, device: Device, constants: Mapping[int, Buffer], owner: ExitStack
    ) -> None:
        self._program, self._device, self._owner = program, device, owner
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
        self._plans: dict[Hashable, _Plan] = {}
        self._plan(by_layer=False)

    def run(
        self,
        script: Script,
        inputs: Mapping[str, Array],
        tick: Tick,
        times: Sequence[LayerTime] | None = None,
    ) -> dict[str, Array]:
        """The outputs, which share memory with nothing. With `times`, layers run one by one."""
        plan = self._plan(by_layer=times is not None)
        values = {**self._program.host_constants, **inputs}
        unpacked = set()
        for line in script.lines:
            tick(0)
            if isinstance(line.step, Batch):
                self._launch(plan[line.position], tick, times)
                continue
            start = time.perf_counter()
            self._run_on_host(line, values, self._program.layers[line.step.layer].origin)
            if times is not None:
                entry = times[line.step.layer]
                if isinstance(line.step, Compute) and entry.layer.place is not Place.EDGE:
                    entry.host_us += microseconds_since(start)
                else:
                    entry.packing_us += microseconds_since(start)
            if isinstance(line.step, Unpack):
                unpacked.add(line.step.value)
            for name in line.frees:
                del values[name]
        # An operator may return a view of an input, of a constant or of another output.
        return {
            name: (values[name] if name in unpacked else values[name].copy()).reshape(type.shape)
            for name, type in script.outputs.items()
        }

    def _variant(self) -> Hashable:
        """What tells apart the runs whose `_shift` or `_parts` differ."""
        return None

    def _shift(self, region: int) -> int:
        """The bytes that this run adds to every address in a region."""
        return 0

    def _parts(self, position: int, batch: Batch) -> Iterator[Batch | Launch]:
        """What this run makes of a batch: runs of its tasks, and the host's work between them."""
        yield batch

    def _compute(self, step: Compute, values: Mapping[str, Array], origin: str) -> Array:
        return host.compute(step, values, origin)

    def _plan(self, by_layer: bool) -> _Plan:
        if (key := (self._variant(), by_layer)) not in self._plans:
            self._plans[key] = self._prepare(by_layer)
        return self._plans[key]

    def _prepare(self, by_layer: bool) -> _Plan:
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
        launches = iter(self._launches(due, self._owner))
        return {
            position: [(layer, item if callable(item) else next(launches)) for layer, item in batch]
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
        self, launches: list[tuple[int, Launch]], tick: Tick, times: Sequence[LayerTime] | None
    ) -> None:
        for layer, launch in launches:
            start = time.perf_counter()
            for buffer in self._buffers.values():
                buffer.for_device()
            synced = time.perf_counter()
            launch(tick)
            if times is not None:
                times[layer].npu_us += microseconds_since(synced)
                times[layer].packing_us += (synced - start) * 1e6

    def _run_on_host(self, line: Line, values: dict[str, Array], origin: str) -> None:
        match line.step:
            case Pack(name, layout, address) if line.native:
                target = self._memory(address, layout.nbytes).view(layout.dtype.numpy)
                target.reshape(values[name].shape)[:] = values[name]
            case Unpack(name, layout, address) if line.native:
                values[name] = self._memory(address, layout.nbytes).view(layout.dtype.numpy).copy()
            case Pack(name, layout, address) as step:
                host.pack(step, values[name], self._memory(address, layout.nbytes), origin)
            case PackWeights(name, block, address):
                block.pack(values[name], self._memory(address, block.nbytes))
            case Unpack(name, layout, address) as step:
                values[name] = host.unpack(step, self._memory(address, layout.nbytes), origin)
            case Compute() as step:
                values[step.value] = self._compute(step, values, origin)
            case Copy(source, destination, size):
                self._memory(destination, size)[:] = self._memory(source, size)

    def _memory(self, address: Address, size: int) -> Array:
        if not size:
            return np.empty(0, np.uint8)
        start = address.offset + self._shift(address.region)
        return self._buffers[address.region].for_cpu()[start : start + size]
