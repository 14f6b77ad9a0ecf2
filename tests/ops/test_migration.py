"""Operators as the files of earlier releases hold them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import irc
from irc.ops import npu
from irc.ops.registry import decode_op
from tests.program.files import opened, rewrite


@pytest.mark.parametrize(
    ("old", "then"),
    [
        ({}, ""),
        ({"activation": "Relu"}, "Relu(y)"),
        ({"activation": "Relu", "residual_first": True}, "Add(y, x1); Relu(y)"),
        ({"activation": "Clip", "activation_args": [0, 6]}, "Clip(y, min=0.0, max=6.0)"),
        ({"activation": "Elu", "activation_args": 0.5}, "Elu(y, alpha=0.5)"),
        ({"activation": "Relu", "residual_operation": "Mul"}, "Relu(y); Mul(y, x1)"),
    ],
)
def test_an_epilogue_in_several_attributes_becomes_one_chain(old, then):
    assert decode_op("npu.Requantize", old) == npu.Requantize(then=then)
    written = "".join(f", {key}={value}".replace("True", "true") for key, value in old.items())
    residual = ", x" if "x1" in then else ""
    graph = irc.parse(
        f"graph g(x: int8[1, 4]) {{ y = npu.Requantize(x{residual}{written}) return y }}"
    )
    assert graph["y"].op == npu.Requantize(then=then)


@pytest.mark.parametrize("shapes", [("2, 3", "2, 3"), ("3", "2, 3")])
def test_a_stored_program_that_rectifies_on_the_host(shapes, tmp_path):
    text = "graph g(a: float64[{}], b: float64[{}]) {{ y = Sub(a, b) return y }}".format(*shapes)
    irc.compile(graph := irc.parse(text)).save(tmp_path / "new.npu")
    manifest, arrays = opened(tmp_path / "new.npu")
    [step] = manifest["steps"]
    step |= {"operator": "npu.Rectified", "attributes": {"operation": "Sub"}}
    rewrite(tmp_path / "old.npu", manifest, arrays, version="2")
    rng = np.random.default_rng(0)
    inputs = {name: rng.normal(size=type.shape) for name, type in graph.inputs.items()}
    with irc.Session(irc.Program.load(tmp_path / "old.npu")) as session:
        assert_array_equal(session.run(inputs)["y"], np.maximum(inputs["a"] - inputs["b"], 0))
