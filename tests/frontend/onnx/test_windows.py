"""Every attribute of the convolutions, pools and Resize, swept against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, example, given, reject, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import irc
from irc.frontend.onnx import from_model
from irc.testing import refused
from tests.frontend.onnx.models import (
    assert_matches_onnxruntime,
    model_of,
    node,
    onnxruntime_results,
    operators,
    random,
)

ONNXRUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2]))


@st.composite
def geometries(draw, dilated_same=False, shortest=5):
    """An input's spatial dims, and window attributes that fit them."""
    axes = draw(st.integers(1, 3))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(axes)]

    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    taps = each(1, 3)
    dilations = each(1, 2 if dilated_same or "SAME" not in auto_pad else 1)
    attributes = {"kernel_shape": taps, "strides": each(1, 4), "dilations": dilations}
    if auto_pad == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, count - 1)) for count in taps * 2]
    return each(shortest, 8), attributes | {"auto_pad": auto_pad}


def declared(symbolic, x):
    return {"x": [f"d{axis}" for axis in range(x.ndim)]} if symbolic else None


@given(geometries(), st.integers(1, 2), st.booleans())
@example(([8], {"kernel_shape": [1], "strides": [4], "auto_pad": "SAME_UPPER"}), 1, False)
def test_conv(geometry, groups, symbolic):
    sizes, attributes = geometry
    x = random(2, 4, *sizes)
    constants = {"w": random(6, 4 // groups, *attributes["kernel_shape"]), "b": random(6)}
    conv = node("Conv", ["x", "w", "b"], ["y"], group=groups, **attributes)
    model = model_of([conv], {"x": x}, constants, dims=declared(symbolic, x))
    assert_matches_onnxruntime(model, {"x": x})


@settings(max_examples=200)
@given(geometries(dilated_same=True), st.integers(1, 2), st.booleans(), st.data())
def test_conv_transpose(geometry, groups, symbolic, data):
    sizes, attributes = geometry
    strides = attributes["strides"]
    attributes["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in strides]
    if data.draw(st.booleans()):
        spans = np.multiply(attributes["dilations"], np.subtract(attributes["kernel_shape"], 1)) + 1
        longest = np.multiply(sizes, strides) + spans - 1
        attributes["output_shape"] = [data.draw(st.integers(n - 4, n)) for n in longest.tolist()]
    x = random(2, 4, *sizes)
    constants = {"w": random(4, 3, *attributes["kernel_shape"]), "b": random(3 * groups)}
    conv = node("ConvTranspose", ["x", "w", "b"], ["y"], group=groups, **attributes)
    model = model_of([conv], {"x": x}, constants, dims=declared(symbolic, x))
    assert_matches_onnxruntime(model, {"x": x})


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("MaxPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
@settings(max_examples=150)
@given(data=st.data(), ceil_mode=st.booleans(), symbolic=st.booleans())
@pytest.mark.slow
def test_pools(kind, more, data, ceil_mode, symbolic):
    # ONNX's node cases hold a dilated SAME average to the text, which onnxruntime departs from.
    sizes, attributes = data.draw(geometries(dilated_same=kind != "AveragePool", shortest=1))
    if kind != "MaxPool" and ONNXRUNTIME < (1, 24):
        pytest.skip("this onnxruntime, the last for Python 3.10, has faults in its averages")
    # In float32, onnxruntime refuses a SAME maximum with gaps between its windows.
    dtypes = ["float32", "float64"] if kind == "MaxPool" else ["float32"]
    x = random(1, 2, *sizes, dtype=data.draw(st.sampled_from(dtypes)))
    pool = node(kind, ["x"], ["y"], ceil_mode=ceil_mode, **attributes, **more)
    model = model_of([pool], {"x": x}, dims=declared(symbolic, x))
    try:
        expected = onnxruntime_results(model, {"x": x})["y"]
    except (Fail, RuntimeException):
        reject()
    if expected.size:
        assume(expected.min() > -1e30)  # a window of nothing but padding, which irc makes -inf
        assert_matches_onnxruntime(model, {"x": x})
    else:
        with refused("input-covers-kernel"):
            irc.evaluate(from_model(model), {"x": x})


@settings(max_examples=300)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 15)), min_size=1, max_size=3),
    mode=st.sampled_from(["nearest", "nearest", "linear", "cubic"]),
    coordinates=st.sampled_from(
        ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    ),
    rounding=st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    stretch=st.sampled_from([None, 1, 1.1]),
    exclude_outside=st.booleans(),
)
def test_resize(sizes, mode, coordinates, rounding, stretch, exclude_outside):
    assume(ONNXRUNTIME >= (1, 24) or mode != "nearest" or "prefer" not in rounding)  # near ties
    assume(mode != "cubic" or len(sizes) == 2)  # all that onnxruntime has
    before, after = np.array(sizes).T
    x = random(1, 2, *before)
    if stretch:
        inputs, target = ["x", "", "t"], np.float32([1, 1, *(after * stretch / before + 1e-4)])
    else:
        inputs, target = ["x", "", "", "t"], np.int64([1, 2, *after])
    modes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    modes["exclude_outside"] = exclude_outside and mode == "cubic"
    resize = node("Resize", inputs, ["y"], mode=mode, **modes)
    assert_matches_onnxruntime(model_of([resize], {"x": x}, {"t": target}), {"x": x})


def test_one_spatial_axis_becomes_two_between_reshapes():
    x = random(1, 2, 9)
    model = model_of([node("MaxPool", ["x"], ["y"], kernel_shape=[2])], {"x": x})
    assert operators(assert_matches_onnxruntime(model, {"x": x})) == [
        "Reshape",
        "MaxPool",
        "Reshape",
    ]


def test_a_position_that_float32_leaves_just_short_of_a_half_is_a_tie():
    sampling = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    x = np.arange(7, dtype=np.float32).reshape(1, 1, 7)
    resize = node("Resize", ["x", "", "", "t"], ["y"], **sampling)
    graph = from_model(model_of([resize], {"x": x}, {"t": np.array([1, 1, 2])}))
    assert irc.evaluate(graph, {"x": x})["y"].ravel().tolist() == [0, 4]


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("sizes", [(10, 14), (7, 4)])
def test_tensorflow_s_nearest_sampling(opset, sizes):
    x, constants = random(1, 2, 5, 7), {"none": np.float32([]), "t": np.int64([1, 2, *sizes])}
    sampling = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    resize = node("Resize", ["x", "none", "none", "t"], ["y"], **sampling)
    assert_matches_onnxruntime(model_of([resize], {"x": x}, constants, opset=opset), {"x": x})
