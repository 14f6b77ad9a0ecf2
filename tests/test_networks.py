"""Whole networks, compiled unedited, run on the strict simulator and compared with onnxruntime."""

import functools
import itertools
import math
import runpy

import numpy as np
import pytest

import irc
from benchmarks.reference_model import modelled_us
from irc.frontend.onnx import from_model
from tests.compiling import (
    assert_within_board_limits,
    compiled_in,
    matching_program,
    relative_error,
    run,
    uses_ppu,
)
from tests.frontend.onnx.models import onnxruntime_results, random
from tests.reference_data import ROOT, SHARED, needs_shared

NAMES = sorted(path.name.split(".")[0] for path in SHARED.glob("zoo/*.skeleton.onnx"))
RECENT = sorted(path.name.split(".")[0] for path in SHARED.glob("zoo/recent/*.skeleton.onnx"))
QUICK = ("matmul_512", "mobilenet_v2", "mtcnn_onet")
# The only operators that may run on the host under rknpu. movinet's are its counts of frames.
HOST_OPS = {"x3d_s": {"Softmax"}, "mtcnn_onet": {"Softmax"}, "movinet": {"Add", "Div"}}
# Milliseconds in float16 on one core, by the yardstick. No change may add more than 2%.
MODELLED_MS = {
    "cnn_gru": 1.416,
    "convnext": 11.639,
    "dinov2_s": 35.056,
    "dynunet": 194.671,
    "layer_1x3x3": 4.216,
    "layer_3x1x1": 2.766,
    "layer_3x3x3": 12.242,
    "layer_512ch": 1.230,
    "layer_depthwise": 2.969,
    "layer_dilation2": 11.632,
    "layer_groups4": 6.861,
    "layer_stem": 5.683,
    "layer_stride2": 3.447,
    "layer_volume": 18.633,
    "matmul_512": 0.315,
    "mobilenet_v2": 3.080,
    "movinet": 2.305,
    "mtcnn_onet": 0.176,
    "mvit": 27.295,
    "r2plus1d_18": 98.355,
    "r3d_18": 87.711,
    "resnet18": 4.656,
    "swin3d": 70.114,
    "tsm": 12.669,
    "unet3d_bn": 8.838,
    "unet3d_in": 14.530,
    "unetr": 101.825,
    "vae_rms": 59.880,
    "videomae": 66.612,
    "x3d_s": 36.263,
    "yolov8n": 27.415,
    "yolox_csp": 7.485,
}
# The yardstick says nothing of rocket, so that is held to its cycles by the vendor's formula.
ROCKET_CYCLES = {
    "layer_1x3x3": 3_612_672,
    "layer_3x1x1": 1_154_048,
    "layer_3x3x3": 10_651_392,
    "layer_512ch": 1_179_648,
    "layer_depthwise": 1_806_336,
    "layer_dilation2": 9_934_848,
    "layer_groups4": 5_193_216,
    "layer_stem": 4_039_168,
    "layer_stride2": 2_649_600,
    "layer_volume": 14_008_320,
    "matmul_512": 262_144,
    "mobilenet_v2": 1_432_000,
    "mtcnn_onet": 50_000,
    "r2plus1d_18": 83_740_544,
    "r3d_18": 76_550_912,
    "resnet18": 4_010_928,
    "unet3d_bn": 5_147_136,
    "unet3d_in": 5_148_160,
    "x3d_s": 11_653_712,
    "yolox_csp": 3_806_272,
}


@functools.cache
def yardstick():
    return runpy.run_path(str(SHARED / "rk3588/yardstick.py"))["cost"]


def assert_keeps_its_speed(name, program):
    summary, microseconds = program.summary(), 1000 * yardstick()(program)["ms"]
    assert set(summary["host_ops"]) <= HOST_OPS.get(name, set())
    assert microseconds <= 1020 * MODELLED_MS[name]
    assert 0.9 <= (summary["estimated_us"] - summary["estimated_host_us"]) / microseconds <= 1.3
    assert modelled_us(program) == pytest.approx(microseconds, rel=0.03)


def zoo_model(name):
    fill = runpy.run_path(str(SHARED / "zoo/fill.py"))["fill"]
    return fill(SHARED / f"zoo/{name}.skeleton.onnx")


@functools.lru_cache(maxsize=1)
def zoo_case(name):
    model = zoo_model(name)
    graph = from_model(model)
    inputs = {name: random(*type.shape) for name, type in graph.inputs.items()}
    return graph, inputs, onnxruntime_results(model, inputs)


