"""Graphs that float16 gets wrong, in several spellings and scales, and the remedies they get."""

import math
import warnings

import numpy as np
import pytest

import irc
from irc.data.arrays import relative_error
from irc.frontend.onnx import from_model
from irc.options import Precision
from irc.passes.precision.rounding import rounded
from irc.tensor import DType
from tests.commands import command
from tests.frontend.onnx.models import model_of
from tests.passes.precision.nets import FLOAT, LOWEST, Net

MAP = (1, 16, 8, 8)


def ints(*values):
    return np.array(values)


def picture(n, side=48):
    """8-bit pixels from 0 to 1 of a bright sky."""
    return np.round(n.normal(1, 3, side, side, scale=1.5, mean=210)) / np.float32(255)


def attention(n, common, fused):
    x = n.input(n.normal(1, 40, 64))

    def heads(y, perm):
        return n.Transpose(n.Reshape(y, ints(1, 40, 2, 32)), perm=perm)

    bias = np.concatenate([np.zeros(64, "f"), n.normal(64, scale=common), np.zeros(64, "f")])
    weights, thirds = n.normal(64, 192, scale=0.2), [slice(i, i + 64) for i in (0, 64, 128)]
    if fused:
        whole = n.Add(n.MatMul(x, weights), bias)
        q, k, v = (n.Slice(whole, ints(s.start), ints(s.stop), ints(2)) for s in thirds)
    else:
        q, k, v = (n.Add(n.MatMul(x, weights[:, s].copy()), bias[s]) for s in thirds)
    scores = n.Div(n.MatMul(heads(q, [0, 2, 1, 3]), heads(k, [0, 2, 3, 1])), 5.66)
    return n.MatMul(n.Softmax(scores), heads(v, [0, 2, 1, 3])), k


def local_variance(n):
    x, box = n.input(picture(n)), np.full((3, 1, 7, 7), 1 / 49, "f")
    mean = n.Conv(x, box, group=3)
    return n.Sub(n.Conv(n.Mul(x, x), box, group=3), n.Mul(mean, mean))


def variance_by_pools(n):
    x = n.input(picture(n))
    mean, squares = (n.AveragePool(y, kernel_shape=[5, 5]) for y in (x, n.Pow(x, 2.0)))
    return n.Sub(squares, n.Pow(mean, 2.0))


def log_spectrum(n):
    time = np.arange(2048)
    audio = np.float32(0.3 * np.sin(0.31 * time) + n.normal(2048, scale=3e-5))[None, None]
    phase, x = 2 * np.pi * np.outer(np.arange(32), np.arange(64)) / 64, n.input(audio)
    taps = (np.float32(f(phase) * np.hanning(64))[:, None] for f in (np.cos, np.sin))
    real, imaginary = (n.Conv(x, each, strides=[32]) for each in taps)
    return n.Log(n.Add(n.Add(n.Mul(real, real), n.Mul(imaginary, imaginary)), 1e-12))


def series_far_from_zero(n):
    x = n.input(n.normal(1, 96, 7) + np.float32([0, 0, 5000, 0, 300, 0, 0]))
    centred = n.Sub(x, n.ReduceMean(x, axes=[1]))
    deviation = n.Sqrt(n.Add(n.ReduceMean(n.Mul(centred, centred), axes=[1]), 1e-5))
    return n.MatMul(n.Div(centred, deviation), n.normal(7, 16))


def warp(n):
    x = n.input(n.normal(1, 2, 4, 700))
    base = np.float32(np.meshgrid(np.linspace(-1, 1, 700), np.linspace(-1, 1, 4)))[None]
    grid = n.Add(n.Mul(n.conv(x, channels=2), 0.003), base)
    return n.GridSample(x, n.Transpose(grid, perm=[0, 2, 3, 1]), align_corners=1)


def low_scores(n):
    return n.Sigmoid(n.Sub(n.conv(n.input(n.normal(*MAP)), 0.5), 11.0))


