"""Converts between stored elements and computed values, and implements the chip's integer rounding.

Even integers are held in floating point. float64 is exact for every product that the chip forms,
`rint` rounds as the chip does, and numpy is fastest on floats.
"""

from functools import cache

import numpy as np

from irc.npu.decode import Converter, Element
from irc.npu.decode.refusals import Rule
from irc.tensor import Array, DType

OVERFLOW = Rule(
    "float16-overflow",
    "A finite value must not round to infinity: float16 ends at 65504, bfloat16 and tf32 do not.",
)

_MAGNITUDE_BITS, _INFINITY_BITS = 0x7FFF, 0x7C00  # These are those of a float16.
_TF32_KEPT_BITS = 0xFFFFE000  # the chip drops the low 13 bits of a float32, without rounding
_FEW_VALUES = 1024  # Up to this many values, numpy's slow cast beats the cost of calling OpenCV.
_LONGEST_SHIFT = 64  # Shifting any product right by this much leaves 0.


@cache
def storage(element: Element) -> np.dtype[np.generic]:
    return DType[element.name].numpy


def widen(data: Array, element: Element) -> Array:
    """Decode bytes of this element type as float32 values, or as float64 for int32.

    The last axis of `data` must be contiguous.
    """
    if element is Element.FLOAT16:
        return _cast(data.view(np.float16), np.float32)
    if element is Element.TF32:
        return (data.view(np.uint32) & _TF32_KEPT_BITS).view(np.float32)
    if element is Element.INT4:
        packed = data.view(np.int8)
        nibbles = np.stack([packed << 4 >> 4, packed >> 4], axis=-1)
        return nibbles.reshape(*data.shape[:-1], -1).astype(np.float32)
    wide = np.float64 if element is Element.INT32 else np.float32
    return data.view(storage(element)).astype(wide)


def from_bits(bits: int | tuple[int, ...], element: Element) -> Array:
    """Decode the value in the low bits of one register, or of each of several registers."""
    return widen(np.array(bits, "<u4", ndmin=1).view(np.uint8), element)[:: 32 // element.bits]


def narrow(values: Array, element: Element, trap_overflow: bool) -> Array:
    """Round values to a stored type. Integers saturate, and floats overflow as IEEE 754 says."""
    if element is Element.FLOAT16:
        return _to_float16(values.astype(np.float32, copy=False), trap_overflow)
    if not element.is_float:
        values = saturate(np.rint(values, dtype=np.float64), element.bits)
    return values.astype(storage(element), copy=False)


def saturate(values: Array, bits: int) -> Array:
    """Clamp `values` in place to the range of a signed integer of `bits` bits."""
    clamped: Array = values.clip(-(1 << bits - 1), (1 << bits - 1) - 1, out=values)
    return clamped


def shift_right(values: Array, shift: int | Array, ties_away: bool = False) -> Array:
    """Round `values / 2**shift` to the nearest integer, with ties to even or away from zero."""
    scaled: Array = values * np.exp2(-np.minimum(shift, _LONGEST_SHIFT), dtype=np.float64)
    if ties_away:
        np.trunc(scaled + np.copysign(0.5, scaled), out=scaled)
    else:
        np.rint(scaled, out=scaled)
    return scaled


def convert(values: Array, converter: Converter) -> Array:
    """Apply a converter to integers held in float64, without saturating.

    `values` is overwritten.
    """
    if converter.offset and converter.offset_first:
        values += converter.offset
    if (converter.scale, converter.shift) != (1, 0):
        values *= converter.scale
        values = shift_right(values, converter.shift, converter.ties_away)
    if converter.offset and not converter.offset_first:
        values += converter.offset
    return values


def _cast(values: Array, dtype: type[np.float16 | np.float32]) -> Array:
    """Convert between float16 and float32. OpenCV uses the CPU's instructions for that."""
    if values.size <= _FEW_VALUES:
        return values.astype(dtype)
    import cv2

    depth = cv2.CV_16F if dtype is np.float16 else cv2.CV_32F
    return cv2.multiply(values.reshape(1, -1), (1,), dtype=depth).reshape(values.shape)


def _to_float16(values: Array, trap_overflow: bool) -> Array:
    halves = _cast(values, np.float16)
    if trap_overflow and (halves.view(np.uint16) & _MAGNITUDE_BITS).max() >= _INFINITY_BITS:
        lost = values[np.isinf(halves) & np.isfinite(values)]
        if lost.size:
            worst = lost[np.abs(lost).argmax()]
            message = f"{lost.size} of the results overflow, the largest being {worst:g}"
            raise OVERFLOW.error(message)
    return halves
