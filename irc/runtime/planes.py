"""Packs and unpacks arrays whose channels are planes on the host, as in NCHW.

In the NPU's memory the 8 or 16 channels of one pixel are adjacent, so each surface is the
transpose of that many planes. OpenCV transposes in vector registers, five to ten times faster than
a strided copy in numpy. The work goes one band of a frame at a time, to stay in the CPU's cache:

    host array  <->  planes [channels, pixels]  <->  surfaces [pixels, lanes]
          gather and convert              transpose
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from irc.index_map import IndexMap
from irc.npu.layout import Layout, lanes
from irc.runtime import blocks
from irc.runtime.blocks import Index
from irc.runtime.casts import as_matrix
from irc.tensor import Array

SLACK = 8  # Spare elements after an array let packing read its last window in wide words.
_LEAST_AREA = 1 << 9  # With fewer pixels in a frame, the calls to OpenCV cost more than they save.
_PIXEL_WEIGHT = 8  # A band has `blocks.BLOCK` / 8 pixels, which is 128 KiB for each surface.


class Planes(NamedTuple):
    """A strided view of the host's array, with loops for N, D, C and the pixels in that order."""

    layout: Layout
    map: IndexMap
    bands: list[tuple[Index, int, slice]]  # each band's (index in the view, frame, pixels)

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(layout: Layout, map: IndexMap) -> "Planes | None":
        """Plan the transposes for `layout`, or return None if a plain strided copy is better.

        That is so if the frames are small, or if whole atoms are contiguous in the host's array.
        """
        axes = map.by_axis((*layout.volume[:3], layout.area))
        if axes is None or layout.area < _LEAST_AREA:
            return None
        batch, channels, depth, pixels = axes
        if channels and channels[-1].step == 1 and channels[-1].size >= lanes(layout.dtype):
            return None
        frames, area = ([loop.size for loop in loops] for loops in (batch + depth, pixels))
        indices = list(blocks.blocks(tuple(area), _PIXEL_WEIGHT))
        sizes = (np.broadcast_to(0, area)[index].size for index in indices)
        spans = list(starmap(slice, pairwise(accumulate(sizes, initial=0))))
        bands = [
            ((*frame, *[slice(None)] * len(channels), *index), number, span)
            for number, frame in enumerate(np.ndindex(*frames))
            for index, span in zip(indices, spans, strict=True)
        ]
        return Planes(layout, IndexMap(batch + depth + channels + pixels, map.offset), bands)

    def pack(self, array: Array, memory: Array, convert: blocks.Convert) -> None:
        import cv2

        count, width = self.layout.channels, lanes(self.layout.dtype)
        host = self.map.view(array) if convert else self._as_words(array)
        for band, planes, surfaces in self._bands(host, memory):
            if convert:
                planes[:count] = as_matrix(convert(band.reshape(count, -1)))
            else:
                np.copyto(planes[:count].reshape(band.shape), band, casting="unsafe")
            for index, surface in enumerate(surfaces):
                cv2.transpose(planes[index * width : (index + 1) * width], surface)

    def unpack(self, array: Array, memory: Array, convert: blocks.Convert) -> None:
        import cv2

        count, width = self.layout.channels, lanes(self.layout.dtype)
        for band, planes, surfaces in self._bands(self.map.view(array, writeable=True), memory):
            for first, surface in zip(range(0, count, width), surfaces, strict=False):
                cv2.transpose(surface, planes[first : first + width])
            values = planes[:count].view(self.layout.dtype.numpy)
            band[...] = (convert(values) if convert else values).reshape(band.shape)

    def _bands(self, host: Array, memory: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Yield each band of `host`, room for its planes, and its surfaces in `memory`."""
        layout = self.layout
        stored = as_matrix(memory.view(layout.dtype.numpy))
        stored = stored.reshape(layout.frames, layout.surfaces, layout.area, -1)
        # The first band is the largest. The planes of the padding channels stay zero.
        planes = np.zeros((layout.padded_channels, self.bands[0][2].stop), stored.dtype)
        for index, frame, span in self.bands:
            yield host[index], planes[:, : span.stop - span.start], stored[frame, :, span]

    def _as_words(self, array: Array) -> Array:
        """Return the view as integers whose low bits are the elements.

        A stride of 2 reads every second byte, which is the low half of each 16-bit word. numpy has
        vectorized loops that narrow adjacent words, and none that step over elements.
        """
        sizes, steps = zip(*self.map.loops, strict=True)
        size = word = array.itemsize
        if steps[-1] * size in (2, 4, 8) and self.map.reach[1] + SLACK <= array.size:
            word *= steps[-1]
        strides = [step * size for step in steps]
        return np.ndarray(sizes, f"<u{word}", array.view(np.uint8), self.map.offset * size, strides)
