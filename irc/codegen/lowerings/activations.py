"""Each activation as instructions for the DPU: clamps and slopes, or a curve in its table.

A function that has a recipe here runs by itself, in a chain, and behind a convolution.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.codegen.routes import Declined
from irc.codegen.stages import (
    ADD,
    CLAMP,
    LOOKUP,
    MULTIPLY,
    SLOPE,
    Bundle,
    Fork,
    Instruction,
    Recipe,
    Store,
)
from irc.npu.pipeline import Combine, Lookup, Operation, Pipeline, Rescale
from irc.ops import npu
from irc.ops.elementwise import Unary
from irc.ops.npu.epilogue import TABLE_INDEXES, ceiling_of
from irc.tensor import FLOAT16_MAX, Array

_GATE_BITS = 15
# Two float16 factors of a sixth. One alone is 0.02% short, which adds up over a network.
_SIXTH = 1366 / 2048, 2047 / 8192


class _Gated(NamedTuple):
    """A function as a gate from 0 to 1, times x clamped to `low..high`.

    Unlike a table of the function itself, that keeps small results accurate, takes any large one,
    and never crosses 0.
    """

    index_gain: int  # for one unit of x; past the table's ends the gate is flat to float16's eye
    low: float | None = None
    high: float = math.inf
    slope: float = 1  # of the clamped x, where that keeps the gate within 1

    def ramp(self, x: Array) -> Array:
        return np.asarray(self.slope * np.clip(x, self.low, self.high))

    @property
    def trunk(self) -> Bundle:
        """Makes the ramp of x. The DPU clamps from 0 only."""
        if self.low is None:
            return ()
        lifted = Instruction(ADD, -self.low), Instruction(CLAMP, self.high - self.low)
        return (*lifted, Instruction(MULTIPLY, self.slope), Instruction(ADD, self.slope * self.low))


_SIGMOID_GAIN = 1400
_GATED: dict[type[Unary], _Gated] = {
    ops.SiLU: _Gated(_SIGMOID_GAIN),
    ops.Mish: _Gated(_SIGMOID_GAIN),
    ops.Gelu: _Gated(3584),
    ops.Tanh: _Gated(3072, -1, 1),
    ops.Erf: _Gated(5120, -0.5, 0.5, slope=2),
    ops.Elu: _Gated(1600, -1),
}


@cache
def _gate(op: Unary) -> Bundle:
    """The lookup of a sigmoid, or of another function's gate."""
    gated = _GATED.get(type(op))
    gain = gated.index_gain if gated else _SIGMOID_GAIN
    x = np.where(TABLE_INDEXES, TABLE_INDEXES / gain, 1e-6)
    curve = op.apply(x) / (gated.ramp(x) if gated else 1)
    return Instruction(MULTIPLY, gain), _looking_up(curve)


@cache
def _table(op: npu.Table, may_move: bool) -> Bundle:
    """The lookup of a curve. A table that may not move stays around 0, and uses half its entries.

    A gain that is a power of two is exact, and puts a whole span's far end on an entry.
    """
    span = op.high - op.low if may_move else 2 * max(-op.low, op.high)
    gain = 2.0 ** math.floor(math.log2(np.ptp(TABLE_INDEXES) / span))
    # The scheduler moves the table by this addend, which is exact only for a whole number.
    addend = float(TABLE_INDEXES[0] - math.floor(op.low * gain)) if may_move else 0.0
    curve = op.apply((TABLE_INDEXES - addend) / gain)
    return Instruction(MULTIPLY, gain), Instruction(ADD, addend), _looking_up(curve)


def _looking_up(curve: Array) -> Instruction:
    """`curve` has a value from 0 to 1 for each of `TABLE_INDEXES`.

    Lowering the exponent scales the result for free, but would turn a 0 into 4: the offset keeps
    every result at 1 or more, and 1 comes out as zero. The chip rounds down between entries, so
    those are rounded up: half a step in each layer would add up to 1% over a deep network.
    """
    entries = np.maximum(np.ceil(np.round(curve * 2**_GATE_BITS, 3)) - 1, 0)
    table = Pipeline(
        ew=Combine(lookup=Lookup.of(entries)),
        output=Rescale(offset=1),
        minus_exponent=_GATE_BITS,
    )
    return Instruction(LOOKUP, table)


def recipe_of(op: Unary, may_move_tables: bool = True) -> Recipe:
    if ceiling := ceiling_of(op):
        return [(Instruction(CLAMP, ceiling),)]
    match op:
        case ops.Clip(min=low, max=high):
            bounds = {Operation.MAXIMUM: low, Operation.MINIMUM: high}
            return [(Instruction(kind, b),) for kind, b in bounds.items() if b is not None]
        case ops.LeakyRelu(negative_slope=slope) if abs(slope) <= FLOAT16_MAX:
            return [(Instruction(SLOPE, slope),)]
        case ops.Abs():
            return [(Instruction(SLOPE, -1.0),)]
        case ops.Neg():
            return [(Instruction(MULTIPLY, -1.0),)]
        case ops.Square():
            return [Fork(MULTIPLY)]
        case ops.HardSigmoid(alpha=alpha, beta=beta) if abs(alpha) <= FLOAT16_MAX:
            return [(Instruction(MULTIPLY, alpha), Instruction(ADD, beta), Instruction(CLAMP, 1.0))]
        case ops.HardSwish():
            first, second = (Instruction(MULTIPLY, factor) for factor in _SIXTH)
            gate = Instruction(ADD, 3.0), first, Instruction(CLAMP, 6 * _SIXTH[0]), second
            return [Fork(MULTIPLY, gate)]
        case npu.Step():  # two gains lift the least positive float16 above 1, and stay finite
            gain = Instruction(MULTIPLY, FLOAT16_MAX)
            return [Store(), (gain, gain, Instruction(CLAMP, 1.0))]
        case ops.Sigmoid():
            return [_gate(op)]
        case npu.Table():
            return [_table(op, may_move_tables)]
        case ops.LeakyRelu() | ops.HardSigmoid():
            raise Declined("its slope is past the DPU's multiplier, which is a float16")
        case ops.Elu(alpha=alpha) if alpha != 1:
            raise Declined("with this alpha its gate would jump at 0")
    if gated := _GATED.get(type(op)):
        return [Fork(MULTIPLY, _gate(op), gated.trunk)]
    raise Declined(f"irc has no route on the NPU for {op.name}")
