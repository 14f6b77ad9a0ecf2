"""An overflow that a later layer hides is an error on a board, long after the first run."""

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from irc.frontend.onnx import from_model
from irc.passes.analysis.overflow import StoredRanges
from irc.tensor import Format
from tests.reference_data import needs_shared
from tests.runtime.programs import refused
from tests.runtime.test_guard import PLANAR, past_its_first_run
from tests.test_networks import yardstick, zoo_model

CONV = f"Conv2D(big, v, {PLANAR})"
POSITIVE = f"Conv2D(big, plus, {PLANAR})"  # Its infinities do not cancel to NaNs.
HIDING = {
    "sigmoid": f"c = {CONV}  y = Sigmoid(c)",
    "clamp": f"c = {POSITIVE}  y = Relu6(c)",
    "relu behind negative weights": f"c = Conv2D(big, minus, {PLANAR})  y = Relu(c)",
    "relu behind a negation": "p = MaxPool(big, ksize=[2, 2], strides=[2, 2])"
    "  n = Neg(p)  y = Relu(n)",
    "int8": f"c = {POSITIVE}  q = Quantize(c, scale=[0.1])  d = Dequantize(q, scale=[0.1])"
    f"  y = Conv2D(d, v, {PLANAR})",
    "comparison": f"c = {POSITIVE}  g = Greater(c, given)  f = Cast(g, dtype=float32)"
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
      plus = Const(value=0.01) : float32[16, 16, 1, 1] NCHW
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
        with refused("float16-overflow", "big"):
            session.run(inputs)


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


def test_a_negative_overflow_that_is_scaled_and_shifted_before_a_relu_is_an_error(board):
    """The Relu of -inf is 0, where the true result is 30000 - 0.144 * 160000."""
    rest = "small = Const(value=0.001) : float32[16, 16, 3, 3] NCHW"
    rest += f"  b = Const(value=30000.0) : float32[16]  c = Conv2D(big, small, b, {PLANAR})"
    graph = network(rest + "  y = Relu(c)")
    with past_its_first_run(board, graph) as session, refused("float16-overflow", "big"):
        session.run({"given": np.full((1, 16, 50, 50), -5000)})


@pytest.mark.parametrize(
    ("activation", "channels", "size", "first_frame"),
    [("Relu6", 512, 7, 2), ("Sigmoid", 512, 7, 2), ("Relu", 32, 112, -2)],
)
def test_a_partial_sum_that_overflows_before_its_layers_clamp_is_an_error(
    rknpu, activation, channels, size, first_frame
):
    """The layer subtracts one frame from the next. Its sum is small, but one frame's is not."""
    weights = np.full((channels, channels, 2, 3, 3), first_frame / channels, np.float32)
    weights[:, :, 1] *= -1
    builder = irc.Builder()
    x = builder.input("x", "float32", [1, channels, 4, size, size], "NCDHW")
    conv = irc.ops.Conv3D(strides=(1,) * 5, pads=(0,) * 6, data_format="NCDHW")
    sums = builder.add(conv, x, builder.add(irc.ops.Const.of(weights, Format.NCDHW)))
    graph = builder.build(builder.add(getattr(irc.ops, activation)(), sums))
    with past_its_first_run(rknpu, graph) as session:
        assert any("partial sums" in layer.route for layer in session.program.layers)
        brightening = 8000 + 8 * np.arange(4).reshape(4, 1, 1)
        with refused("float16-overflow"):
            session.run({"x": np.broadcast_to(brightening, graph["x"].type.shape)})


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


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", ["recent/cnn_gru", "recent/dinov2_s", "recent/yolov8n", "x3d_s"])
def test_the_checks_cost_at_most_two_percent(name, monkeypatch):
    graph = from_model(zoo_model(name))
    checked = irc.compile(graph, max_error=np.inf)
    monkeypatch.setattr(StoredRanges, "partial_sign", lambda *_: None)
    monkeypatch.setattr(StoredRanges, "may_overflow", lambda *_: False)
    bare = irc.compile(graph, max_error=np.inf)
    assert checks(checked) and not checks(bare)
    assert yardstick()(checked)["ms"] <= 1.02 * yardstick()(bare)["ms"]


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


@pytest.mark.parametrize("kept", [1, 3])
def test_an_overflow_that_enters_a_ring_behind_which_a_sigmoid_hides_it_is_an_error(board, kept):
    text = f"""graph g(x: float16[1, 16, 1, 4] NCHW, h: float16[1, 16, {kept}, 4] NCHW) {{
      w = Const(value=2) : float16[16, 16, 1, 1] NCHW
      small = Const(value=0.0001) : float16[16, 16, {kept + 1}, 1] NCHW
      big = Conv2D(x, w, {PLANAR})
      window = Concat(h, big, axis=2)
      sums = Conv2D(window, small, {PLANAR})
      y = Sigmoid(sums)
      rest = Slice(window, starts=[1], ends=[9], axes=[2])
      return y, rest
    }}"""
    board.strict = False
    program = irc.compile(irc.parse(text), target=board.name, states={"h": "rest"})
    with irc.Session(program, "auto", check=False) as session, refused("float16-overflow", "big"):
        session.feed().push({"x": np.full((1, 16, 1, 4), 5000)})
