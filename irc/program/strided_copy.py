"""Represents a chain of moves and conversions as one strided copy, for a pack or an unpack.

Take pixels of type `uint8[1, 4, 4, 3]`. Normalize and Cast become a lookup table of 256 by 3
float16 values, and a Transpose to NCHW becomes the loops (size 3, stride 1), (size 16, stride 3). A
following Unfold adds a border, and a second set of loops that reads the windows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from irc.index_map import IndexMap, row_major_steps
from irc.npu.layout import Layout, lanes
from irc.ops import Cast, Dequantize, Quantize, npu
from irc.ops.base import Op
from irc.ops.traits import Move
from irc.tensor import Array, DType, Shape, Tensor, TensorType

BYTES = (DType.INT8, DType.UINT8)
FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
# A padded array may be at most this many times the larger of its source and its result.
_MOST_BORDER = 8


class Border(NamedTuple):
    """The padding stage of a copy.

    The elements copied so far are viewed as `shape`, padded with `value`, and read through `map`.
    """

    shape: Shape
    pads: tuple[tuple[int, int], ...]  # the padding before and after each axis
    value: float | tuple[float, ...]  # one number, or one for each index of axis 1
    map: IndexMap

    @property
    def padded_shape(self) -> Shape:
        return tuple(dim + sum(pad) for dim, pad in zip(self.shape, self.pads, strict=True))

    @property
    def is_modest(self) -> bool:
        limit = _MOST_BORDER * max(math.prod(self.shape), self.map.size)
        return math.prod(self.padded_shape) <= limit


class Staging(NamedTuple):
    """The order in which the host stores a border's axes, and the map that reads them there."""

    order: Shape
    map: IndexMap


class Affine(NamedTuple):
    """The quantization `real = (integer - zero_point) * scale`, or its inverse, as the
    dtypes need.
    """

    scale: float
    zero_point: int


