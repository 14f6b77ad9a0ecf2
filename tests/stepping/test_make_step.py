"""The step of a graph, evaluated over a sequence, against onnxruntime on the whole of it."""

import numpy as np
import pytest

import irc
from irc.ir.steps import Stepper
from irc.ops import npu
from tests.refusals import refusal, rules
from tests.stepping.sequences import Network, random_network, step_of


@pytest.mark.parametrize("seed", range(24))
def test_random_networks_give_the_result_of_the_whole_sequence(seed, tmp_path):
    net, outputs = random_network(seed)
    graph = net.graph(tmp_path, outputs, net.pick("T", 36 * net.stride))
    step = step_of(graph, step=net.stride * net.pick(1, 1, 2, 3), time_axis={"x": 2})
    for extra in (0, net.pick(1, 2, 3, 4, 5)):
        x = net.frames(14 * net.stride + 10 + extra)
        got = Stepper(step).evaluate({"x": x})
        for name, expected in net.expected(outputs, x).items():
            np.testing.assert_allclose(got[name], expected, atol=1e-4, rtol=1e-4, strict=True)


def finished_after_each_frame(step, x):
    """How many frames of the one output are out after each input frame."""
    (name,) = step.outputs
    cadence, rate = step.stepping.tracks[name].cadence, step.inputs["x"].shape[2]
    return [max((t + 1) // rate * cadence.rate - cadence.delay, 0) for t in range(x)]


@pytest.mark.parametrize("plane", [(3, 4), ()])
@pytest.mark.parametrize(
    ("layer", "waits"),
    [
        (lambda net: net.conv("x", taps=3, pads=(1, 1)), 1),
        (lambda net: net.conv("x", taps=3, dilation=2, pads=(4, 0)), 0),
        (lambda net: net.conv(net.pad("x", 2, 0), taps=3), 0),
        (lambda net: net.conv(net.pad("x", 2, 0, "edge"), taps=3), 0),
        (lambda net: net.conv(net.pad("x", 2, 0, "reflect"), taps=3), 2),
        (lambda net: net.cut(net.conv("x", taps=3, pads=(2, 2)), 0, -2), 0),
    ],
)
def test_a_frame_waits_only_for_its_inputs(layer, waits, plane, tmp_path):
    net = Network(plane=plane)
    step = step_of(net.graph(tmp_path, [layer(net)], 8), step=1)
    assert finished_after_each_frame(step, 4) == [max(t + 1 - waits, 0) for t in range(4)]


@pytest.mark.parametrize("frames", [1, 2, 3])
def test_a_sequence_or_an_export_may_be_shorter_than_the_delay(frames, tmp_path):
    net = Network()
    y = net.add("Add", "x", net.conv(net.conv("x", taps=5, pads=(2, 2)), taps=3, pads=(1, 1)))
    step = step_of(net.graph(tmp_path, [y], frames), step=2)
    for x in (net.frames(frames), net.frames(9)):
        got = Stepper(step).evaluate({"x": x})[y]
        np.testing.assert_allclose(got, net.expected([y], x)[y], atol=1e-5, strict=True)


def test_a_residual_shares_the_ring_of_its_branch_and_the_dump_reads_back(tmp_path):
    net = Network()
    y = net.add("Add", "x", net.conv("x", taps=3, pads=(1, 1)))
    step = step_of(net.graph(tmp_path, [y], 8), step=2)
    assert [node.op.keep for node in step if isinstance(node.op, npu.Ring)] == [2]
    assert "// 2 a step on axis 2, 1 late" in str(step)
    x = net.frames(2)
    first = irc.evaluate(irc.parse(str(step)), {"x": x, "clock": [0, 2]})[y]
    np.testing.assert_allclose(first[:, :, 1], net.expected([y], x)[y][:, :, 0], atol=1e-5)


def test_a_step_that_does_not_suit_the_strides_is_told_one_that_does(tmp_path):
    net = Network()
    y = net.conv(net.conv("x", taps=3, stride=2), taps=3, stride=3)
    (found,) = refusal(irc.compile, net.graph(tmp_path, [y], 36), step=8)
    assert found.rule == "step-stride"
    assert "a multiple of 6, such as 12" in found.message


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("y = ReduceMean(x, axes=[2, 3, 4])", "--sliding"),
        ("y = GlobalMaxPool(x)", "last 8 frames"),
        ("y = InstanceNorm(x)", "all of time"),
        ("y = Softmax(x, axis=2)", "all of time"),
        ("y = Slice(x, starts=[-1], ends=[8], axes=[2])", "reads the last frame"),
        ("y = Slice(x, starts=[0], ends=[3], axes=[2])", "its end from the end"),
        ("y = Concat(x, x, axis=2)", "after the end of another"),
        ("t = Const(seed=1) : float32[8, 1, 1] y = Add(x, t)", "fixed number of frames"),
        ('y = Resize(x, scales=[2, 1, 1], coordinate_mode="align_corners")', "all of time"),
    ],
)
def test_what_needs_all_the_frames_is_refused_by_name(body, advice):
    graph = irc.parse(f"graph g(x: float32[1, 4, 8, 2, 2] NCDHW) {{ {body} return y }}")
    (found,) = refusal(irc.compile, graph, step=1, time_axis={"x": 2})
    assert (found.rule, found.line) == ("needs-all-frames", 1)
    assert found.message.startswith("y (")
    assert advice in found.message