@needs_shared
@pytest.mark.parametrize("target", ["rknpu", "rocket"])
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
def test_the_zoo(name, target):
    graph, inputs, expected = zoo_case(name)
    program, outputs = run(graph, inputs, target=target)
    for output, values in expected.items():
        assert relative_error(outputs[output], values) < (0.01 if name == "yolox_csp" else 0.005)
    host_ops = set(program.summary()["host_ops"])
    if (name, target) == ("unet3d_in", "rocket"):  # at its clock, the host's statistics are faster
        assert {"npu.NormMean", "npu.NormScale"} <= host_ops
    else:
        assert host_ops == HOST_OPS.get(name, set())
    assert not (target == "rocket" and uses_ppu(program))
    assert_within_board_limits(program)
    if target == "rknpu":
        assert_keeps_its_speed(name, program)
    else:
        assert program.summary()["vendor_formula_cycles"] <= 1.01 * ROCKET_CYCLES[name]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("target", ["rknpu", "rocket"])
@pytest.mark.parametrize("name", RECENT)
def test_recent_models_as_they_were_exported(name, target):
    graph, inputs, expected = zoo_case(f"recent/{name}")
    program, outputs = run(graph, inputs, target=target)
    # A detector's boxes would hide an error in its scores, which are far smaller.
    parts = [np.s_[:, :4], np.s_[:, 4:]] if name == "yolov8n" else [...]
    for (output, values), part in itertools.product(expected.items(), parts):
        assert relative_error(outputs[output][part], values[part]) < 0.01
    if target == "rknpu":
        assert_keeps_its_speed(name, program)
    assert_within_board_limits(program)


@needs_shared
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
@pytest.mark.parametrize("name", NAMES)
def test_the_zoo_stays_within_a_board_s_limits_in_the_other_precisions(name):
    graph = from_model(zoo_model(name))
    precisions = ["bfloat16", "tf32", *(() if name in INT8_ERRORS else ["int8"])]
    for precision, target in itertools.product(precisions, ["rknpu", "rocket"]):
        assert_within_board_limits(compiled_in(precision, graph, target))


@pytest.mark.slow
def test_the_trunk_of_r3d_18_at_full_size():
    program = matching_program(irc.load(ROOT / "examples" / "r3d_18_trunk.ir"))
    assert str(program.outputs["features"]) == "float16[1, 512, 2, 7, 7] NCDHW"
    assert program.summary()["host_ops"] == []


# Random weights pass rounding on more than trained ones do; only r3d_18's bound is a requirement.
INT8_ERRORS = {
    "r3d_18": 0.03,
    "resnet18": 0.03,
    "x3d_s": 0.03,
    "mobilenet_v2": 0.05,
    "unet3d_bn": 0.1,
}


@needs_shared
@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
@pytest.mark.parametrize("target", ["rknpu", "rocket"])
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in INT8_ERRORS]
)
def test_the_zoo_in_int8(name, target):
    graph, inputs, expected = zoo_case(name)
    rng = np.random.default_rng(1)
    others = ({name: rng.normal(size=x.shape) for name, x in inputs.items()} for _ in range(3))
    options = {"precision": "int8", "calibration": others, "max_error": np.inf}  # random weights
    program, outputs = run(graph, inputs, target=target, **options)
    for output, values in expected.items():
        assert relative_error(outputs[output], values) < INT8_ERRORS[name]
    assert_within_board_limits(program)
    summary = program.summary()
    assert name == "x3d_s" or summary["host_ops"] == []
    assert name != "r3d_18" or summary["vendor_formula_cycles"] <= 46e6


# Milliseconds in int8 by the yardstick, on one core and on three. No change may add more than 2%.
INT8_MS = {
    "mobilenet_v2": (1.967, 1.343),
    "int8/resnet50_v2": (6.998, 4.221),
    "int8/yolov8n_headless": (11.34, 5.151),
    "recent/yolov8n": (14.94, 7.232),
    "unet3d_bn": (6.968, 3.375),
}


@needs_shared
@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in INT8_MS]
)
def test_int8_keeps_its_speed_and_its_bits_on_one_core_and_on_three(name):
    graph, inputs, expected = zoo_case(name)
    options = {"precision": "int8", "calibration": [inputs], "max_error": math.inf}
    (one, outputs), (three, again) = (run(graph, inputs, cores=n, **options) for n in (1, 3))
    for program, held in zip((one, three), INT8_MS[name], strict=True):
        assert yardstick()(program)["ms"] <= 1.02 * held
        assert program.summary()["host_ops"] == []
        assert_within_board_limits(program)
    for output, values in expected.items():
        assert relative_error(outputs[output], values) < 0.12  # The weights are random.
        np.testing.assert_array_equal(again[output], outputs[output])


@needs_shared
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
def test_an_int8_network_with_norms_keeps_its_speed():
    graph, inputs, expected = zoo_case("recent/dynunet")
    program, outputs = run(
        graph, inputs, precision="int8", calibration=[inputs], max_error=math.inf
    )
    assert yardstick()(program)["ms"] <= 1.02 * 144.26
    assert_within_board_limits(program)
    for output, values in expected.items():
        # Rounding to int8 alone costs these random weights 17%, and the chip must add nothing.
        error = relative_error(outputs[output], values)
        assert error < 0.2
        assert error == pytest.approx(program.summary()["measured_error"][output], rel=0.05)
