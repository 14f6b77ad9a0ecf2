"""Every polyphase form keeps a convolution's values, whichever the target would choose."""

import numpy as np
import pytest

import irc
from irc.compiler import pass_context
from irc.data.arrays import random_inputs
from irc.ir.target import question
from irc.ir.verify import verify
from irc.ops import Const, npu
from irc.ops.npu.geometry import geometry
from irc.ops.window import Sliding
from irc.options import Options
from irc.passes.lower.split_phases import rewrites
from irc.passes.rewrite import Rule, rewriting
from irc.tensor import DType, Format, TensorType


def drawn(rng):
    """An int8 convolution, so that results are exact, with every attribute that is per kernel."""

    def number(low, high):
        return int(rng.integers(low, high + 1))

    def numbers(count, low, high):
        return tuple(number(low, high) for _ in range(count))

    rank, groups, transposed = number(2, 3), number(1, 2), number(0, 1)
    sizes, taps = numbers(rank, 1, 6 if transposed else 24), numbers(rank, 1, 3)
    taps, kernels, channels = (*taps[:-1], number(1, 25)), groups * number(1, 3), number(1, 3)
    axes = [
        Sliding(number(1, 20), 1, number(1, 4), number(-2, 20), number(1, 10))
        if transposed
        else Sliding(number(1, 4), number(5, 12), number(1, 4), number(-10, 20))
        for _ in sizes
    ]
    op = (npu.Conv2D, npu.Conv3D)[rank - 2](
        **geometry(sizes, taps, axes),
        groups=groups,
        dtype=DType.INT8,
        x_zero_point=number(-1, 1) * 9,
        filter_zero_points=numbers(kernels, -5, 5),
        multipliers=numbers(kernels, 1, 9),
        shift=11,
        then="Relu(y)",
    )
    format = Format.channels_first(rank + 2)
    x = TensorType(DType.INT8, (number(1, 2), groups * channels, *sizes), format)
    filter = Const.of(rng.integers(-99, 99, (kernels, channels, *taps), np.int8), format)
    bias = Const.of(rng.integers(-9999, 9999, kernels, np.int32))
    return op, x, filter, bias, op.infer(x, filter.type) if number(0, 1) else None


@pytest.mark.parametrize("seed", range(150))
def test_each_form_gives_the_same_integers(seed):
    op, x, filter, *rest = drawn(np.random.default_rng(seed))
    graph = question(op, x, filter, *rest)
    inputs = random_inputs(graph.inputs)
    expected = irc.evaluate(graph, inputs)["result"]
    for rewrite in rewrites(op, x, filter.type):
        split = rewriting(Rule(npu.Conv, rewrite))(graph, pass_context(Options()))
        verify(split)
        np.testing.assert_array_equal(irc.evaluate(split, inputs)["result"], expected)
