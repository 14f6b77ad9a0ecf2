"""Recurrent layers, compiled for the NPU or for the host's kernel, against onnxruntime."""

import numpy as np
import pytest

import irc
from irc.frontend.onnx import from_model
from irc.passes.lower import lower_recurrent
from tests.compiling import relative_error, run
from tests.frontend.onnx.models import computed, model_of, node, onnxruntime_results, random
from tests.refusals import rules

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, steps=4, batch=2, size=16, lengths=None, dims=None, **attributes):
    """A model with every operand and every output of its kind, and its inputs."""
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * size
    inputs = {"x": random(steps, batch, 8), "h": random(count, batch, size) / 2}
    constants = {
        "w": random(count, rows, 8) / 3,
        "r": random(count, rows, size) / np.float32(size**0.5),
        "b": random(count, 2 * rows) / 2,
    }
    names, outputs = ["x", "w", "r", "b", "" if lengths is None else "lengths", "h"], ["y", "y_h"]
    constants |= {} if lengths is None else {"lengths": np.int32(lengths)}
    if kind == "LSTM":
        constants |= {"c": random(count, batch, size) + 1, "p": random(count, 3 * size) / 2}
        names, outputs = [*names, "c", "p"], [*outputs, "y_c"]
    nodes = [node(kind, names, outputs, hidden_size=size, **attributes)]
    return model_of(nodes, inputs, constants, outputs, dims=dims), inputs


def matching(model, inputs, **options):
    program, outputs = run(from_model(model), inputs, **options)
    for name, expected in onnxruntime_results(model, inputs).items():
        assert outputs[name].shape == expected.shape
        assert relative_error(outputs[name], expected) < 2e-3
    return program


@pytest.mark.parametrize("on_npu", [True, False])
@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"direction": "reverse", "activations": ["Relu"]}),
        ("GRU", {"size": 5, "clip": 0.5}),
        ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
        ("LSTM", {"direction": "bidirectional", "steps": 2, "clip": 0.5}),
        ("LSTM", {"steps": 1, "input_forget": 1}),
    ],
    ids=str,
)
def test_either_side_gives_the_layer_s_results(kind, attributes, on_npu, monkeypatch):
    monkeypatch.setattr(lower_recurrent, "_npu_is_faster", lambda rw, layer: on_npu)
    program = matching(*layer(kind, **attributes))
    assert (kind in program.summary()["host_ops"]) is not on_npu


def test_each_driver_takes_the_side_that_is_faster_for_it():
    model, inputs = layer("GRU", batch=64, size=64, linear_before_reset=1)
    assert "GRU" not in matching(model, inputs).summary()["host_ops"]
    on_host = matching(*layer("GRU", size=4), target="rocket").summary()["host_ops"]
    assert "GRU" in on_host and "MatMul" not in on_host


def test_the_host_s_program_does_not_grow_with_the_sequence():
    model, inputs = layer("LSTM", steps=300, batch=1, dims={"x": ["T", 1, 8]})
    short = matching(model, inputs, shapes={"x": [300, 1, 8]})
    long = irc.compile(from_model(model), shapes={"x": [300_000, 1, 8]})
    assert 0 < long.summary()["measured_error"]["y"] < 2e-3  # on a probe that is cut short
    assert len(long.layers) <= len(short.layers) + 2 < 30
    assert [layer.operator for layer in short.layers if layer.place == "npu"] == ["npu.Conv2D"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"lengths": [4, 2], "direction": "bidirectional"},
        {
            "activations": ["Affine", "ScaledTanh"],
            "activation_alpha": [0.1, 0.5],
            "activation_beta": [0.5, 2.0],
        },
    ],
    ids=["lengths", "activations"],
)
def test_what_the_npu_has_no_operators_for_runs_on_the_host(attributes):
    assert "GRU" in matching(*layer("GRU", **attributes)).summary()["host_ops"]


def test_lengths_that_are_all_full_are_dropped():
    model, inputs = layer("GRU", batch=64, size=64, lengths=[4] * 64)
    assert "GRU" not in matching(model, inputs).summary()["host_ops"]


def test_a_layer_is_one_operator_in_the_language():
    graph = from_model(layer("LSTM", steps=50)[0])
    assert computed(graph).count("LSTM") == 1 and len(computed(graph)) < 12
    assert "LSTM(x, w, r, " in str(graph)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        ("GRU(x, w)", "recurrent-weights"),
        ("LSTM(x, w, r)", "recurrent-weights"),
        ("GRU(x, r, r)", "recurrent-weights"),
        ("GRU(x, w, r, h=x)", "recurrent-operands"),
        ("GRU(x, w, r, lengths=x)", "recurrent-operands"),
        ('GRU(x, w, r, direction="both")', "recurrent-direction"),
        ('GRU(x, w, r, activations=["Tanh"])', "recurrent-activations"),
        ("GRU(x, w, r, clip=0)", "recurrent-clip"),
    ],
)
def test_a_wrong_layer_is_refused_by_its_rule(call, rule):
    inputs = "x: float32[5, 2, 3], w: float32[1, 12, 3], r: float32[1, 12, 4]"
    assert rules(irc.parse, f"graph g({inputs}) {{ y = {call} return y }}") == [rule]
