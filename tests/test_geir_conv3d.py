"""The Conv3D sample of the Graph Engine, in Python and as text."""

import runpy

import numpy as np
import pytest

import irc
from tests.commands import ROOT
from tests.compiling import relative_error
from tests.frontend.onnx.models import model_of, node, onnxruntime_results

EXAMPLE = ROOT / "examples" / "geir_conv3d.py"


@pytest.mark.parametrize("precision", ["float16", "tf32"])
def test_geir_conv3d(precision):
    sample = runpy.run_path(str(EXAMPLE))
    graph = sample["build"]()
    assert graph == irc.load(EXAMPLE.with_suffix(".ir"))
    x, filter = (sample["sample_data"](type.shape) for type in graph.inputs.values())
    assert ((x.ravel()[:3] + 0.5) * 32768).tolist() == [21468, 9988, 22117]

    inputs = {"placeholder0": x, "placeholder1": filter}
    y = irc.testing.assert_matches_reference(graph, inputs, precision=precision)["conv3d_1"]

    first = {"x": x.transpose(0, 4, 1, 2, 3), "w": filter.transpose(4, 3, 0, 1, 2)}
    conv = node("Conv", ["x", "w"], ["y"], strides=[2, 2, 2], pads=[1] * 6)
    expected = onnxruntime_results(model_of([conv], first), first)["y"].transpose(0, 2, 3, 4, 1)
    assert (y.shape, y.dtype) == ((1, 2, 4, 4, 32), np.float32)
    assert relative_error(y, expected) < 1e-3


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "1024 float32 elements" in capsys.readouterr().out
