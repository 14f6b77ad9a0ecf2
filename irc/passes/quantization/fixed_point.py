"""Converts real gains to the DPU's 16-bit multipliers and shifts."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from irc.ops import Clip, Mul, Relu, npu
from irc.ops.npu.epilogue import LONGEST_SHIFT, TABLE_INDEXES
from irc.ops.npu.links import Chain, applied
from irc.passes.quantization.encoding import GREATEST, LEAST, Encoding
from irc.tensor import Array

EpilogueT = TypeVar("EpilogueT", bound=npu.Epilogue)

_LARGEST = 32767
_MOST_FRACTION_BITS = 20  # With this many, an int32 still spans 2048 steps of the result.
_TABLE_BITS = 7  # With this many fraction bits, the result's 255 steps fit a table's int16 entries.
_EXACT_GAIN = 64  # This puts every int8 value exactly on an entry of the table.
_SIZES = 2.0 ** np.arange(-30, 20, 1 / 16)
# A curve is sampled here to find the inputs that its table must cover.
_PROBES = np.concatenate([-_SIZES[::-1], _SIZES])


def _bits(gain: float) -> int:
    """Return the longest shift at which the gain's multiplier still fits int16."""
    bits = math.floor(math.log2(_LARGEST / gain)) if gain else LONGEST_SHIFT
    return min(max(bits, 0), LONGEST_SHIFT)


def _multipliers(gains: Array, bits: int) -> Array:
    """The multipliers at this shift. At 16 bits, a gain of 0.3 is 19,661 / 2^16."""
    return np.asarray(np.clip(np.rint(gains * 2.0**bits), -_LARGEST, _LARGEST))


def representable(op: npu.Epilogue, units: Array, y: Encoding) -> Array:
    """Round each channel's `units` to a non-zero value that a multiplier represents exactly.

    The integer bias is computed in the rounded units, so it has no further error.
    """
    step = _index_unit(op, y) if op.needs_table else y.scale
    bits = _bits(float(units.max()) / step)
    return np.asarray(np.maximum(_multipliers(units / step, bits), 1) * 2.0**-bits * step)


def _index_unit(op: npu.Epilogue, y: Encoding) -> float:
    """Return the real value of one table index: the finest that still covers y's range.

    The table ends where the curve leaves y's range or becomes flat. For a SiLU with results from
    -0.28 to 20, the ends are -7 and 20. With results from -0.01 to 0.01 both are near 0, although
    the curve returns to that range for very negative inputs.
    """
    steps = applied(op.links(False), _PROBES, []) / y.scale
    low, high = LEAST - y.zero_point, GREATEST - y.zero_point
    # The low limit is doubled, so that clipping the bottom of SiLU's dip does not end the table.
    runs = np.cumsum(outside := (steps < 2 * low - 1) | (steps > high + 1))
    nearest = np.where(outside, np.inf, np.abs(_PROBES)).argmin()
    reached = np.flatnonzero(runs == runs[nearest])
    reached = np.append(reached, min(reached[-1] + 1, len(_PROBES) - 1))
    inputs, steps = _PROBES[reached], steps[reached].clip(low, high)
    moving = np.where(inputs < 0, abs(steps - steps[0]), abs(steps - steps[-1])) > 1 / 16
    return float(np.abs(inputs[moving]).max(initial=_SIZES[0]) * 1.1 / TABLE_INDEXES[-1])


def _through_table(op: EpilogueT, units: Array, index_unit: float, y: Encoding) -> EpilogueT:
    bits = _bits(float(np.abs(units).max()) / index_unit)
    return replace(
        op,
        multipliers=_shared(_multipliers(units / index_unit, bits)),
        shift=bits,
        table_units=(index_unit, y.scale * 2.0**-_TABLE_BITS),
        output_shift=_TABLE_BITS,
        zero_point=y.zero_point,
    )


def tabled(then: Chain, x: Encoding, y: Encoding) -> npu.Requantize:
    """Return an operator that applies `then` to int8 values by a table, rounding only once."""
    op = npu.Requantize(then=then, x_zero_point=x.zero_point)
    return _through_table(op, np.array(x.scale), x.scale / _EXACT_GAIN, y)


def _shared(multipliers: Array) -> tuple[int, ...]:
    each = multipliers.astype(int).ravel().tolist()
    return tuple(each if len(set(each)) > 1 else each[:1])


def requantizing(op: EpilogueT, units: Array, y: Encoding, residual: Encoding | None) -> EpilogueT:
    """Convert `op` to fixed point. `units` holds the real value of 1 in each channel's sum.

    The given `op` has its clamp in real numbers, and the operation that applies the residual.
    """
    if op.needs_table:
        return _through_table(op, units, _index_unit(op, y), y)
    multiplies = op.residual_op == Mul()
    gains = units / y.scale * (residual.scale if residual and multiplies else 1)
    bits = _bits(float(np.abs(gains).max()))
    fraction = bits if multiplies else min(bits, _MOST_FRACTION_BITS)
    if residual:
        op = replace(op, residual_zero_point=residual.zero_point)
    if residual and not multiplies:
        gain = residual.scale / y.scale
        fraction = min(fraction, _bits(gain))
        multiplier = int(_multipliers(np.array(gain), _bits(gain)))
        op = replace(op, residual_multiplier=multiplier, residual_shift=_bits(gain) - fraction)
    return replace(
        _with_integer_clamp(op, y, fraction, is_last=residual is None or op.clamps_last),
        multipliers=_shared(_multipliers(gains, bits)),
        shift=bits - fraction,
        output_shift=fraction,
        zero_point=y.zero_point,
    )


def _with_integer_clamp(op: EpilogueT, y: Encoding, fraction: int, is_last: bool) -> EpilogueT:
    clamp = op.clamp
    if clamp is None:
        return op
    top = clamp.max if isinstance(clamp, Clip) else None
    if is_last and y.saturates_at(0, top):
        return op.with_clamp(None)
    if top is None or top / y.scale * 2**fraction >= 2**31 - 1:
        return op.with_clamp(Relu())
    return op.with_clamp(Clip(min=0, max=max(1, round(top / y.scale * 2**fraction))))
