"""Defines `Feed`, which passes one sequence through a session's program in steps."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

from irc.data.arrays import conform
from irc.diagnostics import IrcError, error, listing, suggestion
from irc.runtime.script import Script
from irc.runtime.slot_pool import SlotPool
from irc.runtime.state import StateSlot
from irc.stepping.sequencer import Arrays, Sequencer, Turn
from irc.stepping.timing import Stepping
from irc.tensor import TensorType


class Feed:
    """The state of one sequence, as returned by `Session.feed`.

    Only one thread at a time may use a feed.
    """

    def __init__(
        self,
        script: Script,
        pool: SlotPool,
        run: Callable[..., Arrays],
        state: Mapping[str, Any] | None,
        fixed: Mapping[str, Any] | None,
    ) -> None:
        self._stepping, self._pool, self._run = script.program.stepping or Stepping(), pool, run
        fixed = _conformed(fixed, script.inputs, "fixed", "inputs")
        once, self._script = script.split(fixed)
        self._in_use = threading.Lock()
        self._lease = pool.lease()
        self._release = weakref.finalize(self, pool.release, self._lease)
        self._failed = True
        self.reset(state=state)
        with self._holding() as slot:
            self._from_fixed = run(once, fixed, leased=slot)

    def __enter__(self) -> Feed:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release this feed's memory for the session's next feed.

        Dropping the feed does the same.
        """
        with self._in_use:
            self._release()

    def push(self, inputs: Mapping[str, Any]) -> Arrays:
        """Take any number of input frames, and return each output's newly completed frames."""
        with self._holding() as slot:
            return self._results(slot, self._sequencer.push(self._sequencer.checked(inputs)))

    def finish(self) -> Arrays:
        """End the sequence and return the remaining output frames.

        The feed is then ready for a new sequence.
        """
        with self._holding() as slot:
            results = self._results(slot, self._sequencer.finish())
            self._start(slot, {})
        return results

    def state(self) -> Arrays:
        """Return the current value of each state input, which the next run will read."""
        with self._holding() as slot:
            return slot.state()

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Discard the current sequence and start a new one, from `state` or from zeros.

        The fixed inputs stay as they are.
        """
        states = _conformed(state, self._stepping.states, "state", "states")
        with self._holding(even_if_failed=True) as slot:
            self._start(slot, states)

    def _start(self, slot: StateSlot, states: Arrays) -> None:
        terms = slot.first_terms(states)
        self._failed = True
        slot.reset(terms)
        self._sequencer = Sequencer(self._stepping, self._script.inputs, self._script.outputs)
        self._failed = False

    def _results(self, slot: StateSlot, turns: Iterable[Turn]) -> Arrays:
        def run(turn: Turn) -> Arrays:
            slot.clock = turn.clock
            outputs = self._run(self._script, turn.inputs | self._from_fixed, leased=slot)
            slot.end_step()
            return outputs

        sequencer, step = copy(self._sequencer), slot.clock.step
        self._failed = True  # Any exception, including an interrupt, leaves the state half updated.
        try:
            results = self._sequencer.results(turns, run)
        except IrcError:
            # If the host refused a bad position or token before any state changed, the feed stays
            # usable.
            if slot.clock.step == step and not slot.is_mid_step:
                self._sequencer, self._failed = sequencer, False
            raise
        self._failed = False
        return results

    @contextmanager
    def _holding(self, even_if_failed: bool = False) -> Iterator[StateSlot]:
        if not self._in_use.acquire(blocking=False):
            raise error("feed-busy", "this feed is in another call; give each thread its own")
        try:
            if not self._release.alive:
                raise error("feed-closed", "this feed is closed; get a new one from the session")
            with self._pool.using(self._lease) as slot:
                if self._failed and not even_if_failed:
                    message = "a step of this feed failed, and its state is lost; call reset()"
                    raise error("feed-failed", message)
                yield slot
        finally:
            self._in_use.release()


def _conformed(given: Any, types: Mapping[str, TensorType], argument: str, kind: str) -> Arrays:
    """Validate a dict of arrays for any subset of the names in `types`, as a run's inputs are."""
    if not isinstance(given := {} if given is None else given, Mapping):
        raise error("input-name", f"{argument} takes a dict by name, not a {type(given).__name__}")
    for name in given.keys() - types.keys():
        hint = suggestion(str(name), types) or f"; it has {listing(types, 'and')}"
        raise error("input-name", f"{name} is not among the program's {kind}{hint}")
    return conform(given, {name: types[name] for name in given})
