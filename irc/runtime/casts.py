"""Converts arrays with OpenCV's vectorized loops, where numpy works one element at a time.

That is ten times faster for a float16 cast or a table of bytes. OpenCV takes 60 ms to import, so
it is imported by the first array that is large enough to need it.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from irc import ops
from irc.diagnostics import IrcError, error
from irc.program.strided_copy import StridedCopy
from irc.runtime.blocks import Convert, blocks
from irc.tensor import FLOAT16_MAX, Array, DType, Tensor, TensorType

# Below this size numpy is as fast. OpenCV would also mistake an array of up to four elements for a
# scalar colour.
LEAST_FOR_OPENCV = 1 << 11
_OPENCV_TYPES = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.int64}  # keyed by size in bytes
_MOST_COLOURS = 4
_HALF_EXPONENT = 0x7C00  # A float16 with all these bits set is an infinity or a NaN.
FAST = (DType.FLOAT16, DType.FLOAT32)
_EXACT_IN_FLOAT32 = (DType.INT8, DType.UINT8, DType.INT16)


class Float16Overflow(Exception):
    """Raised when a finite value is too large for float16. The argument is that value."""

    def of(self, origin: str) -> IrcError:
        """Return the error for users, given the name of the value that overflowed."""
        message = (
            f"{origin} has the value {self.args[0]:g}, and float16 ends at {FLOAT16_MAX}; "
            "scale the values down, or compile a float32 graph with such inputs as --calibration, "
            "or with precision tf32 or bfloat16"
        )
        return error("float16-overflow", message)


class Operand(Tensor):
    """A tensor that an operator's `reference` widens with the fast cast."""

    @property
    def values(self) -> Array:
        return widened(self.array, self.type.dtype)


@dataclass(frozen=True)
class Shift:
    """Adds a number to bytes, with wrap-around. Unlike other conversions, it takes any strides."""

    addend: np.uint8

    def __call__(self, x: Array, out: Array) -> None:
        np.add(x.view(np.uint8), self.addend, out=out.view(np.uint8))


def widened(array: Array, dtype: DType) -> Array:
    """Return `dtype.widen(array)`, using the fast cast for float16."""
    if dtype is not DType.FLOAT16 or array.size < LEAST_FOR_OPENCV:
        return dtype.widen(array)
    _cast(array.reshape(1, -1), (out := np.empty(array.shape, np.float32)).reshape(1, -1))
    return out


def narrowed(values: Array, dtype: DType) -> Array:
    """Return `dtype.narrow(values)`, but raise `Float16Overflow` if a value overflows float16."""
    if values.dtype == dtype.numpy:
        return values
    if dtype is not DType.FLOAT16:
        return dtype.narrow(values)
    _cast(values.reshape(1, -1), (out := np.empty(values.shape, np.float16)).reshape(1, -1))
    return out


def all_finite(array: Array) -> bool:
    if array.dtype == np.float16:
        # As integers, the largest positive value is the signed maximum, and the largest negative
        # one is the unsigned maximum.
        positive, negative = (array.view(bits).max(initial=0) for bits in (np.int16, np.uint16))
        return bool(positive < _HALF_EXPONENT and negative < 0x8000 | _HALF_EXPONENT)
    return array.dtype.kind in "biu" or bool(np.isfinite(array).all())


def as_bits(array: Array) -> Array:
    """Return the same bits in a dtype that OpenCV has."""
    return array.view(_OPENCV_TYPES[array.itemsize])


def converter(copy: StridedCopy) -> Convert:
    """Return the fastest function that does a copy's conversion exactly, or None if it has none."""
    if copy.table:
        return _table_converter(copy.entries, copy.source.dtype)
    if copy.dtype is copy.source.dtype:
        return None
    if {copy.source.dtype, copy.dtype} == {*FAST}:
        return _cast
    return partial(converted, copy.conversion, copy.source.dtype)


def converted(
    op: ops.Cast | ops.Quantize | ops.Dequantize, dtype: DType, x: Array, out: Array
) -> None:
    """Apply a Cast, or a Quantize or Dequantize with a single scale, to x, which holds `dtype`."""
    with np.errstate(all="ignore"):
        if isinstance(op, ops.Quantize) and dtype in FAST and op.dtype in _EXACT_IN_FLOAT32:
            steps = np.rint(widened(x, dtype) / np.float32(op.scale[0])) + op.zero_point[0]
            steps = steps.clip(*np.array(op.dtype.bounds, np.float32))
            out[...] = op.dtype.narrow(steps) if np.isnan(steps.max()) else steps
        else:
            out[...] = narrowed(op.reference(Operand(TensorType(dtype, x.shape), x)), op.dtype)


def _table_converter(entries: Array, dtype: DType) -> Convert:
    """Return a function that gives the table's entries, by arithmetic if that is exact.

    A lookup is not vectorized, so it takes two to eight times as long as adding 128 to a camera's
    bytes, or as dequantizing.
    """
    every_byte = np.arange(256, dtype=np.uint8).view(dtype.numpy)[:, None]
    if entries.shape[1] == 1 and entries.itemsize == 1:
        added = as_bits(entries) - as_bits(every_byte)
        if not np.ptp(added):
            return Shift(added[0, 0])
    elif entries.shape[1] == 1 and entries.dtype == np.float32:
        zero_point = every_byte.item(np.abs(entries).argmin())
        steps = every_byte.astype(np.float32) - zero_point
        scale = abs(entries.item((np.abs(steps) == 1).argmax()))
        if (steps * scale).tobytes() == entries.tobytes():
            return partial(_dequantize, zero_point, scale)
    return partial(_look_up, entries)


def _dequantize(zero_point: int, scale: float, x: Array, out: Array) -> None:
    for rows in blocks(x.shape[:1], x.shape[1]):
        block = out[rows]
        block[...] = x[rows]
        block -= zero_point
        block *= scale


def _look_up(entries: Array, x: Array, out: Array) -> None:
    """Look up each byte in a table. The elements of a row use the table's columns in turn."""
    columns = entries.shape[1]
    pixels, results = (as_bits(each).reshape(len(x), -1, columns) for each in (x, out))
    if x.size < LEAST_FOR_OPENCV or columns > _MOST_COLOURS:
        results[...] = as_bits(entries)[pixels, np.arange(columns)]
    else:
        import cv2

        cv2.LUT(pixels, as_bits(entries)[None], results)


def _cast(x: Array, out: Array) -> None:
    """Convert a matrix to float16, or from float16 to float32. The bits are those of numpy."""
    narrows = out.dtype == np.float16
    if x.size < LEAST_FOR_OPENCV or (narrows and x.dtype != np.float32):
        with np.errstate(all="ignore"):
            out[...] = x
    else:
        import cv2

        cv2.multiply(x, (1,), out, dtype=cv2.CV_16F if narrows else cv2.CV_32F)
    if narrows and not all_finite(out) and (lost := x[np.isinf(out) & np.isfinite(x)]).size:
        raise Float16Overflow(float(lost[0]))
