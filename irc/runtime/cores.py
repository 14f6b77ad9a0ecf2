"""Shares the NPU's cores among a process's submits, so that `rknpu` never has to queue a job.

After a reset, that driver frees a job that was queued on core 1 or 2 but leaves it on the core's
list, which can crash the kernel. So a submit waits here until enough cores are free.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from irc.diagnostics import IrcError
from irc.options import CORES
from irc.runtime import kernel
from irc.runtime.device import OUT_OF_MEMORY

FEWEST_CORES = 2  # A chip whose third core is marked as invalid runs as a two-core RK3583.

_BY_KERNEL: WeakKeyDictionary[kernel.Kernel, dict[int, Cores]] = WeakKeyDictionary()


class Cores:
    """Tracks which of the NPU's cores this process is using.

    Detecting the third core takes a test job, so `has_third` is called only when that core is
    needed.
    """

    def __init__(self) -> None:
        self._count: int | None = None
        # The cores in use are counted by thread, so that Ctrl-C cannot leak one permanently.
        self._held: dict[int, int] = {}
        # Waiters take turns, so that small submits cannot starve a large one.
        self._turn = threading.RLock()
        self._changed = threading.Condition()

    @staticmethod
    def of_this_process() -> Cores:
        return _BY_KERNEL.setdefault(kernel.SYSTEM, {}).setdefault(os.getpid(), Cores())

    def count(self, has_third: Callable[[], bool]) -> int:
        with self._changed:
            if self._count is None:
                self._count = CORES if has_third() else FEWEST_CORES
            return self._count

    @contextmanager
    def holding(self, wanted: int, has_third: Callable[[], bool]) -> Iterator[None]:
        thread = threading.get_ident()

        def are_free() -> bool:
            busy = sum(held for holder, held in self._held.items() if holder != thread)
            return busy + wanted <= (self._count or FEWEST_CORES)

        try:
            with self._turn, self._changed:
                if not are_free():
                    self._count_if_there_is_memory(has_third)
                self._changed.wait_for(are_free)
                self._held[thread] = wanted
            yield
        finally:
            with self._changed:
                self._held.pop(thread, None)
                self._changed.notify_all()

    def _count_if_there_is_memory(self, has_third: Callable[[], bool]) -> None:
        """Count the cores, unless the test job cannot be allocated.

        Using two is slower but correct.
        """
        try:
            self.count(has_third)
        except IrcError as refusal:
            if refusal.diagnostics[0].rule != OUT_OF_MEMORY:
                raise
