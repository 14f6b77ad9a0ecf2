"""Encodes and decodes HiFloat8 (arXiv 2409.16626), an 8-bit float with a variable-width exponent.

A code holds a sign, a prefix that gives the exponent's width, the exponent and the mantissa.
"""

import numpy as np
from numpy.typing import NDArray

_NAN, _INFINITY, _SIGN = 0x80, 0x6F, 0x80
_EXPONENT_BITS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}


def _magnitude(code: int) -> float:
    bits = f"{code:07b}"
    prefix = next((prefix for prefix in _EXPONENT_BITS if bits.startswith(prefix)), None)
    if prefix is None:
        return 2.0 ** (code - 23) if code else 0.0
    split = len(prefix) + _EXPONENT_BITS[prefix]
    field, mantissa = bits[len(prefix) : split], bits[split:]
    exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if field else 0
    return 2.0**exponent * (1 + int(mantissa, 2) / (1 << len(mantissa)))


# Read as a number, infinity's code has the largest magnitude, so rounding to nearest gives overflow
# with no special case.
_MAGNITUDES = np.array([_magnitude(code) for code in range(_SIGN)])
_CODES_BY_MAGNITUDE = np.argsort(_MAGNITUDES).astype(np.uint8)
_MIDPOINTS = (np.sort(_MAGNITUDES)[1:] + np.sort(_MAGNITUDES)[:-1]) / 2
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(np.float32)
_VALUES[[_INFINITY, _INFINITY | _SIGN, _NAN]] = np.inf, -np.inf, np.nan


def decode(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Convert HiFloat8 codes to float32, exactly."""
    return np.asarray(_VALUES[codes])


def encode(values: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Round floats to the nearest HiFloat8 codes.

    Ties go away from zero; overflow gives infinity.
    """
    codes = _CODES_BY_MAGNITUDE[np.searchsorted(_MIDPOINTS, np.abs(values), side="right")]
    signed = np.where((values < 0) & (codes != 0), codes | _SIGN, codes)
    return np.where(np.isnan(values), _NAN, signed).astype(np.uint8)
