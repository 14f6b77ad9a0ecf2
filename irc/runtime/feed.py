"""Defines `Feed`, which passes one sequence through a session's program in steps."""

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
    """The state of one sequence, as returned by `Session.feed`.

    Only one thread at a time may use a feed.
    """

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
            self._start(slot)
        return results

    def state(self) -> Arrays:
        """Return the current value of each state input, which the next run will read."""
        with self._holding() as slot:
            return slot.state()

    def reset(self) -> None:
        """Discard the current sequence and start a new one."""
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

        self._failed = True  # Any exception, including an interrupt, leaves the state half updated.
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