@pytest.mark.parametrize(
    ("keywords", "rule"),
    [
        ({"step": 0}, "option-value"),
        ({"step": 1.0}, "option-value"),
        ({"sliding": True}, "option-value"),
        ({"step": 1, "time_axis": "x"}, "option-value"),
        ({"states": ["x"]}, "option-value"),
        ({"step": 1}, "time-axis"),
        ({"step": 1, "time_axis": {"z": 0}}, "time-axis"),
        ({"step": 1, "time_axis": {"x": 2}}, "time-axis"),
        ({"states": {"h": "y"}}, "state-name"),
        ({"states": {"x": "z"}}, "state-name"),
        ({"states": {"x": "y"}}, "state-type"),
    ],
)
def test_bad_options(keywords, rule):
    graph = irc.parse("graph g(x: float32[4, 8]) { y = Transpose(x, perm=[1, 0]) return y }")
    assert rules(irc.compile, graph, **keywords) == [rule]


def test_a_clip_of_one_frame_that_merges_into_the_batch():
    text = """graph g(x: float32[3, {0}, 7, 8]) {{
      frames = Reshape(x, shape=[-1, 7, 8])
      p = Softmax(frames, axis=1)
      y = Reshape(p, shape=[3, -1, 7, 8])
      return y
    }}"""
    inputs = {"x": np.random.default_rng(0).normal(size=(3, 4, 7, 8)).astype(np.float32)}
    program = irc.compile(irc.parse(text.format(1)), step=2, time_axis=1)
    with irc.Session(program) as session:
        got = session.feed().push(inputs)["y"]
    np.testing.assert_allclose(got, irc.evaluate(irc.parse(text.format(4)), inputs)["y"], atol=2e-3)


def test_a_slice_of_another_axis_does_not_take_the_last_frame_of_a_clip_of_one():
    graph = irc.parse("""graph g(x: float32[1, 8, 1]) {
      y = Slice(x, starts=[0], ends=[1], axes=[0])
      return y
    }""")
    x = np.arange(40, dtype=np.float32).reshape(1, 8, 5)
    with irc.Session(irc.compile(graph, step=1, sliding=True, time_axis=2)) as session:
        np.testing.assert_array_equal(session.feed().push({"x": x})["y"], x)


def test_dropping_the_first_of_two_frames_does_not_take_the_last_frame():
    graph = irc.parse("""graph g(x: float32[1, 8, 2]) {
      y = Slice(x, starts=[1], ends=[2147483647], axes=[2])
      return y
    }""")
    x = np.arange(40, dtype=np.float32).reshape(1, 8, 5)
    with irc.Session(irc.compile(graph, step=1, time_axis=2)) as session:
        np.testing.assert_array_equal(session.feed().push({"x": x})["y"], x[..., 1:])


def test_a_step_whose_only_ring_is_dropped_takes_no_clock(tmp_path):
    net = Network()
    step = step_of(net.graph(tmp_path, [net.cut(net.pad("x", 2, 0), 2)], 8), step=1, time_axis=2)
    assert list(step.inputs) == ["x"]
