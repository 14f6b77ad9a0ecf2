"""--cut and --const, the errors that suggest them, and files that irc does not read."""

import shlex

import numpy as np
import onnx
import pytest

import irc
from tests.commands import command
from tests.refusals import refusal, rules

HEADER = '<ir_version: 10, opset_import: ["": 17]>'
DETECTOR = """
g (float[1, 8, 4] x, float[1] least) => (float[] features, float[] picked)
<int64[1] most = {3}, int64[1] one = {1}> {
    features = Relu(x)
    boxes = Exp(features)
    mean = ReduceMean<axes = [2], keepdims = 0>(features)
    scores = Unsqueeze(mean, one)
    kept = NonMaxSuppression(boxes, scores, most, least)
    picked = Gather<axis = 1>(mean, kept)
}"""
BRANCH = """
g (float[4] x, int64 rate) => (float[] y) <int64 usual = {16000}> {
    is_usual = Equal(rate, usual)
    y = If<then_branch = a () => (float[] r) { r = Relu(x) },
           else_branch = b () => (float[] n) { n = Concat<axis = 0>(x, x) }>(is_usual)
}"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (("detector", DETECTOR), ("branch", BRANCH)):
        onnx.save(onnx.parser.parse_model(HEADER + text), f"{name}.onnx")
    text = "graph g(x: float32[2], k: float32[2]) { a = Neg(x) y = Mul(a, k) return y }"
    (tmp_path / "g.ir").write_text(text)


def test_the_error_gives_the_flags_that_compile():
    [found] = refusal(irc.load, "detector.onnx")
    assert "no fixed shape" in found.message
    flags = shlex.split(found.message.rpartition("pass ")[2])
    assert flags[1::2] == ["features", "boxes", "mean", "scores"]
    command("compile", "detector.onnx", "-o", "out.npu", "--shape", "least=1", *flags)
    program = irc.Program.load("out.npu")
    assert (list(program.inputs), list(program.outputs)) == (["x"], flags[1::2])
    command("run", "out.npu", "--verify", "--source", "detector.onnx", *flags)


def test_the_cut_comes_before_a_sequence():
    text = """g (float[2, 2] x) => (float[] y) {
        a = Relu(x)
        parts = SplitToSequence(a)
        at = ArgMax<keepdims = 0>(x)
        y = SequenceAt(parts, at)
    }"""
    onnx.save(onnx.parser.parse_model(HEADER + text), "parts.onnx")
    assert refusal(irc.load, "parts.onnx")[0].message.endswith("pass --cut a --cut at")


@pytest.mark.parametrize(("rate", "expected"), [(16000, [0, 0, 1, 2]), (8000, [-1, 0, 1, 2] * 2)])
def test_a_constant_settles_a_branch(rate, expected):
    graph = irc.load("branch.onnx", constants={"rate": rate})
    assert irc.evaluate(graph, {"x": [-1, 0, 1, 2]})["y"].tolist() == expected


def test_the_error_for_a_branch_names_the_input_to_fix():
    [found] = refusal(irc.load, "branch.onnx")
    assert "--const rate=VALUE" in found.message
    assert "rate" not in command("check", "branch.onnx", "--const", "rate=16000").out


@pytest.mark.parametrize("value", ["3", "[3, 3.0]", "k.npy"])
def test_the_ways_to_write_a_constant(value):
    np.save("k.npy", [3, 3])
    command("opt", "g.ir", "--passes", "none", "--const", f"k={value}", "-o", "fixed.ir")
    assert irc.evaluate(irc.load("fixed.ir"), {"x": [1, 2]})["y"].tolist() == [-3, -6]


def test_text_can_be_cut():
    graph = irc.load("g.ir", outputs=["a"])
    assert (list(graph.inputs), list(graph.outputs)) == (["x"], ["a"])


@pytest.mark.parametrize("file", ["branch.onnx", "g.ir"])
@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ({"outputs": ["nothing"]}, "cut-name"),
        ({"outputs": []}, "cut-name"),
        ({"outputs": 3}, "cut-name"),
        ({"constants": {"y": 1}}, "input-name"),
        ({"constants": {"x": [1, 2, 3]}}, "const-shape"),
        ({"constants": {"x": "one"}}, "const-dtype"),
        ({"constants": [1]}, "const-value"),
    ],
    ids=str,
)
def test_mistakes(file, arguments, rule):
    assert rules(irc.load, file, **arguments) == [rule]


@pytest.mark.parametrize(
    ("suffix", "named"),
    [
        ("tflite", "tf2onnx"),
        ("pt", "from_torch"),
        ("h5", "Keras"),
        ("om", "Ascend"),
        ("RKNN", "RKNN"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, suffix, named):
    path = tmp_path / f"model.{suffix}"
    assert rules(irc.load, path) == ["file-read"]
    path.write_bytes(b"\x1c\0\0\0TFL3")
    [found] = refusal(irc.load, path)
    assert found.rule == "model-format"
    assert named in found.message
    assert "ONNX" in found.message


def test_a_start_after_a_node_that_irc_refuses():
    text = """g (float[1, 4] x, float[4] gain) => (float[] y) {
        noise = RandomNormalLike(x)
        z = Add(x, noise)
        t = Tanh(z)
        y = Mul(t, gain)
    }"""
    onnx.save(onnx.parser.parse_model(HEADER + text), "voice.onnx")
    assert "irc.InferenceSession" in refusal(irc.load, "voice.onnx")[0].message
    graph = irc.load("voice.onnx", inputs=["z"])
    assert [(n, type.shape) for n, type in graph.inputs.items()] == [("z", (1, 4)), ("gain", (4,))]
    z, gain = np.float32([[1, 2, -1, 0]]), np.float32([1, 2, 3, 4])
    np.testing.assert_allclose(irc.evaluate(graph, {"z": z, "gain": gain})["y"], np.tanh(z) * gain)
    command("run", "voice.onnx", "--start", "z", "--cut", "t", "--verify")
    assert rules(irc.load, "voice.onnx", inputs=["zz"]) == ["start-name"]
    assert rules(irc.load, "voice.onnx", inputs=["z", "t"]) == ["start-name"]


def test_a_start_takes_the_shape_that_it_is_given_or_that_follows_from_an_input(tmp_path):
    text = "g (float[N, 4] x) => (float[] y) { a = Neg(x) y = Relu(a) }"
    onnx.save(onnx.parser.parse_model(HEADER + text), "g.onnx")
    (tmp_path / "open.ir").write_text(str(irc.load("g.onnx")))
    for file in ("g.onnx", "open.ir"):
        for name in ("x", "a"):
            graph = irc.load(file, inputs=["a"], shapes={name: (3, 4)})
            assert {n: type.shape for n, type in graph.inputs.items()} == {"a": (3, 4)}
            a = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
            np.testing.assert_array_equal(irc.evaluate(graph, {"a": a})["y"], a.clip(0))
