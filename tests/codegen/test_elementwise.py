import numpy as np
import pytest

import irc
from tests.compiling import matching_program, run
from tests.reference_data import ROOT

EVERY_FLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = EVERY_FLOAT16[np.isfinite(EVERY_FLOAT16)]


def on_the_npu(source, tolerance=2e-3, **options):
    program = matching_program(source, tolerance, **options)
    assert program.summary()["host_ops"] == []
    assert program.tasks
    return program


@pytest.mark.parametrize(
    ("call", "absolute", "relative"),
    [
        ("Relu(x)", 0, 0),
        ("Relu6(x)", 0, 0),
        ("Clip(x, min=-1.5, max=0.75)", 0, 0),
        ("Clip(x, max=-2)", 0, 0),
        ("Abs(x)", 0, 0),
        ("Neg(x)", 0, 0),
        ("LeakyRelu(x, negative_slope=0.1)", 1e-7, 1e-3),
        ("HardSigmoid(x, alpha=0.2)", 5e-4, 0),
        ("HardSwish(x)", 1e-7, 1e-3),
        ("Sigmoid(x)", 1e-4, 1e-3),
        ("Tanh(x)", 2e-7, 2e-3),
        ("Erf(x)", 2e-7, 2e-3),
        ("SiLU(x)", 7e-4, 2e-3),
        ("Gelu(x)", 3e-4, 2e-3),
        ('Gelu(x, approximate="tanh")', 3e-4, 2e-3),
        ("Elu(x)", 2e-7, 2e-3),
        ("Mish(x)", 7e-4, 2e-3),
    ],
)
def test_activations_at_every_finite_float16(call, absolute, relative):
    graph = irc.parse(f"graph g(x: float16[{len(FINITE)}]) {{ y = {call} return y }}")
    program, outputs = run(graph, {"x": FINITE})
    assert program.summary()["host_ops"] == []
    expected = irc.evaluate(graph, {"x": FINITE})["y"].astype(np.float64)
    np.testing.assert_allclose(outputs["y"].astype(np.float64), expected, relative, absolute)


@pytest.mark.parametrize("op", ["Sigmoid", "SiLU", "Gelu"])
def test_a_gate_errs_to_neither_side(op):
    """A deep network multiplies the gains of its layers, and magnifies their product."""
    graph = irc.parse(f"graph g(x: float32[1, 32, 32, 32]) {{ y = {op}(x) return y }}")
    inputs = {"x": np.random.default_rng(0).normal(size=(1, 32, 32, 32)).astype(np.float32) / 3}
    got, expected = run(graph, inputs)[1]["y"], irc.evaluate(graph, inputs)["y"].astype(float)
    assert abs((got * expected).sum() / np.square(expected).sum() - 1) < 1.2e-5


def test_a_comparison_with_zero_is_exact_at_every_finite_float16():
    graph = irc.parse(f"""graph g(x: float16[{len(FINITE)}]) {{
        zero = Const(value=0) : float16[]
        y = Greater(x, zero)
        return y
    }}""")
    program, outputs = run(graph, {"x": FINITE})
    assert program.tasks
    np.testing.assert_array_equal(outputs["y"], FINITE > 0)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Maximum", "Minimum"])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    "other", [[], [1], [5, 1, 1, 1], [2, 5, 1, 1, 1], [2, 1, 3, 4, 5], [5], [2, 5, 3, 4, 5]]
)
def test_arithmetic_broadcasts_either_operand(op, constant, other):
    declared = (
        f") {{ k = Const(seed=3) : float16{other}" if constant else f", k: float16{other}) {{"
    )
    on_the_npu(f"""graph g(x: float16[2, 5, 3, 4, 5]{declared}
        y = {op}(x, k)
        swapped = {op}(k, x)
        z = Relu(swapped)
        return y, z
    }}""")


@pytest.mark.parametrize("other", [[2, 1, 4, 5], [1, 3, 1, 1], [2, 1, 1, 1], [2, 3, 4, 1]])
def test_computed_operands_are_broadcast_on_the_npu(other):
    on_the_npu(f"""graph g(x: float16[2, 3, 4, 5], k: float16{other}) {{
        gate = Sigmoid(k)
        y = Mul(x, gate)
        return y
    }}""")