def bounded_exponential(n):
    return n.Min(n.Exp(n.conv(n.input(n.normal(*MAP, scale=4)))), 50.0)


def special_token(n):
    table = n.normal(50, 32)
    table[2] *= 400
    x = n.Gather(table, n.input(ints([7, 9, 31, 11, 12, 40, 8, 2])))
    gate, value = (n.MatMul(x, n.normal(32, 32, scale=0.2)) for _ in range(2))
    return n.LayerNormalization(n.Mul(gate, value), np.ones(32, "f"))


def shifted_by(offset):
    return lambda n: n.conv(n.Sub(n.input(n.normal(*MAP, mean=offset)), float(offset)))


def shifted_after_a_transpose(n):
    means = np.float32(np.geomspace(1, 900, 16))
    x = n.Transpose(n.input(n.normal(1, 8, 8, 16) + means), perm=[0, 3, 1, 2])
    return n.conv(n.Add(x, -means.reshape(16, 1, 1)))


def in_a_bias(mean):
    def build(n):
        weights = n.normal(16, 16, 3, 3, scale=0.1)
        bias = -mean * weights.sum((1, 2, 3)) + n.normal(16, scale=0.1)
        return n.conv(n.Relu(n.Conv(n.input(n.normal(*MAP, mean=mean)), weights, bias)))

    return build


def means_in_a_bias(n):
    means, weights = np.float32(np.geomspace(1, 9000, 10)), n.normal(10, 48, scale=0.03)
    x = n.input(n.normal(20, 10, scale=10) + means)
    return n.Tanh(n.Add(n.MatMul(x, weights), -means @ weights))


def guarded(test):
    def build(n):
        hole = np.nan if test != "IsInf" else np.inf
        x = n.input(np.where(n.normal(*MAP) > 1, np.float32(hole), n.normal(*MAP)))
        if test == "Greater":
            return n.conv(n.Where(n.Greater(x, 0.0), x, 0.0))
        if test == "a mask":
            return n.conv(n.Where(n.input(np.isfinite(n.inputs[x])), x, 0.0))
        is_bad = n.Not(n.Equal(x, x)) if test == "Equal" else getattr(n, test)(x)
        return n.conv(n.Where(is_bad, 0.0, n.Mul(x, 0.5)))

    return build


def filled_from_the_last_row(n):
    values = n.normal(*MAP)
    values[:, :, 1::2, 3] = np.nan
    x = n.input(values)
    earlier, later = (n.Slice(x, ints(at), ints(at + 7), ints(2)) for at in (0, 1))
    return n.conv(n.Where(n.IsNaN(later), earlier, later))


HARD = {
    "guarded by its own last row": filled_from_the_last_row,
    **{f.__name__: f for f in (local_variance, variance_by_pools, log_spectrum, warp, low_scores)},
    **{f.__name__: f for f in (series_far_from_zero, bounded_exponential, special_token)},
    **{f"shifted by {offset}": shifted_by(offset) for offset in (15, 60, 199, 201, 30000)},
    "shifted by channel": shifted_after_a_transpose,
    **{f"a mean of {mean} in a bias": in_a_bias(mean) for mean in (40, 199, 5000)},
    "means in a product's bias": means_in_a_bias,
    **{f"guarded by {x}": guarded(x) for x in ("IsNaN", "IsInf", "Equal", "Greater", "a mask")},
}


@pytest.mark.parametrize("name", HARD)
def test_hard_graphs_meet_the_budget_without_samples(name):
    n = Net()
    outcome = n.outcome(HARD[name](n))
    assert outcome.error < 0.01
    assert max(outcome.summary["measured_error"].values()) < 0.01


