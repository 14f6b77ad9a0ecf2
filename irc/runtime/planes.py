"""Packs and unpacks arrays whose channels are planes on the host, as in NCHW.

In the NPU's memory the 8 or 16 channels of one pixel are adjacent, so each surface is the
transpose of that many planes. OpenCV transposes in vector registers, five to ten times faster than
a strided copy in numpy. The work goes one band of a frame at a time, to stay in the CPU's cache:

    host array  <->  planes [channels, pixels]  <->  surfaces [pixels, lanes]
          gather and convert              transpose
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise, starmap

import numpy as np

from irc.index_map import IndexMap, MapLoops
from irc.npu.layout import Layout, lanes
from irc.runtime import blocks
from irc.runtime.casts import as_bits
from irc.tensor import Array, ceil_div

SLACK = 16  # Spare elements after an array let packing read its last window in wide items.
_PIXEL_WEIGHT = 8  # A band has `blocks.BLOCK` / 8 pixels, which is 128 KiB for each surface.


class Planes:
    """The transposes of a layout. `axes` has the host array's loops for N, C, D and the pixels."""

    def __init__(self, layout: Layout, axes: list[MapLoops], offset: int) -> None:
        batch, channels, depth, pixels = axes
        self._layout, self._map = layout, IndexMap(batch + depth + channels + pixels, offset)
        frames, area = ([loop.size for loop in loops] for loops in (batch + depth, pixels))
        indices = list(blocks.blocks(tuple(area), _PIXEL_WEIGHT))
        sizes = (np.broadcast_to(0, area)[index].size for index in indices)
        spans = list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
        self._bands = [
            ((*frame, *[slice(None)] * len(channels), *index), number, span)
            for number, frame in enumerate(np.ndindex(*frames))
            for index, span in zip(indices, spans, strict=True)
        ]

    def pack(self, array: Array, memory: Array, convert: blocks.Convert) -> None:
        import cv2

        host = self._map.view(array) if convert else self._as_words(array)
        for band, values, groups, surfaces in self._each_band(host, memory):
            if convert:
                blocks.assign(values, band, convert)
            else:
                np.copyto(as_bits(values), band, casting="unsafe")
            for planes, surface in zip(groups, surfaces, strict=True):
                cv2.transpose(planes, surface)

    def unpack(self, array: Array, memory: Array, convert: blocks.Convert) -> None:
        import cv2

        host = self._map.view(array, writeable=True)
        used = ceil_div(self._layout.channels, lanes(self._layout.dtype))
        for band, values, groups, surfaces in self._each_band(host, memory):
            for planes, surface in zip(groups[:used], surfaces, strict=False):
                cv2.transpose(surface, planes)
            blocks.assign(band, values, convert)

    def _each_band(self, host: Array, memory: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Yield each band of `host`, two views of the room for its planes, and its surfaces.

        The first view has the band's shape, and the second has a group of planes for each surface.
        """
        layout = self._layout
        stored = as_bits(memory.view(layout.dtype.numpy))
        stored = stored.reshape(layout.frames, layout.surfaces, layout.area, -1)
        # The first band is the largest.
        room = np.empty((layout.padded_channels, self._bands[0][2].stop), stored.dtype)
        room[layout.channels :] = 0
        for index, frame, span in self._bands:
            band, planes = host[index], room[:, : span.stop - span.start]
            values = planes[: layout.channels].view(layout.dtype.numpy).reshape(band.shape)
            groups = planes.reshape(layout.surfaces, -1, planes.shape[1])
            yield band, values, groups, stored[frame, :, span]

    def _as_words(self, array: Array) -> Array:
        """Return the view as integers whose low bits are the elements.

        A stride of 2 reads every second byte, which is the low half of each 16-bit word. numpy has
        vectorized loops that narrow adjacent words, and none that step over elements.
        """
        sizes, steps = zip(*self._map.loops, strict=True)
        size = word = array.itemsize
        if steps[-1] * size in (2, 4, 8) and self._map.reach[1] + SLACK <= array.size:
            word *= steps[-1]
        strides = [step * size for step in steps]
        return np.ndarray(
            sizes, f"<u{word}", array.view(np.uint8), self._map.offset * size, strides
        )
