"""What the accuracy passes keep in float32, and what it leaves to the NPU."""

import warnings

import numpy as np
import pytest

import irc
from irc.frontend.onnx import from_model
from irc.ir.save import save
from irc.testing import refused
from tests.commands import command
from tests.frontend.onnx.models import model_of
from tests.passes.precision.nets import FLOAT, INT64, LOWEST, Net

MAP = (1, 16, 8, 8)


def inner(n, scale=1.0):
    return n.conv(n.input(n.normal(*MAP, scale=scale)))


def peaks_of_a_layer(n):
    y = n.Softmax(inner(n), axis=1)
    return n.Mul(y, n.Cast(n.Equal(n.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4), y), to=FLOAT))


def equal_to_a_rounded_constant(n):
    return n.Cast(n.Equal(n.Min(n.Sign(inner(n)), 0.1), 0.1), to=FLOAT)


def positions_by_a_product(n):
    positions = n.Cast(n.input(np.arange(5000, 5008).reshape(1, 8)), to=FLOAT)
    return n.Sin(n.MatMul(np.float32(1e4 ** -(np.arange(16) / 16))[:, None], positions))


def angles_of_a_float_input(n):
    return n.Cos(n.Mul(n.input(np.float32([[981.3], [17.7]])), n.normal(1, 16)))


def one_hot_times_positions(n):
    hot = n.Cast(n.input(np.eye(16, dtype=bool)), to=FLOAT)
    return n.Sub(n.MatMul(hot, np.float32(np.arange(16) + 70001)[:, None]), 70000.0)


def log_of_a_complement(n):
    return n.Log(n.Sub(1.0, n.Sigmoid(n.Add(inner(n), 8.0))))


def variance_from_moments(n):
    y = inner(n, 300)
    mean = n.ReduceMean(y, axes=[1])
    return n.Sqrt(n.Sub(n.ReduceMean(n.Mul(y, y), axes=[1]), n.Mul(mean, mean)))


def huge_then_tiny_factor(n):
    return n.conv(n.Relu(n.Mul(n.input(n.normal(*MAP)), 1e7)), 1e-7)


def tiny_then_huge_layer(n):
    return n.conv(n.conv(n.Relu(n.conv(n.input(n.normal(*MAP)), 1e-7)), 1e7))


def large_mean_in_steps(n):
    return n.conv(n.Div(n.Sub(n.input(n.normal(*MAP, scale=0.05, mean=37)), 37.0), 0.05))


def peaks_by_a_difference(n):
    x = n.input(n.normal(*MAP))
    return n.Equal(n.Sub(n.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), x), 0.0)


def one_faint_channel(n):
    gains = np.float32([1e8] + [1] * 15).reshape(16, 1, 1)
    y = n.Conv(n.input(n.normal(*MAP)), n.normal(16, 16, 1, 1) / gains[..., None])
    return n.Mul(n.Relu(y), gains)


def batch_norm_with_a_tiny_factor(n):
    ones = np.ones(16, np.float32)
    x = n.input(n.normal(*MAP, scale=1e4))
    return n.BatchNormalization(x, ones * 1e-3, ones * 0, ones * 0, ones * 1e8)


def batch_norm_with_one_large_mean(n):
    ones, mean = np.ones(16, np.float32), np.float32([3000.3] + [0] * 15)
    x = n.input(n.normal(*MAP) + mean[:, None, None])
    return n.BatchNormalization(x, ones, ones * 0, mean, ones)


def input_less_its_own_mean(n):
    x = n.input(n.normal(*MAP, mean=1000))
    return n.conv(n.Sub(x, n.ReduceMean(x, axes=[2, 3])))


def mean_of_large_squares(n):
    y = inner(n, 150)
    return n.ReduceMean(n.Mul(y, y), axes=[2, 3])


def length_by_a_product(n):
    x = n.input(n.normal(1, 64, scale=100))
    return n.Sqrt(n.MatMul(x, n.Transpose(x)))


def masked_maximum(n):
    kept = n.input(n.normal(*MAP) > -1)
    return n.conv(n.ReduceMax(n.Where(kept, inner(n), -1e9), axes=[2, 3]))


