"""An overflow that a later layer hides is an error on a board, long after the first run."""

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from tests.runtime.programs import refused
from tests.runtime.test_guard import PLANAR, past_its_first_run

CONV = f"Conv2D(big, v, {PLANAR})"
HIDING = {
    "sigmoid": f"c = {CONV}  y = Sigmoid(c)",
    "clamp": f"c = {CONV}  y = Relu6(c)",
    "relu behind negative weights": f"c = Conv2D(big, minus, {PLANAR})  y = Relu(c)",
    "relu behind a negation": f"n = Neg(big)  r = Relu(n)  y = Conv2D(r, v, {PLANAR})",
    "int8": f"c = {CONV}  y = Quantize(c, scale=[0.1])",
    "comparison": f"c = {CONV}  g = Greater(c, big)  f = Cast(g, dtype=float32)"
    f"  y = Conv2D(f, v, {PLANAR})",
    "softmax": f"c = {CONV}  s = Softmax(c, axis=1)  y = Conv2D(s, v, {PLANAR})",
    "norm": f"n = InstanceNorm(big)  c = Conv2D(n, v, {PLANAR})  y = Sigmoid(c)",
    "only one slice is shown": "a = Slice(big, starts=[0], ends=[8], axes=[2])"
    "  b = Slice(big, starts=[8], ends=[99], axes=[2])"
    f"  c = Conv2D(b, v, {PLANAR})  s = Sigmoid(c)  y = Concat(a, s, axis=2)",
}


def network(rest, size=50, first="Identity"):
    statements = rest.replace("  ", "\n")
    return irc.parse(f"""graph g(given: float32[1, 16, {size}, {size}] NCHW) {{
      w = Const(value=2.0) : float32[16, 16, 1, 1] NCHW
      v = Const(seed=1) : float32[16, 16, 1, 1] NCHW
      minus = Const(value=-0.01) : float32[16, 16, 1, 1] NCHW
      x = {first}(given)
      big = Conv2D(x, w, {PLANAR})
      {statements}
      return y
    }}""")


def checks(program):
    return [layer for layer in program.layers if layer.operator == "npu.CheckFinite"]


@pytest.mark.parametrize("name", HIDING)
def test_one_pixel_that_overflows_is_an_error(board, name):
    graph = network(HIDING[name])
    inputs = random_inputs(graph.inputs, seed=1)
    with past_its_first_run(board, graph, max_error=np.inf) as session:
        assert list(session.run(inputs)) == ["y"]
        inputs["given"][..., -1, -1] = 5000
        try:
            found = session.run(inputs)["y"]
        except irc.IrcError as refusal:
            assert refusal.diagnostics[0].rule == "float16-overflow"
        else:  # Fusion kept the sums in float32, so nothing overflowed.
            with irc.Session(session.program) as simulator:
                np.testing.assert_array_equal(found, simulator.run(inputs)["y"])


@pytest.mark.parametrize("value", [5000, -5000])
def test_a_large_map_is_pooled_before_the_host_reads_it(rknpu, value):
    graph = network(HIDING["sigmoid"], size=203)
    with past_its_first_run(rknpu, graph) as session:
        (check,) = checks(session.program)
        assert check.type.size < graph["big"].type.size / 50
        inputs = random_inputs(graph.inputs)
        inputs["given"][..., -1, -1] = value
        with refused("float16-overflow", "big"):
            session.run(inputs)


@pytest.mark.parametrize(
    ("rest", "first"),
    [
        (f"y = {CONV}", "Identity"),
        (f"c = {CONV}  r = Relu(c)  y = Conv2D(r, v, {PLANAR})", "Identity"),
        (f"s = Sigmoid(big)  y = Conv2D(s, v, {PLANAR})", "Identity"),
        (HIDING["sigmoid"], "Relu6"),
    ],
    ids=["shown", "through a Relu", "fused", "bounded by the weights"],
)
def test_no_check_where_none_is_needed(rest, first):
    assert not checks(irc.compile(network(rest, first=first)))


def test_a_frame_that_overflows_in_a_ring_fails_when_it_is_read(board):
    text = f"""graph g(x: float16[1, 16, 1, 4] NCHW, h: float16[1, 16, 3, 4] NCHW) {{
      w = Const(value=2) : float16[16, 16, 1, 1] NCHW
      big = Conv2D(x, w, {PLANAR})
      window = Concat(h, big, axis=2)
      oldest = Slice(window, starts=[0], ends=[1], axes=[2])
      y = Conv2D(oldest, w, {PLANAR})
      rest = Slice(window, starts=[1], ends=[4], axes=[2])
      return y, rest
    }}"""
    board.strict = False
    program = irc.compile(irc.parse(text), target=board.name, states={"h": "rest"})
    with irc.Session(program, "auto", check=False) as session, refused("float16-overflow"):
        feed = session.feed()
        for value in (5000, 1, 1, 1):
            assert np.isfinite(feed.push({"x": np.full((1, 16, 1, 4), value)})["y"]).all()
