"""Recurrent layers and running sums, frame by frame, against onnxruntime on the whole sequence."""

import numpy as np
import pytest

import irc
from irc.data.arrays import relative_error
from irc.frontend.onnx import from_model
from irc.ir.steps import Stepper
from tests.frontend.onnx.models import model_of, node, onnxruntime_results, random
from tests.refusals import refusal
from tests.stepping.sequences import Network, pushed, step_of


def fed(program, x, **axes):
    with irc.Session(program) as session:
        return pushed(session.feed(), x, np.random.default_rng(0), **axes)


@pytest.mark.parametrize(
    ("kind", "step", "target"), [("LSTM", 1, "rknpu"), ("GRU", 2, "rknpu"), ("RNN", 4, "rocket")]
)
def test_the_state_starts_at_frame_0_although_the_input_is_late(kind, step, target, tmp_path):
    net = Network(plane=())
    y = net.recurrent(net.conv("x", 16, taps=4, pads=(0, 3)), kind, 16, starts_from=2)
    program, x = irc.compile(net.graph(tmp_path, [y]), step=step, target=target), net.frames(21)
    assert relative_error(fed(program, x)[y], net.expected([y], x)[y]) < 2e-3


def test_a_layer_with_a_long_memory_keeps_its_state_in_float32():
    bias, x = np.repeat(np.float32([[7, 0, 0, 0, 0, 0]]), 32, 1), random(200, 1, 8) / 4 + 1
    constants = {"w": random(1, 96, 8) / 4, "r": random(1, 96, 32) / 8, "b": bias}
    model = model_of([node("GRU", ["x", *constants], ["y"], hidden_size=32)], {"x": x}, constants)
    y = fed(irc.compile(from_model(model), step=4), x, axis=0, out_axis=0)["y"]
    assert relative_error(y, onnxruntime_results(model, {"x": x})["y"]) < 1e-3


def test_a_recurrent_layer_shows_which_axis_is_time(tmp_path):
    net = Network(plane=(2,))
    step = step_of(net.graph(tmp_path, [net.recurrent("x")], 6), step=1)
    assert step.stepping.tracks["x"].axis == 2


def test_a_running_sum_counts_on_where_float16_stops():
    graph = irc.parse("graph g(x: float16[1, 2, -1]) { y = CumSum(x, axis=2) return y }")
    y = fed(irc.compile(graph, step=100, time_axis=2), np.ones((1, 2, 4200), np.float16))["y"]
    np.testing.assert_array_equal(y[0, 0], np.arange(1, 4201).astype(np.float16))


def test_a_running_sum_of_integers_is_exact():
    graph = irc.parse("graph g(x: int64[-1]) { y = CumSum(x) return y }")
    x = np.arange(9) + (1 << 55)
    y = fed(irc.compile(graph, step=2, time_axis=0), x, axis=0, out_axis=0)["y"]
    np.testing.assert_array_equal(y, np.cumsum(x), strict=True)


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(
    "last",
    [
        lambda net, y: net.add("Gather", y, np.int64(-1), axis=2),
        lambda net, y: net.add("Gather", y, np.int64(5), axis=2),
        lambda net, y: net.add("Squeeze", net.cut(y, -1), [2]),
    ],
)
def test_a_head_on_the_last_step_gives_a_result_at_each_frame(last, step, tmp_path):
    net = Network(plane=(), batch=2)
    states = net.recurrent("x")
    y = net.add("MatMul", last(net, states), w := net.weights(8, 4))
    graph, x = net.graph(tmp_path, [y], 6), net.frames(10)
    assert "--sliding" in refusal(step_of, graph, step=step)[0].message
    got = Stepper(step_of(graph, step=step, sliding=True)).evaluate({"x": x})[y]
    expected = net.expected([states], x)[states].transpose(2, 0, 1) @ w
    np.testing.assert_allclose(got, expected, atol=1e-5, strict=True)


BOTH_WAYS = """graph g(x: float32[6, 5, 3]) {{
  w = Const(seed=1) : float32[{0}, 12, 3]
  r = Const(seed=2) : float32[{0}, 12, 4]
  h = Const(value=0.5) : float32[{0}, 5, 4]
  y = GRU(x, w, r, h=h, direction="{1}")
  return y
}}"""


@pytest.mark.parametrize(
    ("count", "direction", "words"),
    [(1, "reverse", "a backward layer"), (2, "bidirectional", "bidirectional")],
)
def test_a_layer_that_runs_backward_in_time_is_refused_by_its_name(count, direction, words):
    (found,) = refusal(irc.compile, irc.parse(BOTH_WAYS.format(count, direction)), step=1)
    assert (found.rule, found.line) == ("needs-all-frames", 5)
    assert found.message.startswith(f"y (GRU) is {words}")


def test_a_bidirectional_layer_may_run_across_each_frame():
    graph = irc.parse(BOTH_WAYS.format(2, "bidirectional"))
    x = np.random.default_rng(0).standard_normal((6, 5, 3), np.float32)
    y = fed(irc.compile(graph, step=2, time_axis=1), x, axis=1, out_axis=2)["y"]
    assert relative_error(y, irc.evaluate(graph, {"x": x})["y"]) < 2e-3
