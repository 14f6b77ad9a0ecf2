"""Norms between two layers, where they must stay on the NPU, against float64 arithmetic."""

import json

import numpy as np
import pytest

import irc
from tests.compiling import assert_within_board_limits, matching_program, relative_error, run
from tests.npu.test_board_profile import PROFILE

# The call, x's shape, the axes of gamma, and the view and axes in which numpy takes the moments.
NORMS = {
    "layer": ("LayerNorm(a, g, b{})", (2, 70, 96), -1, (140, 96), (1,)),
    "rms": ("LayerNorm(a, g, b, centred=false{})", (1, 70, 50), -1, (70, 50), (1,)),
    "instance": ("InstanceNorm(a, g, b{})", (2, 32, 3, 14, 30), 1, (64, -1), (1,)),
    "instance 1-D": ("InstanceNorm(a, g, b{})", (1, 20, 6000), 1, (20, -1), (1,)),
    "group": ("GroupNorm(a, g, b, groups=4{})", (1, 40, 48, 48), 1, (4, -1), (1,)),
    "planes": ("LayerNorm(a, g, b, axis=1{})", (1, 32, 48, 48), -1, (1, -1), (1,)),
    # From this size on, the variance is a mean of products.
    "large instance": ("InstanceNorm(a, g, b{})", (2, 32, 3, 40, 48), 1, (64, -1), (1,)),
    "large group": ("GroupNorm(a, g, b, groups=4{})", (1, 32, 96, 96), 1, (4, -1), (1,)),
}


def with_outlier(x, value):
    x.flat[::997] = value
    return x


VALUES = {
    "ordinary": lambda x: x,
    "outliers": lambda x: with_outlier(x, 1200),
    "the greatest float16": lambda x: with_outlier(x, -60000),
    "loud": lambda x: x * 5000,
    "a far mean": lambda x: x + 30,
    "uneven channels": lambda x: x + 6 + 4 * np.sin(np.indices(x.shape)[1]),
    "negative": lambda x: -np.abs(x) * 300,
    "quiet": lambda x: x * 1e-3,
    "zeros": lambda x: x * 0,
}


def graph_of(kind, epsilon=1e-5):
    call, shape, axis, _, _ = NORMS[kind]
    return irc.parse(f"""graph g(x: float32{list(shape)}) {{
        g = Const(seed=1) : float32[{shape[axis]}]
        b = Const(seed=2) : float32[{shape[axis]}]
        a = Neg(x)
        n = {call.format(f", epsilon={epsilon}")}
        y = Neg(n)
        return y, g, b
    }}""")


@pytest.mark.parametrize(
    ("kind", "epsilon"), [*((kind, 1e-5) for kind in NORMS), ("rms", 1e-12), ("planes", 1e-12)]
)
def test_a_norm_holds_over_the_range_of_float16(kind, epsilon):
    _, shape, axis, view, axes = NORMS[kind]
    program = irc.compile(
        graph_of(kind, epsilon), max_error=np.inf
    )  # or an input's norm is float32
    assert program.summary()["host_ops"] == []
    assert_within_board_limits(program)
    with irc.Session(program) as session:
        for name, values in VALUES.items():
            x = values(np.random.default_rng(0).normal(size=shape)).astype(np.float16)
            y, gamma, beta = session.run({"x": x.astype(np.float32)}).values()
            c = -x.astype(np.float64).reshape(view)
            c -= 0 if kind == "rms" else c.mean(axes, keepdims=True)
            unit = (c / np.sqrt(np.square(c).mean(axes, keepdims=True) + epsilon)).reshape(shape)
            expected = np.moveaxis(np.moveaxis(unit, axis, -1) * gamma + beta, -1, axis)
            assert relative_error(-y, expected) < (6e-3 if "mean" in name else 2e-3), name


@pytest.mark.parametrize(
    ("norm", "groups", "activation", "least_gain"),
    [
        ("InstanceNorm(a, g, b)", 32, "LeakyRelu(n, negative_slope=0.1)", 0.5),
        ("GroupNorm(a, g, b, groups=4)", 4, "PRelu(n, slopes)", 0.5),
        ("InstanceNorm(a, g, b)", 32, "PRelu(n, slopes)", -0.5),
        ("InstanceNorm(a, g, b)", 32, "Relu(n)", 0.5),
    ],
)
def test_a_rectifier_after_a_norm_shares_its_sweep_if_the_gains_are_positive(
    norm, groups, activation, least_gain
):
    shape, by_channel = (2, 32, 3, 32, 40), (32, 1, 1, 1)
    gamma, beta = np.linspace(least_gain, 2, 32), np.linspace(-3, 1, 32)
    slopes = {"L": np.full(32, 0.1), "P": np.linspace(-0.2, 0.3, 32), "R": np.zeros(32)}[
        activation[0]
    ]
    program = irc.compile(
        irc.parse(f"""graph g(x: float32{list(shape)}) {{
            g = Const(value={gamma.tolist()}) : float32[32]
            b = Const(value={beta.tolist()}) : float32[32]
            slopes = Const(value={slopes.tolist()}) : float32[32]
            a = Neg(x)
            n = {norm}
            y = {activation}
            return y
        }}"""),
        max_error=np.inf,
    )
    assert_within_board_limits(program)
    sweeps = sum(each.route.count("a sweep") for each in program.layers if each.type.shape == shape)
    assert sweeps == (4 if least_gain > 0 else 5)  # Neg, the sizes, the squares, the result
    with irc.Session(program) as session:
        for name, values in (VALUES | {"constant": lambda x: x * 0 + 30}).items():
            x = values(np.random.default_rng(0).normal(size=shape)).astype(np.float16)
            c = -x.astype(np.float64).reshape(2 * groups, -1)
            c -= c.mean(1, keepdims=True)
            unit = (c / np.sqrt(np.square(c).mean(1, keepdims=True) + 1e-5)).reshape(shape)
            n = unit * gamma.reshape(by_channel) + beta.reshape(by_channel)
            expected = np.where(n < 0, n * slopes.reshape(by_channel), n)
            y = session.run({"x": x.astype(np.float32)})["y"]
            assert relative_error(y, expected) < 2e-3, name


