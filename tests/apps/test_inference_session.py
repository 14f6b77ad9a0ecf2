"""`irc.InferenceSession` has the interface of onnxruntime's class."""

import os
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import irc
from tests.apps.clients import LAYER, assert_runs_as_onnxruntime, model_from, session_of
from tests.compiling import relative_error
from tests.frontend.onnx.models import random
from tests.refusals import rules
from tests.runtime.test_guard import spoil

X = random(3, 8)
Y = np.maximum(X @ random(8, 8), 0)


def test_it_describes_a_model_as_onnxruntime_does():
    model = model_from(
        """g (float[batch, 8] x, int64[?, 2] unused, float[8, 8] w, seq(float[2]) list)
        => (float[] y, float[batch, 8] p) { p = MatMul(x, w) y = Transpose(p) }"""
    )
    model.producer_name, model.doc_string = "a tool", "a model"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}"})
    ours, theirs = session_of(model), onnxruntime.InferenceSession(model.SerializeToString())
    for getter in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        got, expected = (
            [(a.name, a.type, a.shape) for a in getattr(s, getter)()] for s in (ours, theirs)
        )
        assert got == expected
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    assert "CPUExecutionProvider" in ours.get_providers()


def test_the_ways_to_call_it():
    text = "g (float[n, 8] x) => (float[] p, float[] y, float[] x) { p = MatMul(x, w) y = Relu(p) }"
    session = session_of(text)
    y, x = session.run(["y", "x"], {"x": X}, onnxruntime.RunOptions())
    assert relative_error(y, Y) < 2e-3 and not np.shares_memory(x, X)
    assert len(session.run([], {"x": X})) == len(session.run(None, input_feed={"x": X})) == 3
    wrapped = onnxruntime.OrtValue.ortvalue_from_numpy(X)
    for given in (X.tolist(), np.asfortranarray(X), wrapped):
        np.testing.assert_array_equal(session.run(["y"], {"x": given})[0], y)
    np.testing.assert_array_equal(session.run_with_ort_values(["y"], {"x": wrapped})[0].numpy(), y)
    results = queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *arguments: results.put(arguments), "data")
    np.testing.assert_equal(results.get(timeout=60), ([y], "data", ""))


def test_io_binding():
    session, y = session_of(LAYER), np.zeros((3, 8), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert relative_error(binding.copy_outputs_to_cpu()[0], Y) < 2e-3
    doubled = X * 2
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, doubled.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert relative_error(y, Y * 2) < 2e-3
    np.testing.assert_array_equal(binding.get_outputs()[0].numpy(), y)


TERMINATED = onnxruntime.RunOptions()
TERMINATED.terminate = True


@pytest.mark.parametrize(
    "arguments",
    [
        (None, {}),
        (None, {"x": X, "z": X}),
        (["z"], {"x": X}),
        (None, {"x": X.astype(np.float64)}),
        (None, {"x": X[0]}),
        (None, {"x": X.T}),
        (None, {"x": X}, TERMINATED),
    ],
)
def test_a_mistake_raises_what_onnxruntime_raises(arguments):
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(model_from(LAYER).SerializeToString()).run(*arguments)
    with pytest.raises(theirs.type) as ours:
        session_of(LAYER).run(*arguments)
    assert isinstance(ours.value, irc.IrcError)


def test_mistakes_in_the_constructor(tmp_path):
    state = onnxruntime.capi.onnxruntime_pybind11_state
    with pytest.raises(state.NoSuchFile, match=r"absent\.onnx"):
        irc.InferenceSession(tmp_path / "absent.onnx", device="simulator")
    with pytest.raises(state.InvalidProtobuf):
        irc.InferenceSession(b"not a model", device="simulator")
    assert rules(session_of, LAYER, core=2) == rules(session_of, LAYER, step=1) == ["option-name"]
    assert rules(session_of, LAYER, cache_bytes="1G") == ["option-value"]
    assert rules(session_of(LAYER, keep_float32=["nowhere"]).run, None, {"x": X}) == [
        "unknown-layer"
    ]


def test_with_no_board_it_warns_once(monkeypatch):
    monkeypatch.setattr("irc.runtime.kernel.SYSTEM.nodes", list)
    with pytest.warns(irc.IrcWarning, match="simulator") as caught:
        session = session_of(LAYER, device=None)
        session.run(None, {"x": X})
        session.run(None, {"x": X[:1]})
    assert len(caught) == 1


def test_it_finds_the_board_and_compiles_for_its_driver(rocket):
    session = session_of(LAYER, device=None)
    assert relative_error(session.run(None, {"x": X})[0], Y) < 2e-3
    assert session.summary()[0]["program"]["target"] == "rocket"
    session.close()


def test_an_initializer_that_is_an_input_may_be_overridden():
    text = LAYER.replace("8] x", "8] x, float[8, 8] w")
    feeds = {"x": X}, {"x": X, "w": random(8, 8) * -2}, {"x": X}
    assert assert_runs_as_onnxruntime(text, *feeds) == ["npu", "npu"]


def test_external_data_and_options_reach_both_sides(tmp_path, monkeypatch):
    text = "g (float[n, 8] x) => (float[] y) { p = MatMul(x, w) s = Asinh(p) y = Add(s, v) }"
    model, path = model_from(text), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    x = random(8, 8)
    [expected] = onnxruntime.InferenceSession(path).run(None, {"x": x})
    monkeypatch.setattr(onnxruntime, "InferenceSession", irc.InferenceSession)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, str(tmp_path))
    providers = ["IrcExecutionProvider", ("CPUExecutionProvider", {})]
    for source in (path, str(path), path.read_bytes()):
        session = onnxruntime.InferenceSession(source, options, providers, device="simulator")
        assert relative_error(session.run(None, {"x": x})[0], expected) < 2e-3
        assert [part["runs_on"] for part in session.summary()] == ["npu", "onnxruntime"]
    assert not (tmp_path / "optimized.onnx").exists()
    assert session.get_session_options().optimized_model_filepath


