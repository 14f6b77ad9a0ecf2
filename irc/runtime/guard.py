"""Ensures that a run on a board gives either the right answer or an error.

The chip reports no faults: it overflows silently, and a hardware mode that works differently from
the simulator's model gives plausible values. So a run is replayed beside the simulator if it is the
program's first, or if the host finds an infinity or a NaN in anything that the NPU wrote.
"""

import threading
from collections.abc import Callable, Mapping

from irc.diagnostics import error
from irc.program.program import Program
from irc.runtime.first_run import FirstRuns
from irc.runtime.mismatch import DeviceMismatch, difference, unrepeatable
from irc.runtime.slot import Slot
from irc.runtime.trace import Trace
from irc.tensor import FLOAT16_MAX, Array


class Guard:
    """Watches the runs of one session. With `first_runs=None` it only looks for overflows."""

    def __init__(self, program: Program, first_runs: FirstRuns | None) -> None:
        self._first_runs = first_runs
        self._origins = {layer.name: layer.origin for layer in program.layers}
        self._replaying = threading.Lock()  # concurrent first runs wait for one comparison

    def run(
        self,
        slot: Slot,
        inputs: Mapping[str, Array],
        not_finite_inputs: set[str],
        run: Callable[[Trace], dict[str, Array]],
    ) -> dict[str, Array]:
        """Call `run`, which runs `inputs` on `slot`, and return its outputs after any
        checks pass.
        """
        trace = Trace(self._is_due(slot, inputs), given_not_finite=not_finite_inputs)
        outputs = run(trace)
        causes = frozenset(trace.given_not_finite)
        slot.was_given_not_finite |= bool(causes)
        unexplained = {(*found, causes) for found in trace.not_finite} - slot.explained
        if not (trace.compares or unexplained):
            return outputs
        with self._replaying:
            is_due = trace.compares and self._is_due(slot, inputs)
            if is_due or unexplained:
                self._replay(trace, run)
            if unexplained:
                _refuse_overflowed_state(slot)
                slot.explained |= unexplained
            if is_due and self._first_runs:
                self._first_runs.record_pass(inputs, slot.clock.step)
        return outputs

    def _is_due(self, slot: Slot, inputs: Mapping[str, Array]) -> bool:
        return self._first_runs is not None and self._first_runs.is_due(inputs, slot.clock.step)

    def _replay(self, first: Trace, run: Callable[[Trace], object]) -> None:
        """Repeat a run layer by layer beside the simulator.

        Raise if a layer overflows or differs from the simulator, or if the replay differs from the
        `first` run.
        """
        replay = Trace(compares=True, is_replay=True)
        try:
            run(replay)
            differences = [
                (n, f"it held {kind}") for n, kind in first.not_finite - replay.not_finite
            ]
            for name, array in first.unpacked.items():
                differences.append((name, difference(array, replay.unpacked[name], "the replay")))
            for name, found in differences:
                if found:
                    raise unrepeatable(self._origins.get(name, name), found)
        except DeviceMismatch:
            if self._first_runs:
                self._first_runs.revoke()
            raise


def _refuse_overflowed_state(slot: Slot) -> None:
    """Raise if a ring holds an infinity or a NaN that no input explains.

    A frame can overflow in one step and stay in its ring for several steps before it is read.
    """
    if not (slot.was_given_not_finite or slot.explained) and (name := slot.not_finite_state()):
        message = (
            f"the state {name} passed {FLOAT16_MAX} in an earlier step; the simulator names the "
            "layer, and compiling with such inputs as --calibration widens it"
        )
        raise error("float16-overflow", message)