def test_a_large_norm_stores_only_its_products_and_its_result():
    program = irc.compile(graph_of("large instance"), max_error=np.inf)
    whole = [each for each in program.layers if each.type.shape == NORMS["large instance"][1]]
    assert sum(each.route.count("a sweep") for each in whole if each.name.startswith("n")) <= 2


@pytest.mark.parametrize("kind", ["layer", "instance", "group", "large instance"])
@pytest.mark.parametrize("options", [{"proven_only": True}, {"target": "rocket"}], ids=str)
def test_a_norm_is_right_whatever_the_chip_may_do(kind, options):
    matching_program(graph_of(kind), **options)


@pytest.mark.parametrize("shape", [[1, 3, 48], [2, 80, 8], [1, 500, 96]])
@pytest.mark.parametrize("epsilon", [1e-5, 1e-13])
def test_a_ladder_whose_table_cannot_follow_its_convolution_stores_no_overflow(shape, epsilon):
    text = f"""graph g(x: float16{shape}) {{
        a = Neg(x)  n = LayerNorm(a, epsilon={epsilon}, centred=false)  y = Neg(n)  return y }}"""
    x = np.random.default_rng(0).normal(0, 100, shape)
    matching_program(text, inputs={"x": x}, proven_only=True)


def test_a_board_whose_table_failed_gets_the_statistics_from_the_host(tmp_path):
    profile = tmp_path / "profile.json"
    profile.write_text(json.dumps(PROFILE | {"modes": {"lut": False}}))
    text = """graph g(x: float16[1, 32, 14, 30] NCHW) {
      w = Const(seed=1) : float16[32, 32, 1, 1] NCHW
      n = InstanceNorm(x)
      y = Conv2D(n, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
      return y
    }"""
    program = matching_program(text, board=profile)
    assert program.summary()["host_ops"] == ["npu.NormMean", "npu.NormScale"]


def between_layers(call, bias=0):
    return irc.parse(f"""graph g(x: float32[1, 32, 40, 40] NCHW) {{
        w = Const(seed=1) : float32[32, 32, 1, 1] NCHW
        far = Const(value={bias}) : float32[32]
        g = Const(seed=2) : float32[32]
        b = Const(seed=3) : float32[32]
        a = Conv2D(x, w, far, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
        {call}
        y = Conv2D(n, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
        return y
    }}""")


ALONG_CHANNELS = """t = Transpose(a, perm=[0, 2, 3, 1]) u = LayerNorm(t, g, b)
    n = Transpose(u, perm=[0, 3, 1, 2], format=NCHW)"""
CALLS = ["n = InstanceNorm(a, g, b)", "n = GroupNorm(a, g, b, groups=8)", ALONG_CHANNELS]


@pytest.mark.parametrize("call", CALLS, ids=["instance", "group", "layer"])
def test_biases_around_a_norm_cost_neither_digits_nor_a_pass(call):
    inputs = {"x": np.random.default_rng(0).normal(size=(1, 32, 40, 40)).astype(np.float32)}
    program, outputs = run(between_layers(call, bias=1200), inputs)
    assert relative_error(outputs["y"], irc.evaluate(between_layers(call), inputs)["y"]) < 2e-3
    assert program.summary()["host_ops"] == []
    assert len(program.tasks) == len(irc.compile(between_layers(call.replace(", b", ""))).tasks)


@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
@pytest.mark.parametrize("call", CALLS, ids=["instance", "group", "layer"])
def test_a_norm_between_int8_layers_stays_in_float16(call):
    graph = between_layers(call)
    inputs = {"x": np.random.default_rng(0).normal(size=(1, 32, 40, 40)).astype(np.float32)}
    program, outputs = run(graph, inputs, precision="int8", calibration=[inputs])
    assert relative_error(outputs["y"], irc.evaluate(graph, inputs)["y"]) < 0.05
    assert program.summary()["host_ops"] == []


