"""Packs and unpacks arrays, applying a step's strided copy directly to or from the NPU's memory."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from irc.index_map import IndexMap
from irc.npu.layout import Layout, lanes
from irc.program.steps import Pack, Unpack
from irc.program.strided_copy import StridedCopy
from irc.runtime import blocks
from irc.runtime.blocks import Convert
from irc.runtime.casts import LEAST_FOR_OPENCV, looked_up
from irc.runtime.kernels import converted
from irc.runtime.planes import SLACK, Planes
from irc.tensor import Array, DType, TensorType


class _Piece(NamedTuple):
    """A box of the NPU's layout (some lanes of some surfaces), and its elements in the host's
    array.
    """

    surfaces: slice
    lanes: slice
    map: IndexMap  # the elements' places in the host's array; no loop spans two axes of the layout


def pack(step: Pack, array: Array, memory: Array) -> None:
    """Write `array` into `memory` in the NPU's layout, through the step's strided copy."""
    layout = step.layout
    if not array.size:
        return
    copy = step.copy or StridedCopy.plain(TensorType(DType.of(array), layout.shape))
    array, map, convert = _prepared(copy, array)
    if not (Planes.of(layout, map) or _pieces(layout, map)):
        array, map, convert = _gathered(array, map, convert, copy.dtype)
    if planes := Planes.of(layout, map):
        planes.pack(array, memory, convert)
        return
    stored = layout.by_channel(memory)
    stored[:, layout.channels // lanes(layout.dtype) :] = 0
    for host, device in _views(_pieces(layout, map), array, stored):
        blocks.copy(device, host, convert)


def unpack(step: Unpack, memory: Array) -> Array:
    """Read `memory` through the step's strided copy into a new array, which the caller reshapes."""
    layout = step.layout
    copy = step.copy or StridedCopy.plain(TensorType(layout.dtype, layout.shape))
    if not copy.source.size:
        return np.empty(layout.shape, copy.dtype.numpy)
    back = copy.inverse
    if not (back and (Planes.of(layout, back) or _pieces(layout, back))):
        return _gathered(*_prepared(copy, layout.unpack(memory)), copy.dtype)[0]
    result, convert = np.empty(copy.source.size, copy.dtype.numpy), _converter(copy)
    if planes := Planes.of(layout, back):
        planes.unpack(result, memory, convert)
        return result
    for host, device in _views(_pieces(layout, back), result, layout.by_channel(memory)):
        blocks.copy(host, device, convert)
    return result


def _converter(copy: StridedCopy) -> Convert:
    if copy.table:
        return partial(looked_up, copy.entries.ravel())
    if copy.dtype is copy.source.dtype:
        return None
    return partial(converted, copy.conversion, copy.source.dtype, copy.dtype)


def _prepared(copy: StridedCopy, array: Array) -> tuple[Array, IndexMap, Convert]:
    """Do the stages of a copy that need a pass of their own, and return the remaining work.

    Those stages are a per-column table, a border, and a conversion of elements that would be read
    more than once. The result is an array, the map to read it through, and any conversion still to
    apply.
    """
    array, map, convert = array.ravel(), copy.map, _converter(copy)
    if copy.has_columns:
        (array, map), convert = _looked_up_by_column(copy.entries, array, map), None
    elif convert and map.size > array.size:
        array, _, convert = _gathered(array, IndexMap.identity(array.size), convert, copy.dtype)
    if not (border := copy.border):
        return array, map, convert
    padded = np.full(math.prod(border.padded_shape) + SLACK, border.value, copy.dtype.numpy)
    spans = zip(border.pads, border.shape, strict=True)
    inside = tuple(slice(before, before + dim) for (before, _), dim in spans)
    source = map.view(array).reshape(border.shape)
    blocks.copy(padded[:-SLACK].reshape(border.padded_shape)[inside], source, convert)
    return padded, border.map, None


def _looked_up_by_column(entries: Array, array: Array, map: IndexMap) -> tuple[Array, IndexMap]:
    """Look up each channel of some pixels in its own table.

    Return the result, and `map` adjusted to read it.

    The result has a plane for each channel, which is the order that packing reads fastest.
    """
    import cv2

    pixels = array.view(np.uint8).reshape(1, -1, entries.shape[1])
    is_image = pixels.shape[2] <= 4 and array.size >= LEAST_FOR_OPENCV
    channels = cv2.split(pixels) if is_image else pixels.T
    planes = np.empty(pixels.shape[:0:-1], entries.dtype)
    for table, channel, plane in zip(entries.T.copy(), channels, planes, strict=True):
        looked_up(table, channel.ravel(), plane)
    if through_planes := map.through(IndexMap.transposing(planes.shape, (1, 0))):
        return planes.ravel(), through_planes
    return planes.T.ravel(), map


def _gathered(
    array: Array, map: IndexMap, convert: Convert, dtype: DType
) -> tuple[Array, IndexMap, Convert]:
    """Perform a copy into a new array. Return it with an identity map and no conversion."""
    source = map.view(array)
    result = np.empty(source.shape, dtype.numpy)
    blocks.copy(result, source, convert)
    return result.ravel(), IndexMap.identity(map.size), None


@lru_cache(maxsize=1024)
def _pieces(layout: Layout, map: IndexMap) -> list[_Piece]:
    """Split the layout into boxes that `map` can read as strided views, or return [] if it cannot.

    For example, 20 float16 channels are two boxes: two whole surfaces, and four lanes of a third.
    """
    batch, channels, depth, _, _ = layout.volume
    width = lanes(layout.dtype)
    whole, rest = divmod(channels, width)

    def piece(first: int, surfaces: int, count: int) -> _Piece | None:
        taken = range(batch), range(first, first + surfaces * count), range(depth * layout.area)
        box = IndexMap.slicing((batch, channels, depth * layout.area), taken).through(map)
        if not box or (axes := box.by_axis((batch, surfaces, count, depth, layout.area))) is None:
            return None
        surface, lane = divmod(first, width)
        loops = IndexMap(sum(axes, ()), box.offset)
        return _Piece(slice(surface, surface + surfaces), slice(lane, lane + count), loops)

    found = [piece(*box) for box in [(0, whole, width), (whole * width, 1, rest)] if all(box[1:])]
    return list(filter(None, found)) if all(found) else []


def _views(pieces: list[_Piece], array: Array, stored: Array) -> Iterator[tuple[Array, Array]]:
    """Yield each piece as a view of the host's array and a view of the NPU's memory.

    The axes of both are sorted by the host array's strides, so that it is traversed in order.
    """
    for piece in pieces:
        host = piece.map.view(array, writeable=array.flags.writeable)
        # This reshape only splits axes, so it is a view.
        device = stored[:, piece.surfaces, piece.lanes].reshape(host.shape)
        order = sorted(range(host.ndim), key=lambda axis: -abs(host.strides[axis]))
        yield host.transpose(order), device.transpose(order)
