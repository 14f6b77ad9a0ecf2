"""What a command must refuse, or say, rather than lose something."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from tests.commands import STEM, command, model
from tests.frontend.onnx.models import model_of, node, random


def test_an_output_never_replaces_external_weights(tmp_path):
    added = model_of([node("Add", ["x", "w"], ["y"])], {"x": random(512)}, {"w": random(512)})
    onnx.save(added, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    weights = (tmp_path / "m.data").read_bytes()
    refused = command("compile", tmp_path / "m.onnx", "-o", tmp_path / "m.data", status=2)
    assert "would destroy the input" in refused.err
    assert (tmp_path / "m.data").read_bytes() == weights


def test_weights_beside_a_linked_output_never_replace_an_input(tmp_path):
    save_file({"w": random(512)}, tmp_path / "real.weights.safetensors")
    text = """graph g(x: float32[512]) {
        w = Const(file="real.weights.safetensors") : float32[512]  y = Add(x, w)  return y }"""
    (tmp_path / "link.ir").symlink_to("real.ir")
    refused = command("opt", model(tmp_path, text), "-o", tmp_path / "link.ir", status=2)
    assert "would destroy the input" in refused.err


@pytest.mark.usefixtures("int8_at_any_speed")
def test_an_int8_model_with_nans_is_still_reported(tmp_path):
    text = """graph g(x: float32[1, 8, 4, 4] NCHW) {
        w = Const(seed=1) : float32[8, 8, 1, 1] NCHW
        c = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
        y = Log(c)  return y }"""
    np.save(tmp_path / "x.npy", random(1, 8, 4, 4))
    flags = "--precision", "int8", "--calibration", tmp_path / "x.npy", "--verify", "--json"
    found = command("run", model(tmp_path, text), *flags, "--max-error", "inf", status=None).json
    assert found["outputs"]["y"]["not_finite"]
    rows = {row["name"]: row for row in found["verification"]["accuracy"]}
    assert "y" in rows and 0 < rows["c"]["alone"] < 0.05


def test_outputs_that_an_archive_would_merge_are_refused(tmp_path):
    text = r"graph g(a: int8[1]) { `a\u{0}b` = Identity(a) return a, `a\u{0}b` }"
    assert "NUL" in command("run", model(tmp_path, text), "-o", tmp_path / "y.npz", status=2).err


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [(["compile", STEM], "--output"), (["run", STEM, "--seed", "x"], "--seed"), (["opts"], "opts")],
)
def test_bad_usage_is_json_too(arguments, culprit):
    (found,) = command(*arguments, "--json", status=2).json["errors"]
    assert found["rule"] == "usage" and culprit in found["message"]
