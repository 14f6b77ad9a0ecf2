"""The DPU's look-up table."""

from functools import lru_cache

import numpy as np

from irc.npu.decode import Commands, Lut
from irc.npu.decode.commands import LUT_ENTRIES
from irc.runtime.simulator.numbers import saturate
from irc.tensor import Array


class LookupTable:
    """One job's two tables, LE and then LO."""

    def __init__(self) -> None:
        self._entries = np.zeros(2 * LUT_ENTRIES, np.int16)

    def load(self, commands: Commands) -> None:
        self._entries[commands.lut_slots] = commands.lut_values

    def look_up(self, lut: Lut, values: Array) -> Array:
        index = saturate(np.rint(values), 32)
        inside = index.clip(lut.start, lut.end)
        results = _interpolated(lut, self._entries.tobytes())
        slots = (inside - lut.start).astype(np.intp)
        found: Array = results.take(slots, mode="clip").astype(values.dtype, copy=False)
        beyond = index - inside
        if beyond.any():
            slopes = np.where(beyond < 0, lut.slope_below, lut.slope_above)
            found += np.rint(beyond * slopes)
        return found


@lru_cache(maxsize=64)
def _interpolated(lut: Lut, entries: bytes) -> Array:
    """The result for every index from the first entry to the last."""
    below, above = np.frombuffer(entries, np.int16).reshape(2, LUT_ENTRIES)
    parts = (
        np.interp(np.arange(start, stop), np.linspace(start, end, LUT_ENTRIES), table)
        for table, start, end, stop in (
            (below, lut.start, lut.middle, lut.middle),
            (above, lut.middle, lut.end, lut.end + 1),
        )
    )
    results: Array = np.rint(np.concatenate(list(parts))).astype(np.float32)
    return results
