"""Packs and unpacks arrays, applying a step's strided copy directly to or from the NPU's memory."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from irc.index_map import IndexMap
from irc.npu.layout import Layout
from irc.ops.shapes import along
from irc.program.steps import Pack, Unpack
from irc.program.strided_copy import Border, StridedCopy, adjacent_channels
from irc.runtime import blocks
from irc.runtime.blocks import Convert
from irc.runtime.boxes import Boxes, boxes_of
from irc.runtime.casts import Shift, converter
from irc.runtime.planes import SLACK, Planes
from irc.tensor import Array, DType, Shape, TensorType

_LEAST_AREA = 1 << 8  # With fewer pixels in a frame, the calls to OpenCV cost more than they save.


class Transfer:
    """A pack or an unpack, planned once so that a run spends little time in Python.

    Its route moves data between the NPU's memory and a strided view of a host array, and converts
    it on the way. Each part of the copy that the route cannot do is a stage, which makes a pass of
    its own over the host's array. A stage may own a buffer, so threads must not share a transfer.
    """

    def __init__(self, step: Pack | Unpack) -> None:
        self._layout = layout = step.layout
        copy = step.copy or StridedCopy.plain(TensorType(layout.dtype, layout.shape))
        (order, map), convert = copy.staging(layout), converter(copy)
        self._stages: list[Callable[[Array], Array]] = []
        # Convert the whole source first if an element's place there selects a column of the table,
        # if elements are read twice, or if looked-up bytes can then be packed as whole atoms.
        reads_most = 2 * copy.map.size > copy.source.size
        packs_bytes = copy.table and isinstance(step, Pack) and reads_most and not copy.border
        if convert and (copy.columns > 1 or copy.map.size > copy.source.size or packs_bytes):
            self._stages.append(partial(_converted, convert, copy.dtype))
            convert = None
        if copy.border:
            self._stages.append(_Padded(copy, copy.border, order, convert))
            convert = None
        direct = map if copy.dtype is layout.dtype else None
        if isinstance(step, Unpack) and step.copy:
            direct = None if self._stages else map.inverse(copy.source.size)
        self._size, self._dtype = copy.source.size, copy.dtype
        if not (route := direct and _route(layout, direct)):
            self._stages.append(partial(_gathered, map, convert, copy.dtype))
            route, convert = _route(layout, IndexMap.identity(math.prod(layout.shape))), None
            self._dtype = layout.dtype
        assert route  # An array in the layout's own order always has a route.
        self._route, self._convert = route, convert

    def pack(self, array: Array, memory: Array) -> None:
        """Write `array` into `memory` in the NPU's layout."""
        array = self._staged(array.ravel())
        if not self._convert:  # The array may have a narrower dtype than the layout.
            array = array.astype(self._layout.dtype.numpy, copy=False)
        self._route.pack(array, memory, self._convert)

    def unpack(self, memory: Array) -> Array:
        """Read `memory` into a new array, which the caller reshapes."""
        array = np.empty(self._size, self._dtype.numpy)
        self._route.unpack(array, memory, self._convert)
        return self._staged(array)

    def _staged(self, array: Array) -> Array:
        for stage in self._stages:
            array = stage(array)
        return array


@lru_cache(maxsize=1024)
def _route(layout: Layout, map: IndexMap) -> Planes | Boxes | None:
    """Return the faster way to move a layout that `map` reads, or None if neither way can."""
    if not layout.nbytes:
        return Boxes(layout, [])
    axes, run = map.by_axis((*layout.volume[:3], layout.area)), adjacent_channels(layout, map)
    boxes = boxes_of(layout, map, run or layout.channels)
    if axes and layout.area >= _LEAST_AREA and not (run and boxes):
        return Planes(layout, axes, map.offset)
    return boxes


class _Padded:
    """The stage that copies an array into a border, which is filled only once."""

    def __init__(self, copy: StridedCopy, border: Border, order: Shape, convert: Convert) -> None:
        self._source, self._shape, self._convert = copy.map, border.shape, convert
        shape = border.padded_shape
        self._buffer = np.zeros(math.prod(shape) + SLACK, copy.dtype.numpy)
        stored = self._buffer[:-SLACK].reshape([shape[n] for n in order])
        padded = stored.transpose(np.argsort(order))
        padded[...] = np.reshape(
            border.value, along(1, -1, len(shape)) if np.ndim(border.value) else ()
        )
        spans = zip(border.pads, border.shape, strict=True)
        self._inside = padded[tuple(slice(before, before + dim) for (before, _), dim in spans)]

    def __call__(self, array: Array) -> Array:
        source = self._source.view(array).reshape(self._shape)
        if isinstance(self._convert, Shift):
            self._convert(source, self._inside)
        else:
            order = np.argsort(np.abs(source.strides))[::-1]  # Blocks follow the source's order.
            blocks.copy(self._inside.transpose(order), source.transpose(order), self._convert)
        return self._buffer


def _converted(convert: Convert, dtype: DType, array: Array) -> Array:
    blocks.assign(result := np.empty(array.shape, dtype.numpy), array, convert)
    return result


def _gathered(map: IndexMap, convert: Convert, dtype: DType, array: Array) -> Array:
    source = map.view(array)
    result = np.empty(source.shape, dtype.numpy)
    blocks.copy(result, source, convert)
    return result.ravel()