@dataclass(frozen=True)
class StridedCopy:
    """A copy that reads `source` through the index map `map` and converts it to `dtype`.

    The conversion uses `table` or `affine` if one is set, and is otherwise a cast.
    """

    source: TensorType
    dtype: DType
    map: IndexMap
    border: Border | None = None
    # The lookup table has a row for each byte value. Element i of the source uses column i %
    # columns.
    table: bytes = b""
    affine: Affine | None = None

    @staticmethod
    def plain(source: TensorType) -> StridedCopy:
        return StridedCopy(source, source.dtype, IndexMap.identity(source.size))

    @staticmethod
    def of(chain: Sequence[tuple[Op, TensorType]]) -> StridedCopy | None:
        """Return one copy for a chain of operators, each with its operand's type, or None."""
        copy: StridedCopy | None = StridedCopy.plain(chain[0][1])
        for op, x in chain:
            copy = copy and copy.then(op, x)
        return copy

    @property
    def result(self) -> TensorType:
        """The result's type, as a flat vector. Each step that reads the result gives it a shape."""
        return TensorType(self.dtype, ((self.border or self).map.size,))

    @cached_property
    def entries(self) -> Array:
        return np.frombuffer(self.table, self.dtype.numpy).reshape(256, -1)

    @cached_property
    def conversion(self) -> Cast | Quantize | Dequantize:
        """The operator that converts each element when there is no table."""
        if self.affine is None:
            return Cast(dtype=self.dtype)
        kind = Dequantize if self.dtype.is_float else Quantize
        scale, zero_point = self.affine
        return kind(scale=(scale,), zero_point=(zero_point,), dtype=self.dtype)

    @property
    def columns(self) -> int:
        """The number of the table's columns, which is 1 unless each channel has its own."""
        return self.entries.shape[1] if self.table else 1

    def staging(self, layout: Layout) -> Staging:
        """Choose how to store the border, if the copy's result is to be packed as `layout`.

        Interleaved channels make each row of a window one run, so they stay interleaved. Planes are
        interleaved if that makes a whole window one run, and windows overlap enough to repay it.
        """
        if not (border := self.border):
            return Staging((), self.map)
        rank, axes = len(border.shape), self.map.by_axis(border.shape)
        order = (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))
        shape = tuple(border.padded_shape[axis] for axis in order)
        map = border.map.through(IndexMap.transposing(shape, np.argsort(order)))
        is_interleaved = axes and rank > 2 and [loop.step for loop in axes[1]] == [1]
        repays = (
            map
            and map.size > 2 * self.map.size
            and adjacent_channels(layout, map) == layout.channels
        )
        if map and (is_interleaved or repays):
            return Staging(order, map)
        return Staging(tuple(range(rank)), border.map)

    def then(self, op: Op, x: TensorType) -> StridedCopy | None:
        """Return this copy with `op` fused after it, or None if one copy cannot do both.

        `x` is the type in which `op` takes the copy's result.
        """
        if not (x.size and op.infer(x).size):
            return None
        if isinstance(op, npu.Unfold):
            return self._unfolded(op, x)
        if isinstance(op, Move):
            return self._moved(op.index_map(x))
        if isinstance(op, npu.Normalize):
            in_place = self.map == IndexMap.identity(self.source.size) and not self.border
            columns = max(len(op.mean), len(op.std))
            return self._tabulated(op, columns) if in_place and not self.table else None
        per_axis = isinstance(op, Quantize | Dequantize) and len(op.scale + op.zero_point) > 2
        if per_axis or not isinstance(op, Cast | Quantize | Dequantize | npu.Recentre):
            return None
        op = replace(op, axis=None) if isinstance(op, Quantize | Dequantize) else op
        copy = self._tabulated(op, 1) if self.source.dtype in BYTES else self._converted(op)
        if copy and self.border:
            padding = _applied(op, self.dtype, np.ravel(self.border.value))
            return replace(copy, border=self.border._replace(value=_numbers(copy.dtype, padding)))
        return copy

    def _moved(self, move: IndexMap | None) -> StridedCopy | None:
        if not (map := move and move.through((self.border or self).map)):
            return None
        if self.border:
            return replace(self, border=self.border._replace(map=map))
        return replace(self, map=map)

    def _unfolded(self, op: npu.Unfold, x: TensorType) -> StridedCopy | None:
        axes = list(zip(op.slidings(x.shape[2:], op.taps), op.taps, x.shape[2:], strict=True))
        if any(axis.upsampling > 1 for axis, _, _ in axes):
            return None
        pads = [(0, 0), (0, 0)]
        for axis, taps, size in axes:
            end = (axis.outputs - 1) * axis.stride + (taps - 1) * axis.dilation + 1 - axis.before
            pads.append((max(axis.before, 0), max(end - size, 0)))
        value = _numbers(x.dtype, x.dtype.narrow(np.array(op.padding)))
        border = Border(x.shape, tuple(pads), value, self.map)
        item, plane, *steps = row_major_steps(border.padded_shape)
        walks = [(axis, taps, step) for (axis, taps, _), step in zip(axes, steps, strict=True)]
        channels = [(x.shape[1], plane)]
        window = [(taps, axis.dilation * step) for axis, taps, step in walks]
        loops = [
            (x.shape[0], item),
            *(window + channels if op.interleaved else channels + window),
            *((axis.outputs, axis.stride * step) for axis, _, step in walks),
        ]
        cropped = sum(max(-axis.before, 0) * step for axis, _, step in walks)
        border = border._replace(map=IndexMap.of(loops, cropped))
        if border.padded_shape == x.shape and (unpadded := self._moved(border.map)):
            return unpadded
        return replace(self, border=border) if border.is_modest and not self.border else None

    def _tabulated(self, op: Op, columns: int) -> StridedCopy | None:
        every_byte = np.arange(256, dtype=np.uint8).view(self.source.dtype.numpy)
        given = self.entries if self.table else every_byte.repeat(columns).reshape(256, -1)
        dtype = op.infer(TensorType(self.dtype, given.shape)).dtype
        entries = _applied(op, self.dtype, given)
        # An overflow must be reported only if a run meets that value. A table cannot do so, so it
        # must be finite.
        usable = (dtype in FLOATS or dtype.is_integer) and np.isfinite(dtype.widen(entries)).all()
        if (entries == entries[:, :1]).all():  # One column is looked up faster than several.
            entries = entries[:, :1]
        return replace(self, dtype=dtype, table=entries.tobytes()) if usable else None

    def _converted(self, op: Op) -> StridedCopy | None:
        widened = self.dtype is DType.FLOAT32 and self.source.dtype in FLOATS[:2]
        if self.affine or not (widened or self.dtype is self.source.dtype):
            return None  # Merging two roundings into one would change the result.
        if isinstance(op, Cast) and {self.dtype, op.dtype} <= {*FLOATS}:
            return replace(self, dtype=op.dtype)
        if isinstance(op, Quantize | Dequantize) and DType.HIFLOAT8 not in (self.dtype, op.dtype):
            return replace(self, dtype=op.dtype, affine=Affine(op.scale[0], op.zero_point[0]))
        return None


def adjacent_channels(layout: Layout, map: IndexMap) -> int:
    """Return how many channels of a pixel are adjacent in the array that `map` reads as `layout`.

    The result is 0 if the channels are better read as planes. That includes a window of several
    short rows, if each tap is also a plane whose stride numpy can read as one machine word.
    """
    axes = map.by_axis((*layout.volume[:3], layout.area))
    if not (axes and axes[1] and abs(axes[1][-1].step) == 1):
        return 0
    run = axes[1][-1].size
    is_in_words = axes[3] and axes[3][-1].step * layout.dtype.itemsize in (1, 2, 4, 8)
    return 0 if is_in_words and run < min(layout.channels, lanes(layout.dtype)) else run


def _numbers(dtype: DType, padding: Array) -> float | tuple[float, ...]:
    """Return the `value` of a border, which is a single number if all its channels agree."""
    numbers = tuple(map(float, dtype.widen(padding)))
    return numbers[0] if len(set(numbers)) == 1 else numbers


def _applied(op: Op, dtype: DType, values: Array) -> Array:
    return op.evaluate([Tensor(TensorType(dtype, values.shape), values.astype(dtype.numpy))]).array
