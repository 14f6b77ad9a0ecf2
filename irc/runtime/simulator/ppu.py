"""Simulates the PPU, which takes the average, maximum or minimum of each window."""

from functools import reduce

import numpy as np

from irc.npu.decode import Pooling, Ppu
from irc.runtime.simulator.numbers import from_bits, narrow
from irc.runtime.simulator.windows import padded, taps
from irc.tensor import Array

_COMBINE: dict[Pooling, np.ufunc] = {
    Pooling.AVERAGE: np.add,
    Pooling.MAX: np.maximum,
    Pooling.MIN: np.minimum,
}


def run_pool(pool: Ppu, values: Array, trap_overflow: bool) -> Array:
    """Pool `values` and return the output's elements.

    The sums are in float32, which is exact for any window of integers.
    """
    values = padded(values, pool.y, pool.x, _padding(pool))
    for axis, window in enumerate((pool.y, pool.x)):
        values = reduce(_COMBINE[pool.method], taps(values, window, axis))
    if pool.method is Pooling.AVERAGE:
        values = values * np.prod(pool.reciprocals)
    return narrow(values, pool.element, trap_overflow)


def _padding(pool: Ppu) -> Array:
    """Return the value to pad with. A maximum or a minimum ignores the pad register."""
    if pool.method is Pooling.AVERAGE:
        return from_bits(pool.pad_value, pool.element)
    return np.array(-np.inf if pool.method is Pooling.MAX else np.inf)