@pytest.mark.parametrize(("common", "fused"), [(60, False), (2000, True)])
def test_the_keys_common_part_is_dropped_at_no_cost(common, fused):
    n = Net()
    y, _ = attention(n, common, fused)
    outcome, fastest = n.outcome(y), n.outcome(y, max_error=math.inf)
    assert outcome.error < 0.005 < fastest.error
    assert [remedy["remedy"] for remedy in outcome.summary["remedies"]] == ["subtracted offset"]
    assert outcome.summary["estimated_us"] <= fastest.summary["estimated_us"]


@pytest.mark.parametrize("ends_in", ["a norm", "a layer", "an output"])
def test_a_stream_that_overflows_is_scaled_down_if_its_readers_can_undo_that(ends_in):
    n = Net()
    x = n.Gather(n.normal(50, 32, scale=100), n.input(np.arange(16)))
    normed = n.LayerNormalization(x, np.ones(32, "f"))
    gate, value = (n.MatMul(normed, n.normal(32, 64, scale=gain)) for gain in (0.3, 9000))
    y = n.Add(x, n.MatMul(n.Mul(n.Sigmoid(gate), value), n.normal(64, 32, scale=0.2)))
    if ends_in == "a norm":
        y = n.LayerNormalization(y, np.ones(32, "f"))
    outcome = n.outcome(n.MatMul(y, n.normal(32, 32, scale=1e-3)) if ends_in != "an output" else y)
    remedies = [remedy["remedy"] for remedy in outcome.summary["remedies"]]
    assert outcome.error < 3e-3
    assert remedies == ["float32" if ends_in == "an output" else "scaled values"]


def test_keys_that_are_an_output_keep_their_offset():
    n = Net()
    outcome = n.outcome(*attention(n, 200, fused=False))
    assert outcome.error < 0.01


def test_a_flat_picture_is_centred_and_its_layers_stay_in_float16():
    n = Net()
    padded = n.Pad(n.input(picture(n)), ints(0, 0, 1, 1, 0, 0, 1, 1), mode="edge")
    layer = n.Conv(padded, n.normal(16, 3, 3, 3))
    outcome = n.outcome(n.conv(n.InstanceNormalization(layer, np.ones(16, "f"), np.zeros(16, "f"))))
    assert outcome.error < 0.003
    assert layer not in outcome.wide


def test_a_large_exact_product_runs_on_the_npu_in_halves():
    n = Net()
    y = n.Conv(n.input(n.normal(1, 128, 16, 16)), n.normal(128, 128, 3, 3, scale=0.03))
    outcome = n.outcome(y, max_error=1e-5)
    assert outcome.error < 1e-5
    assert "npu.Conv2D" not in outcome.summary["host_ops"]
    assert "product in two halves" in [remedy["remedy"] for remedy in outcome.summary["remedies"]]


@pytest.mark.parametrize("budget", [1e-2, 6e-4, 2e-4, 1e-5])
def test_the_budget_is_met_and_the_measured_error_does_not_flatter(budget):
    n = Net()
    y = n.conv(n.Tanh(n.conv(n.Relu(n.conv(n.input(n.normal(*MAP)))))))
    outcome = n.outcome(y, samples=True, max_error=budget)
    measured = outcome.summary["measured_error"][y]
    assert max(outcome.error, measured) <= budget
    assert outcome.error < 1.5 * measured + 2e-6
    assert outcome.summary["measured_on"]["samples"] == 1


@pytest.mark.parametrize("op", ["Exp", "Softmax", "GlobalAveragePool", "Sigmoid", "Tanh"])
def test_the_measured_error_is_within_a_factor_of_two_of_the_simulator_s(op):
    n = Net()
    y = n.conv(getattr(n, op)(n.Relu(n.conv(n.input(n.normal(1, 16, 48, 48))))))
    outcome = n.outcome(y, samples=True, max_error=math.inf)
    assert 0.5 < outcome.error / outcome.summary["measured_error"][y] < 2


