"""Softmax, Exp and attention on the NPU, against `irc.evaluate`."""

import numpy as np
import pytest

import irc
from irc import ops
from irc.program.steps import Batch, PackWeights
from tests.compiling import (
    assert_within_board_limits,
    matching_program,
    relative_error,
    run,
    uses_ppu,
)


def attention(heads, queries, keys, size, *, batch=1, spread=1.0, masked=None, dtype="float32"):
    """A block with its projections. `masked` is given the builder and the scores."""
    rng, width, b = np.random.default_rng(0), heads * size, irc.Builder("g")

    def const(values):
        return b.const(f"c{rng.integers(1 << 30)}", np.asarray(values, dtype))

    def projected(x, gain=1.0):
        return b.add(ops.MatMul(), x, const(rng.normal(0, gain / width**0.5, (width, width))))

    def split(x, tokens, perm):
        parted = b.add(ops.Reshape(shape=(batch, tokens, heads, size)), x)
        return b.add(ops.Transpose(perm=perm), parted)

    x, context = (b.input(n, dtype, (batch, t, width)) for n, t in (("x", queries), ("c", keys)))
    q = split(projected(x, spread), queries, (0, 2, 1, 3))
    k = split(projected(context), keys, (0, 2, 3, 1))
    v = split(projected(context), keys, (0, 2, 1, 3))
    scores = b.add(ops.Mul(), b.add(ops.MatMul(), q, k), const(size**-0.5))
    scores = masked(b, const, scores) if masked else scores
    mixed = b.add(ops.MatMul(), b.add(ops.Softmax(), scores), v)
    joined = b.add(ops.Transpose(perm=(0, 2, 1, 3)), mixed)
    return b.build(projected(b.add(ops.Reshape(shape=(batch, queries, width)), joined)))


def normal_inputs(graph):
    rng = np.random.default_rng(1)
    return {n: t.dtype.narrow(rng.normal(size=t.shape)) for n, t in graph.inputs.items()}


def resident(graph, tolerance=3e-3, inputs=None, **options):
    program = matching_program(graph, tolerance, inputs or normal_inputs(graph), **options)
    assert program.summary()["host_ops"] == []
    assert not any(isinstance(step, PackWeights) for step in program.steps)
    assert_within_board_limits(program)
    return program


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "size", "batch"),
    [
        (3, 197, 197, 64, 1),  # with a class token
        (2, 600, 77, 40, 1),  # across two sequences, with heads that end inside an atom pair
        (3, 49, 49, 32, 16),  # in windows
        (1, 500, 530, 20, 1),
        (2, 300, 90, 12, 2),
    ],
)
def test_attention_stays_on_the_npu(heads, queries, keys, size, batch):
    program = resident(attention(heads, queries, keys, size, batch=batch))
    assert sum(isinstance(step, Batch) for step in program.steps) == 1


@pytest.mark.parametrize("spread", [0.1, 4, 12])
@pytest.mark.parametrize("keys", [200, 1400])
def test_flat_and_peaked_rows(spread, keys):
    resident(attention(2, 200, keys, 32, spread=spread), 6e-3)


def test_three_cores_agree():
    resident(attention(3, 197, 197, 64), cores=3)


def far_below_zero(b, const, scores):
    """A maximum that saw a padding channel, which holds 0, would lose all these scores."""
    return b.add(ops.Add(), scores, const(np.random.default_rng(2).normal(-25, 2, (3, 64, 197))))


@pytest.mark.parametrize("cores", [1, 3])
def test_biased_scores_are_written_once_and_swept_once(cores):
    graph = attention(3, 64, 197, 32, batch=8, masked=far_below_zero)
    program = resident(graph, 6e-3, cores=cores)
    working = [program.layers[index] for index in sorted({task.layer for task in program.tasks})]
    whole = [layer.operator for layer in working if layer.type.size >= 8 * 3 * 64 * 197]
    assert whole == ["npu.MatMul", "npu.Fused"]


def test_a_softmax_over_frames_finds_its_maxima_by_a_pool():
    """The scores are far below 0, so a maximum that saw a padding channel would lose them all."""
    graph = between_layers("Softmax(a, axis=1)", [2, 300, 3, 8, 8])
    x = np.round(2 * normal_inputs(graph)["x"]) * 2.5 - 50
    assert uses_ppu(resident(graph, 3e-3, {"x": x}))