@pytest.mark.parametrize(
    "build",
    [
        peaks_of_a_layer,
        equal_to_a_rounded_constant,
        positions_by_a_product,
        angles_of_a_float_input,
        one_hot_times_positions,
        log_of_a_complement,
        variance_from_moments,
        huge_then_tiny_factor,
        tiny_then_huge_layer,
        large_mean_in_steps,
        peaks_by_a_difference,
        one_faint_channel,
        batch_norm_with_a_tiny_factor,
        batch_norm_with_one_large_mean,
        input_less_its_own_mean,
        mean_of_large_squares,
        length_by_a_product,
        masked_maximum,
    ],
)
def test_hard_graphs_are_right_without_samples(build):
    n = Net()
    outcome = n.outcome(build(n))
    assert outcome.error < 3e-3
    assert outcome.warnings == []


def test_a_share_of_its_own_mean_leaves_what_it_scales_in_float16():
    n = Net()
    x = inner(n)
    lengths = n.ReduceL2(x, axes=[2, 3])
    scaled = n.Mul(x, n.Div(lengths, n.Add(n.ReduceMean(lengths, axes=[1]), 1e-6)))
    outcome = n.outcome(last := n.conv(scaled))
    assert outcome.error < 3e-3
    assert outcome.wide.keys().isdisjoint({scaled, last})


def test_an_index_stays_exact_beside_a_layer_s_offset():
    n = Net()
    heat = n.normal(1, 16, 100, 100, scale=0.1)
    heat[0, :, 97, 51] = 9
    index = n.Cast(n.ArgMax(n.Reshape(n.input(heat), np.array([1, 16, -1])), axis=2), to=FLOAT)
    offset = n.ReduceMax(inner(n), axes=[2, 3], keepdims=0)
    row = n.Floor(n.Div(index, 100.0))
    column = n.Sub(index, n.Mul(row, 100.0))
    assert (
        n.outcome(n.Cast(column, to=INT64), n.Add(n.Squeeze(column, np.array([2])), offset)).error
        < 1e-4
    )


MASKS = {
    "scaled": lambda n, s, kept: n.Add(
        s, n.Mul(n.Sub(1.0, n.Cast(n.input(+kept), to=FLOAT)), LOWEST)
    ),
    "subtracted": lambda n, s, kept: n.Sub(s, n.Mul(n.Cast(n.input(1 - kept), to=FLOAT), 1e9)),
    "selected": lambda n, s, kept: n.Where(n.input(kept > 0), s, LOWEST),
    "constant": lambda n, s, kept: n.Add(s, np.float32(1 - kept) * -1e12),
    "given": lambda n, s, kept: n.Add(n.input(np.float32(1 - kept) * LOWEST), s),
    "then scaled": lambda n, s, kept: n.Div(n.Where(n.input(kept > 0), s, -1e30), 8.0),
    "floored": lambda n, s, kept: n.Max(MASKS["scaled"](n, s, kept), LOWEST),
    "three": lambda n, s, kept: MASKS["given"](
        n, MASKS["constant"](n, MASKS["selected"](n, s, kept), kept), kept
    ),
}


@pytest.mark.parametrize("spelling", MASKS)
def test_a_mask_is_clamped_and_leaves_the_layers_in_float16(spelling):
    n = Net()
    softmax = n.Softmax(MASKS[spelling](n, scores := inner(n), np.array([1] * 5 + [0] * 3)))
    outcome = n.outcome(last := n.conv(softmax))
    assert outcome.error < 3e-3
    assert outcome.wide.keys().isdisjoint({scores, softmax, last})


def test_a_row_that_is_masked_whole_stays_uniform():
    n = Net()
    assert n.outcome(n.Softmax(MASKS["scaled"](n, inner(n), np.zeros(8, int)))).error < 1e-3


@pytest.mark.parametrize("layer", [False, True])
def test_a_mask_still_outweighs_large_scores(layer):
    n = Net()
    x = n.input(n.normal(*MAP, scale=2e4))
    masked = MASKS["constant"](n, n.conv(x) if layer else x, np.array([1] + [0] * 7))
    assert n.outcome(n.Softmax(masked), samples=layer).error < 1e-3


def test_a_mask_that_shows_in_an_output_is_not_clamped():
    n = Net()
    masked = MASKS["constant"](n, inner(n), np.array([1] * 5 + [0] * 3))
    assert n.outcome(n.LogSoftmax(masked), n.Softmax(masked)).error < 3e-3


def test_one_wide_layer_leaves_the_others_narrow():
    n = Net()
    tiny = n.conv(n.Relu(inner(n)), 1e-7)
    huge = n.conv(n.LeakyRelu(tiny), 1e7)
    outcome = n.outcome(n.conv(n.Relu(huge)))
    assert outcome.error < 3e-3
    assert set(outcome.summary["host_ops"]) <= {"Cast", "LeakyRelu"}
    assert [name for name in outcome.wide if name.startswith("conv")] == [tiny, huge]


