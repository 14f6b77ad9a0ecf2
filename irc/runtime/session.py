"""Defines `Session`, which runs a compiled program on a device."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, nullcontext
from functools import cache

import numpy as np

from irc.data.arrays import choose_shapes, conform
from irc.diagnostics import IrcError, error, suggestion, warn
from irc.program.program import Program
from irc.program.sharing import with_room_for_variants
from irc.program.steps import Batch, Pack
from irc.runtime.boards import find, open_board
from irc.runtime.casts import Float16Overflow, all_finite
from irc.runtime.device import HANG, OUT_OF_MEMORY, Device
from irc.runtime.feed import Feed
from irc.runtime.first_run import FirstRuns
from irc.runtime.guard import Guard
from irc.runtime.script import Edges, Script
from irc.runtime.simulated import SimulatedDevice
from irc.runtime.slot import Slot
from irc.runtime.slot_pool import SlotPool
from irc.runtime.streaming import overlapped
from irc.runtime.timing import LayerTime, Profile
from irc.runtime.trace import Trace
from irc.runtime.underflow import UnderflowWatch
from irc.stepping.timing import Clock
from irc.tensor import Array, TensorType

DEVICES = ("simulator", "auto", "rocket", "rknpu")

Arrays = Mapping[str, Array]
# A progress callback gets the number of finished tasks and the total.
Progress = Callable[[int, int], object]


class Session:
    """A program loaded on a device. Any number of threads may call it at once.

    `device` is `simulator`, `rocket`, `rknpu`, or `auto` for whichever driver the board has.
    `chain=False` makes `rknpu` start every task by itself, which is slower and better proven.
    A program's first run on a board is compared with the simulator, unless `check=False`.
    """

    def __init__(
        self, program: Program, device: str = "simulator", *, chain: bool = True, check: bool = True
    ) -> None:
        if not isinstance(program, Program):
            message = (
                f"a Session runs a Program, not a {type(program).__name__}; "
                "get one from irc.compile or irc.Program.load"
            )
            raise error("not-a-program", message)
        self.program = program
        self._edges = Edges(program)
        # These attributes have an entry for each input shape that the program accepts.
        edges = {program: self._edges, **{each: Edges(each) for each in program.variants}}
        self._scripts = cache(lambda native: [Script(*pair, native) for pair in edges.items()])
        self._underflows = {each: UnderflowWatch(each) for each in edges}
        self._guards: dict[Program, Guard] = {}
        self._hang: IrcError | None = None
        with ExitStack() as trial:
            owner = trial.enter_context(ExitStack())
            devices = _open(device, program, chain, owner)
            self._pool = SlotPool(with_room_for_variants(program), devices, owner)
            trial.pop_all()
        weakref.finalize(self, self._pool.close)
        self.device = devices[0].name
        self._warns_of_inputs = any(each.tasks for each in edges)
        # The simulator needs no guard, because it reports overflows itself.
        if self.device != SimulatedDevice.name:
            driver = f"{self.device} {devices[0].version} {chain=}"
            for each in (each for each in edges if each.tasks):
                self._guards[each] = Guard(each, FirstRuns(each, driver) if check else None)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the device. Runs in other threads stop at their next job."""
        self._pool.close()

    def run(
        self, inputs: Arrays, *, native: Collection[str] = (), progress: Progress | None = None
    ) -> dict[str, Array]:
        """Run the program once and return its outputs.

        The inputs and outputs named in `native` are in the NPU's own layout.
        """
        return self._run(*_matched(self._scripts_for(native), inputs), progress)

    def stream(
        self, frames: Iterable[Arrays], *, native: Collection[str] = ()
    ) -> Iterator[dict[str, Array]]:
        """Yield the outputs for each of `frames` in order, while later frames are already
        running.
        """
        scripts = self._scripts_for(native)
        if isinstance(frames, Mapping) or not isinstance(frames, Iterable):
            message = f"stream takes an iterable of input dicts, not a {type(frames).__name__}"
            raise error("input-type", message)

        # Copy the arrays, because the source may refill them for its next frame.
        def snapshot(frame: Arrays) -> Arrays:
            return {name: array.copy() for name, array in _matched(scripts, frame)[1].items()}

        def work(inputs: Arrays, abandoned: threading.Event) -> dict[str, Array]:
            def stop_if_abandoned(done: int, total: int) -> None:
                if abandoned.is_set():
                    raise CancelledError

            return self._run(*_matched(scripts, inputs), stop_if_abandoned)

        return overlapped(work, map(snapshot, frames), self._pool.fill())

    def feed(self, *, state: Arrays | None = None, fixed: Arrays | None = None) -> Feed:
        """Start a new sequence with its own state. Any number may be open, and they share weights.

        `state` gives first values for some of the program's `states`, and the others start at zero.
        `fixed` gives the inputs that never change. They are packed once, and left out of `push`.
        """
        return Feed(self._scripts(frozenset())[0], self._pool, self._run, state, fixed)

    def profile(
        self, inputs: Arrays, *, native: Collection[str] = (), progress: Progress | None = None
    ) -> Profile:
        """Run once, submitting and timing each layer separately. This is slower than `run`."""
        if self.program.stepping and not native:
            times = tuple(map(LayerTime, self.program.layers))
            return Profile(self.device, self._profile_step(inputs, progress, times), times)
        script, arrays = _matched(self._scripts_for(native), inputs)
        times = tuple(map(LayerTime, script.program.layers))
        return Profile(self.device, self._run(script, arrays, progress, times), times)

    def _profile_step(
        self, inputs: Arrays, progress: Progress | None, times: Sequence[LayerTime]
    ) -> dict[str, Array]:
        """Time a typical step of a sequence, with blank state and without padding or a rewind."""
        script, clock = self._scripts(frozenset())[0], Clock((1 << 30) + 1)
        arrays = conform(inputs, script.inputs)
        if self.program.stepping and self.program.stepping.clock:
            arrays[self.program.stepping.clock] = np.array(clock, np.int64)
        lease = self._pool.lease()
        try:
            with self._pool.using(lease) as slot:
                slot.reset()
                slot.clock = clock
                return self._run(script, arrays, progress, times, slot)
        finally:
            self._pool.release(lease)

    @property
    def native_types(self) -> dict[str, TensorType]:
        """The `[N, D, C1, H, W, C2]` type of each input and output that can be native."""
        return {name: edge.type for name, edge in self._edges.found.items()}

    def convert(self, name: str, array: Array) -> Array:
        """Convert an input to its native buffer, or a native output to the graph's own type."""
        edge, constants = self._edges[name], self.program.host_constants
        try:
            if isinstance(edge.transfer, Pack):
                return edge.to_native(
                    conform({name: array}, {name: self.program.inputs[name]}) | constants
                )
            result = edge.from_native(conform({name: array}, {name: edge.type})[name], constants)
            return result[name].reshape(self.program.outputs[name].shape).copy()
        except Float16Overflow as overflow:
            raise overflow.of(name) from None

    def _scripts_for(self, native: Collection[str]) -> list[Script]:
        if self.program.stepping:
            message = "this program is one step of a sequence; push its inputs into session.feed()"
            raise error("needs-feed", message)
        if not isinstance(native, Iterable):
            message = f"native takes the names of inputs and outputs, not {native!r}"
            raise error("native-buffer", message)
        return self._scripts(frozenset(map(str, [native] if isinstance(native, str) else native)))

    def _run(
        self,
        script: Script,
        inputs: Arrays,
        progress: Progress | None = None,
        times: Sequence[LayerTime] | None = None,
        leased: Slot | None = None,
    ) -> dict[str, Array]:
        done, total = 0, len(script.program.tasks)

        def stop_if_unusable(finished: int) -> None:
            self._pool.check_open()
            if self._hang:
                raise IrcError(*self._hang.diagnostics)

        def tick(finished: int) -> None:
            nonlocal done
            stop_if_unusable(finished)
            done += finished
            if progress:
                progress(done, total)

        def run(trace: Trace | None) -> dict[str, Array]:
            # A replay does not count towards the progress or the profile.
            if trace and trace.is_replay:
                return slot.run(script, inputs, stop_if_unusable, trace=trace)
            return slot.run(script, inputs, tick, times, trace)

        not_finite = {name for name, array in inputs.items() if not all_finite(array)}
        if not_finite and self._warns_of_inputs:
            self._warns_of_inputs = False
            warn("an input holds an infinity or a NaN; the NPU's results for those can be anything")
        try:
            with nullcontext(leased) if leased else self._pool.borrow() as slot:
                if script.program is not self.program:
                    slot = slot.for_variant(script.program)
                has_tasks = any(isinstance(line.step, Batch) for line in script.lines)
                guard = self._guards.get(script.program) if has_tasks else None
                outputs = guard.run(slot, inputs, not_finite, run) if guard else run(None)
        except IrcError as failure:
            if failure.diagnostics[0].rule == HANG:
                self._hang = IrcError(*failure.diagnostics)
            raise
        except MemoryError:
            raise error(OUT_OF_MEMORY, "the host ran out of memory during the run") from None
        self._underflows[script.program].check({**inputs, **outputs})
        return outputs


def _matched(scripts: Sequence[Script], inputs: Arrays) -> tuple[Script, dict[str, Array]]:
    """Return the script for these inputs' shapes, and the inputs as it takes them."""
    script = scripts[choose_shapes(inputs, [script.inputs for script in scripts])]
    return script, conform(inputs, script.inputs)


def check_device(name: str) -> None:
    if not (isinstance(name, str) and name in DEVICES):
        message = f"there is no device {name!r}; the devices are {', '.join(DEVICES)}"
        raise error("unknown-device", message + suggestion(str(name), DEVICES))


def resolve_device(name: str) -> str:
    """Return the name of the device that a session on `name` would open, or raise if it is
    absent.
    """
    check_device(name)
    return name if name == SimulatedDevice.name else str(find(name)[0])


def _open(name: str, program: Program, chain: bool, owner: ExitStack) -> Sequence[Device]:
    check_device(name)
    if name == SimulatedDevice.name:
        return [SimulatedDevice(owner)]
    return open_board(name, program, chain, owner)
