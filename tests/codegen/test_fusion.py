"""Chains of element-wise operators, in the fewest sweeps or behind a convolution."""

import numpy as np
import pytest

import irc
from irc.npu.measure import work_of
from irc.npu.modes import Evidence, modes_of
from tests.compiling import matching_program, routes

OPERANDS = """
    number = Const(value=0.375) : float32[]
    gain = Const(seed=1) : float32[{channels}, 1, 1]
    bias = Const(seed=2) : float32[{channels}, 1, 1]
    w = Const(seed=3) : float32[{channels}, {channels}, 1, 1] NCHW
"""
CONVOLUTION = 'Conv2D(y, w, strides=[1, 1, 1, 1], padding="SAME", data_format="NCHW")'


def chain(*calls, channels=16):
    """Each call takes the result of the one before as y. t and v are known only at run time."""
    names = ["x", *(f"y{index}" for index in range(len(calls)))]
    lines = (
        f"{name} = {call.replace('(y', f'({x}').replace(' y)', f' {x})')}"
        for x, name, call in zip(names, names[1:], calls, strict=False)
    )
    whole = f"float32[1, {channels}, 6, 5] NCHW"
    return f"""graph g(x: {whole}, t: {whole}, v: float32[1, {channels}, 1, 1] NCHW) {{
        {OPERANDS.format(channels=channels)} {" ".join(lines)} return {names[-1]}
    }}"""


@pytest.mark.parametrize(
    ("tasks", "calls"),
    [
        (1, ["Sub(y, bias)", "Mul(y, gain)", "Add(y, bias)", "Relu(y)"]),
        (1, ["Mul(y, v)", "Mul(y, gain)", "Add(y, t)", "Relu(y)"]),
        (1, ["Mul(y, number)", "Add(y, bias)", "Mul(y, gain)", "Sub(number, y)", "Sigmoid(y)"]),
        (1, ["Add(y, bias)", "Relu(y)", "PRelu(y, gain)", "Maximum(t, y)"]),
        (1, ["HardSwish(y)", "Relu(y)"]),
        (2, ["Sub(y, v)", "Mul(y, v)", "Add(y, bias)", "Relu6(y)"]),
        (2, ["Mul(y, v)", "SiLU(y)"]),
        (1, [CONVOLUTION, "Relu(y)", "Mul(y, t)"]),
        (1, [CONVOLUTION, "Abs(y)", "Add(y, number)", "Sub(y, t)", "Relu(y)"]),
        (1, [CONVOLUTION, "Sub(t, y)"]),
        (2, [CONVOLUTION, "HardSwish(y)"]),
        (2, [CONVOLUTION, "SiLU(y)"]),
        (2, [CONVOLUTION, "Gelu(y)", "Relu(y)"]),
    ],
    ids=str,
)
def test_a_chain_takes_few_tasks(tasks, calls):
    program = matching_program(chain(*calls))
    assert (len(program.tasks), program.summary()["host_ops"]) == (tasks, []), routes(program)


CALLS = [
    *(f"{op}(y)" for op in ("Relu", "Relu6", "Abs", "Neg", "Square", "LeakyRelu", "HardSigmoid")),
    *(f"{op}(y)" for op in ("HardSwish", "Sigmoid", "SiLU", "Gelu", "Tanh")),
    *("Clip(y, min=-0.5, max=2)", "PRelu(y, gain)", *[CONVOLUTION] * 6),
    *(
        call
        for op in ("Add", "Sub", "Mul", "Maximum")
        for other in ("number", "gain", "t", "v")
        for call in (f"{op}(y, {other})", f"{op}({other}, y)")
    ),
]


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_match_the_reference_in_the_modes_allowed(seed):
    rng = np.random.default_rng(seed)
    calls, proven_only = rng.choice(CALLS, rng.integers(2, 9)), seed % 4 == 0
    source = chain(*calls, channels=rng.choice([5, 16]))
    program = matching_program(source, 5e-3, proven_only=proven_only)
    weakest = Evidence.REPORTED if proven_only else Evidence.COMPOSED
    assert all(mode.evidence <= weakest for task in program.tasks for mode in modes_of(task.words))
    assert proven_only or program.summary()["host_ops"] == []


def test_proven_only_keeps_apart_what_no_board_has_run_together():
    source = chain("Mul(y, gain)", "Add(y, t)")
    assert len(matching_program(source).tasks) == 1
    assert len(matching_program(source, proven_only=True).tasks) == 2


def test_the_released_spellings_still_run_on_the_npu():
    program = matching_program("""graph g(x: float16[1, 16, 4, 4] NCHW) {
        w = Const(seed=1) : float16[16, 16, 1, 1] NCHW
        c = npu.Conv2D(x, w, residual=x, dtype=float16,
                       activation="LeakyRelu", activation_args=[0.5])
        y = npu.Rectified(x, c, operation="Sub")
        return y
    }""")
    assert len(program.tasks) <= 2 and program.summary()["host_ops"] == []


def test_folded_factors_keep_a_difference_of_large_numbers():
    source = """graph g(x: float16[1, 16, 4, 4]) {
        mean = Const(value=1000) : float16[]  k = Const(value=0.3) : float16[]
        a = Sub(x, mean)  b = Mul(a, k)  c = Mul(b, k)  d = Mul(c, k)  e = Mul(d, k)  y = Relu(e)
        return y
    }"""
    inputs = {"x": np.random.default_rng(0).normal(1000, 2, (1, 16, 4, 4))}
    assert len(matching_program(source, 2e-3, inputs).tasks) == 1


@pytest.mark.parametrize(
    "then",
    [
        *("Relu(y)", "Add(y, x2)", "Add(x1, x1)", "Softmax(y)", "Greater(y, x1)", "Add(y, x1);"),
        *("Add(y, x1); Clip(y, least=3)", "Add(y, x1); Clip(y, min=[)", "Add(y, x1, 2)"),
    ],
)
def test_a_misspelled_chain_is_a_located_error(then):
    with pytest.raises(irc.IrcError) as refusal:
        irc.parse(f'graph g(x: float16[4]) {{\n y = npu.Fused(x, x, then="{then}") return y }}')
    rule = (
        "fused-chain" if then in ("Relu(y)", "Add(y, x2)", "Greater(y, x1)") else "attribute-type"
    )
    assert [(found.rule, found.line) for found in refusal.value.diagnostics] == [(rule, 2)]


def test_a_convolution_that_runs_twice_fetches_its_tiles_once():
    program = matching_program("""graph g(x: float16[1, 32, 80, 80] NCHW) {
        w = Const(seed=1) : float16[32, 32, 1, 1] NCHW
        c = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
        y = SiLU(c)
        return y
    }""")
    assert [work_of(task.words).input_bytes for task in program.tasks] == [204_800, 0] * 2
