import numpy as np
import pytest

import irc
from irc.ops import Add, Const, Conv3D, Relu
from irc.tensor import DType, Format, TensorType


def half(*shape, format=Format.ND):
    return TensorType(DType.FLOAT16, shape, format)


def test_constants_are_equal_by_content():
    ones, seeded = Const.of(np.ones((2, 3), np.float16)), Const.seeded(half(2, 3), 1)
    assert len({ones, Const.filled(half(2, 3), 1), seeded, Const.of(seeded.stored)}) == 2
    assert ones != Const.of(np.ones((3, 2), np.float16))
    assert seeded != Const.seeded(half(2, 3), 2)
    assert Const.filled(half(2), 0.0) != Const.filled(half(2), -0.0)
    assert Const.filled(half(2), np.nan) == Const.filled(half(2), np.nan)


def test_a_fill_takes_no_memory_to_hold_print_or_compare():
    graph = irc.parse("graph g() { y = Const(value=2) : float16[2048, 2048, 2048] return y }")
    assert graph["y"].op.stored.strides == (0, 0, 0)
    assert irc.parse(str(graph)) == graph


@pytest.mark.parametrize(
    ("type", "fan_in"),
    [
        (half(8, 16, 3, 3, 3, format=Format.NCDHW), 432),
        (half(3, 3, 3, 16, 8, format=Format.DHWCN), 432),
        (half(3, 3, 16, 32, format=Format.HWCN), 144),
        (half(400, 10), 400),
    ],
)
def test_seeded_weights_have_hes_variance(type, fan_in):
    assert Const.seeded(type, 0).stored.astype(float).var() == pytest.approx(2 / fan_in, rel=0.1)


def test_seeded_weights_keep_a_deep_residual_trunk_in_range():
    b = irc.Builder()
    y = b.input("x", "float16", [1, 4, 6, 6, 16], "NDHWC")
    for layer in range(18):
        w = b.add(Const.seeded(half(3, 3, 3, 16, 16, format=Format.DHWCN), layer))
        bias = b.add(Const.seeded(half(16), layer))
        c = b.add(Conv3D(strides=[1] * 5, pads=[1]), y, w, bias)
        y = b.add(Relu(), b.add(Add(), c, y) if layer % 2 else c)
    [result] = irc.evaluate(b.build(y), {"x": np.ones((1, 4, 6, 6, 16))}).values()
    assert 0.05 < result.astype(float).std() < 100
