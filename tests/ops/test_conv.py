import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from irc.diagnostics import IrcError
from irc.ops import Conv2D, Conv3D
from irc.ops.window import Window, arranged
from irc.tensor import DType, Format, Tensor, TensorType
from tests.ops.conv_cases import INPUTS, each_case


def typed(shape, format="ND", dtype="float16"):
    return TensorType(DType(dtype), tuple(shape), Format(format))


X, FILTER = typed([1, 5, 6, 7, 4], "NDHWC"), typed([2, 3, 4, 4, 6], "DHWCN")
ONES = (1, 1, 1, 1, 1)


def violations(op, *types):
    with pytest.raises(IrcError) as refusal:
        op.result_type(types)
    return {d.rule: d.message for d in refusal.value.diagnostics}


@each_case
def test_specification(case):
    op = Conv3D(**case["attrs"])
    types = [typed(**case[name]) if name in case else None for name in INPUTS]
    if "error" in case:
        assert list(violations(op, *types)) == [case["error"]]
        return
    expect = case["expect"]
    assert op.result_type(types) == typed(expect["shape"], types[0].format, expect["dtype"])
    assert list(op.resolved_pads(*types[:2])) == expect["pads"]
    assert op.effective_groups(*types[:2]) == expect.get("groups", op.groups)


def test_independent_errors_come_together_and_in_order():
    op = Conv3D(strides=[1, 0, 1, 1, 1], dilations=[1, 1, 256, 1, 1], pads=[0, 0], groups=0)
    found = violations(op, typed([5, 6, 7, 4], "NDHWC"), FILTER, typed([5], dtype="int32"))
    assert list(found) == [
        *("x-rank", "bias-dtype", "bias-shape", "strides-positive"),
        *("dilations-range", "pads-length", "groups-positive"),
    ]


def test_a_refused_dim_hides_only_the_rules_that_read_it():
    op = Conv3D(strides=ONES, pads=[0])
    found = violations(op, typed([1, -3, 6, 7, 6], "NDHWC"), FILTER)
    assert list(found) == ["dim-value", "channels-divisible"]


def test_a_channel_error_does_not_hide_a_kernel_that_is_too_large():
    found = violations(Conv3D(strides=ONES, pads=[0]), typed([1, 1, 6, 7, 6], "NDHWC"), FILTER)
    assert list(found) == ["channels-divisible", "input-covers-kernel"]


def test_messages_give_the_fix():
    x, filter = typed([1, 4, 5, 6, 7], "NCDHW"), typed([6, 4, 1, 1, 1], "NCDHW")
    found = violations(Conv3D(strides=[1, 1, 1, 1, 0], pads=[0]), x, filter)
    assert list(found) == ["data-format-matches-x"]
    assert 'add data_format="NCDHW"' in found["data-format-matches-x"]
    found = violations(Conv3D(strides=[2, 3, 4], padding="same"), X, FILTER)
    assert "strides=[1, 2, 3, 4, 1]" in found["strides-length"]
    assert "did you mean SAME?" in found["padding-value"]


def test_conv2d_states_its_own_rules():
    found = violations(Conv2D(strides=[1, 1, 1, 1], pads=[0, 0, 0]), X, typed([1, 1, 4, 4], "HWCN"))
    assert "4 dims" in found["x-rank"]
    assert "NCHW or NHWC" in found["x-format"]
    assert "1, 2 or 4 entries" in found["pads-length"]


@pytest.mark.parametrize(
    ("window", "pads", "outputs"),
    [
        (Window(5, 3, dilation=2).same(), (2, 2), 5),
        (Window(7, 2, dilation=3).same(), (1, 2), 7),
        (Window(4, 3, stride=2).same(), (0, 1), 2),
        (Window(4, 3, stride=2).same(lower=True), (1, 0), 2),
        (Window(8, 1, stride=2).same(), (0, 0), 4),
        (Window(-1, 3).same(), (-1, -1), -1),
        (Window(5, 2, stride=2).rounded_up(), (0, 1), 3),
        (Window(5, 2, stride=2, before=1, after=1).rounded_up(), (1, 0), 3),
    ],
)
def test_windows(window, pads, outputs):
    assert ((window.before, window.after), window.outputs) == (pads, outputs)


def onnxruntime_conv(arrays, **attributes):
    node = helper.make_node("Conv", list(arrays), ["y"], **attributes)
    *inputs, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in [*arrays, "y"])
    graph = helper.make_graph([node], "conv", inputs, [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, arrays)[0]


@settings(max_examples=60)
@given(st.sampled_from([Conv2D, Conv3D]), st.integers(0, 2), st.booleans(), st.integers(0, 1 << 30))
def test_values_match_onnxruntime(conv, layout, integers, seed):
    rng = np.random.default_rng(seed)
    n = len(conv.axes)
    taps, strides, dilations = rng.integers(1, 4, (3, n)).tolist()
    pads = rng.integers(0, 4, 2 * n).tolist()
    batch, groups, channels, multiplier = rng.integers(1, 4, 4).tolist()
    shapes = {
        "x": (batch, groups * channels, *rng.integers(7, 11, n)),
        "w": (groups * multiplier, channels, *taps),
        "b": (groups * multiplier,),
    }
    arrays = {name: rng.integers(-128, 128, s).astype(np.float32) for name, s in shapes.items()}
    onnx_pads = pads[::2] + pads[1::2]
    expected = onnxruntime_conv(
        arrays, strides=strides, dilations=dilations, pads=onnx_pads, group=groups
    )

    def tensor(array, format, dtype):
        if format is not Format.ND:
            array = array.transpose(first.permutation_to(format))
        return Tensor(typed(array.shape, format, dtype), array.astype(dtype))

    first, last, _ = conv.formats()
    format = last if layout else first
    dtype, sum_dtype = ("int8", "int32") if integers else ("float32", "float32")
    op = conv(
        strides=arranged(format, strides),
        dilations=arranged(format, dilations),
        pads=pads,
        data_format=format,
    )
    x, w = tensor(arrays["x"], format, dtype), tensor(arrays["w"], conv.formats()[layout], dtype)
    y = op.evaluate([x, w, tensor(arrays["b"], Format.ND, sum_dtype)])
    np.testing.assert_array_equal(y.array, tensor(expected, format, sum_dtype).array, strict=True)
