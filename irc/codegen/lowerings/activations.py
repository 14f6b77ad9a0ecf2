"""Expresses each activation as DPU instructions: clamps, slopes, or a lookup table.

An activation that has a recipe here can run alone, in a fused chain, or after a convolution.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.codegen.evidence import forbids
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
from irc.options import Options
from irc.tensor import FLOAT16_MAX, Array, DType

_GATE_BITS = 15
_EXP_END = 20  # In float16, exp(20) is infinite and exp(-20) is 0.
_WIDEST_EXPONENTIAL = 20  # Over a longer span of exponents, the lowest results are 0 anyway.
_FOURTH_ROOT = npu.ExpTable(low=math.log(2**16) - 32, high=math.log(2**16), rate=1 / 4)
# The product of these two float16 numbers is 1/6. A single float16 would be 0.02% too small, which
# adds up over a network.
_SIXTH = 1366 / 2048, 2047 / 8192


class _Gated(NamedTuple):
    """An activation that is computed as `gate(x) * clamp(x, low, high)`, with the gate in 0..1.

    Only the gate is looked up. Unlike a table of the activation itself, this keeps small results
    accurate and allows large ones, and the table never crosses 0, where the chip gives wrong
    results.
    """

    # x is multiplied by this to index the table. Beyond the table's ends, the gate is constant to
    # float16's precision.
    index_gain: int
    low: float | None = None
    high: float = math.inf
    slope: float = 1  # a factor on the clamped x, chosen so that the gate stays at most 1

    def ramp(self, x: Array) -> Array:
        return np.asarray(self.slope * np.clip(x, self.low, self.high))

    @property
    def trunk(self) -> Bundle:
        """The instructions that compute `ramp(x)`. x is shifted because the DPU clamps only
        from 0.
        """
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
    """Return the instructions that look up a sigmoid, or the gate of a gated activation."""
    gated = _GATED.get(type(op))
    gain = gated.index_gain if gated else _SIGMOID_GAIN
    x = np.where(TABLE_INDEXES, TABLE_INDEXES / gain, 1e-6)
    curve = op.apply(x) / (gated.ramp(x) if gated else 1)
    return Instruction(MULTIPLY, gain), _looking_up(curve)


@cache
def _table(op: npu.Table, may_move: bool) -> Bundle:
    """Return the instructions that look up a tabulated function."""
    indexing, x = _indexing(op.low, op.high, 1, may_move)
    return *indexing, _looking_up(op.apply(x))


@cache
def _exponential(op: ops.Exp | npu.ExpTable, may_move: bool) -> Bundle:
    """Return the instructions that look up an exponential, with the whole range of float16.

    The table's integers span a ratio of only 2^15. But the bits of a positive float16, read as an
    integer, rise almost linearly with its logarithm: 1 is 15360, 2 is 16384 and 4 is 17408. So the
    entries are the bits of the results, and the DPU writes them unconverted. The bits have a kink
    at each power of two, so the index counts octaves, which puts the kinks on entries.
    """
    low, high, rate = (
        (op.low, op.high, op.rate) if isinstance(op, npu.Table) else (-_EXP_END, _EXP_END, 1)
    )
    indexing, x = _indexing(low, high, abs(rate) / math.log(2), may_move and low != -high)
    y = op.apply(x)
    # The chip rounds down between two entries that differ, so each entry gains half a step. That is
    # 0.035% on average, or 2^-25 for a subnormal, but at most half the 2% between two entries.
    bits = DType.FLOAT16.narrow(y + np.clip(2.0**-25, 0.00035 * y, 0.01 * y)).view(np.int16)
    table = Pipeline(ew=Combine(lookup=Lookup.of(bits)), writes_bits=True)
    return *indexing, Instruction(LOOKUP, table)


def _indexing(low: float, high: float, unit: float, may_move: bool) -> tuple[Bundle, Array]:
    """Return instructions that map `low`..`high` into the table's indexes, and x at each entry.

    The gain is `unit` times a power of two, and `high` falls on the last entry. Unless `may_move`,
    the table stays centred on 0, so a one-sided function uses only half of its entries.
    """
    span = high - low if may_move else 2 * max(-low, high)
    gain = unit * 2.0 ** math.floor(math.log2(np.ptp(TABLE_INDEXES) / (span * unit)))
    gain = float(np.float16(gain))
    # The scheduler folds this addend into the table's position, which is exact only for an integer.
    addend = float(TABLE_INDEXES[-1] - math.ceil(high * gain)) if may_move else 0.0
    return (Instruction(MULTIPLY, gain), Instruction(ADD, addend)), (TABLE_INDEXES - addend) / gain


def _looking_up(curve: Array) -> Instruction:
    """Return the lookup instruction for `curve`, which has a value in 0..1 for each table index.

    The table holds integers. Lowering the result's exponent scales them back at no cost, but would
    turn 0 into 4. So an offset keeps every result at 1 or more, and 1 then comes out as zero. The
    chip rounds down when it interpolates, so the entries are rounded up. Otherwise half a step in
    each layer would add up to 1% over a deep network.
    """
    entries = np.maximum(np.ceil(np.round(curve * 2**_GATE_BITS, 3)) - 1, 0)
    table = Pipeline(
        ew=Combine(lookup=Lookup.of(entries)),
        output=Rescale(offset=1),
        minus_exponent=_GATE_BITS,
    )
    return Instruction(LOOKUP, table)


def recipe_of(op: Unary, options: Options) -> Recipe:
    may_move = not forbids("lut-moved", options)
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
        # Two huge factors lift even the smallest positive float16 above 1, without overflowing
        # float32.
        case npu.Step():
            gain = Instruction(MULTIPLY, FLOAT16_MAX)
            return [Store(), (gain, gain, Instruction(CLAMP, 1.0))]
        case ops.Sigmoid():
            return [_gate(op)]
        case ops.Exp() | npu.ExpTable() if not forbids("lut-float16-to-int16", options):
            return [_exponential(op, may_move)]
        # Without that mode, a table of a root is squared, which widens its range.
        case ops.Exp():
            rescale = Instruction(MULTIPLY, 16.0), Instruction(ADD, math.exp(_FOURTH_ROOT.low / 4))
            return [_table(_FOURTH_ROOT, may_move), rescale, Fork(MULTIPLY), Fork(MULTIPLY)]
        case npu.ExpTable() if op.rate * (op.high - op.low) > _WIDEST_EXPONENTIAL:
            root = npu.ExpTable(low=op.high - 32 / op.rate, high=op.high, rate=op.rate / 2)
            return [_table(root, may_move), Fork(MULTIPLY)]
        case npu.Table():
            return [_table(op, may_move)]
        case ops.LeakyRelu() | ops.HardSigmoid():
            raise Declined("its slope is past the DPU's multiplier, which is a float16")
        case ops.Elu(alpha=alpha) if alpha != 1:
            raise Declined("with this alpha its gate would jump at 0")
    if gated := _GATED.get(type(op)):
        return [Fork(MULTIPLY, _gate(op), gated.trunk)]
    raise Declined(f"irc has no route on the NPU for {op.name}")
