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

_FLOAT16_OVERFLOW = 65520.0  # the smallest value that rounds to infinity in float16
_TF32_KEPT_BITS = 0xFFFFE000  # the chip drops the low 13 bits of a float32, without rounding
_FEW_VALUES = 3072  # Up to this many values, numpy's one slow cast beats several fast passes.
_LONGEST_SHIFT = 64  # Shifting any product right by this much leaves 0.


@cache
def storage(element: Element) -> np.dtype[np.generic]:
    return DType[element.name].numpy


def widen(data: Array, element: Element) -> Array:
    """Decode bytes of this element type as float32 values, or as float64 for int32.

    The last axis of `data` must be contiguous.
    """
    if element is Element.FLOAT16:
        return _from_float16(data.view(np.int16))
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


def _from_float16(halves: Array) -> Array:
    """Convert float16 bits to float32 with vectorized operations, as numpy's own cast is slow."""
    if halves.size > _FEW_VALUES:
        bits = halves.astype(np.int32)
        bits <<= 13
        bits &= ~0x70000000  # Clear the copies of the sign bit that were shifted into the exponent.
        values = bits.view(np.float32)
        # Correct for the difference between the two exponent biases.
        values *= np.float32(2.0**112)
        # Infinities and NaNs fail this test, and take the slow cast.
        if max(values.max(), -values.min()) < _FLOAT16_OVERFLOW:
            return values
    return halves.view(np.float16).astype(np.float32)


def _to_float16(values: Array, trap_overflow: bool) -> Array:
    magnitudes = np.abs(values)
    in_range = magnitudes.max() < _FLOAT16_OVERFLOW  # This is also false if there is a NaN.
    if trap_overflow and not in_range:
        _refuse_overflow(values)
    if not in_range or values.size <= _FEW_VALUES:
        return values.astype(np.float16)
    # Adding 2**13 times a value's leading power of two makes the FPU round the value to 11 bits,
    # which end up in the low bits of the sum. The sum's exponent is then added to those bits, and
    # the 2048 converts it to float16's bias.
    bits = magnitudes.view(np.int32) & 0x7F800000
    bits.clip(113 << 23, 255 << 23, out=bits)  # Subnormal values use the smallest normal exponent.
    bits += (13 << 23) + 2048
    magnitudes += bits.view(np.float32)
    total = magnitudes.view(np.int32)
    total += np.right_shift(total, 13, out=bits)
    np.right_shift(values.view(np.int32), 16, out=bits)
    bits &= 0x8000
    total |= bits
    halves: Array = total.astype(np.int16).view(np.float16)
    return halves


def _refuse_overflow(values: Array) -> None:
    lost = values[(np.abs(values) >= _FLOAT16_OVERFLOW) & np.isfinite(values)]
    if lost.size:
        worst = lost[np.abs(lost).argmax()]
        raise OVERFLOW.error(f"{lost.size} of the results overflow, the largest being {worst:g}")
