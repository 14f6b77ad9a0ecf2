"""`irc.jit`, and SAME padding that follows the shape."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import irc
from irc.apps import jit, programs
from irc.testing import refused
from tests.compiling import relative_error, run
from tests.frontend.onnx.models import model_of, node, onnxruntime_results, random

RELU = "graph g(x: float16[1, 8, -1, 2] NCHW) { y = Relu(x) return y }"


def same_conv(shape, w, strides=(1, 1, 1), dilations=(1, 1, 1)):
    b = irc.Builder()
    steps = {"strides": [1, 1, *strides], "dilations": [1, 1, *dilations]}
    op = irc.ops.Conv3D(**steps, padding="SAME", data_format="NCDHW")
    x = b.input("x", "float16", shape, "NCDHW")
    return b.build(b.add(op, x, b.const("w", w, "NCDHW", "float16"), name="y"))


def assert_padded_by(pads, got, x, w, **attributes):
    before, after = zip(*pads, strict=True)
    conv = node("Conv", ["x", "w"], ["y"], pads=[*before, *after], **attributes)
    expected = onnxruntime_results(model_of([conv], {"x": x}, {"w": w}), {"x": x})["y"]
    assert got.shape == expected.shape
    assert relative_error(got, expected) < 2e-3


@pytest.mark.parametrize(
    ("shape", "taps", "attributes", "pads", "result"),
    [
        ((5, 6, 7), (3, 3, 2), {"dilations": [2, 1, 3]}, [(2, 2), (1, 1), (1, 2)], (5, 6, 7)),
        ((4, 5, 8), (3, 3, 1), {"strides": [2, 2, 2]}, [(0, 1), (1, 1), (0, 0)], (2, 3, 4)),
    ],
)
def test_same_with_dilation_and_with_stride(shape, taps, attributes, pads, result):
    x, w = random(1, 1, *shape), random(1, 1, *taps)
    y = run(same_conv(x.shape, w, **attributes), {"x": x})[1]["y"]
    assert y.shape == (1, 1, *result)
    assert_padded_by(pads, y, x, w, **attributes)


def test_same_lower_puts_the_odd_pad_first(tmp_path):
    x, w = random(1, 1, 4, 5, 8), random(1, 1, 3, 3, 1)
    conv = node("Conv", ["x", "w"], ["y"], strides=[2, 2, 2], auto_pad="SAME_LOWER")
    (tmp_path / "m.onnx").write_bytes(model_of([conv], {"x": x}, {"w": w}).SerializeToString())
    y = run(irc.load(tmp_path / "m.onnx"), {"x": x})[1]["y"]
    assert_padded_by([(1, 0), (1, 1), (0, 0)], y, x, w, strides=[2, 2, 2])


def test_pads_follow_each_depth():
    w = random(8, 3, 3, 3, 3)
    graph = same_conv([1, 3, -1, 8, 8], w, strides=(2, 1, 1))
    with irc.jit(graph) as function:
        for depth, pads in ((4, (0, 1)), (5, (1, 1)), (4, (0, 1))):
            x = random(1, 3, depth, 8, 8)
            y = function({"x": x})["y"]
            assert_padded_by([pads, (1, 1), (1, 1)], y, x, w, strides=[2, 1, 1])
    with refused("unbound-shape"):
        irc.compile(graph)
    with refused("input-shape"):
        run(graph, {"x": random(1, 3, 5, 8, 8)}, shapes={"x": [1, 3, 4, 8, 8]})


@pytest.fixture
def sessions(monkeypatch):
    """Every session that jit opens, each knowing whether it is closed."""
    opened = []

    class Watched(irc.Session):
        def __init__(self, *arguments, **named):
            super().__init__(*arguments, **named)
            self.rows, self.closed = self.program.inputs["x"].shape[2], False
            opened.append(self)

        def close(self):
            self.closed = True
            super().close()

    monkeypatch.setattr(programs, "Session", Watched)
    return opened


def test_the_cache_keeps_what_was_used_last_and_closes_the_rest(sessions):
    with irc.jit(irc.parse(RELU), cache_size=2) as function:
        for rows in (1, 2, 1, 3, 1):
            function({"x": random(1, 8, rows, 2)})
        assert [(s.rows, s.closed) for s in sessions] == [(1, False), (2, True), (3, False)]
    assert all(session.closed for session in sessions)


def test_threads_may_evict_each_other(sessions):
    inputs = [random(1, 8, 1 + n % 3, 2).astype(np.float16) for n in range(24)]
    with irc.jit(irc.parse(RELU), cache_size=1) as function, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: function({"x": x})["y"], inputs))
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(y, np.maximum(x, 0))
    assert all(session.closed for session in sessions)


def test_images_of_any_size():
    graph = irc.parse("graph g(x: float32[1, 3, -1, -1] NCHW) { y = Relu(x) return y }")
    pixels = np.arange(60, dtype=np.uint8).reshape(1, 4, 5, 3)
    y = irc.jit(graph, images={"x": irc.ImageInput(8, 2)})({"x": pixels})["y"]
    np.testing.assert_array_equal(y, np.maximum(pixels.transpose(0, 3, 1, 2) / 2 - 4, 0))


@pytest.mark.parametrize(
    ("rule", "options", "inputs"),
    [
        ("option-name", {"core": 2}, {}),
        ("option-value", {"cache_size": 0}, {}),
        ("input-missing", {}, {}),
        ("input-name", {}, {"z": random(1, 8, 2, 2)}),
        ("input-name", {}, random(1, 8, 2, 2)),
        ("input-shape", {}, {"x": random(1, 9, 2, 2)}),
        ("input-shape", {"shapes": {"x": [1, 8, 3, 2]}}, {"x": random(1, 8, 2, 2)}),
    ],
)
def test_mistakes(rule, options, inputs):
    with refused(rule):
        irc.jit(irc.parse(RELU), **options)(inputs)


def test_a_compilation_does_not_hold_up_the_shapes_that_are_ready(monkeypatch):
    ready = {"x": np.ones((1, 8, 1, 2))}
    with ThreadPoolExecutor(1) as pool, irc.jit(irc.parse(RELU)) as function:
        function(ready)
        compile_with, meanwhile = jit.compile_with, []

        def interrupted(*arguments):
            meanwhile.append(pool.submit(function, ready).result(timeout=60))
            return compile_with(*arguments)

        monkeypatch.setattr(jit, "compile_with", interrupted)
        function({"x": np.ones((1, 8, 2, 2))})
    np.testing.assert_array_equal(meanwhile[0]["y"], ready["x"])


def test_a_cache_dir_outlives_the_function(tmp_path, monkeypatch):
    x, w = random(1, 3, 2, 4, 4), random(8, 3, 1, 1, 1)

    def result(w):
        return irc.jit(same_conv([1, 3, -1, 4, 4], w), cache_dir=tmp_path)({"x": x})["y"]

    y = result(w)
    np.testing.assert_array_equal(result(-w), -y)
    monkeypatch.setattr(jit, "compile_with", lambda *arguments: pytest.fail("it compiled"))
    np.testing.assert_array_equal(result(w), y)


def test_the_cache_notices_new_pictures_in_a_subfolder_of_the_calibration(tmp_path):
    image = pytest.importorskip("PIL.Image")
    (tmp_path / "samples/cats").mkdir(parents=True)
    graph = irc.parse("graph g(x: float32[1, 3, 4, 4] NCHW) { y = Relu(x) return y }")
    options = {"images": {"x": irc.ImageInput(0, 1)}, "calibration": tmp_path / "samples"}
    for grey in (10, 200):
        image.new("RGB", (4, 4), (grey,) * 3).save(tmp_path / "samples/cats/a.png")
        irc.jit(graph, cache_dir=tmp_path, **options)({"x": np.zeros((1, 4, 4, 3), np.uint8)})
    assert len(list(tmp_path.glob("programs/*.npu"))) == 2


@pytest.mark.parametrize("calibration", [np.ones((2, 1, 8, 2, 2)), 5, {"x": np.ones(3)}])
def test_a_cache_dir_changes_no_error_about_calibration(calibration, tmp_path):
    function = irc.jit(
        irc.parse(RELU.replace("16", "32")), cache_dir=tmp_path, calibration=calibration
    )
    with refused("calibration-type"):
        function({"x": np.ones((1, 8, 2, 2))})
