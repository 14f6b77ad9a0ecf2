"""Converts arrays with OpenCV's vectorized loops, where numpy works one element at a time.

That is ten times faster for a float16 cast or a table of bytes. OpenCV takes 60 ms to import, so
it is imported by the first array that is large enough to need it.
"""

from functools import lru_cache

import numpy as np

from irc.tensor import Array, DType

# Below this size numpy is as fast. OpenCV would also mistake an array of up to four elements for a
# scalar colour.
LEAST_FOR_OPENCV = 1 << 11
# keyed by the element's size in bytes.
_OPENCV_TYPES = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.int64}
_HALF_EXPONENT = 0x7C00  # A float16 with all these bits set is an infinity or a NaN.


class Float16Overflow(Exception):
    """Raised when a finite value is too large for float16. The argument is that value."""


def widened(array: Array, dtype: DType) -> Array:
    """Return `dtype.widen(array)`, using the fast cast for float16."""
    if dtype is not DType.FLOAT16 or array.size < LEAST_FOR_OPENCV:
        return dtype.widen(array)
    return _cast(array)


def narrowed(values: Array, dtype: DType) -> Array:
    """Return `dtype.narrow(values)`, but raise `Float16Overflow` if a value overflows float16."""
    if values.dtype == dtype.numpy:
        return values
    if dtype is not DType.FLOAT16:
        return dtype.narrow(values)
    is_fast = values.dtype == np.float32 and values.size >= LEAST_FOR_OPENCV
    result = _cast(values) if is_fast else dtype.narrow(values)
    if not all_finite(result) and (lost := values[np.isinf(result) & np.isfinite(values)]).size:
        raise Float16Overflow(float(lost[0]))
    return result


def all_finite(array: Array) -> bool:
    if array.dtype == np.float16:
        # As integers, the largest positive value is the signed maximum, and the largest negative
        # one is the unsigned maximum.
        positive, negative = (array.view(bits).max(initial=0) for bits in (np.int16, np.uint16))
        return bool(positive < _HALF_EXPONENT and negative < 0x8000 | _HALF_EXPONENT)
    return array.dtype.kind in "biu" or bool(np.isfinite(array).all())


def looked_up(table: Array, indices: Array, out: Array | None = None) -> Array:
    """Return `table[indices]` for a contiguous table of 256 entries. `out` must be contiguous."""
    if indices.size < LEAST_FOR_OPENCV:
        return table.take(indices.view(np.uint8), out=out)
    import cv2

    out = np.empty(indices.shape, table.dtype) if out is None else out
    if table.dtype == np.int8 and (line := _as_line(table.tobytes())):
        pixels = as_matrix(indices)
        cv2.addWeighted(
            pixels, line[0], pixels, 0, line[1], as_matrix(out).view(np.int8), cv2.CV_8S
        )
    else:
        cv2.LUT(as_matrix(indices), as_matrix(table), as_matrix(out))
    return out


@lru_cache(maxsize=256)
def _as_line(entries: bytes) -> tuple[float, float] | None:
    """Return a slope and an offset that give exactly this int8 table, once rounded and saturated.

    Normalizing and quantizing a pixel is such a line, and computing it is three times faster than
    looking it up. The best slope is the one whose residuals have the least spread. It must keep
    every entry clear of a tie, so that float32 arithmetic cannot round it the other way.
    """
    table, every_byte = np.frombuffer(entries, np.int8), np.arange(256)
    inside = np.flatnonzero((table > -128) & (table < 127))
    if len(inside) < 2:
        return None
    slopes = np.polyfit(inside, table[inside], 1)[0] + np.linspace(-0.002, 0.002, 1001)
    slope = slopes[np.ptp(table[inside] - np.outer(slopes, inside), axis=1).argmin()]
    residuals = table[inside] - slope * inside
    offset = (residuals.min() + residuals.max()) / 2
    errors = np.abs(np.clip(slope * every_byte + offset, -128, 127) - table)
    return (float(slope), float(offset)) if errors.max() < 0.4999 else None


def as_matrix(array: Array) -> Array:
    """Return the same bits in a dtype that OpenCV has, and with the two axes that it expects."""
    matrix = array if array.ndim == 2 else array.reshape(1, -1)
    return matrix.view(_OPENCV_TYPES[array.itemsize])


def _cast(array: Array) -> Array:
    """Convert float32 to float16, or the reverse. The bits are those that numpy would give."""
    import cv2

    depth = cv2.CV_32F if array.dtype == np.float16 else cv2.CV_16F
    matrix = array if array.ndim == 2 else array.reshape(1, -1)
    return np.asarray(cv2.multiply(matrix, (1,), dtype=depth)).reshape(array.shape)