def quantized_block(norm, activation, shape, signs):
    """An int8 layer that copies its input, then a norm and an activation, between their marks."""
    kernels = shape[1]
    gains = np.linspace(0.5, 2, kernels) * np.resize(signs, kernels)
    identity = np.eye(kernels, dtype=int)[..., None, None].tolist()
    return irc.parse(f"""graph g(x: int8{list(shape)} NCHW) {{
        w = Const(value={identity}) : int8[{kernels}, {kernels}, 1, 1] NCHW
        g = Const(value={gains.tolist()}) : float32[{kernels}]
        b = Const(value={np.linspace(-3, 1, kernels).tolist()}) : float32[{kernels}]
        q = npu.Conv2D(x, w, multipliers=[2], zero_point=-6, dtype=int8)
        a = Dequantize(q, scale=[0.03], zero_point=[-6])
        n = {norm}
        r = {activation}
        s = Quantize(r, scale=[0.04], zero_point=[-31])
        y = npu.Conv2D(s, w, dtype=int8)
        return y
    }}""")


INTEGERS = {
    "ordinary": lambda x: 20 * x,
    "saturated": lambda x: 200 * x,
    "a far mean": lambda x: 60 + 1.5 * x,
    "nearly constant": lambda x: 55 + 0.2 * x,
    "constant": lambda x: 0 * x - 50,
    "outliers": lambda x: with_outlier(x, -127),
}


@pytest.mark.parametrize(
    ("norm", "activation", "shape", "signs"),
    [
        ("InstanceNorm(a, g, b)", "LeakyRelu(n, negative_slope=0.1)", (2, 32, 60, 84), [1]),
        ("GroupNorm(a, g, b, groups=4)", "Identity(n)", (1, 32, 75, 70), [1, -1]),
    ],
)
def test_a_norm_between_int8_layers_takes_two_sweeps(norm, activation, shape, signs):
    graph = quantized_block(norm, activation, shape, signs)
    program = irc.compile(graph)
    assert_within_board_limits(program)
    whole = [each for each in program.layers if each.type.size == np.prod(shape)]
    assert sum(each.route.count("a sweep") for each in whole) == 2
    assert not {"Quantize", "Dequantize"} & {each.operator for each in program.layers}
    with irc.Session(program) as session:
        for name, values in INTEGERS.items():
            x = np.rint(values(np.random.default_rng(0).normal(size=shape))).clip(-128, 127)
            inputs = {"x": x.astype(np.int8)}
            errors = session.run(inputs)["y"] - irc.evaluate(graph, inputs)["y"].astype(int)
            # A deviation of a fraction of one int8 step, far from 0, is known only to 2%.
            most = 2 if name == "nearly constant" else 1
            assert np.abs(errors).max() <= most and np.abs(errors).mean() < 0.1, name


@pytest.mark.parametrize(
    ("kernels", "options", "is_fused"),
    [(64, {}, True), (60, {}, True), (40, {}, False), (64, {"proven_only": True}, False)],
)
def test_an_int8_layer_writes_float16_and_still_saturates(kernels, options, is_fused):
    identity = np.eye(kernels)[..., None, None].tolist()
    graph = irc.parse(f"""graph g(x: int8[1, 32, 24, 24] NCHW) {{
        w = Const(seed=1) : int8[{kernels}, 32, 3, 3] NCHW
        q = npu.Conv2D(x, w, multipliers=[20000], shift=24, zero_point=5, dtype=int8)
        a = Dequantize(q, scale=[0.25], zero_point=[5])
        v = Const(value={identity}) : float32[{kernels}, {kernels}, 1, 1] NCHW
        y = Conv2D(a, v, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
        return y
    }}""")
    inputs = {"x": np.random.default_rng(0).integers(-128, 128, (1, 32, 24, 24), np.int8)}
    program, outputs = run(graph, inputs, **options)
    assert ("conv-int8-to-float16" in program.summary()["unproven_modes"]) == is_fused
    assert {-33.25, 0, 30.5} <= set(outputs["y"].flat)
    errors = np.abs(outputs["y"] - irc.evaluate(graph, inputs)["y"])
    assert errors.max() <= 0.25 and np.count_nonzero(errors) < errors.size / 1000


def test_a_lone_row_is_left_to_the_host():
    graph = irc.parse("graph g(x: float32[1, 768]) { a = Relu(x) y = LayerNorm(a) return y }")
    assert "npu.AxisNorm" in irc.compile(graph, max_error=np.inf).summary()["host_ops"]


@pytest.mark.parametrize("call", ["InstanceNorm(a, g, b)", "GroupNorm(a, g, b, groups=1)"])
def test_a_narrow_norm_takes_pixels_as_channels(call):
    program = matching_program(f"""graph g(x: float32[1, 16, 96, 96] NCHW) {{
        w = Const(seed=1) : float32[2, 16, 3, 3] NCHW
        g = Const(seed=2) : float32[2]
        b = Const(seed=3) : float32[2]
        a = Conv2D(x, w, b, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
        n = {call}
        y = Relu(n)
        return y
    }}""")
    assert program.summary()["host_ops"] == []
    assert (1, 2, 96, 96) not in [
        each.type.shape for each in program.layers if "sweep" in each.route
    ]
