"""Whole networks, frame by frame: their results against onnxruntime, and their estimated times."""

import numpy as np
import pytest

import irc
from irc.data.arrays import relative_error
from irc.frontend.onnx import from_model
from tests.frontend.onnx.models import onnxruntime_results, random
from tests.reference_data import needs_shared
from tests.stepping.sequences import pushed
from tests.test_networks import zoo_case, zoo_model

pytestmark = [needs_shared, pytest.mark.slow]


def through_a_feed(program, inputs, out_axis):
    ((name, x),) = inputs.items()
    with irc.Session(program) as session:
        (y,) = pushed(session.feed(), x, np.random.default_rng(0), 2, out_axis, name).values()
    return y


def test_a_u_net_by_slices():
    graph, inputs, expected = zoo_case("unet3d_bn")
    got = through_a_feed(irc.compile(graph, step=16), inputs, 2)
    assert relative_error(got, expected["output"]) < 0.005


def test_r3d_18_ends_a_clip_with_the_clip_s_result():
    graph, inputs, expected = zoo_case("r3d_18")
    program = irc.compile(graph, step=8, sliding=True)
    assert relative_error(through_a_feed(program, inputs, 0)[-1], expected["output"]) < 0.005
    assert program.summary()["estimated_us"] < 0.65 * irc.compile(graph).summary()["estimated_us"]


def test_a_cnn_with_a_gru_gives_the_clip_s_result_at_the_clip_s_last_frame():
    graph, inputs, expected = zoo_case("recent/cnn_gru")
    with irc.Session(irc.compile(graph, step=1, time_axis=0, sliding=True)) as session:
        feed = session.feed()
        results = [feed.push({"x": frame[np.newaxis]})["linear"] for frame in inputs["x"]]
    assert [len(result) for result in results] == [1] * 8
    assert relative_error(results[-1][0], expected["linear"]) < 0.005


def test_a_frame_of_x3d_s_costs_about_a_frame():
    summary = irc.compile(from_model(zoo_model("x3d_s")), step=1, sliding=True).summary()
    assert summary["estimated_us_per_frame"] < 14_000


def test_movinet_carries_its_states():
    graph = from_model(model := zoo_model("recent/movinet"))
    (frame, *held), (scores, *following) = graph.inputs, graph.outputs
    states = dict(zip(held, following, strict=True))
    program = irc.compile(graph, states=states)
    assert program.summary()["estimated_us"] < 6_000
    assert not program.summary()["host_ops"]
    values = {name: np.zeros(graph.inputs[name].shape, np.float32) for name in states}
    with irc.Session(program) as session:
        feed = session.feed()
        for x in random(6, *graph.inputs[frame].shape):
            expected = onnxruntime_results(model, values | {frame: x})
            values = {name: expected[output] for name, output in states.items()}
            assert relative_error(feed.push({frame: x})[scores], expected[scores]) < 0.005
        assert all(relative_error(x, values[name]) < 0.005 for name, x in feed.state().items())
