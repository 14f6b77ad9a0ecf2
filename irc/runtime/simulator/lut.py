"""Simulates the DPU's lookup table (LUT)."""

from functools import lru_cache

import numpy as np

from irc.npu.decode import Commands, Lut
from irc.npu.decode.commands import LUT_ENTRIES
from irc.runtime.simulator.numbers import saturate
from irc.tensor import Array


class LookupTable:
    """The LUT's contents during one job: the table LE, followed by the table LO."""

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
    """Interpolate the tables at every integer input in their range, rounding down as the
    chip does.
    """
    below, above = np.frombuffer(entries, np.int16).reshape(2, LUT_ENTRIES)
    # Table LO supplies the input that both tables cover.
    lower = _every_index(below, lut.start, lut.middle)[:-1]
    return np.concatenate([lower, _every_index(above, lut.middle, lut.end)])


def _every_index(table: Array, first: int, last: int) -> Array:
    between = np.interp(np.arange(first, last + 1), np.linspace(first, last, LUT_ENTRIES), table)
    results: Array = np.floor(between).astype(np.float32)
    return results
