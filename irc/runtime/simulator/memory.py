"""Models device memory, and gives numpy views of the bytes that a task reads and writes."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from irc.diagnostics import error
from irc.npu.decode import DecodedTask, Walk
from irc.npu.decode.refusals import TOO_LARGE
from irc.npu.footprint import locate
from irc.npu.hazards.placement import OUTSIDE, Extents, describe
from irc.tensor import Array

# This maps each of a task's DMA patterns to a view of its buffer, shaped (planes, rows, run).
Views: TypeAlias = dict[Walk, Array]

_ADDRESS_SPACE = 1 << 32
# A walk may revisit bytes, but it may total at most this many bytes if that exceeds its buffer's
# size.
_MOST_REPEATED = 1 << 24


class Memory:
    def __init__(self, buffers: Mapping[int, Array]) -> None:
        for address, buffer in buffers.items():
            check_buffer(address, buffer)
        self._buffers = {int(address): buffer for address, buffer in buffers.items() if buffer.size}
        self.sizes = {address: buffer.size for address, buffer in self._buffers.items()}
        for first, second in pairwise(sorted(self.sizes)):
            if first + self.sizes[first] > second:
                raise error("bad-memory", f"the buffers at {first:#x} and {second:#x} overlap")
        self._extents = Extents(self.sizes)

    def views(self, task: DecodedTask) -> Views:
        reads = {walk: self._view(task, walk, writes=False) for walk in task.body.reads}
        return reads | {walk: self._view(task, walk, writes=True) for walk in task.body.writes}

    def _view(self, task: DecodedTask, walk: Walk, writes: bool) -> Array:
        access = locate(task, walk, writes)
        address = self._extents.holding(access)
        if address is None:
            raise OUTSIDE.error(describe(access))
        buffer = self._buffers[address]
        if writes and not buffer.flags.writeable:
            raise OUTSIDE.error(f"{describe(access)}, where the buffer is read-only")
        if walk.size > max(buffer.size, _MOST_REPEATED):
            raise TOO_LARGE.error(f"{describe(access)}, {walk.size} bytes in all")
        shape, strides = (walk.planes, walk.rows, walk.run), (walk.plane_stride, walk.row_stride, 1)
        return np.ndarray(shape, np.uint8, buffer.data, access.start - address, strides)


def check_buffer(address: object, buffer: object) -> None:
    if not isinstance(buffer, np.ndarray) or buffer.dtype != np.uint8 or buffer.ndim != 1:
        raise error("bad-memory", "device memory must be a numpy array of uint8 with one axis")
    if not buffer.flags.c_contiguous:
        raise error("bad-memory", "device memory must be contiguous")
    if not isinstance(address, int | np.integer) or not (
        0 <= int(address) <= _ADDRESS_SPACE - buffer.size
    ):
        raise error("bad-memory", f"{buffer.size} bytes at {address!r} do not fit 32-bit addresses")
