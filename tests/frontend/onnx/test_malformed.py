"""Nodes and inputs that onnx's own checker does not stop."""

import numpy as np
import pytest
from onnx import helper

import irc
from irc.frontend.onnx import from_model
from tests.frontend.onnx.models import model_of, node, random
from tests.refusals import rules


def test_an_attribute_that_refers_to_no_function():
    leaky = node("LeakyRelu", ["x"], ["y"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=1)
    assert rules(from_model, model_of([leaky], {"x": random(4)})) == ["onnx-invalid"]


@pytest.mark.parametrize("attribute", [{"value_float": "abc"}, {"value_ints": ["a"]}, {"value": 1}])
def test_a_constant_of_the_wrong_type(attribute):
    nodes = [helper.make_node("Constant", [], ["c"], **attribute), node("Add", ["x", "c"], ["y"])]
    assert rules(from_model, model_of(nodes, {"x": random(4)})) == ["onnx-invalid"]


def test_an_input_of_more_dims_than_the_text_can_say():
    model = model_of([node("Relu", ["x"], ["y"])], {"x": random(*[1] * 40)})
    assert rules(from_model, model) == ["too-deep"]


@pytest.mark.parametrize("op_type", ["CumSum", "TopK", "ReduceSum", "Unsqueeze"])
@pytest.mark.parametrize("number", [0.5, float("nan"), float("inf")])
def test_an_axis_or_a_count_that_is_no_integer(op_type, number):
    outputs = ["y", "places"] if op_type == "TopK" else ["y"]
    model = model_of(
        [node(op_type, ["x", "n"], outputs)], {"x": random(4)}, {"n": np.float32([number])}
    )
    assert rules(from_model, model) == ["onnx-invalid"]


@pytest.mark.parametrize("name", [b"inner", b"Neg", b"alpha"])
def test_a_name_in_a_subgraph_that_is_not_utf_8(name, tmp_path):
    nodes = [node("Neg", ["x"], ["inner"]), helper.make_node("Elu", ["inner"], ["z"], alpha=2.0)]
    body = helper.make_graph(nodes, "b", [], [helper.make_empty_tensor_value_info("z")])
    branch = helper.make_node("If", ["c"], ["y"], then_branch=body, else_branch=body)
    data = model_of([branch], {"x": random(4)}, {"c": np.array(True)}).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data.replace(name, b"\xff" + name[1:]))
    assert rules(irc.load, tmp_path / "m.onnx") == ["onnx-file"]


@pytest.mark.parametrize(
    ("op_type", "constants", "rule"),
    [
        ("GatherElements", {"i": np.array(0)}, "onnx-invalid"),
        ("RNN", {"w": random(1, 2, 2), "r": random(1, 2, 2)}, "recurrent-weights"),
    ],
)
def test_a_scalar_where_a_tensor_belongs(op_type, constants, rule):
    x = np.float32(1) if op_type == "RNN" else random(3)
    model = model_of([node(op_type, ["x", *constants], ["y"])], {"x": x}, constants)
    assert rules(from_model, model) == [rule]


def test_a_folded_sequence_of_a_dtype_that_irc_lacks():
    nodes = [node("SequenceConstruct", ["c"], ["s"]), node("SequenceAt", ["s", "i"], ["y"])]
    constants = {"c": np.ones(2, np.uint32), "i": np.array(0)}
    assert rules(from_model, model_of(nodes, {"x": random(4)}, constants)) == ["onnx-dtype"]
