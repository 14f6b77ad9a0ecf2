"""Each part, as the chip computes it, against numpy."""

import numpy as np
import pytest

import irc
from irc import ops
from irc.codegen.target import Rk3588
from irc.options import Options
from irc.passes.expand import parts
from irc.passes.rewrite import PassContext, Rule, rewriting
from tests.compiling import run


def computed(part, x, **options):
    """The graph's one operator only holds the place of the part, which keeps x's shape."""
    text = f"graph g(x: float16{list(x.shape)} NCHW) {{ y = Neg(x) \n return y }}"
    rule = Rule(ops.Neg, lambda rw, node: part(rw, rw.input(node)))
    graph = rewriting(rule)(irc.parse(text), PassContext(Options(), Rk3588(Options())))
    program, outputs = run(graph, {"x": x}, **options)
    assert program.summary()["host_ops"] == []
    return outputs["y"].astype(np.float64)


@pytest.mark.parametrize("exponent", [-1, -0.5, 0.5])
@pytest.mark.parametrize("proven_only", [False, True])
def test_a_ladder_gives_the_power_of_every_normal_float16(exponent, proven_only):
    x = np.arange(0x400, 0x7400 if exponent == -1 else 0x7C00, dtype=np.uint16).view(np.float16)
    x = x.reshape(1, 2, -1, 64)
    y = computed(lambda rw, x: parts.power(rw, x, exponent), x, proven_only=proven_only)
    np.testing.assert_allclose(y, x.astype(np.float64) ** exponent, rtol=1.2e-3)


def test_a_ladder_takes_a_sum_that_float16_cannot_hold():
    def shares(rw, x):
        ladder = parts.Ladder.of(rw, x, -1, (1, 2**24))
        return ladder.broadcast(rw, np.full(64, 2.0**14))

    x = np.random.default_rng(0).uniform(0, 60000, (1, 64, 5, 7)).astype(np.float16)
    expected = 2**14 / x.astype(np.float64).sum(1, keepdims=True).repeat(64, 1)
    np.testing.assert_allclose(computed(shares, x), expected, rtol=1.2e-3)


@pytest.mark.parametrize("channels", [1, 3, 16, 17, 48, 80, 197])
def test_the_maximum_of_the_channels_is_exact(channels):
    def peaks(rw, x):
        return parts.broadcast(rw, parts.channel_maximum(rw, x), channels)

    x = np.random.default_rng(0).normal(-9, 2, (2, channels, 20, 30)).astype(np.float16)
    np.testing.assert_array_equal(computed(peaks, x), x.max(1, keepdims=True).repeat(channels, 1))


@pytest.mark.parametrize(("channels", "groups"), [(96, 1), (30, 3)])
def test_a_broadcast_mean_is_rounded_about_once(channels, groups):
    x = np.random.default_rng(0).normal(60, 1, (1, channels, 9, 9)).astype(np.float16)
    means = x.astype(np.float64).reshape(1, groups, -1, 9, 9).mean(2).repeat(channels // groups, 1)
    y = computed(lambda rw, x: parts.broadcast_mean(rw, x, groups), x)
    np.testing.assert_allclose(y, means, atol=0.03)