def biased(b, const, scores):
    return b.add(ops.Add(), scores, const(np.random.default_rng(2).normal(size=(2, 200, 200))))


def causal(b, const, scores):
    return b.add(ops.Add(), scores, const(np.triu(np.full((200, 200), -np.inf), 1)))


def selected(b, const, scores):
    return b.add(ops.Select(), b.const("seen", np.tri(200, dtype=bool)), scores, const(-1e4))


def capped(b, const, scores):
    return b.add(ops.Mul(), b.add(ops.Tanh(), scores), const(5))


def padded(b, const, scores):
    return b.add(ops.Add(), scores, b.input("mask", "float32", (1, 1, 1, 200)))


def with_padding(graph):
    inputs = normal_inputs(graph)
    if "mask" in inputs:
        inputs["mask"] = np.where(inputs["mask"] > 0, 0, -np.inf).astype(np.float32)
    return inputs


MASKS = [biased, causal, selected, capped, padded]


@pytest.mark.parametrize("masked", MASKS)
def test_masks_and_biases(masked):
    graph = attention(2, 200, 200, 32, masked=masked)
    program = matching_program(graph, inputs=with_padding(graph))
    assert program.summary()["host_ops"] == (["Clip"] if masked is padded else [])  # of the input


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_scores_that_hold_the_logarithm_of_zero(dtype):
    def weighted(b, const, scores):
        return b.add(ops.Log(), b.add(ops.Relu(), scores))

    alone = irc.parse(f"""graph g(x: {dtype}[1, 32, 24, 24] NCHW) {{
        r = Relu(x) l = Log(r) s = Softmax(l, axis=1)
        w = Const(seed=1) : {dtype}[32, 32, 1, 1] NCHW
        y = Conv2D(s, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW") return y }}""")
    for graph in (alone, attention(2, 200, 200, 32, masked=weighted, dtype=dtype)):
        program = matching_program(graph, 3e-3, normal_inputs(graph))
        assert "Softmax" not in program.summary()["host_ops"]


@pytest.mark.parametrize("floor", [-np.inf, -65504])
def test_a_row_that_is_masked_whole_stays_finite(floor):
    def mask(b, const, scores):
        return b.add(ops.Add(), scores, const(np.triu(np.full((200, 200), floor))))

    graph = attention(2, 200, 200, 32, masked=mask, dtype="float16")
    inputs = normal_inputs(graph)
    ((got,), (wanted,)) = run(graph, inputs)[1].values(), irc.evaluate(graph, inputs).values()
    assert np.isfinite(got).all() and relative_error(got[:, 1:], wanted[:, 1:]) < 3e-3


def test_an_infinite_mask_in_float16():
    resident(attention(2, 200, 200, 32, masked=causal, dtype="float16"))


@pytest.mark.parametrize("masked", [None, *MASKS])
def test_tiles_of_queries(masked, monkeypatch):
    monkeypatch.setattr("irc.passes.lower.tile_attention._MOST_SCORES", 40_000)
    graph = attention(2, 200, 200, 32, masked=masked)
    program = matching_program(graph, inputs=with_padding(graph))
    assert not any(layer.type.size >= 2 * 200 * 200 for layer in program.layers)


@pytest.mark.slow
def test_scratch_grows_only_as_the_tokens_do():
    small, large = (irc.compile(attention(2, n, n, 32)).summary() for n in (2048, 4096))
    assert large["host_ops"] == [] and large["scratch_bytes"] < 1.5 * small["scratch_bytes"]


def test_a_sink_leaves_the_other_keys_their_weight():
    """One key leads by 10, and all the others together still weigh 6%."""

    def sink(b, const, scores):
        return b.add(ops.Add(), scores, const(10 * np.eye(1, 1400)))

    resident(attention(1, 100, 1400, 32, spread=0.1, masked=sink), 5e-3)


def test_the_sum_of_many_large_values_does_not_overflow():
    graph = attention(1, 100, 1400, 32, spread=0.001)
    inputs = normal_inputs(graph)
    resident(graph, inputs=inputs | {"c": inputs["c"] + 100})


def test_with_proven_modes_only_the_host_packs():
    graph = attention(2, 200, 200, 32)
    program = matching_program(graph, inputs=normal_inputs(graph), proven_only=True)
    assert any(isinstance(step, PackWeights) for step in program.steps)
    assert not program.summary()["unproven_modes"]


