"""Powers, reductions and resizes that are expanded into NPU operators, between two of its steps."""

import numpy as np
import pytest

import irc
from tests.compiling import assert_within_board_limits, matching_program, routes


def between(shape, statements):
    return f"""graph g(x: float32{list(shape)}) {{
        half = Const(value=0.5) : float32[]
        a = Neg(x)
        {statements}
        y = Neg(b)
        return y
    }}"""


def on_the_npu(shape, statements, tolerance=2e-3, **options):
    program = matching_program(between(shape, statements), tolerance, **options)
    assert program.summary()["host_ops"] == []
    assert_within_board_limits(program)


POSITIVE = "s = Abs(a) p = Add(s, half)"


@pytest.mark.parametrize(
    "statements",
    [
        f"{POSITIVE} b = Reciprocal(p)",
        f"{POSITIVE} b = Rsqrt(p)",
        f"{POSITIVE} b = Sqrt(p)",
        f"{POSITIVE} b = Pow(p, half)",
        f"{POSITIVE} b = Div(a, p)",
        f"{POSITIVE} b = Div(half, p)",
        f"{POSITIVE} n = Neg(p) b = Div(a, n)",
        *(
            f"{POSITIVE} m = ReduceMax(p, axes={axes}, keep_dims=true) b = Div(a, m)"
            for axes in ([1], [2, 3], [3], [1, 2, 3], [0, 2, 3])
        ),
    ],
)
def test_powers_and_quotients(statements):
    x = np.random.default_rng(0).normal(size=(2, 20, 12, 12)) * np.geomspace(0.01, 3000, 12)
    on_the_npu(x.shape, statements, inputs={"x": x.astype(np.float32)})


def test_the_root_of_zero_is_zero():
    text = between((1, 16, 8, 8), "r = Relu(a) b = Sqrt(r)").replace("float32", "float16")
    program = matching_program(text, 1e-3)
    assert program.summary()["host_ops"] == []
    with irc.Session(program) as session:
        assert not session.run({"x": np.ones((1, 16, 8, 8), np.float16)})["y"].any()


@pytest.mark.parametrize("op", ["Reciprocal", "Rsqrt", "Sqrt"])
def test_what_may_meet_a_pole_stays_on_the_host(op):
    graph = irc.parse(between((1, 16, 8, 8), f"b = {op}(a)").replace("float32", "float16"))
    assert op in irc.compile(graph).summary()["host_ops"]


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 20, 9, 10), [0]),
        ((3, 20, 9, 10), [1]),
        ((3, 20, 9, 10), [0, 1, 3]),
        ((2, 40, 3, 5, 6), [1, 2]),
        ((2, 50, 48), [2]),
        ((12, 100), [0]),
        ((12, 100), [1]),
    ],
    ids=str,
)
def test_reductions_along_any_axes(op, shape, axes):
    on_the_npu(shape, f"b = {op}(a, axes={axes}, keep_dims=true)", 4e-3)


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize(
    ("shape", "scales", "mode"),
    [
        ((1, 16, 4, 10, 12), [2, 2, 2], "linear"),
        ((2, 20, 9, 11), [3, 4], "linear"),
        ((1, 32, 1, 30), [8, 5], "linear"),
        ((1, 32, 200), [4], "linear"),
        ((1, 16, 32, 32), [1.5, 0.5], "linear"),
        ((1, 16, 24, 24), [2, 2], "cubic"),
    ],
    ids=str,
)
def test_resizes_with_each_border(shape, scales, mode, coordinates):
    call = f'b = Resize(a, scales={scales}, mode="{mode}", coordinate_mode="{coordinates}")'
    on_the_npu(shape, call)


def test_a_resize_along_the_channels_and_another_axis():
    call = 'b = Resize(a, scales=[1, 2, 1, 2], mode="linear", coordinate_mode="align_corners")'
    on_the_npu((1, 16, 24, 32), call)


def test_a_mean_whose_move_joins_an_earlier_one():
    statements = """t = Slice(a, starts=[0, 0], ends=[1, 1], axes=[2, 3])
        m = ReduceMean(t, axes=[0], keep_dims=true)
        b = Add(m, half)"""
    matching_program(between((4, 32, 8, 16), statements))


@pytest.mark.parametrize("options", [{"proven_only": True}, {"target": "rocket"}], ids=str)
def test_each_is_right_whatever_the_chip_may_do(options):
    statements = f"""{POSITIVE} m = ReduceMax(p, axes=[1], keep_dims=true) q = Div(a, m)
        b = Resize(q, scales=[2, 2], mode="linear")"""
    matching_program(between((1, 32, 16, 16), statements), **options)


@pytest.mark.parametrize(
    "shape", [(1, 20, 24, 16, 16), (3, 16, 12, 16, 16), (40, 16, 16, 16)], ids=str
)
def test_a_run_time_addend_shares_a_sweep_with_what_follows(shape):
    rows = [*shape[:2], *[1] * (len(shape) - 2)]
    inputs = f"x: float16{list(shape)}, m: float16{rows}, s: float16{rows}"
    program = matching_program(f"""graph g({inputs}) {{
        c = Sub(x, m)
        y = Mul(c, s)
        return y
    }}""")
    assert routes(program).count("a sweep") == 1


def test_a_mean_of_more_channels_than_float16_can_weigh_is_right():
    matching_program(between((1, 300_000, 2), "s = Abs(a) b = ReduceMean(s, axes=[1])"), 1e-3)
