"""The range analysis, against what the operators compute."""

import numpy as np
import pytest

import irc
from irc import ops
from irc.ops.base import OPERATORS
from irc.ops.elementwise import Binary, Unary
from irc.ops.interval import Interval
from irc.ops.traits import Bounded, Operand
from irc.passes.analysis.ranges import Ranges
from irc.tensor import DType, Tensor, TensorType

DECLARED = {
    op
    for name, op in OPERATORS.items()
    if issubclass(op, Bounded) and issubclass(op, Unary | Binary) and "." not in name
}
OTHERS = [
    ops.ReduceSum(axes=(0,)),
    ops.ReduceMean(axes=(0,)),
    ops.ReduceMax(axes=(0,)),
    ops.CumSum(axis=0),
    ops.ArgMax(axis=0),
    ops.Softmax(axis=0),
    ops.LogSoftmax(axis=0),
    ops.LayerNorm(axis=0),
    ops.Pad(pads=(1, 1), value=-7),
    ops.Gelu(approximate="tanh"),
    ops.LeakyRelu(negative_slope=-2),
]
ENDS = [-np.inf, -1e4, -30, -3, -2, -1, -0.4, 0, 1e-3, 0.5, 1, 2, 3, 100, np.inf]


def drawn(rng):
    """An interval, and elements of it."""
    low, high = np.sort(rng.choice(ENDS[1:-1] if rng.random() < 0.6 else ENDS, 2))
    values = rng.permutation(np.linspace(*np.clip([low, high], -2e4, 2e4), 201))
    if rng.random() < 0.3 or low == high:
        values[:2] = low, high
        return Interval.of(values := values.clip(low, high)), values
    return Interval(float(low), float(high)), values


@pytest.mark.parametrize("op", [*(op() for op in sorted(DECLARED, key=str)), *OTHERS], ids=str)
def test_declared_bounds_hold(op):
    rng, type = np.random.default_rng(0), TensorType(DType.FLOAT64, (201,))
    for _ in range(150):
        given = [drawn(rng) for _ in op.signature.required]
        if "Softmax" in op.name and not given[0][0].finite:
            continue
        bounds = op.bounds(*(Operand(type, interval) for interval, _ in given))
        found = Interval.of(op.evaluate([Tensor(type, values) for _, values in given]).array)
        slack = 1e-9 * min(found.peak, 1e300)
        case = f"{[str(interval) for interval, _ in given]} gave {found}, not {bounds}"
        assert bounds.nan or not found.nan, case
        if not (found.nan and found.peak == 0):
            assert bounds.low - slack <= found.low <= found.high <= bounds.high + slack, case
        overflows = op.name == "Pow"  # which the analysis takes not to happen
        assert bounds.infinite or not found.infinite or overflows, case


def test_bounds_follow_from_constants_and_operators():
    ranges = Ranges(
        irc.parse("""graph g(x: float32[4, 3000]) {
          half = Const(value=0.5) : float32[]
          s = Sigmoid(x)
          sum = Add(s, half)
          safe = Log(sum)
          unsafe = Log(x)
          squares = Mul(x, x)
          index = ArgMax(x, axis=1)
          place = Cast(index, dtype="float32")
          undeclared = Tan(s)
          return safe, unsafe, squares, place, undeclared
        }""")
    )
    assert str(ranges["safe"]) == "-0.6931 to 0.4055"
    assert ranges["squares"] == Interval(low=0)
    assert ranges["place"] == Interval(0, 2999, whole=True)
    assert ranges["undeclared"] == Interval()
    assert ranges.not_finite() == {"unsafe"}
