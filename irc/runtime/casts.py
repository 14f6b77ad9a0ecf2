"""Casts quickly to and from float16, for which numpy has no vectorized loops.

numpy's own cast is over twenty times slower for results below 2^-14, which are common in a softmax.
"""

from functools import cache

import numpy as np

from irc.runtime import blocks
from irc.tensor import Array, DType

_ROUNDS_TO_INFINITY = 65520
_LEAST_EXPONENT = 127 - 14  # This is float16's smallest normal exponent, with float32's bias.
# Multiplying an exponent by this puts it in both float32's and float16's exponent fields.
_EXPONENT_TWICE = np.uint32((1 << 23) + (1 << 10))
_BIASES = np.uint32((13 << 23) - (_LEAST_EXPONENT << 10))


class Float16Overflow(Exception):
    """Raised when a finite value is too large for float16. The argument is that value."""


def widened(array: Array, dtype: DType) -> Array:
    """Return `dtype.widen(array)`, using the fast cast for float16."""
    if dtype is not DType.FLOAT16:
        return dtype.widen(array)
    return _by_blocks(array, DType.FLOAT32)


def narrowed(values: Array, dtype: DType) -> Array:
    """Return `dtype.narrow(values)`, but raise `Float16Overflow` if a value overflows float16."""
    if values.dtype == dtype.numpy:
        return values
    return _by_blocks(values, dtype) if dtype is DType.FLOAT16 else dtype.narrow(values)


def looked_up(table: Array, indices: Array) -> Array:
    # "clip" is faster than the default mode, which first checks every index.
    return np.asarray(table.take(indices, mode="clip"))


def _by_blocks(array: Array, dtype: DType) -> Array:
    cast = _to_float16 if dtype is DType.FLOAT16 else _from_float16
    if array.size <= blocks.BLOCK:
        return cast(np.atleast_1d(array)).reshape(array.shape)
    result = np.empty(array.shape, dtype.numpy)
    blocks.copy(result, array, cast)
    return result


@cache
def _every_float16() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _from_float16(block: Array) -> Array:
    return looked_up(_every_float16(), block.view(np.uint16))


def _to_float16(block: Array) -> Array:
    """Round to float16 with vectorized float32 arithmetic.

    float32 has 13 more mantissa bits than float16. Adding 2^13 times a value's leading power of two
    therefore makes the FPU round the value to float16's precision, in the low bits of the sum.

    For 1.5 the sum is 8193.5, whose low bits hold 1,536 steps of 2^-10. The addend's own low bits
    hold float16's exponent minus one, so the low 16 bits come to 0x3800 + 1,536 = 0x3E00, which is
    1.5.
    """
    sizes = np.abs(block)
    if block.dtype != np.float32 or not sizes.max(initial=0) < _ROUNDS_TO_INFINITY:
        result = DType.FLOAT16.narrow(block)
        if (lost := block[np.isinf(result) & np.isfinite(block)]).size:
            raise Float16Overflow(float(lost[0]))
        return result
    bits = sizes.view(np.uint32)
    addend = bits >> 23
    addend.clip(np.uint32(_LEAST_EXPONENT), np.uint32(255), out=addend)
    addend *= _EXPONENT_TWICE
    addend += _BIASES
    sizes += addend.view(np.float32)
    signs = np.right_shift(block.view(np.uint32), 16, out=addend)
    signs &= 0x8000
    bits |= signs
    return bits.astype(np.uint16).view(np.float16)
