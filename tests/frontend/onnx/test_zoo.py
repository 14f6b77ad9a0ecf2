import runpy

import numpy as np
import pytest

import irc
from irc.frontend.onnx import from_model
from tests.frontend.onnx.models import onnxruntime_results, random
from tests.reference_data import SHARED, needs_shared

QUICK = ("matmul_512", "mobilenet_v2", "mtcnn_onet", "unet3d_in", "yolox_csp")
NAMES = sorted(path.name.split(".")[0] for path in SHARED.glob("zoo/*.skeleton.onnx"))


@needs_shared
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
def test_evaluates_as_onnxruntime_does(name):
    fill = runpy.run_path(str(SHARED / "zoo/fill.py"))["fill"]
    model = fill(SHARED / f"zoo/{name}.skeleton.onnx")
    graph = from_model(model)
    retags = [
        n for n in graph if n.op.name == "Reshape" and n.op.shape == graph[n.inputs[0]].type.shape
    ]
    assert not retags
    inputs = {name: random(*type.shape) for name, type in graph.inputs.items()}
    got = irc.evaluate(graph, inputs)
    for output, expected in onnxruntime_results(model, inputs).items():
        assert np.linalg.norm(got[output] - expected) < 1e-4 * np.linalg.norm(expected)
