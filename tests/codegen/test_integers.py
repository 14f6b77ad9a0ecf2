"""Integer operators on the simulator: bit for bit against their references and a model of ours."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import irc
from irc import ops
from irc.compiler import compile_with
from irc.data.arrays import random_inputs
from irc.ops import npu
from irc.options import Options
from tests.compiling import matching_program, routes, run
from tests.tiers import seeds

OPTIONS = [{}, {"target": "rocket"}, {"cores": 3}]


def integers(rng, shape=None):
    return rng.integers(-128, 128, shape).astype(np.int8) if shape else int(rng.integers(-128, 128))


def random_epilogue(rng, channels, spread, has_residual):
    """Attributes under which values of about `spread` fill the result, and some saturate."""
    fraction, bits = int(rng.integers(0, 8)), math.ceil(math.log2(spread * 20000 / 50))
    chain = [[], ["Relu(y)"], [f"Clip(y, min=0, max={60 << fraction})"]][rng.integers(3)]
    attributes = {
        "x_zero_point": integers(rng),
        "multipliers": rng.integers(-8000, 32768, rng.choice([1, channels])).tolist(),
        "shift": bits - fraction,
        "output_shift": fraction,
        "zero_point": integers(rng) // 2,
    }
    if has_residual:
        position = 1 - int(rng.integers(2))
        chain.insert(position, f"{rng.choice(['Add', 'Add', 'Sub', 'Maximum', 'Minimum'])}(y, x1)")
        attributes |= {
            "residual_zero_point": integers(rng),
            "residual_multiplier": int(rng.integers(5000, 32768)),
            "residual_shift": 16 - fraction,
        }
    return attributes | {"then": "; ".join(chain)}


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(2, 4)), int(rng.choice([1, 1, 1, 2, 5, 64, 100]))
    channels, kernels = (1, 1) if groups > 5 else rng.integers(1, 45, 2).tolist()
    sizes, taps = rng.integers(1, 9, rank), rng.integers(1, 4, rank)
    dilations = rng.choice([1, 1, 1, 2], rank)
    transposed = rng.random() < 0.25
    steps = rng.integers(1, 4, rank)
    pads = rng.integers(0, 4, (rank, 2))
    pads[:, 1] += np.maximum((taps - 1) * dilations + 1 - sizes - pads.sum(1), 0)
    window = {"upsampling" if transposed else "strides": steps.tolist()}
    window |= {"dilations": dilations.tolist(), "pads": pads.ravel().tolist(), "groups": groups}
    b, kind = irc.Builder(), npu.Conv3D if rank == 3 else npu.Conv2D
    x = b.input("x", "int8", [int(rng.integers(1, 3)), groups * channels, *sizes.tolist()])
    inputs = {"x": integers(rng, x.type.shape)}
    if rng.random() < 0.5:  # out of the packing's reach, with something in the channels that pad
        x = b.add(npu.Requantize(zero_point=3), x)
    filter = b.const("w", integers(rng, (groups * kernels, channels, *taps)))
    bias = b.const("b", rng.integers(-9000, 9000, groups * kernels).astype(np.int32))
    operands = [x, filter, bias if rng.random() < 0.8 else None]
    if rng.random() < 0.2:
        y = b.add(kind(**window, dtype="int32", x_zero_point=integers(rng)), *operands)
        return b.build(y), inputs
    if has_residual := rng.random() < 0.4:
        shape = kind(**window, dtype="int8").infer(x.type, filter.type).shape
        operands.append(b.input("r", "int8", shape))
        inputs["r"] = integers(rng, shape)
    spread = 8000 * math.sqrt(channels * math.prod(taps))
    epilogue = random_epilogue(rng, groups * kernels, spread, has_residual)
    if rng.random() < 0.3:
        epilogue["filter_zero_points"] = (integers(rng, (groups * kernels,)) // 4).tolist()
    return b.build(b.add(kind(**window, **epilogue, dtype="int8"), *operands)), inputs


@pytest.mark.parametrize("seed", seeds(600, quick=60))
def test_random_convolutions_with_zero_points(seed):
    graph, inputs = random_convolution(seed)
    matching_program(graph, inputs=inputs, **OPTIONS[seed % 3])


def test_the_random_convolutions_run_on_the_npu_and_do_not_just_saturate():
    cases = [random_convolution(seed) for seed in range(60)]
    on_npu = [not irc.compile(graph).summary()["host_ops"] for graph, _ in cases]
    results = [y for case in cases for y in irc.evaluate(*case).values()]
    assert np.mean(on_npu) > 0.9  # the rest need partial sums, which cannot be requantized
    assert np.median([len(np.unique(y)) for y in results]) > 60


@pytest.mark.parametrize("seed", range(30))
def test_random_requantizations(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, [3, 70, 4, 6, 6])[: rng.integers(2, 6)].tolist()
    b = irc.Builder()
    operands = [b.input(name, "int8", shape) for name in "xr"[: 1 + seed % 2]]
    op = npu.Requantize(**random_epilogue(rng, shape[1], 100, seed % 2))
    program = matching_program(b.build(b.add(op, *operands)), **OPTIONS[seed % 3])
    # Only a convolution scales by channel, and on one pixel it cannot take the residual.
    has_no_route = (
        seed % 2
        and len(set(op.multipliers)) > 1
        and np.prod(shape[-2:] if len(shape) > 3 else shape[2:]) == 1
    )
    assert program.summary()["host_ops"] == ["npu.Requantize"] * bool(has_no_route)
    assert "table-other-layout" not in program.summary()["unproven_modes"]


@pytest.mark.parametrize("shape", [[1, 3, 5, 2100], [1, 3, 9000], [70, 3, 4], [2, 3, 4, 5, 6]])
@pytest.mark.parametrize("multipliers", [[5], [5, -7, 9]])
def test_a_board_that_fails_integer_stages_from_memory_requantizes_by_convolution(
    shape, multipliers
):
    graph = irc.parse(f"""graph g(x: int8{shape}, r: int8{shape}) {{
        y = npu.Requantize(x, r, x_zero_point=3, multipliers={multipliers},
                           shift=3, residual_multiplier=3, residual_shift=2)
        return y }}""")
    program = compile_with(graph, Options(board_modes={"memory-integer-stages": False}))
    assert program.summary()["host_ops"] == []
    inputs = random_inputs(graph.inputs)
    with irc.Session(program) as session:
        np.testing.assert_array_equal(session.run(inputs)["y"], irc.evaluate(graph, inputs)["y"])


def test_the_arithmetic_is_that_of_exact_fractions_with_halves_to_even():
    graph = irc.parse("""graph g(x: int8[1, 1, 256], r: int8[1, 1, 256]) {
        y = npu.Requantize(x, r, x_zero_point=-7, multipliers=[5], shift=1, residual_zero_point=9,
            residual_multiplier=3, residual_shift=1, output_shift=2, zero_point=11,
            then="Relu(y)")
        return y }""")
    x = np.arange(-128, 128, dtype=np.int8).reshape(1, 1, 256)
    expected = [
        round(
            Fraction(max(0, round(Fraction(5 * (q + 7), 2))) + round(Fraction(3 * (r - 9), 2)), 4)
        )
        for q, r in zip(range(-128, 128), range(127, -129, -1), strict=True)
    ]
    _, outputs = run(graph, {"x": x, "r": x[..., ::-1]})
    np.testing.assert_array_equal(outputs["y"].ravel(), np.clip(np.add(expected, 11), -128, 127))


def wide(x, filter, attributes, dtype="int8"):
    scaling = "multipliers=[20000], shift=24, output_shift=2, zero_point=-3," * (dtype == "int8")
    return f"""graph g(input: int8{x}) {{
        x = npu.Requantize(input, zero_point=1)
        w = Const(seed=1) : int8{filter}
        b = Const(seed=2) : int32[{filter[0]}]
        y = npu.Conv{len(x) - 2}D(x, w, b, x_zero_point=-37, {scaling} dtype={dtype}, {attributes})
        return y }}"""


@pytest.mark.parametrize(
    ("text", "route"),
    [
        (
            wide([1, 32, 5, 6, 6], [32, 32, 3, 3, 3], "pads=[1, 1, 1, 1, 1, 1]"),
            "direct, depth windows of 3",
        ),
        (wide([1, 32, 3, 2100], [32, 32, 3, 3], "pads=[1, 1, 1, 1]"), "direct, 1x2 tiles"),
        (wide([1, 8, 4, 4], [8, 8, 3, 3], "pads=[20, 20, 20, 20]"), "direct, 3x3 tiles"),
        (
            wide([1, 64, 6, 5, 5], [64, 1, 3, 1, 1], "groups=64, pads=[1, 1, 0, 0, 0, 0]"),
            "depthwise, frames as rows",
        ),
        (
            wide([1, 8, 2, 50], [8, 8, 1, 40], "pads=[0, 0, 9, 9]", "int32"),
            "direct, 2 partial sums",
        ),
        (
            wide([1, 600, 4, 3, 3], [8, 600, 3, 3, 3], "pads=[1, 1, 1, 1, 1, 1]", "int32"),
            "direct, depth windows of 2, 2 partial sums",
        ),
    ],
)
def test_each_task_folds_the_zero_point_through_the_taps_that_it_has(text, route):
    program = matching_program(text)
    assert program.summary()["host_ops"] == []
    assert route in routes(program).split(" | ")


def test_a_volume_that_lies_inside_a_concatenation_is_copied_for_one_task_to_read():
    program = matching_program("""graph g(input: int8[1, 32, 4, 5, 5]) {
        x = npu.Requantize(input, zero_point=1)
        w = Const(seed=1) : int8[32, 32, 3, 3, 3]
        c = npu.Conv3D(x, w, x_zero_point=9, multipliers=[999], shift=21, dtype=int8,
                       pads=[1, 1, 1, 1, 1, 1])
        y = Concat(x, c, axis=1)
        return y }""")
    assert program.summary()["host_ops"] == []
    assert "frames copied together" in routes(program)


@pytest.mark.parametrize(
    ("channels", "scale", "zero_point"),
    [(1, 0.0123, -128), (16, 2.0**-15, 127), (17, 97.3, 0), (50, 0.3, -41), (300, 1.7e-4, 5)],
)
def test_every_byte_converts_to_float16_and_back_on_the_npu(channels, scale, zero_point):
    b, marks = irc.Builder(), {"scale": [scale], "zero_point": [zero_point]}
    x = b.input("x", "int8", [1, channels, 2, 2, 128])
    real = b.add(ops.Dequantize(dtype="float16", **marks), b.add(npu.Requantize(), x))
    real = b.add(ops.Neg(), b.add(ops.Neg(), real), name="real")
    again = b.add(npu.Requantize(), b.add(ops.Quantize(**marks), real), name="again")
    values = np.random.default_rng(0).permuted(
        np.resize(np.arange(-128, 128), x.type.shape), axis=1
    )
    program, outputs = run(b.build(real, again), {"x": values})
    np.testing.assert_allclose(outputs["real"], (values - zero_point) * scale, 2**-10, 2**-24)
    np.testing.assert_array_equal(outputs["again"], values)
    summary = program.summary()
    assert summary["host_ops"] == []
    assert all(mode["evidence"] != "inferred" for mode in summary["unproven_modes"].values())


def test_quantizing_on_the_npu_rounds_halves_to_even_and_saturates():
    graph = irc.parse("""graph g(x: float16[1, 3, 20, 20]) {
        r = Neg(x)
        q = Quantize(r, scale=[0.25], zero_point=[-20])
        y = npu.Requantize(q)
        return y }""")
    x = np.append(np.arange(-599, 599) / 8, [65504, -65504]).reshape(1, 3, 20, 20)
    assert matching_program(graph, inputs={"x": x}).summary()["host_ops"] == []


@pytest.mark.parametrize(
    ("attributes", "dtype"),
    [
        *itertools.product(
            [
                *("multipliers=[40000]", "multipliers=[1, 2]", "multipliers=[]", "shift=-1"),
                *("output_shift=99", "zero_point=128", "x_zero_point=-129", "residual_shift=64"),
                *('then="Tanh(y)", table_units=[0, 1]', 'then="Div(y, x1)"'),
                'then="Clip(y, min=0, max=1e30)"',
                'then="Clip(y, min=0, max=0.5)"',
                *("filter_zero_points=[200]", "filter_zero_points=[]", "filter_zero_points=[1, 2]"),
            ],
            ["int8"],
        ),
        *[("shift=2", "int32"), ("zero_point=1", "int32"), ("x_zero_point=1", "float16")],
    ],
)
def test_bad_attributes_are_refused(attributes, dtype):
    operands = "float16" if dtype == "float16" else "int8"
    with pytest.raises(irc.IrcError) as refusal:
        irc.parse(f"""graph g(x: {operands}[1, 4, 5, 5]) {{
            w = Const(seed=1) : {operands}[3, 4, 1, 1]
            y = npu.Conv2D(x, w, dtype={dtype}, {attributes})
            return y }}""")
    assert refusal.value.diagnostics[0].line == 3


def test_a_table_costs_as_much_after_a_convolution_as_in_a_sweep():
    program = irc.compile(
        irc.parse("""graph g(x: int8[1, 96, 80, 80] NCHW) {
            y = npu.Requantize(x, multipliers=[256], then="Sigmoid(y)", table_units=[0.001, 0.004])
            return y }""")
    )
    assert routes(program) == "one sweep"
