"""A model with symbolic dims, once they are bound, is as good as one exported with fixed dims."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import irc
from irc.frontend.onnx import from_model
from irc.testing import assert_matches_reference, refused
from tests.commands import command
from tests.frontend.onnx.models import (
    assert_matches_onnxruntime,
    model_of,
    node,
    onnxruntime_results,
    random,
)

X = random(1, 8, 7, 10)
SYMBOLIC = {"x": ["n", 8, "h", "w"]}
W = {"w": random(8, 8, 3, 3)}
LOWER = {"auto_pad": "SAME_LOWER", "strides": [2, 2]}


def one(op_type, constants=None, inputs=None, **attributes):
    constants = constants or {}
    only = node(op_type, inputs or ["x", *constants], ["y"], **attributes)
    return lambda dims: model_of([only], {"x": X}, constants, dims=dims)


def keeping_aspect(policy):
    sizes, inputs = {"sizes": np.int64([21, 20])}, ["x", "", "", "sizes"]
    return one("Resize", sizes, inputs, axes=[2, 3], keep_aspect_ratio_policy=policy)


SIZED = {
    "conv": one("Conv", W, **LOWER),
    "conv with gaps": one("Conv", {"w": random(8, 8, 1, 1)}, auto_pad="SAME_UPPER", strides=[5, 5]),
    "transposed": one("ConvTranspose", W, strides=[2, 2], output_shape=[14, 22]),
    "max": one("MaxPool", kernel_shape=[3, 3], **LOWER),
    "average": one("AveragePool", kernel_shape=[3, 3], **LOWER),
    "short average": one("AveragePool", kernel_shape=[8, 2], strides=[2, 2], count_include_pad=1),
    "short max": one("MaxPool", kernel_shape=[8, 2], strides=[2, 2]),
    "not larger": keeping_aspect("not_larger"),
    "not smaller": keeping_aspect("not_smaller"),
}


@pytest.mark.parametrize("model", SIZED.values(), ids=SIZED)
def test_what_follows_from_a_size_waits_for_it(model):
    graph = assert_matches_onnxruntime(model(SYMBOLIC), {"x": X})
    assert irc.parse(str(graph)) == graph
    assert graph.outputs["y"].shape[1] == 8
    assert_matches_reference(graph, {"x": X}, shapes={"x": X.shape})
    late = irc.compile(graph, shapes={"x": X.shape}).summary()
    early = irc.compile(from_model(model(None))).summary()
    assert (late["tasks"], late["host_ops"]) == (early["tasks"], [])


BOUNDS = st.sampled_from([*range(-7, 8), 2**31 - 1, 2**63 - 1, -(2**63)])


@given(BOUNDS, BOUNDS, st.sampled_from([-2, -1, 1, 2]), st.booleans(), st.booleans())
def test_slices_clamp_as_in_onnxruntime(start, end, step, symbolic, computed):
    x = random(1, 5)
    listed = {"start": [start], "end": [end], "axis": [1], "step": [step], "first": [0]}
    constants = {name: np.int64(entries) for name, entries in listed.items()}
    nodes = [
        node("Shape", ["x"], ["dims"]),
        node("Gather", ["dims", "first"], ["batch"]),
        node("Mul", ["start", "batch"], ["from"]),
        node("Mul", ["end", "batch"], ["to"]),
        node(
            "Slice",
            ["x", *(["from", "to"] if computed else ["start", "end"]), "axis", "step"],
            ["y"],
        ),
    ]
    model = model_of(nodes, {"x": x}, constants, dims={"x": ["n", "w"]} if symbolic else None)
    assert_matches_onnxruntime(model, {"x": x})


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("width", [4, 9])
def test_a_computed_pad_may_turn_out_negative(mode, width):
    model = onnx.parser.parse_model(f"""
    <ir_version: 10, opset_import: ["": 18]>
    fit (float[2, W] x) => (float[2, 7] y) <int64[1] one = {{1}}, int64[1] six = {{6}}> {{
        width = Shape<start = 1>(x)
        after = Sub(six, width)
        pads = Concat<axis = 0>(one, after)
        y = Pad<mode = "{mode}">(x, pads, , one)
    }}""")
    assert_matches_onnxruntime(model, {"x": random(2, width)})


def test_an_old_resize_by_computed_scales_rounds_up_where_it_shrinks():
    model = onnx.parser.parse_model("""
    <ir_version: 7, opset_import: ["": 10]>
    fit (float[N, C, H, W] x) => (float[N, C, A, B] y) <float[4] wanted = {1, 1, 3, 12}> {
        dims = Shape(x)
        sizes = Cast<to = 1>(dims)
        scales = Div(wanted, sizes)
        y = Resize(x, scales)
    }""")
    assert_matches_onnxruntime(model, {"x": random(1, 1, 8, 8)})


SQUEEZE_IF_SINGLE = """
<ir_version: 10, opset_import: ["": 17]>
squeeze (float[N, 3] x) => (float[] y) <int64[1] zero = {0}, int64[1] one = {1}> {
    dims = Shape(x)
    batch = Gather(dims, zero)
    single = Equal(batch, one)
    y = If <
        then_branch = t () => (float[] a) { a = Squeeze(x, zero) },
        else_branch = e () => (float[] b) { b = Relu(x) }
    > (single)
}"""
SQUEEZE_ALL = """
<ir_version: 10, opset_import: ["": 17]>
squeeze (float[N, 3] x) => (float[] y) { squeezed = Squeeze(x) y = Transpose(squeezed) }"""


@pytest.mark.parametrize("text", [SQUEEZE_IF_SINGLE, SQUEEZE_ALL], ids=["branch", "rank"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_graph_whose_form_depends_on_a_dim_takes_it_when_read(tmp_path, text, batch):
    model, x = onnx.parser.parse_model(text), random(batch, 3)
    onnx.save(model, path := tmp_path / "model.onnx")
    with refused("unbound-shape"):
        irc.load(path)
    got = irc.evaluate(irc.load(path, shapes={"x": x.shape}), {"x": x})["y"]
    np.testing.assert_array_equal(got, onnxruntime_results(model, {"x": x})["y"], strict=True)


@pytest.mark.parametrize("name", ["check", "opt", "run"])
def test_the_commands_bind_shapes_as_they_read(tmp_path, name):
    onnx.save(onnx.parser.parse_model(SQUEEZE_IF_SINGLE), path := tmp_path / "model.onnx")
    assert "pass --shape x=N,3" in command(name, path, status=1).err
    command(name, path, "--shape", "x=1,3")


def test_a_rule_that_bound_shapes_break_names_its_node():
    graph = from_model(one("Conv", W, name="stem")(SYMBOLIC))
    with pytest.raises(irc.IrcError, match=r"input-covers-kernel.*node 'stem'"):
        irc.compile(graph, shapes={"x": (1, 8, 2, 2)})