@pytest.mark.parametrize("scale", [1e-5, 1e-4])
@pytest.mark.parametrize(
    "operator",
    [
        lambda n, x: n.LpNormalization(x, axis=1),
        lambda n, x: n.InstanceNormalization(x, np.ones(16, "f"), np.zeros(16, "f"), epsilon=1e-12),
        lambda n, x: n.Sqrt(n.Relu(x)),
        lambda n, x: n.Pow(n.Abs(x), 0.5),
    ],
    ids=["l2", "instance", "sqrt", "pow"],
)
def test_samples_below_the_range_of_a_root_are_within_the_budget(operator, scale):
    n = Net()
    y = n.conv(operator(n, n.conv(n.input(n.normal(1, 16, 48, 48, scale=scale)))))
    assert n.outcome(y, samples=True).error < 0.01


def test_every_sample_is_held_to_the_budget():
    n = Net()
    y = n.conv(n.Sub(n.input(near := n.normal(*MAP, mean=800)), n.input(near + n.normal(*MAP))))
    easy = [{name: n.normal(*MAP, scale=size) for name in n.inputs} for size in (1, 1e-2, 2e3)]
    assert n.outcome(y, calibration=iter([*easy, n.inputs, easy[0]])).error < 1e-3


def test_samples_without_padding_do_not_hide_a_mask():
    n = Net()
    kept = n.input((np.arange(8) < 5).astype(np.float32))
    y = n.Softmax(n.Add(n.conv(n.input(n.normal(*MAP))), n.Mul(n.Sub(1.0, kept), LOWEST)))
    outcome = n.outcome(y, calibration=[n.inputs | {kept: np.ones(8, "f")}])
    assert outcome.error < 3e-3
    assert y not in outcome.wide


def test_a_mask_of_minus_ten_thousand_is_not_taken_for_integers():
    n = Net()
    hidden = n.Cast(n.input(np.arange(8) > 4), to=FLOAT)
    outcome = n.outcome(
        n.conv(n.Softmax(n.Add(n.conv(n.input(n.normal(*MAP))), n.Mul(hidden, -1e4))))
    )
    assert (outcome.error < 3e-3, outcome.wide) == (True, {})


def test_a_probe_on_which_float32_is_unstable_promotes_nothing():
    n = Net()
    y = n.Sigmoid(n.conv(n.input(n.normal(*MAP))))
    for _ in range(40):  # The logistic map is chaotic.
        y = n.Mul(n.Mul(y, n.Sub(1.0, y)), 3.99)
    summary = n.outcome(y).summary
    assert (summary["wide_layers"], summary["measured_error"]) == ([], {})


def test_an_arg_max_tells_apart_scores_that_float16_would_tie():
    n = Net()
    bias = np.float32(1000 + np.arange(16) / 64)
    scores = n.Add(n.MatMul(n.input(np.ones((4, 16), "f")), np.zeros((16, 16), "f")), bias)
    assert n.outcome(n.ArgMax(scores, axis=1)).error == 0


def test_a_graph_declared_in_float16_is_computed_as_written():
    graph = irc.parse("""graph g(x: float16[1, 16, 8, 8]) {
      k = Const(value=1000) : float16[]  a = Sub(x, k)  y = Exp(a)  return y }""")
    summary = irc.compile(graph, max_error=1e-6).summary()
    assert (summary["wide_layers"], summary["remedies"]) == ([], [])


@pytest.mark.parametrize(
    ("keep", "old", "size", "remedies"),
    [
        (0.5, "Mul(a, h)", 1, []),
        *((0.995, "Mul(a, h)", size, ["paired state"]) for size in (1, 1e-4, 2e4)),
        (0.995, "Div(h, inverse)", 1, ["float32"]),
    ],
)
def test_only_a_state_with_a_long_memory_gets_a_remedy(keep, old, size, remedies):
    graph = irc.parse(f"""graph g(x: float32[1, 32, 16, 16], h: float32[1, 32, 16, 16]) {{
      a = Const(value={keep}) : float32[]  b = Const(value={1 - keep}) : float32[]
      inverse = Const(value={1 / keep}) : float32[]
      new = Mul(b, x)  old = {old}  next = Add(new, old)  y = Neg(next)  return y, next }}""")
    program = irc.compile(graph, states={"h": "next"})
    x = np.linspace(size, 2 * size, 32 * 256, dtype="f").reshape(1, 32, 16, 16)
    with irc.Session(program) as session:
        feed = session.feed()
        *_, last = (feed.push({"x": x})["y"] for _ in range(400))
        assert relative_error(feed.state()["h"], x * (1 - keep**400)) < 2e-3
    assert relative_error(last, -x * (1 - keep**400)) < 2e-3
    assert [remedy["remedy"] for remedy in program.summary()["remedies"]] == remedies
    assert bool(program.summary()["host_ops"]) == ("float32" in remedies)


