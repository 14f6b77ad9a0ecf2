"""Whole networks, compiled unedited, run on the strict simulator and compared with onnxruntime."""

import functools
import runpy

import numpy as np
import pytest

import irc
from irc.frontend.onnx import from_model
from tests.compiling import matching_program, relative_error, run, uses_ppu
from tests.frontend.onnx.models import onnxruntime_results, random
from tests.reference_data import ROOT, SHARED, needs_shared

NAMES = sorted(path.name.split(".")[0] for path in SHARED.glob("zoo/*.skeleton.onnx"))
QUICK = ("matmul_512", "mobilenet_v2", "mtcnn_onet")
HOST_OPS = {
    "x3d_s": {"Softmax"},
    "mtcnn_onet": {"Softmax"},
    "unet3d_in": {"npu.NormMean", "npu.NormScale"},
}


@functools.lru_cache(maxsize=1)
def zoo_case(name):
    fill = runpy.run_path(str(SHARED / "zoo/fill.py"))["fill"]
    model = fill(SHARED / f"zoo/{name}.skeleton.onnx")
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
    assert set(program.summary()["host_ops"]) == HOST_OPS.get(name, set())
    assert not (target == "rocket" and uses_ppu(program))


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
    summary = program.summary()
    assert name == "x3d_s" or summary["host_ops"] == []
    assert name != "r3d_18" or summary["vendor_formula_cycles"] <= 46e6
