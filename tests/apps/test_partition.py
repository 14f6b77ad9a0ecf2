"""Which nodes go to onnxruntime. Asinh stands for any operator that irc does not know."""

import sys

import numpy as np
import pytest

import irc
from tests.apps.clients import LAYER, assert_runs_as_onnxruntime, model_from, session_of
from tests.frontend.onnx.models import random
from tests.refusals import refusal
from tests.tiers import seeds

NPU, CPU = "npu", "onnxruntime"
FEEDS = {"x": random(3, 8)}, {"x": random(5, 8)}
CONSTANTS = "<int64 zero = {0}, int64 one = {1}, float half = {0.5}, int64[1] first = {0}>"
CASES = {
    "in the middle": ("p = MatMul(x, w) a = Asinh(p) b = Neg(a) y = MatMul(b, v)", [NPU, CPU, NPU]),
    "at the start": ("a = Neg(x) b = Asinh(a) y = MatMul(b, v)", [CPU, NPU]),
    "on two branches": (
        "p = MatMul(x, w) a = Asinh(p) q = MatMul(x, v) b = Asinh(q) y = Add(a, b)",
        [NPU, CPU],
    ),
    "noise": (
        "p = MatMul(x, w) n = RandomUniformLike<low = 2.0, high = 2.0>(x) a = Add(p, n) "
        "y = MatMul(a, v)",
        [CPU, NPU],
    ),
    "a shape that crosses parts": (
        "p = MatMul(x, w) s = Shape(p) f = Flatten<axis = 0>(p) a = Asinh(f) t = Transpose(a) "
        "b = MatMul(t, a) c = ReduceMean(b, first) y = Reshape(c, s)",
        [NPU, CPU, NPU],
    ),
    "light work on rows that the data picks": (
        "p = MatMul(x, w) m = Greater(p, half) i = NonZero(m) r = Gather(i, zero) "
        "g = Gather(p, r) y = MatMul(g, v)",
        [NPU, CPU, CPU],
    ),
    "a loop on data": (
        """p = MatMul(x, w) go = Greater(half, half) on = Not(go)
        y = Loop("", on, p) <body = b (int64 i, bool c, float[] h) => (bool more, float[] next) {
            next = Mul(h, half) top = ReduceMax<keepdims = 0>(next) more = Greater(top, half) }>""",
        [NPU, CPU],
    ),
    "a heavy loop that gives a sequence": (
        """x_t = Transpose(x) none = SequenceEmpty() all = Loop(one, "", none) <body = b
            (int64 i, bool c, seq(float[]) s) => (bool more, seq(float[]) longer) {
                more = Identity(c) p = MatMul(x, x_t) longer = SequenceInsert(s, p) }>
        shorter = SequenceErase(all) back = SequenceInsert(shorter, x)
        y = ConcatFromSequence<axis = 0>(back)""",
        [NPU, CPU],
    ),
    "a type that irc lacks": (
        "p = MatMul(x, w) a = Abs(p) u = Cast<to = 12>(a) q = MatMul(p, v) b = Asinh(q) "
        "f = Cast<to = 1>(u) c = MatMul(b, w) y = Add(c, f)",
        [NPU, CPU, NPU],
    ),
    "a count that is rounded from a small layer": (
        "p = MatMul(x, w) top = ReduceMax<keepdims = 0>(p) n = Ceil(top) r = Range(half, n, half) "
        "s = ReduceSum(r) a = Mul(x, s) y = MatMul(a, v)",
        [CPU, CPU],
    ),
}


def graph_of(body, inputs="float[n, 8] x", outputs="float[] y"):
    return f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}"


@pytest.mark.parametrize("name", CASES)
def test_the_parts(name):
    body, places = CASES[name]
    assert assert_runs_as_onnxruntime(graph_of(body), *FEEDS) == places


def test_heavy_work_is_compiled_for_each_shape_that_the_data_gives(compilations):
    body = "r = Range(zero, count, one) g = Gather(x, r) y = MatMul(g, w)"
    model = model_from(graph_of(body, "float[n, 512] x, int64 count"), w=random(512, 512))
    feeds = [{"x": random(400, 512), "count": np.array(count)} for count in (384, 390, 384)]
    assert assert_runs_as_onnxruntime(model, *feeds) == [NPU]
    assert len(compilations) == 2


def test_a_setting_chooses_its_branch():
    body = """p = MatMul(x, w) y = If(twice) <
        then_branch = a () => (float[] r) { r = Concat<axis = 0>(p, p) },
        else_branch = b () => (float[] n) { n = Neg(p) }>"""
    feeds = (FEEDS[0] | {"twice": np.array(twice)} for twice in (True, False))
    assert assert_runs_as_onnxruntime(graph_of(body, "float[n, 8] x, bool twice"), *feeds) == [NPU]


def test_strings_sequences_and_constants_at_the_ends():
    body = "a = Cast<to = 1>(text) p = MatMul(a, w) y = SplitToSequence(p) c = Neg(v)"
    text = graph_of(body, "string[n, 8] text", "seq(float[]) y, float[] c, float[] w")
    feed = {"text": random(3, 8).astype(str).astype(object)}
    assert assert_runs_as_onnxruntime(text, feed) == [CPU, NPU, CPU]