def test_a_wide_activation_does_not_take_its_layer_along():
    n = Net()
    outcome = n.outcome(log := n.Log(sigmoid := n.Sigmoid(inner(n))))
    assert list(outcome.wide) == [sigmoid, log]


def test_a_tiny_branch_of_a_sum_stays_on_the_npu():
    n = Net()
    y = inner(n)
    outcome = n.outcome(n.Add(y, n.Mul(n.Relu(n.conv(y)), 1e-6)))
    assert (outcome.wide, outcome.summary["host_ops"]) == ({}, [])


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8"])
def test_a_layer_is_kept_in_float32_by_name(precision):
    n = Net()
    first = n.conv(n.input(n.normal(*MAP, scale=1e4)), 100)
    second = n.conv(first, 1e-3)
    outcome = n.outcome(second, keep_float32=["conv*"], precision=precision)
    assert outcome.error < 1e-3
    assert outcome.wide == dict.fromkeys([first, second], "it was asked for by name")
    with refused("unknown-layer"):
        n.outcome(second, keep_float32=["third"])


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_samples_show_what_constants_cannot(scale):
    n = Net()
    y = n.conv(n.Relu(inner(n, scale)))
    outcome = n.outcome(y, samples=True)
    assert outcome.error < 1e-3
    assert (outcome.summary["host_ops"], outcome.warnings) == ([], [])
    if scale > 1:
        with pytest.raises(irc.IrcError, match=r"float16-overflow.*x0"):
            n.outcome(y)
    else:
        assert n.outcome(y).warnings[0].startswith("x0 reaches only")


def test_an_input_that_varies_little_about_a_large_mean_is_warned_of():
    graph = irc.parse("graph g(x: float32[1, 16, 32, 32]) { y = Relu(x) z = Neg(y) return z }")
    noise = np.random.default_rng(0).normal(size=(1, 16, 32, 32)).astype(np.float32)
    with irc.Session(irc.compile(graph)) as session, warnings.catch_warnings():
        warnings.simplefilter("error")
        for fine in (noise + 10, np.full_like(noise, 1000.3)):
            session.run({"x": fine})
        with pytest.warns(irc.IrcWarning, match="x varies by only 0.99. about 1000"):
            session.run({"x": noise + 1000})


def test_a_quiet_sample_counts_wherever_it_comes_in_a_stream():
    n = Net()
    y = n.Add(inner(n, 1e-7), inner(n, 1e-7))
    loud = {name: x * 1e5 for name, x in n.inputs.items()}
    assert n.outcome(y, calibration=iter([loud, n.inputs, loud])).error < 1e-3


def test_samples_show_a_difference_of_near_values():
    n = Net()
    near = n.normal(*MAP, mean=500)
    difference = n.Sub(n.input(near), n.input(near + n.normal(*MAP)))
    outcome = n.outcome(n.conv(difference), samples=True)
    assert outcome.error < 1e-3
    assert list(outcome.wide) == [difference]


@pytest.mark.parametrize("precision", ["float16", "tf32", "bfloat16"])
def test_samples_move_a_small_product_to_the_host_under_any_precision(precision):
    n = Net()
    weights = n.normal(16, 16)
    y = n.MatMul(n.input(n.normal(8, 16, mean=500)), weights - weights.mean(0))
    assert n.outcome(y, precision=precision, max_error=np.inf).error > 0.05
    assert n.outcome(y, precision=precision, samples=True).error < 1e-3


@pytest.mark.parametrize("samples", [False, True])
def test_a_layer_is_made_exact_where_a_later_node_magnifies_its_rounding(samples):
    n = Net()
    layer = n.conv(n.input(n.normal(1, 64, 40, 40)), channels=64)
    outcome = n.outcome(n.Sin(n.Mul(n.Tanh(layer), 900.0)), samples=samples)
    assert (outcome.error < 1e-3, outcome.warnings) == (True, [])


def test_the_command_line_shows_ranges_and_reasons(tmp_path):
    n = Net()
    y = n.Log(n.Sigmoid(inner(n)))
    save(from_model(model_of(n.nodes, n.inputs, n.constants, [y])), path := tmp_path / "m.ir")
    assert (
        "// range 0 to 1; float32: the Log"
        in command("opt", path, "--passes", "require-float32").out
    )
    compiled = command("compile", path, "-o", tmp_path / "m.npu", "--keep-float32", "conv0")
    assert "conv0: it was asked for by name" in compiled.out
