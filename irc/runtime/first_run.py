"""Decides which runs on a board must be compared with the simulator, and records those that
pass.
"""

import hashlib
import platform
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import platformdirs

from irc.program.program import Program
from irc.program.steps import Batch
from irc.runtime.casts import all_finite
from irc.tensor import Array

# Plain inputs, such as constants, prove little. But after this many different ones they count,
# since the program may never get others.
_ENOUGH_PLAIN_INPUTS = 8


class FirstRuns:
    """The runs in which a board agreed with the simulator, for one program, driver and kernel.

    An ordinary program needs one pass. A feed needs one for each step of its rings' longest
    period and one more, so that every set of commands, and a rewind of real frames, has been seen.
    The count is the size of a file in the user's cache folder.
    """

    def __init__(self, program: Program, driver: str) -> None:
        self._program = program
        self._path = platformdirs.user_cache_path("irc") / "checked" / _key(program, driver)
        self._needed = 1 + max((ring.period for ring in program.rings), default=0)
        self._needed += bool(program.stepping and not program.rings)
        # The (digest, step) of each plain input that agreed.
        self._plain: set[tuple[bytes, int]] = set()
        self._passes = 0
        with suppress(OSError):
            self._passes = self._path.stat().st_size

    def is_due(self, inputs: Mapping[str, Array], step: int) -> bool:
        """Whether this run must be compared. `step` is its number in a feed, and otherwise 0."""
        if self._passes >= self._needed or step < self._passes:
            return False
        return not self._plain or self._fingerprint(inputs, step) not in self._plain

    def record_pass(self, inputs: Mapping[str, Array], step: int) -> None:
        """Record that a run agreed with the simulator.

        A plain input does not count as a pass. It only exempts that same input from another
        comparison.
        """
        if self._are_plain(inputs):
            self._plain.add(self._fingerprint(inputs, step))
            if len({digest for digest, _ in self._plain}) < _ENOUGH_PLAIN_INPUTS:
                return
        self._store(self._passes + 1)

    def revoke(self) -> None:
        """Forget all passes, because a later run has differed from the simulator."""
        self._plain.clear()
        self._store(0)

    def _store(self, passes: int) -> None:
        self._passes = passes
        with suppress(OSError):  # Without the record, the next session just compares again.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(b"." * passes)

    def _fingerprint(self, inputs: Mapping[str, Array], step: int) -> tuple[bytes, int]:
        digest = hashlib.sha256()
        for array in self._given(inputs):
            digest.update(array.tobytes())
        return digest.digest(), min(step, self._needed)

    def _are_plain(self, inputs: Mapping[str, Array]) -> bool:
        """Whether these inputs are so uniform, or not finite, that faulty hardware might still
        pass.
        """
        arrays = self._given(inputs)
        largest = max((array.size for array in arrays), default=0)
        main = [array for array in arrays if array.size == largest > 0]
        return bool(main) and not (all(map(all_finite, arrays)) and any(map(_varies, main)))

    def _given(self, inputs: Mapping[str, Array]) -> list[Array]:
        """Return the user's input arrays, without a feed's clock."""
        return [inputs[name] for name in self._program.inputs if name in inputs]


def _varies(array: Array) -> bool:
    """Whether an array has real variation, unlike a constant, an impulse or a one-colour image.

    Elements are compared 12 apart, which is a whole number of pixels of up to four channels.
    """
    flat = array.ravel()
    if flat.size == 1:
        return bool(flat[0] != 0)
    changes = np.count_nonzero(flat != np.roll(flat, 12 if flat.size > 48 else 1))
    return bool(changes > min(flat.size // 4, 100))


def _key(program: Program, driver: str) -> str:
    """Return a digest of the program's commands and constants, the driver and the kernel."""
    batches = [(len(s.tasks), s.every) for s in program.steps if isinstance(s, Batch)]
    tasks = [(task.core, task.relocations) for task in program.tasks]
    facts = driver, platform.release(), platform.version(), program.regions, batches, tasks
    digest = hashlib.sha256(repr(facts).encode())
    for array in (program.constants, *(task.words for task in program.tasks)):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
