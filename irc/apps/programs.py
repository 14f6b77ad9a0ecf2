"""An in-memory cache of one graph's programs, one for each set of shapes, loaded on a device."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from irc.diagnostics import error, listing, warn
from irc.options import Options
from irc.program import Program
from irc.runtime.mismatch import DeviceMismatch
from irc.runtime.session import Session, check_device
from irc.tensor import Array

LOADED_BYTES = 256 << 20
_ALWAYS_KEPT = 2  # A model that alternates between two shapes is then never reloaded.


class Loader:
    """The settings for compiling and loading programs, adjusted when a board computes wrongly."""

    def __init__(self, device: str, options: Options, cache_size: int, check: bool) -> None:
        check_device(device)
        if not (isinstance(cache_size, int | np.integer) and cache_size > 0):
            raise error("option-value", f"cache_size must be 1 or more, not {cache_size!r}")
        self.device, self.options, self.cache_size = device, options, cache_size
        self._check, self._chain = check, True

    def open(self, program: Program) -> Session:
        return Session(program, self.device, chain=self._chain, check=self._check)

    def avoid(self, mismatch: DeviceMismatch) -> None:
        """Change the settings so that later programs avoid this fault, or else raise it."""
        known = self.options.board_modes
        if failed := [mode for mode in mismatch.suspects if known.get(mode, True)]:
            self.options = replace(
                self.options, board_modes={**known, **dict.fromkeys(failed, False)}
            )
            remedy = f"compiling it again without {listing(failed, 'and')}"
        elif self._chain and not mismatch.modes:
            self._chain, remedy = False, "starting each task by itself"
        else:
            raise mismatch
        warn(f"the board got {mismatch.layer} wrong, so irc is {remedy}; see `irc selftest`")


@dataclass
class _Entry:
    session: Session
    nbytes: int
    holders: int = 2  # a reference count: one for the cache, and one for each running call

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            self.session.close()


class Programs:
    """An LRU cache of loaded programs, limited to `cache_size` entries and to `LOADED_BYTES`.

    Any number of threads may run programs, and a compilation does not block those that are loaded.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()  # guards `_entries`, and is only held briefly
        self._compiling = threading.Lock()

    def run(
        self, shapes: Hashable, make: Callable[[Options], Program], inputs: Mapping[str, Any]
    ) -> dict[str, Array]:
        """Run the program that `shapes` identifies. If it is not loaded, `make` builds it."""
        key = os.getpid(), shapes  # a forked child cannot use its parent's sessions
        while True:
            options = self._loader.options
            entry = self._hold_loaded(key) or self._hold_new(key, make)
            try:
                return entry.session.run(inputs)
            except DeviceMismatch as mismatch:
                with self._compiling:
                    # Otherwise another thread has dealt with the mismatch.
                    if self._entries.get(key) is entry:
                        self._shrink(0, 0)
                        if options is self._loader.options:
                            self._loader.avoid(mismatch)
            finally:
                with self._lock:
                    entry.release()

    def latest(self) -> Program | None:
        with self._lock:
            return next((entry.session.program for entry in reversed(self._entries.values())), None)

    def close(self) -> None:
        """Unload every program. A later run loads the one that it needs again."""
        with self._compiling:
            self._shrink(0, 0)

    def _hold_loaded(self, key: Hashable) -> _Entry | None:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                entry.holders += 1
            return entry

    def _hold_new(self, key: Hashable, make: Callable[[Options], Program]) -> _Entry:
        with self._compiling:
            if entry := self._hold_loaded(key):
                return entry
            program = make(self._loader.options)
            nbytes = sum(region.size for region in program.regions)
            nbytes += sum(array.nbytes for array in program.host_constants.values())
            self._shrink(self._loader.cache_size - 1, LOADED_BYTES - nbytes)
            entry = _Entry(self._loader.open(program), nbytes)
            with self._lock:
                self._entries[key] = entry
            return entry

    def _shrink(self, count: int, nbytes: int) -> None:
        with self._lock:
            entries = self._entries
            while len(entries) > count or (
                len(entries) >= _ALWAYS_KEPT and sum(e.nbytes for e in entries.values()) > nbytes
            ):
                entries.popitem(last=False)[1].release()