@pytest.mark.parametrize(
    "shape", [[], [7], [3, 20000], [1, 3, 9001], [1, 20, 8200, 1], [700, 30, 2, 1, 2]]
)
@pytest.mark.parametrize("cores", [1, 3])
def test_shapes_past_the_dpu_s_limits(shape, cores):
    channels = [*shape[:2][-1:], *[1] * (len(shape) - 2)]
    on_the_npu(
        f"""graph g(x: float16{shape}) {{
        k = Const(seed=1) : float16{channels}
        scaled = Mul(x, k)
        y = Sub(scaled, x)
        return y
    }}""",
        cores=cores,
    )


PRELU = """graph g(x: float16[1, 3, 2, 2, 3] NCDHW) {{
    slope = Const(value={}) : float16{}
    y = PRelu(x, slope)
    return y
}}"""


@pytest.mark.parametrize("proven_only", [False, True])
@pytest.mark.parametrize("shape", [[3], [3, 1, 1, 1]])
def test_prelu_slopes_follow_the_channel_axis(shape, proven_only):
    graph = irc.parse(PRELU.format(np.reshape([0.25, -0.5, 2], shape).tolist(), shape))
    y = run(graph, {"x": np.full((1, 3, 2, 2, 3), -1.0)}, proven_only=proven_only)[1]["y"]
    assert y.reshape(3, -1).tolist() == [[-0.25] * 12, [0.5] * 12, [-2.0] * 12]


def test_prelu_slopes_of_the_wrong_length_are_a_located_error():
    with pytest.raises(irc.IrcError) as refusal:
        irc.parse(PRELU.format(1, [4]))
    assert refusal.value.diagnostics[0].line == 3


@pytest.mark.parametrize("slope", ["[6]", "[3, 4, 1]", "[1]"])
def test_prelu_on_channels_last_maps_with_constant_and_run_time_slopes(slope):
    on_the_npu(f"""graph g(x: float32[1, 3, 4, 6] NHWC, given: float32{slope}) {{
        fixed = Const(seed=1) : float32{slope}
        y = PRelu(x, fixed)
        z = PRelu(x, given)
        return y, z
    }}""")


@pytest.mark.parametrize("target", ["rknpu", "rocket"])
def test_a_prelu_composed_by_the_user_matches_the_built_in_one(target):
    graph = irc.load(ROOT / "examples" / "composed_prelu.ir")
    x = np.random.default_rng(0).standard_normal((1, 3, 4, 8, 8))
    program, outputs = run(graph, {"x": x}, target=target)
    assert program.summary()["host_ops"] == []
    np.testing.assert_array_equal(outputs["composed"], outputs["built_in"])


def test_select_by_a_comparison_or_by_an_input_is_exact():
    on_the_npu(
        """graph g(a: float16[2, 3, 4], b: float16[2, 3, 4], given: bool[2, 1, 4]) {
        less = Less(a, b)
        y = Select(less, a, b)
        z = Select(given, a, b)
        return less, y, z
    }""",
        tolerance=0,
    )


def test_a_select_that_guards_against_nan_is_not_blended():
    program = matching_program("""graph g(x: float16[2, 30]) {
        zero = Const(value=0) : float16[]
        positive = Greater(x, zero)
        logarithm = Log(x)
        shifted = Add(logarithm, x)
        y = Select(positive, shifted, zero)
        return y
    }""")
    assert {"Log", "Select"} <= set(program.summary()["host_ops"])


def test_channels_that_only_pad_do_not_overflow():
    on_the_npu(
        """graph g(x: float16[1, 3, 4, 4]) {
        mean = Const(value=100) : float16[]
        gain = Const(value=1000) : float16[]
        centred = Sub(x, mean)
        y = Mul(centred, gain)
        return y
    }""",
        inputs={"x": np.random.default_rng(0).normal(100, 1, (1, 3, 4, 4))},
    )


