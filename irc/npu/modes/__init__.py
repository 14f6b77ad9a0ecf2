"""The hardware's modes, and what is known of each.

A mode is a combination of register settings, not a shape. A task uses several: its datapath, and
one for each feature or combination of features that has evidence of its own.
"""

from functools import lru_cache

from numpy.typing import ArrayLike

from irc.npu.decode import Operation, decode
from irc.npu.modes import conv, dpu, pool
from irc.npu.modes.mode import Evidence, Mode
from irc.npu.modes.shapes import SHAPES, shapes_of

__all__ = ["MODES", "SHAPES", "Evidence", "Mode", "modes_of", "shapes_of"]

MODES: dict[str, Mode] = {
    mode.name: mode
    for table in (conv.PATHS, dpu.CONV_FED, dpu.MEMORY_FED, dpu.ANY, dpu.LUT, pool.POOLS)
    for mode in table.modes
}


def modes_of(words: ArrayLike) -> frozenset[Mode]:
    """The modes that one task uses."""
    return _modes(decode(words).operation)


@lru_cache(maxsize=4096)
def _modes(operation: Operation) -> frozenset[Mode]:
    found = pool.POOLS.used(operation.pool) if operation.pool else []
    if stages := operation.dpu:
        found += dpu.ANY.used(stages)
        if stages.ew.lut:
            found += dpu.LUT.used(stages, operation)
        if operation.conv:
            found += conv.PATHS.used(operation.conv, stages.output)
            found += dpu.CONV_FED.used(operation.conv, stages)
        else:
            found += dpu.MEMORY_FED.used(stages)
    return frozenset(found)
