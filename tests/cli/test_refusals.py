"""What a command must refuse, or say, rather than lose something."""

import onnx
from safetensors.numpy import save_file

from tests.commands import command, model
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
