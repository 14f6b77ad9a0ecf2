"""Packing and unpacking: a step's strided copy, straight between an array and the NPU's memory."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from irc.index_map import IndexMap
from irc.npu.layout import Layout, lanes
from irc.program.steps import Pack, Unpack
from irc.program.strided_copy import StridedCopy
from irc.runtime import blocks
from irc.runtime.casts import looked_up
from irc.runtime.kernels import converted
from irc.tensor import Array, DType, TensorType

_Convert = Callable[[Array], Array] | None
_LEAST_PLANE = 1 << 10  # elements of one channel that repay a piece of their own


class _Piece(NamedTuple):
    """Some lanes of some surfaces, and where the host's array has their elements."""

    surfaces: slice
    lanes: slice
    map: IndexMap  # with a digit for no more than one axis of the layout


def pack(step: Pack, array: Array, memory: Array) -> None:
    """Write `array` over the bytes of `memory`."""
    layout = step.layout
    if not array.size:
        return
    copy = step.copy or StridedCopy.plain(TensorType(DType.of(array), layout.shape))
    array, map, convert = _prepared(copy, array)
    if not (pieces := _pieces(layout, map)):
        array, map, convert = _gathered(array, map, convert, copy.dtype)
        pieces = _pieces(layout, map)
    stored = layout.by_channel(memory)
    stored[:, layout.channels // lanes(layout.dtype) :] = 0
    for host, device in _views(pieces, array, stored):
        blocks.copy(device, host, convert)


def unpack(step: Unpack, memory: Array) -> Array:
    """A new array, of no particular shape, from the bytes of `memory`."""
    layout = step.layout
    copy = step.copy or StridedCopy.plain(TensorType(layout.dtype, layout.shape))
    if not copy.source.size:
        return np.empty(layout.shape, copy.dtype.numpy)
    back = None if copy.border or _has_columns(copy) else copy.map.inverse(copy.source.size)
    if not (back and (pieces := _pieces(layout, back))):
        return _gathered(*_prepared(copy, layout.unpack(memory)), copy.dtype)[0]
    result, convert = np.empty(copy.source.size, copy.dtype.numpy), _converter(copy)
    for host, device in _views(pieces, result, layout.by_channel(memory)):
        blocks.copy(host, device, convert)
    return result


def _has_columns(copy: StridedCopy) -> bool:
    return bool(copy.table) and copy.entries.shape[1] > 1


def _converter(copy: StridedCopy) -> _Convert:
    if copy.table:
        column = copy.entries.ravel()
        return lambda block: looked_up(column, block.view(np.uint8))
    if copy.dtype is copy.source.dtype:
        return None
    return partial(converted, copy.conversion, copy.source.dtype, copy.dtype)


def _prepared(copy: StridedCopy, array: Array) -> tuple[Array, IndexMap, _Convert]:
    """What is left of a copy once it has its border, and converts no element twice."""
    array, convert = array.ravel(), _converter(copy)
    if _has_columns(copy):
        array, convert = _looked_up_by_column(copy.entries, array), None
    elif convert and copy.map.size > array.size:
        array, _, convert = _gathered(array, IndexMap.identity(array.size), convert, copy.dtype)
    if not (border := copy.border):
        return array, copy.map, convert
    padded = np.full(border.padded_shape, border.value, copy.dtype.numpy)
    spans = zip(border.pads, border.shape, strict=True)
    inside = padded[tuple(slice(before, before + dim) for (before, _), dim in spans)]
    blocks.copy(inside, copy.map.view(array).reshape(border.shape), convert)
    return padded.ravel(), border.map, None


def _looked_up_by_column(entries: Array, array: Array) -> Array:
    columns, table = entries.shape[1], entries.T.ravel()
    rows = array.view(np.uint8).reshape(-1, columns)
    result = np.empty(rows.shape, entries.dtype)
    starts = np.tile(np.arange(columns) * 256, (min(blocks.BLOCK // columns + 1, len(rows)), 1))
    for index in blocks.blocks(rows.shape[:1], columns):
        result[index] = looked_up(table, rows[index] + starts[: len(rows[index])])
    return result.ravel()


def _gathered(
    array: Array, map: IndexMap, convert: _Convert, dtype: DType
) -> tuple[Array, IndexMap, _Convert]:
    """The copy done, into a new array."""
    source = map.view(array)
    result = np.empty(source.shape, dtype.numpy)
    blocks.copy(result, source, convert)
    return result.ravel(), IndexMap.identity(map.size), None


@lru_cache(maxsize=1024)
def _pieces(layout: Layout, map: IndexMap) -> list[_Piece]:
    """Boxes of the layout that `map` reads with strides, or none if there are no such boxes.

    20 float16 channels are two whole surfaces and four lanes of a third. But the 27 channels of
    3x3 windows on RGB are three digits of 3, which 8 lanes cut anywhere: each is a piece.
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
    if not all(found) and map.size >= channels * _LEAST_PLANE:
        found = [piece(channel, 1, 1) for channel in range(channels)]
    return list(filter(None, found)) if all(found) else []


def _views(pieces: list[_Piece], array: Array, stored: Array) -> Iterator[tuple[Array, Array]]:
    """Each piece in the host's array and in the NPU's memory, with axes in the array's order."""
    for piece in pieces:
        host = piece.map.view(array, writeable=array.flags.writeable)
        device = stored[:, piece.surfaces, piece.lanes].reshape(host.shape)  # only splits axes
        order = sorted(range(host.ndim), key=lambda axis: -abs(host.strides[axis]))
        yield host.transpose(order), device.transpose(order)