def between_layers(op, shape):
    return irc.parse(f"""graph g(x: float32{shape}) {{
        a = LeakyRelu(x, negative_slope=0.9)
        b = {op}
        y = LeakyRelu(b, negative_slope=0.9)
        return y
    }}""")


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ([1, 81, 40, 40], 1),
        ([1, 48, 30, 40], 1),
        ([2, 64, 3, 16, 16], 1),
        ([600, 300], 1),
        ([1, 8, 256, 64], 2),
        ([1, 8, 64, 256], -1),
        ([256, 32, 4, 4], 0),
    ],
)
def test_a_softmax_on_any_axis(shape, axis):
    resident(between_layers(f"Softmax(a, axis={axis})", shape), 2e-3)


def test_the_expected_bin_of_a_box_decoder_takes_nine_passes():
    graph = irc.parse("""graph g(x: float32[1, 16, 4, 2100] NCHW) {
        a = Neg(x)  p = Softmax(a, axis=1)
        counts = Const(value=[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]) : float32[16]
        bins = Reshape(counts, shape=[1, 16, 1, 1], format="NCHW")
        y = Conv2D(p, bins, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
        return y
    }""")
    program = matching_program(graph, 2e-3, {"x": 6 * normal_inputs(graph)["x"]})
    assert program.summary()["host_ops"] == []
    assert len({task.layer for task in program.tasks} - {program.tasks[0].layer}) == 9


def test_a_long_tail_of_small_probabilities_keeps_its_weight():
    graph = between_layers("Softmax(a, axis=1)", [1, 8000, 8, 8])
    resident(graph, 4e-3, {"x": 3 * normal_inputs(graph)["x"]})


def test_a_small_softmax_stays_on_the_host():
    graph = irc.parse("graph g(x: float32[1, 400]) { a = Relu(x)  y = Softmax(a)  return y }")
    assert "Softmax" in irc.compile(graph).summary()["host_ops"]


def test_the_slow_clock_leaves_more_to_the_host():
    graph = attention(2, 96, 96, 32)
    fast, slow = (irc.compile(graph, target=t).summary()["host_ops"] for t in ("rknpu", "rocket"))
    assert not fast and "Softmax" in slow


@pytest.mark.parametrize(
    ("proven_only", "sweeps", "rtol", "atol"), [(False, 1, 2e-3, 1e-7), (True, 4, 1e-2, 1e-5)]
)
def test_exp_is_accurate_relative_to_each_value(proven_only, sweeps, rtol, atol):
    graph = irc.parse("graph g(x: float16[1, 16, 64, 64]) { y = Exp(x)  return y }")
    x = np.linspace(-30, 11, 1 << 16).astype(np.float16).reshape(1, 16, 64, 64)
    program, outputs = run(graph, {"x": x}, proven_only=proven_only)
    assert program.summary()["host_ops"] == [] and len(program.tasks) == sweeps
    got, wanted = outputs["y"].astype(float), np.exp(x.astype(float))
    np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol)
    assert relative_error(got[x > -2] / wanted[x > -2], np.ones((x > -2).sum())) < rtol / 3


@pytest.mark.parametrize("lead", [8, 11, 13])
@pytest.mark.parametrize("keys", [500, 1400])
def test_one_table_keeps_a_tail_that_is_far_below_a_sink(keys, lead):
    """Only the tail's values are not 0, so the result shows any weight that the tail loses."""
    graph = irc.parse(f"""graph g(s: float16[2, 64, {keys}], v: float16[2, {keys}, 32]) {{
        a = Neg(s)  p = Softmax(a)  w = Neg(v)  y = MatMul(p, w)  return y
    }}""")
    scores = np.random.default_rng(0).normal(lead, 0.3, (2, 64, keys)).astype(np.float16)
    values = np.full((2, keys, 32), 100, np.float16)
    scores[..., 0] = values[:, 0] = 0
    program = resident(graph, inputs={"s": scores, "v": values})
    assert sum(layer.route.count("EW table") for layer in program.layers) == 1


@pytest.mark.filterwarnings("ignore:.*calibrat:irc.IrcWarning")
def test_attention_stays_on_the_npu_when_int8_is_asked_for():
    graph = attention(2, 200, 200, 32)
    inputs = normal_inputs(graph)
    program = matching_program(graph, 0.05, inputs, precision="int8", calibration=[inputs])
    assert "Softmax" not in program.summary()["host_ops"]
