"""Packs and unpacks arrays by plain strided copies, which suits channels that are adjacent.

The NPU's layout is cut into boxes, each of which is some lanes of some surfaces. numpy copies a
box's lanes as one item, so a first layer's windows of a camera frame take one copy for each atom:

    frame      R G B R G B R G B R G B R G B R G B R G B R G B R G B
    window 0   [---------- 15 bytes -------]
    window 1                           [---------- 15 bytes -------]

numpy is three times faster with items of 16 bytes than with odd sizes. So a pack copies such a
window with the byte that follows it, and then clears the padding lanes with a mask.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from irc.index_map import IndexMap, MapLoop
from irc.npu.layout import ATOM, Layout, lanes
from irc.runtime import blocks
from irc.tensor import Array

_MOST_BOXES = 32  # With more, each pass over the host's array would use little of a cache line.


class Box(NamedTuple):
    """Maps into the host's array and into the NPU's memory, whose loops have the same sizes."""

    host: IndexMap
    device: IndexMap


class Boxes:
    def __init__(self, layout: Layout, boxes: list[Box]) -> None:
        self._layout, self._boxes = layout, boxes
        width = lanes(layout.dtype)
        self._whole, rest = divmod(layout.channels, width)
        self._mask = np.tile(
            np.arange(ATOM) < rest * layout.dtype.itemsize, layout.volume[-1]
        ) * np.uint8(255)
        # The last box with whole atoms, and the size that an array needs to be read that way.
        self._wide, self._reach = boxes, math.inf
        if (
            rest
            and boxes
            and boxes[-1].host.loops[-1:] == boxes[-1].device.loops[-1:] == ((rest, 1),)
        ):
            last = Box(*(IndexMap((*x.loops[:-1], MapLoop(width, 1)), x.offset) for x in boxes[-1]))
            self._wide, self._reach = [*boxes[:-1], last], last.host.reach[1]

    def pack(self, array: Array, memory: Array, convert: blocks.Convert) -> None:
        layout, masks = self._layout, not convert and self._reach < array.size
        rows = memory.reshape(layout.frames, layout.surfaces, layout.volume[-2], len(self._mask))
        rows[:, self._whole + masks :] = 0
        stored = memory.view(layout.dtype.numpy)
        for host, device in self._wide if masks else self._boxes:
            blocks.copy(device.view(stored, writeable=True), host.view(array), convert)
        if masks:
            np.bitwise_and(last := rows[:, self._whole], self._mask, out=last)

    def unpack(self, array: Array, memory: Array, convert: blocks.Convert) -> None:
        stored = memory.view(self._layout.dtype.numpy)
        for host, device in self._boxes:
            blocks.copy(host.view(array, writeable=True), device.view(stored), convert)


def boxes_of(layout: Layout, map: IndexMap, run: int) -> Boxes | None:
    """Cut the layout into boxes that `map` can read as strided views, or return None.

    20 float16 channels are two boxes: two whole surfaces, and four lanes of a third. If only each
    `run` of the channels is evenly spaced on the host, boxes also end where the runs do.
    """
    channels, width = layout.channels, lanes(layout.dtype)
    whole = {0, channels - channels % width, channels}
    cuts = {*range(0, channels, width), *range(0, channels, run), channels}
    for ends in (whole, cuts) if len(cuts) <= _MOST_BOXES else (whole,):
        boxes = [box for span in pairwise(sorted(ends)) if (box := _box(layout, map, *span))]
        if len(boxes) == len(ends) - 1:
            return Boxes(layout, boxes)
    return None


def _box(layout: Layout, map: IndexMap, start: int, stop: int) -> Box | None:
    """Return the box of the channels from `start` to `stop`: whole atoms, or part of one."""
    batch, channels, depth, _, _ = layout.volume
    width, pixels = lanes(layout.dtype), depth * layout.area
    count, plane = min(stop - start, width), layout.area * width
    frame = layout.surfaces * plane
    sizes = (batch, depth, (stop - start) // count, layout.area, count)
    numbers = zip(sizes, (channels * pixels, layout.area, width * pixels, 1, pixels), strict=True)
    host = IndexMap.of(numbers, start * pixels).through(map)
    if not host or (axes := host.by_axis(sizes)) is None:
        return None
    loops = sum(axes, ())
    places = IndexMap.of(zip(sizes, (depth * frame, frame, plane, width, 1), strict=True))
    stored = sum(places.by_axis([loop.size for loop in loops]) or (), ())
    # Sort the loops so that the host's array is traversed in order.
    order = sorted(range(len(loops)), key=lambda n: (-abs(loops[n].step), -stored[n].step))
    return Box(
        IndexMap(tuple(loops[n] for n in order), host.offset),
        IndexMap(tuple(stored[n] for n in order), start // width * plane + start % width),
    )
