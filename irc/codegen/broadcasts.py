"""Large constants that repeat along some axes are stored without those repeats.

The chip's DMAs cannot take a stride of 0, so the repeats are removed between tasks instead.
A mask that is the same for 12 heads is stored for one: the buffer has a *period*, and a task's
address in it is taken modulo that. A factor for each row of a map is stored as a table, with the
rows in place of the channels.
"""

from collections.abc import Callable

import numpy as np

from irc.codegen.buffers import constant, repeating
from irc.codegen.sweeps import LARGE_FRAME, ChannelTable
from irc.npu.cubes import Ref
from irc.npu.layout import ATOM, BATCH, CHANNELS, DEPTH, HEIGHT, WIDTH, Layout, lanes
from irc.tensor import Array

LARGE_CONSTANT = 1 << 20  # A constant of fewer bytes than this is stored whole.
# A period has at least this many bytes, because a sweep needs a task for each period.
_SHORTEST_PERIOD = 1 << 18
_SHORTEST_ROW = 32  # A row needs at least this many atoms, so that it still fills a few DMA bursts.


def _repeats(values: Array, axis: int, period: int) -> bool:
    bits = np.moveaxis(values.view(f"u{values.itemsize}"), axis, 0)
    if period == len(bits) or not bits.strides[0]:
        return True
    # The first comparison is small, and rejects most constants.
    return np.array_equal(bits[0], bits[period]) and np.array_equal(bits[:-period], bits[period:])


def periodic(name: str, layout: Layout, read: Callable[[], Array]) -> Ref:
    """Make a constant in `layout` that repeats with some period, and is stored without its repeats.

    Only one period is stored, plus as much as a single task reads beyond it.

    The period is found from the outermost axis in memory inwards. For [1, 64, 1000, 1000] with
    equal channels it is one surface; if the rows are equal too, it is 20 rows of that surface.
    """
    values: Array = read().reshape(layout.volume)
    period = layout.nbytes
    for axis, unit in ((BATCH, 1), (DEPTH, 1), (CHANNELS, lanes(layout.dtype)), (HEIGHT, 1)):
        if axis == CHANNELS and layout.channels != layout.padded_channels:
            break  # the surfaces that hold padding differ from the others
        size = values.shape[axis]
        lengths = (n for n in range(unit, size, unit) if size % n == 0)
        long_enough = (n for n in lengths if period // size * n >= _SHORTEST_PERIOD)
        length = next((n for n in long_enough if _repeats(values, axis, n)), size)
        values, period = values[(slice(None),) * axis + (slice(length),)], period * length // size
        if length > unit:
            break
    if period == layout.nbytes:
        return constant(name, layout, read)
    kept = Layout(layout.dtype, values.shape)
    packed = np.empty(kept.nbytes, np.uint8)
    kept.pack(values, packed)
    return repeating(name, layout.nbytes, packed[:period])


def as_table(name: str, layout: Layout, read: Callable[[], Array]) -> ChannelTable | None:
    """Return a large constant as a table, if it is uniform across each plane or each long row."""
    if layout.frame_bytes < LARGE_FRAME:
        return None
    values: Array = read().reshape(layout.volume)
    if not _repeats(values, WIDTH, 1):
        return None
    by_row = not _repeats(values[..., :1], HEIGHT, 1)
    if by_row and (layout.volume[WIDTH] < _SHORTEST_ROW or layout.area * ATOM < _SHORTEST_PERIOD):
        return None
    values = values[..., : None if by_row else 1, :1].copy()
    table = Layout(layout.dtype, values.shape)
    ref = constant(name, table, values.view)
    return ChannelTable(ref, layout.dtype.itemsize, frames_per_row=1, by_row=by_row)
