"""A constant that repeats along some axes is stored without most of its repeats."""

import numpy as np
import pytest

import irc
from irc import ops
from tests.compiling import matching_program

MIB = 1 << 20


@pytest.fixture
def small_limits(monkeypatch):
    """The same mechanisms, on tensors a sixty-fourth of the size."""
    for name, size in (
        ("context.LARGE_CONSTANT", 1 << 14),
        ("broadcasts._SHORTEST_PERIOD", 1 << 12),
        ("broadcasts.LARGE_FRAME", 1 << 16),
        ("stages.LARGE_FRAME", 1 << 16),
    ):
        monkeypatch.setattr(f"irc.codegen.{name}", size)


def scaled(shape, factor, after):
    """`Relu(f(x) * factor + bias)`, where f is a convolution or an element-wise operator."""
    rng, b, channels = np.random.default_rng(0), irc.Builder("g"), shape[1]
    x = b.input("x", "float16", shape, format="NCHW")
    if after == "convolution":
        w = b.const("w", np.float16(rng.normal(0, 0.2, (channels, channels, 1, 1))), "NCHW")
        x = b.add(ops.Conv2D(strides=(1, 1, 1, 1), pads=(0,), data_format="NCHW"), x, w)
    else:
        x = b.add(ops.Abs(), x)
    y = b.add(ops.Mul(), x, b.const("factor", np.float16(factor)))
    y = b.add(ops.Add(), y, b.const("bias", np.float16(rng.normal(size=(channels, 1, 1)))))
    return b.build(b.add(ops.Relu(), y))


@pytest.mark.parametrize("after", ["convolution", "sweep"])
@pytest.mark.parametrize(
    ("shape", "own"),
    [
        ((1, 64, 40, 48), (1, 1, 40, 1)),
        ((1, 64, 40, 48), (1, 1, 1, 48)),
        ((1, 64, 40, 48), (1, 1, 40, 48)),
        ((2, 40, 40, 48), (1, 40, 40, 1)),
        ((3, 32, 40, 48), (3, 32, 1, 1)),
        ((12, 24, 16, 16), (1, 24, 16, 16)),
    ],
    ids=["rows", "columns", "pixels", "channels and rows", "planes", "frames"],
)
def test_a_broadcast_factor_is_stored_in_a_quarter_of_its_map(shape, own, after, small_limits):
    graph = scaled(shape, np.random.default_rng(1).normal(size=own), after)
    program = matching_program(graph, cores=3)
    assert program.summary()["host_ops"] == []
    assert len(program.constants) < 2 * np.prod(shape) / 4


@pytest.mark.parametrize("options", [{}, {"address_window": 1 << 17}], ids=str)
def test_a_constant_that_arrives_expanded_is_stored_by_its_period(options, small_limits):
    heads = np.random.default_rng(1).normal(size=(3, 16, 8, 8))
    graph = scaled((60, 16, 8, 8), np.tile(heads, (20, 1, 1, 1)), "sweep")
    assert len(matching_program(graph, **options).constants) < 4 * 2 * heads.size


def test_a_constant_that_differs_in_one_element_keeps_it(small_limits):
    factor = np.ones((4, 32, 40, 48))
    factor[3, 17, 39, 20] = 1000
    matching_program(scaled(factor.shape, factor, "sweep"))


def test_a_factor_for_each_row_of_a_large_map_is_a_table():
    graph = scaled((1, 64, 1000, 1000), np.linspace(1, 2, 1000).reshape(1, 1, 1000, 1), "sweep")
    assert len(irc.compile(graph).constants) < MIB


def test_a_causal_mask_is_stored_once_for_all_heads():
    b, shape = irc.Builder("g"), (1, 12, 512, 32)
    q, k, v = (b.add(ops.Neg(), b.input(name, "float16", shape)) for name in "qkv")
    mask = b.const("mask", np.triu(np.full((512, 512), -1e4, np.float16), 1))
    scores = b.add(ops.Add(), b.add(ops.MatMul(transpose_x2=True), q, k), mask)
    graph = b.build(b.add(ops.MatMul(), b.add(ops.Softmax(axis=3), scores), v))
    program = matching_program(graph, 1e-2)
    assert program.summary()["host_ops"] == [] and len(program.constants) < MIB
