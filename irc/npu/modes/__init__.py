"""The hardware's modes, and what is known of each.

A mode is a combination of register settings, not a shape. A task uses several: its datapath, and
one for each feature or combination of features that has evidence of its own.
"""

from functools import lru_cache

from numpy.typing import ArrayLike

from irc.npu.decode import TaskBody, decode
from irc.npu.modes import conv, dpu, pool
from irc.npu.modes.conv_fed import CONV_FED
from irc.npu.modes.memory_fed import MEMORY_FED
from irc.npu.modes.mode import Evidence, Mode
from irc.npu.modes.shapes import SHAPES, shapes_of

__all__ = ["MODES", "SHAPES", "WRITTEN_WEIGHTS", "Evidence", "Mode", "modes_of", "shapes_of"]

# This mode cannot be read from a task's words. `task_modes` finds it in a program's dataflow.
WRITTEN_WEIGHTS = Mode(
    "written-weights",
    Evidence.INFERRED,
    "A convolution reads weights that an earlier task wrote.",
    "iree-rocket reads a BN table so; in linked tasks the weights' fetch might start too early, "
    "though Ecazy found no overlap between two such tasks",
)

MODES: dict[str, Mode] = {
    mode.name: mode
    for table in (conv.PATHS, CONV_FED, MEMORY_FED, dpu.ANY, dpu.LUT, pool.POOLS)
    for mode in table.modes
} | {WRITTEN_WEIGHTS.name: WRITTEN_WEIGHTS}


def modes_of(words: ArrayLike) -> frozenset[Mode]:
    """Return the modes that a task uses, as far as its words show them."""
    return _modes(decode(words).body)


@lru_cache(maxsize=4096)
def _modes(body: TaskBody) -> frozenset[Mode]:
    found = pool.POOLS.used(body.pool) if body.pool else []
    if stages := body.dpu:
        found += dpu.ANY.used(stages)
        if stages.ew.lut:
            found += dpu.LUT.used(stages, body)
        if body.conv:
            found += conv.PATHS.used(body.conv, stages.output)
            found += CONV_FED.used(body.conv, stages)
        else:
            found += MEMORY_FED.used(stages)
    return frozenset(found)
