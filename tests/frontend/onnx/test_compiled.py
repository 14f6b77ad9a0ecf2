"""Models that converters are known to get wrong or to scatter over the host, on the simulator."""

import numpy as np
import pytest

import irc
from irc.frontend.onnx import from_model
from tests.frontend.onnx.models import model_of, node, onnxruntime_results, random

TO_FIRST, TO_LAST = [0, 4, 1, 2, 3], [0, 2, 3, 4, 1]

# The input's shape, the nodes, the constants, and the result's shape.
MODELS = {
    "transposed SAME": (
        (1, 1, 5, 8, 8),
        [node("ConvTranspose", ["x", "w"], ["y"], strides=[1, 2, 2], auto_pad="SAME_UPPER")],
        {"w": random(1, 4, 1, 4, 4)},
        (1, 4, 5, 16, 16),
    ),
    "output padding": (
        (1, 3, 2, 4, 4),
        [
            node(
                "ConvTranspose",
                ["x", "w"],
                ["y"],
                strides=[2] * 3,
                pads=[1] * 6,
                output_padding=[0, 1, 1],
            )
        ],
        {"w": random(3, 6, 3, 3, 3)},
        (1, 6, 3, 8, 8),
    ),
    "moves that cancel": (
        (1, 68, 8, 8),
        [
            node("Relu", ["x"], ["r"]),
            node("Reshape", ["r", "split"], ["a"]),
            node("Transpose", ["a"], ["b"], perm=[0, 2, 3, 1]),
            node("Transpose", ["b"], ["c"], perm=[0, 3, 1, 2]),
            node("Reshape", ["c", "whole"], ["d"]),
            node("Conv", ["d", "w"], ["y"]),
        ],
        {"split": [4, 17, 8, 8], "whole": [1, 68, 8, 8], "w": random(8, 68, 1, 1)},
        (1, 8, 8, 8),
    ),
    "TensorFlow": (
        (1, 4, 6, 8, 3),
        [
            node("Pad", ["x", "pads"], ["a"]),
            node("Transpose", ["a"], ["b"], perm=TO_FIRST),
            node("Conv", ["b", "w"], ["c"]),
            node("Transpose", ["c"], ["d"], perm=TO_LAST),
            node("Mul", ["d", "k"], ["e"]),
            node("Relu", ["e"], ["f"]),
            node("Concat", ["f", "d"], ["g"], axis=4),
            node("Transpose", ["g"], ["h"], perm=TO_FIRST),
            node("MaxPool", ["h"], ["i"], kernel_shape=[2] * 3, auto_pad="SAME_UPPER"),
            node("Transpose", ["i"], ["j"], perm=TO_LAST),
            node("ReduceMean", ["j", "axes"], ["l"], keepdims=0),
            node("MatMul", ["l", "m"], ["y"]),
        ],
        {
            "pads": [0, 1, 1, 1, 0] * 2,
            "w": random(8, 3, 3, 3, 3),
            "k": random(8),
            "axes": [1, 2, 3],
            "m": random(16, 5),
        },
        (1, 5),
    ),
    "1-D": (
        (2, 8, 20),
        [
            node("Conv", ["x", "w"], ["a"], pads=[1, 1]),
            node("BatchNormalization", ["a", "k", "k", "k", "v"], ["b"]),
            node("Add", ["b", "x"], ["c"]),
            node("Relu", ["c"], ["d"]),
            node("MaxPool", ["d"], ["y"], kernel_shape=[2], strides=[2]),
        ],
        {"w": random(8, 8, 3), "k": random(8), "v": random(8) ** 2 + 1},
        (2, 8, 10),
    ),
}


@pytest.mark.parametrize("target", ["rknpu", "rocket"])
@pytest.mark.parametrize("name", MODELS)
def test_runs_on_the_npu_as_onnxruntime_does(name, target):
    shape, nodes, constants, result_shape = MODELS[name]
    inputs = {"x": random(*shape)}
    model = model_of(nodes, inputs, constants, dims={"x": ["N", *shape[1:]]})
    program = irc.compile(from_model(model), target=target, shapes={"x": shape})
    assert program.summary()["host_ops"] == []
    with irc.Session(program) as session:
        got, expected = session.run(inputs)["y"], onnxruntime_results(model, inputs)["y"]
    assert got.shape == result_shape
    assert np.linalg.norm(got - expected) < 2e-3 * np.linalg.norm(expected)
