"""One sequence on its way through a session's program."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from irc.diagnostics import error
from irc.program.program import Program
from irc.runtime.slot_pool import SlotPool
from irc.runtime.state import StateSlot
from irc.stepping.sequencer import Arrays, Sequencer, Turn
from irc.stepping.timing import Stepping


class Feed:
    """From `Session.feed`. It owns one sequence's state, and is for one thread at a time."""

    def __init__(self, program: Program, pool: SlotPool, run: Callable[..., Arrays]) -> None:
        self._program, self._pool, self._run = program, pool, run
        self._in_use = threading.Lock()
        self._lease = pool.lease()
        self._release = weakref.finalize(self, pool.release, self._lease)
        self._failed = True
        self.reset()

    def __enter__(self) -> Feed:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Leave this feed's memory to the session's next one, as dropping it does too."""
        with self._in_use:
            self._release()

    def push(self, inputs: Mapping[str, Any]) -> Arrays:
        """Take any number of frames, and return those of each output that are finished."""
        with self._holding() as slot:
            return self._results(slot, self._sequencer.push(self._sequencer.checked(inputs)))

    def finish(self) -> Arrays:
        """The frames that are left, as at the end of a clip. The feed is then fresh."""
        with self._holding() as slot:
            results = self._results(slot, self._sequencer.finish())
            self._start(slot)
        return results

    def state(self) -> Arrays:
        """What the next run will find in each input of `states`."""
        with self._holding() as slot:
            return slot.state()

    def reset(self) -> None:
        """Drop the sequence so far, and start another."""
        with self._holding(even_if_failed=True) as slot:
            self._start(slot)

    def _start(self, slot: StateSlot) -> None:
        program, self._failed = self._program, True
        slot.reset()
        self._sequencer = Sequencer(program.stepping or Stepping(), program.inputs, program.outputs)
        self._failed = False

    def _results(self, slot: StateSlot, turns: Iterable[Turn]) -> Arrays:
        def run(turn: Turn) -> Arrays:
            slot.clock = turn.clock
            outputs = self._run(turn.inputs, leased=slot)
            slot.end_step()
            return outputs

        self._failed = True  # whatever stops a step, an interrupt too, leaves it half done
        results = self._sequencer.results(turns, run)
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
