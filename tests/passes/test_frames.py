"""First layers on camera frames, against onnxruntime on the normalized floats."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import irc
from irc.program.steps import Compute, Pack
from irc.runtime.boxes import Boxes
from irc.runtime.casts import Shift, converter
from irc.runtime.transfers import Transfer
from tests.compiling import relative_error, run

MEAN, STD = np.float32([123.7, 86.3, 163.5, 20]), np.float32([58.4, 47.1, 67.4, 80])
# Each stem is (input shape, kernels, taps, stride, pad, dilation).
STEMS = {
    "detector": ((1, 3, 64, 96), 16, (3, 3), 2, 1, 1),
    "residual network": ((1, 3, 46, 46), 64, (7, 7), 2, 3, 1),
    "odd sizes in a batch": ((3, 3, 33, 47), 32, (3, 3), 2, 1, 1),
    "no padding": ((1, 3, 39, 39), 32, (3, 3), 2, 0, 1),
    "grey": ((1, 1, 30, 41), 32, (5, 5), 1, 2, 1),
    "four channels": ((2, 4, 40, 36), 32, (6, 6), 2, 2, 1),
    "patches": ((1, 3, 64, 80), 48, (4, 4), 4, 0, 1),
    "pointwise": ((1, 3, 20, 21), 32, (1, 1), 1, 0, 1),
    "dilated": ((1, 3, 24, 25), 32, (3, 3), 1, 2, 2),
    "mostly border": ((1, 3, 3, 2), 32, (5, 5), 1, 2, 1),
    "clip": ((1, 3, 4, 28, 30), 64, (3, 7, 7), 2, 1, 1),
}


def stem(path, shape, kernels, taps, stride, pad, dilation):
    weights = np.random.default_rng(1).normal(0, 0.2, (kernels, shape[1], *taps)).astype("f4")
    window = {"strides": [stride], "pads": [pad, pad], "dilations": [dilation]}
    lists = {name: each * len(taps) for name, each in window.items()}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], **lists),
        helper.make_node("Relu", "c", "y"),
    ]
    x, y = (
        helper.make_tensor_value_info(n, 1, s)
        for n, s in (("x", shape), ("y", [None] * len(shape)))
    )
    graph = helper.make_graph(nodes, "stem", [x], [y], [numpy_helper.from_array(weights, "w")])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return irc.load(path), onnxruntime.InferenceSession(path)


def frames(shape, seed, top=256):
    return np.random.default_rng(seed).integers(0, top, (shape[0], *shape[2:], shape[1]), np.uint8)


def compared(tmp_path, name, precision, order="RGB", mean=MEAN, brightest=256):
    """Return the program and its error, on frames that the calibration has not seen."""
    graph, reference = stem(tmp_path / "stem.onnx", *STEMS[name])
    shape = STEMS[name][0]
    mean, std, pixels = mean[: shape[1]], STD[: shape[1]], frames(shape, 0)
    options = {"images": {"x": irc.ImageInput(mean, std, order=order)}, "max_error": np.inf}
    if precision == "int8":
        options["calibration"] = [{"x": frames(shape, seed, brightest)} for seed in range(1, 9)]
    given = pixels[..., ::-1] if order == "BGR" else pixels
    program, outputs = run(graph, {"x": given}, precision=precision, **options)
    (expected,) = reference.run(None, {"x": np.moveaxis((pixels - mean) / std, -1, 1)})
    return program, relative_error(outputs["y"], expected)


@pytest.mark.parametrize("precision", ["int8", "float16"])
@pytest.mark.parametrize(
    ("name", "order"),
    [(name, "RGB") for name in STEMS] + [(name, "BGR") for name in ("detector", "clip", "patches")],
)
def test_a_stem_reads_frames_in_one_pack(name, order, precision, tmp_path):
    program, error = compared(tmp_path, name, precision, order)
    assert error < (0.03 if precision == "int8" else 0.001)
    pack = program.steps[0]
    assert isinstance(pack, Pack) and pack.value == "x"
    if name in ("detector", "residual network", "clip"):
        assert isinstance(Transfer(pack)._route, Boxes)
    if pack.layout.dtype is irc.tensor.DType.INT8:  # The layer reads the frame's own bytes.
        assert converter(pack.copy) == Shift(128)


def test_the_border_is_the_mean_colour(tmp_path):
    program, _ = compared(tmp_path, "residual network", "int8", "BGR")
    assert program.steps[0].copy.border.value == (164 - 128, 86 - 128, 124 - 128)


def test_dark_samples_do_not_clip_a_bright_frame(tmp_path):
    program, _ = compared(tmp_path, "detector", "int8", brightest=100)
    assert converter(program.steps[0].copy) == Shift(128)


def test_a_mean_that_no_pixel_can_have_is_still_subtracted(tmp_path):
    program, error = compared(tmp_path, "detector", "int8", mean=np.float32([-40, 300, 128]))
    assert error < 0.03 and not any(isinstance(step, Compute) for step in program.steps)