def test_a_long_memory_through_a_product_is_kept_in_float32():
    graph = irc.parse(f"""graph g(x: float32[4, 32], h: float32[4, 32]) {{
      a = Const(value={(0.998 * np.eye(32)).tolist()}) : float32[32, 32]
      b = Const(value=0.002) : float32[]
      new = Mul(b, x)  old = MatMul(h, a)  next = Add(new, old)
      y = Neg(next)  return y, next }}""")
    x = np.linspace(1, 2, 128, dtype="f").reshape(4, 32)
    with irc.Session(irc.compile(graph, states={"h": "next"})) as session:
        feed = session.feed()
        *_, last = (feed.push({"x": x})["y"] for _ in range(900))
    assert relative_error(last, -x * (1 - 0.998**900)) < 2e-3


@pytest.mark.parametrize("precision", [Precision.FLOAT16, Precision.BFLOAT16])
def test_the_model_rounds_as_the_dtype_does(precision):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=100_000) * 2.0 ** rng.integers(-30, 13, 100_000))
    expected = DType(str(precision)).narrow(x).astype(np.float32)
    np.testing.assert_array_equal(rounded(x, precision), expected)


def test_the_file_and_the_summary_give_the_error_and_the_remedies(tmp_path):
    n = Net()
    y = low_scores(n)
    graph = from_model(model_of(n.nodes, n.inputs, n.constants, [y]))
    graph_path, files = tmp_path / "m.ir", [tmp_path / "a.npu", tmp_path / "b.npu"]
    graph_path.write_text(str(graph))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        printed = [command("compile", graph_path, "-o", file).out for file in files]
    assert "seeded probes" in printed[0] and "float32, for an estimated" in printed[0]
    assert files[0].read_bytes() == files[1].read_bytes()
    loaded, compiled = irc.Program.load(files[0]).summary(), irc.compile(graph).summary()
    assert loaded["measured_error"] == compiled["measured_error"] != {}
    assert [y] == loaded["remedies"][0]["layers"]
    command("compile", graph_path, "-o", files[1], "--max-error", "inf")
    assert irc.Program.load(files[1]).summary()["measured_error"][y] > 0.1


def test_an_error_that_many_small_roundings_add_up_to_is_remedied():
    n = Net()
    x = y = n.input(n.normal(*MAP))
    for _ in range(40):
        y = n.Add(y, n.Mul(n.Tanh(n.Add(y, 0.3)), 0.002))
    outcome = n.outcome(n.Sub(y, x))
    assert (outcome.error < 0.01, outcome.warnings) == (True, [])
    assert max(outcome.summary["measured_error"].values()) < 0.01


def test_a_shift_after_an_activation_is_measured_as_rounded_under_int8():
    n = Net()
    sparse = n.input(np.maximum(n.normal(1, 32, 32, 32) - 3, 0))
    gate = n.Sigmoid(n.Conv(sparse, n.normal(32, 32, 3, 3, scale=0.06)))
    y = n.Conv(n.Sub(gate, 0.5), n.normal(32, 32, 3, 3, scale=0.06))
    outcome = n.outcome(y, samples=True, precision="int8")
    assert outcome.error < 3 * outcome.summary["measured_error"][y]
