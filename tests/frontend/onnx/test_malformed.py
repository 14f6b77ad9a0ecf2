"""Nodes and inputs that onnx's own checker does not stop."""

import numpy as np
import pytest
from onnx import helper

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
