"""Layers that exporters write as moves run on the NPU, and give what onnxruntime gives."""

import numpy as np
import pytest

import irc
from irc.frontend.onnx import from_model
from tests.frontend.onnx.models import model_of, node, onnxruntime_results, random

# Each takes "a", of [N, 4, 6, 16] with its channels last, to "b".
LAYERS = {
    "split and concat": (
        [
            node("Split", ["a"], list("pqrs"), axis=1, num_outputs=4),
            node("Concat", list("ppqqrrss"), ["b"], axis=1),
        ],
        {},
    ),
    "tile": (
        [
            node("Unsqueeze", ["a", "axis"], ["p"]),
            node("Tile", ["p", "counts"], ["q"]),
            node("Reshape", ["q", "shape"], ["b"]),
        ],
        {"axis": [3], "counts": [1, 1, 1, 4, 1], "shape": [-1, 4, 24, 16]},
    ),
    "dense": (
        [
            node("Reshape", ["a", "rows"], ["p"]),
            node("MatMul", ["p", "matrix"], ["q"]),
            node("Reshape", ["q", "shape"], ["r"]),
            node("Add", ["r", "bias"], ["b"]),
        ],
        {"rows": [-1, 16], "matrix": random(16, 16), "shape": [-1, 4, 6, 16], "bias": random(16)},
    ),
    "space to batch": (
        [
            node("Transpose", ["a"], ["p"], perm=[3, 0, 1, 2]),
            node("SpaceToDepth", ["p"], ["q"], blocksize=2),
            node("Transpose", ["q"], ["r"], perm=[1, 0, 2, 3]),
            node("Conv", ["r", "filter"], ["s"]),
            node("Transpose", ["s"], ["t"], perm=[1, 0, 2, 3]),
            node("DepthToSpace", ["t"], ["u"], blocksize=2),
            node("Transpose", ["u"], ["b"], perm=[1, 2, 3, 0]),
        ],
        {"filter": random(16, 16, 2, 2)},
    ),
}


def between_convolutions(nodes, constants, x):
    nodes = [
        node("Conv", ["x", "w1"], ["first"]),
        node("Transpose", ["first"], ["a"], perm=[0, 2, 3, 1]),
        *nodes,
        node("Transpose", ["b"], ["last"], perm=[0, 3, 1, 2]),
        node("Conv", ["last", "w2"], ["y"]),
    ]
    weights = {"w1": random(16, 3, 1, 1), "w2": random(4, 16, 1, 1)}
    return model_of(nodes, {"x": x}, constants | weights, dims={"x": ("N", 3, 4, 6)})


def compiled_and_checked(model, x, tolerance):
    program = irc.compile(from_model(model), shapes={"x": x.shape})
    with irc.Session(program) as session:
        got = session.run({"x": x})["y"]
    expected = onnxruntime_results(model, {"x": x})["y"]
    assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected)
    return program


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layer", LAYERS)
def test_stays_on_the_npu(layer, batch):
    x = random(batch, 3, 4, 6)
    program = compiled_and_checked(between_convolutions(*LAYERS[layer], x), x, 2e-3)
    assert program.summary()["host_steps"] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_rounding_between_the_moves_is_kept(layer):
    (first, *rest), constants = LAYERS[layer]
    rounded = type(first)()
    rounded.CopyFrom(first)
    rounded.output[0] = "exact"
    marks = [
        node("QuantizeLinear", ["exact", "step", "zero"], ["codes"]),
        node("DequantizeLinear", ["codes", "step", "zero"], first.output[:1]),
    ]
    constants = constants | {"step": np.float32(1), "zero": np.int8(0)}
    x = random(1, 3, 4, 6)
    compiled_and_checked(between_convolutions([rounded, *marks, *rest], constants, x), x, 3e-2)


def test_a_chain_of_shape_arithmetic_is_evaluated_once(monkeypatch):
    products, reference = [], irc.ops.Mul.reference
    monkeypatch.setattr(irc.ops.Mul, "reference", lambda *a: products.append(1) or reference(*a))
    nodes = [node("Mul", [f"s{i}", "one"], [f"s{i + 1}"]) for i in range(20)]
    nodes += [node("Reshape", [f"x{i}", f"s{i + 1}"], [f"x{i + 1}"]) for i in range(20)]
    constants = {"s0": np.array([2, 2]), "one": np.array(1)}
    from_model(model_of(nodes, {"x0": random(4)}, constants, outputs=["x20"]))
    assert len(products) == 20
