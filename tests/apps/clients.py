"""Small models for `irc.InferenceSession`, and onnxruntime's own session as the judge."""

import numpy as np
import onnx
import onnxruntime

import irc
from tests.compiling import relative_error
from tests.frontend.onnx.models import random

HEADER = '<ir_version: 10, opset_import: ["": 19, "ai.onnx.ml": 1, "com.microsoft": 1]>'
LAYER = "g (float[batch, 8] x) => (float[batch, 8] y) { p = MatMul(x, w) y = Relu(p) }"


def model_from(text, **weights):
    """The weights `w` and `v` are 8 by 8, unless they are given."""
    model = onnx.parser.parse_model(HEADER + text)
    read = {name for node in model.graph.node for name in node.input}
    for name, array in ({"w": random(8, 8), "v": random(8, 8).T / 2} | weights).items():
        if name in read:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def session_of(model, **keywords):
    model = model_from(model) if isinstance(model, str) else model
    return irc.InferenceSession(model.SerializeToString(), **{"device": "simulator"} | keywords)


def assert_runs_as_onnxruntime(model, *feeds, tolerance=5e-3, **keywords):
    """Returns where each part ran."""
    model = model_from(model) if isinstance(model, str) else model
    session = session_of(model, **keywords)
    judge = onnxruntime.InferenceSession(model.SerializeToString())
    for feed in feeds:
        for got, expected in zip(session.run(None, feed), judge.run(None, feed), strict=True):
            assert type(got) is type(expected)
            got, expected = np.asarray(got), np.asarray(expected)
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            if got.dtype.kind == "f":
                assert relative_error(got, expected) <= tolerance
            else:
                np.testing.assert_array_equal(got, expected)
    return [part["runs_on"] for part in session.summary()]