def test_threads_run_it_at_once(compilations):
    session, inputs = session_of(LAYER), [random(1 + n % 3, 8) + n for n in range(18)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: session.run(None, {"x": x})[0], inputs))
    for x, y in zip(inputs, results, strict=True):
        assert relative_error(y, np.maximum(x @ random(8, 8), 0)) < 2e-3
    assert len(compilations) == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_it():
    session = session_of(LAYER)
    session.run(None, {"x": X})
    if not (child := os.fork()):
        try:
            os._exit(int(relative_error(session.run(None, {"x": X})[0], Y) > 2e-3))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_images_and_int8_reach_the_part_that_they_concern(compilations):
    model = model_from(
        """g (float[1, 3, h, 8] x) => (float[] y, float[] top) {
            c = Conv(x, w) s = Asinh(c) y = Conv(s, v) top = Cosh(x) }""",
        w=random(16, 3, 1, 1),
        v=random(16, 16, 1, 1),
    )
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 8, 3), np.uint8)
    x = np.float32((pixels - np.array([90, 100, 110])) / 60).transpose(0, 3, 1, 2)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    feed, image = {"x": pixels[..., ::-1]}, irc.ImageInput((90, 100, 110), 60, order="BGR")
    session = session_of(model, images={"x": image}, precision="int8", calibration=iter([feed]))
    assert vars(session.get_inputs()[0]) == {
        "name": "x",
        "type": "tensor(uint8)",
        "shape": [1, None, 8, 3],
    }
    for got, wanted in zip(session.run(None, feed), expected, strict=True):
        assert relative_error(got, wanted) < 0.05
    assert [list(options.images) for options in compilations] == [["x"], []]
    assert rules(session.run, None, {"x": pixels[:, :2]}) == ["calibration-missing"]


def test_it_compiles_round_a_mode_that_the_board_gets_wrong(board, compilations):
    spoil(board)  # the tasks that load a lookup table
    text = "g (float[n, 8] x) => (float[] y) { p = MatMul(x, w) s = Sigmoid(p) y = MatMul(s, v) }"
    with pytest.warns(irc.IrcWarning, match="compiling it again without .*lut") as caught:
        places = assert_runs_as_onnxruntime(text, {"x": X}, {"x": X[:2]}, device=None)
    assert places == ["npu"] and len(caught) == len(compilations) - 2
    assert not any(compilations[-1].board_modes.values())


def test_it_stops_chaining_tasks_if_only_that_goes_wrong(rknpu):
    spoil(rknpu, lambda words: len(rknpu.jobs[-1]) > 1)
    text = "g (float[n, 8] x) => (float[] y) { p = MatMul(x, w) s = Relu(p) y = MatMul(s, v) }"
    with pytest.warns(irc.IrcWarning, match="each task by itself"):
        assert assert_runs_as_onnxruntime(text, {"x": X}, device="rknpu") == ["npu"]
