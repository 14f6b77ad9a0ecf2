"""Real gains as the DPU's 16-bit multipliers and shifts."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from irc.ops import Clip, Mul, Relu, npu
from irc.ops.npu.epilogue import LONGEST_SHIFT
from irc.passes.quantization.encoding import Encoding
from irc.tensor import Array

EpilogueT = TypeVar("EpilogueT", bound=npu.Epilogue)

_LARGEST = 32767
_MOST_FRACTION_BITS = 20  # so that values in flight can still reach 2048 steps of the result
_BIAS_ROOM = 2.0**30  # half of int32; the rest is for the sum and the folded zero point


def _bits(gain: float) -> int:
    """The longest shift at which the gain's multiplier still fits."""
    bits = math.floor(math.log2(_LARGEST / gain)) if gain else LONGEST_SHIFT
    return min(max(bits, 0), LONGEST_SHIFT)


def _multipliers(gains: Array, bits: int) -> Array:
    return np.asarray(np.clip(np.rint(gains * 2.0**bits), -_LARGEST, _LARGEST))


def with_room_for(bias: Array, units: Array) -> Array:
    """What one count of each sum is worth, raised where the bias would be too many of them.

    That happens to a channel whose weights are all but zero, so that its products do not matter.
    """
    return np.asarray(np.maximum(units, np.abs(bias) / _BIAS_ROOM))


def representable(units: Array, y: Encoding) -> Array:
    """The units that multipliers can give exactly, none of them 0. A bias is counted in these."""
    bits = _bits(float(units.max()) / y.scale)
    return np.asarray(np.maximum(_multipliers(units / y.scale, bits), 1) * 2.0**-bits * y.scale)


def requantizing(op: EpilogueT, units: Array, y: Encoding, residual: Encoding | None) -> EpilogueT:
    """`op` in fixed point, for values of which one count is worth `units`, by channel.

    `op` comes with its clamp in real numbers, and with the operation that joins the residual.
    """
    multiplies = op.residual_operation == Mul.name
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
    multipliers = _multipliers(gains, bits).astype(int).ravel().tolist()
    return replace(
        _with_integer_clamp(op, y, fraction, is_last=residual is None or op.residual_first),
        multipliers=tuple(multipliers if len(set(multipliers)) > 1 else multipliers[:1]),
        shift=bits - fraction,
        output_shift=fraction,
        zero_point=y.zero_point,
    )


def _with_integer_clamp(op: EpilogueT, y: Encoding, fraction: int, is_last: bool) -> EpilogueT:
    clamp = op.activation_op
    if clamp is None:
        return op
    top = clamp.max if isinstance(clamp, Clip) else None
    if is_last and y.saturates_at(0, top):
        return replace(op, activation="", activation_args=(), residual_first=False)
    if top is None or top / y.scale * 2**fraction >= 2**31 - 1:
        return op.with_activation(Relu())
    return op.with_activation(Clip(min=0, max=max(1, round(top / y.scale * 2**fraction))))
