import itertools
import math

import numpy as np
import pytest

import irc
from irc import ops
from irc.passes.recognize.recognize_activations import recognize_activations
from tests.passes.rewritten import rewritten, work

ROOT = math.sqrt(2 / math.pi)
SIGMOID, ERF, TANH, RELU6 = ops.Sigmoid(), ops.Erf(), ops.Tanh(), ops.Clip(min=0, max=6)
ADD, MUL, DIV, POW = ops.Add(), ops.Mul(), ops.Div(), ops.Pow()
X = "x"
NORMAL = (ADD, (ERF, (DIV, X, math.sqrt(2))), 1)


def graph_of(expression, dtype):
    b, count = irc.Builder(), itertools.count()
    x = b.input("x", dtype, [3, 50])

    def value(part):
        if isinstance(part, tuple):
            return b.add(part[0], *map(value, part[1:]))
        return x if part == X else b.const(f"k{next(count)}", np.array(part, dtype))

    return b.build(value(expression))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3)])
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ((MUL, X, (SIGMOID, X)), ops.SiLU()),
        ((MUL, (ops.HardSigmoid(alpha=float(np.float32(1 / 6))), X), X), ops.HardSwish()),
        ((DIV, (MUL, X, (RELU6, (ADD, X, 3))), 6), ops.HardSwish()),
        ((MUL, X, (MUL, (RELU6, (ADD, 3, X)), 1 / 6)), ops.HardSwish()),
        ((DIV, (RELU6, (ADD, X, 3)), 6), ops.HardSigmoid()),
        ((RELU6, X), ops.Relu6()),
        ((MUL, (MUL, X, 0.5), (ADD, 1, (TANH, (DIV, X, 2)))), ops.SiLU()),
        ((MUL, (MUL, X, NORMAL), 0.5), ops.Gelu()),
        ((MUL, (MUL, 0.5, X), NORMAL), ops.Gelu()),
        ((MUL, X, (MUL, 0.5, NORMAL)), ops.Gelu()),
        (
            (
                MUL,
                (MUL, X, 0.5),
                (ADD, 1, (TANH, (MUL, ROOT, (ADD, X, (MUL, (POW, X, 3), 0.044715))))),
            ),
            ops.Gelu(approximate="tanh"),
        ),
    ],
)
def test_recognized(expression, expected, dtype, tolerance):
    graph = rewritten(graph_of(expression, dtype), recognize_activations, tolerance=tolerance)
    assert [node.op for node in graph][1:] == [expected]


@pytest.mark.parametrize(
    "expression",
    [
        (MUL, X, (SIGMOID, (MUL, X, 1.702))),
        (MUL, (ops.Neg(), X), (SIGMOID, X)),
        (MUL, X, (ops.HardSigmoid(alpha=0.2), X)),
        (MUL, (MUL, X, NORMAL), 0.501),
        (DIV, (ADD, (RELU6, (ADD, X, 3)), 1e-5), 6),
        (MUL, X, (ADD, (SIGMOID, X), 1e-6)),
        (DIV, 6, (RELU6, (ADD, X, 3))),
    ],
)
def test_look_alikes_stay(expression):
    graph = graph_of(expression, "float32")
    assert len(work(rewritten(graph, recognize_activations))) == len(work(graph))