def test_the_summary_says_why():
    session = session_of(graph_of(CASES["in the middle"][0]))
    session.run(None, FEEDS[0])
    first, middle, _ = session.summary()
    assert middle["reasons"] == ["Asinh 'a': irc does not know the operator Asinh"]
    assert (middle["inputs"], middle["outputs"], middle["nodes"]) == (["p"], ["b"], 2)
    assert first["program"]["useful_macs"] == 3 * 8 * 8


def test_a_first_run_with_wrong_shapes_does_not_decide_the_parts():
    session = session_of(LAYER.replace("[batch, 8]", "[batch, n]"))
    with pytest.raises(Exception, match=r"mismatch|Incompatible"):
        session.run(None, {"x": random(3, 7)})
    session.run(None, FEEDS[0])
    assert [part["runs_on"] for part in session.summary()] == [NPU]


def test_an_overflow_gives_the_right_answer_from_the_cpu():
    with pytest.warns(irc.IrcWarning, match="onnxruntime computes y") as caught:
        feeds = [{"x": random(3, 8) * 1e5}] * 2
        assert assert_runs_as_onnxruntime(LAYER, *feeds, tolerance=1e-6) == [CPU]
    assert len(caught) == 1


def test_without_onnxruntime(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("onnxruntime")]:
        monkeypatch.setitem(sys.modules, name, None)
    session_of(LAYER).run(None, FEEDS[0])
    [found] = refusal(session_of(graph_of(CASES["at the start"][0])).run, None, FEEDS[0])
    assert found.message.startswith("Asinh 'b'") and found.message.endswith("install onnxruntime")


def test_parts_may_meet_inside_a_function_or_at_a_node_of_the_opset_converter():
    function = """ <opset_import: ["": 19], domain: "own"> Block (a, k) => (b) {
        p = MatMul(a, k) s = Asinh(p) b = MatMul(s, k) }"""
    model = model_from(graph_of("y = own.Block(x, w)") + function)
    model.opset_import.add(domain="own", version=1)
    assert assert_runs_as_onnxruntime(model, *FEEDS) == [NPU, CPU, NPU]
    body = "p = MatMul(x, w) a = Asinh(p) s = Softmax<axis = 0>(a) y = MatMul(s, v)"
    model = model_from(graph_of(body))
    model.opset_import[0].version = 11
    assert assert_runs_as_onnxruntime(model, *FEEDS) == [NPU, CPU, NPU]


def test_a_detector_ends_on_onnxruntime():
    body = """boxes = MatMul(x, w) raw = MatMul(x, v) scores = Transpose<perm = [0, 2, 1]>(raw)
        y = NonMaxSuppression(boxes, scores, most, half)"""
    text = graph_of(body, "float[1, n, 8] x, int64[1] most", "int64[] y")
    model = model_from(text, w=random(8, 4), v=random(8, 2))
    assert assert_runs_as_onnxruntime(model, {"x": random(1, 9, 8), "most": [3]}) == [NPU, CPU]


STEPS = [
    "{y} = MatMul({a}, w)",
    "{y} = Asinh({a})",
    "{y} = Add({a}, {b})",
    "{y}s = Shape({b}) {y}f = Flatten<axis = 0>({a}) {y} = Reshape({y}f, {y}s)",
    "{y}p, {y}q = Split<axis = 1, num_outputs = 2>({a}) {y}r = Asinh({y}p) "
    "{y} = Concat<axis = 1>({y}q, {y}r)",
    "{y}n = RandomUniformLike<low = 1.0, high = 1.0>({b}) {y} = Mul({a}, {y}n)",
    "{y}s = SplitToSequence({a}) {y} = ConcatFromSequence<axis = 0>({y}s)",
    "{y}k = Asinh(v) {y} = MatMul({a}, {y}k)",
]


@pytest.mark.filterwarnings("error::irc.IrcWarning")
@pytest.mark.parametrize("seed", seeds(60, 4))
def test_random_graphs(seed):
    generator, names, lines = np.random.default_rng(seed), ["x"], []
    for index in range(10):
        a, b = generator.choice(names[-3:]), generator.choice(names)
        lines.append(generator.choice(STEPS).format(y=f"t{index}", a=a, b=b))
        names.append(f"t{index}")
    outputs = ", ".join(f"float[] {name}" for name in {*generator.choice(names, 3), names[-1]})
    model = model_from(graph_of(" ".join(lines), outputs=outputs), w=random(8, 8) / 3)
    assert_runs_as_onnxruntime(model, *FEEDS, tolerance=0.01)


def test_an_old_model_that_the_converter_would_change_runs_as_it_is():
    body = """y, all = Scan<num_scan_inputs = 1, body = b (float[2] s, float[2] r)
        => (float[2] next, float[2] out) { next = Add(s, r) out = Neg(next) }>("", start, x)"""
    model = model_from(
        f"g (float[1, 2] start, float[1, 3, 2] x) => (float[] y, float[] all) {{ {body} }}"
    )
    model.opset_import[0].version = 8
    assert assert_runs_as_onnxruntime(model, {"start": random(1, 2), "x": random(1, 3, 2)}) == [CPU]


def test_a_mask_of_ones_is_compiled_in_until_it_is_not(compilations):
    body = "a = Asinh(x) on = Greater(a, half) m = Cast<to = 1>(on) p = MatMul(a, w) y = Mul(p, m)"
    bright = np.abs(random(3, 8)) + 1
    feeds = ({"x": x} for x in (bright, bright * 2, random(3, 8), -random(3, 8), bright))
    assert assert_runs_as_onnxruntime(graph_of(body), *feeds) == [CPU, NPU]
    assert len(compilations) == 2
