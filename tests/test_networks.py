"""Whole networks, compiled unedited, run on the strict simulator and compared with onnxruntime."""

import functools
import itertools
import runpy

import numpy as np
import pytest

import irc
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
HOST_OPS = {
    "x3d_s": {"Softmax"},
    "mtcnn_onet": {"Softmax"},
}
# In float16 by the vendor's formula, for rknpu and for rocket. No change may add more than 1%.
CYCLES = {
    "layer_1x3x3": (3_612_672, 3_612_672),
    "layer_3x1x1": (1_154_048, 1_154_048),
    "layer_3x3x3": (10_492_416, 10_492_416),
    "layer_512ch": (1_179_648, 1_179_648),
    "layer_depthwise": (1_806_336, 1_806_336),
    "layer_dilation2": (9_934_848, 9_934_848),
    "layer_groups4": (5_193_216, 5_193_216),
    "layer_stem": (4_039_168, 4_039_168),
    "layer_stride2": (2_649_600, 2_649_600),
    "layer_volume": (14_008_320, 14_008_320),
    "matmul_512": (262_144, 262_144),
    "mobilenet_v2": (1_441_408, 1_432_000),
    "mtcnn_onet": (44_128, 50_000),
    "r2plus1d_18": (83_917_440, 83_740_544),
    "r3d_18": (76_538_368, 76_550_912),
    "resnet18": (3_976_448, 4_010_928),
    "unet3d_bn": (5_627_392, 5_147_136),
    "unet3d_in": (5_828_864, 5_148_160),
    "x3d_s": (11_945_472, 11_653_712),
    "yolox_csp": (3_872_704, 3_806_272),  # many convolutions run twice, to save SiLU a sweep
}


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
    assert program.summary()["vendor_formula_cycles"] <= 1.01 * CYCLES[name][target == "rocket"]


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
    program, outputs = run(graph, inputs, target=target, precision="int8", calibration=others)
    for output, values in expected.items():
        assert relative_error(outputs[output], values) < INT8_ERRORS[name]
    assert_within_board_limits(program)
    summary = program.summary()
    assert name == "x3d_s" or summary["host_ops"] == []
    assert name != "r3d_18" or summary["vendor_formula_cycles"] <= 46e6
