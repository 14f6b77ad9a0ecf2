"""Converts arrays with OpenCV's vectorized loops, where numpy works one element at a time.

That is ten times faster for a float16 cast or a table of bytes. OpenCV takes 60 ms to import, so
it is imported by the first array that is large enough to need it.
"""

import numpy as np

from irc.tensor import Array, DType

# numpy is as fast below this size, and OpenCV would take up to four elements for a colour.
LEAST_FOR_OPENCV = 1 << 11
_OPENCV_TYPES = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.int64}  # by their bytes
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
    cv2.LUT(as_matrix(indices), as_matrix(table), as_matrix(out))
    return out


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