@pytest.mark.parametrize("call", ["InstanceNorm(x, g, b)", "GroupNorm(x, g, b, groups=2)"])
def test_a_small_norm_of_an_input_between_the_edges_stays_whole_on_the_host(call):
    program = matching_program(f"""graph g(x: float32[2, 6, 3, 4, 5] NCDHW) {{
        g = Const(seed=1) : float32[6]
        b = Const(seed=2) : float32[6]
        y = {call}
        return y
    }}""")
    assert program.summary()["host_ops"] == [call.partition("(")[0]]


@pytest.mark.parametrize(
    ("number", "statements", "expected"),
    [
        (1e-10, "a = Add(r, k) y = Log(a)", lambda r: np.log(r + 1e-10)),
        (1e-12, "a = Maximum(r, k) y = Div(r, a)", np.sign),
        (0, "a = Clip(r, min=1e-12) b = Reshape(a, shape=[1, 8, 4]) y = Div(r, b)", np.sign),
        (1e-8, "a = Mul(r, k) y = Div(a, k)", lambda r: r),
        (1e9, "a = Mul(r, k) y = Sqrt(a)", lambda r: np.sqrt(r * 1e9)),
    ],
)
def test_a_constant_that_float16_would_lose_reaches_the_host_whole(number, statements, expected):
    graph = irc.parse(f"""graph g(x: float32[1, 8, 4]) {{
        r = Relu(x)
        k = Const(value={number}) : float32[]
        {statements}
        return y
    }}""")
    x = np.arange(-16.0, 16).reshape(1, 8, 4)
    np.testing.assert_allclose(run(graph, {"x": x})[1]["y"], expected(np.maximum(x, 0)), 1e-5, 1e-9)


def test_a_constant_that_float16_only_rounds_stays_on_the_npu():
    on_the_npu("graph g(x: float32[1, 8]) { k = Const(value=1e-5) y = Add(x, k) return y }")


def test_a_run_time_row_broadcasts_over_a_tall_matrix_in_few_tasks():
    text = "graph g(x: float16[4096, 10], b: float16[10]) { y = Add(x, b) return y }"
    assert len(on_the_npu(text).tasks) < 10


@pytest.mark.parametrize(
    "statements",
    [
        "a = Neg(x)  b = Slice(a, starts=[0], ends=[4], axes=[1])",
        """a = Slice(x, starts=[0], ends=[4], axes=[1])  s = Sigmoid(a)
        k = Const(value=1000) : float16[]  b = Mul(s, k)""",
    ],
)
def test_what_lies_beside_the_real_channels_cannot_overflow(statements):
    x = np.full((1, 8, 3, 3), 300.0)
    x[:, :4] = -3
    source = f"graph g(x: float16[1, 8, 3, 3]) {{ {statements} y = Square(b) return y }}"
    on_the_npu(source, 4e-3, inputs={"x": x})


@pytest.mark.parametrize("target", ["rknpu", "rocket"])
@pytest.mark.parametrize(
    "call",
    [
        "Slice(m, starts=[1], ends=[5], axes=[1])",
        "Concat(m, x, axis=1)",
        "Select(positive, m, x)",
        "ReduceMax(m, axes=[2, 3])",
        "DepthToSpace(m, block_size=2)",
    ],
)
def test_an_infinite_mask_spreads_no_nan(call, target):
    graph = irc.parse(f"""graph g(x: float16[1, 8, 4, 4] NCHW) {{
        mask = Const(value={[[[-np.inf]]] + [[[0]]] * 7}) : float16[8, 1, 1]
        m = Add(x, mask)
        positive = Greater(m, x)
        y = {call}
        return y
    }}""")
    inputs = {"x": np.random.default_rng(0).standard_normal((1, 8, 4, 4))}
    outputs = run(graph, inputs, target=target)[1]
    np.testing.assert_array_equal(outputs["y"], irc.evaluate(graph, inputs)["y"])


def test_a_slope_past_float16_leaves_its_convolution_on_the_npu():
    program = matching_program("""graph g(x: float32[1, 2, 3, 4, 4] NCDHW) {
        w = Const(value=0.001) : float32[2, 2, 3, 1, 1] NCDHW
        c = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
        y = LeakyRelu(c, negative_slope=1e5)
        return y
    }""")
    assert program.summary()["host_ops"] == ["LeakyRelu"]
