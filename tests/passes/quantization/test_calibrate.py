"""Float graphs under the precision int8."""

import numpy as np
import pytest

import irc
from irc.passes.quantization.layer_errors import layer_errors
from tests.codegen import test_random_graphs
from tests.compiling import relative_error
from tests.passes.quantization.quantized import (
    CHAIN,
    calibrated,
    compiled,
    conv,
    network,
    samples,
)
from tests.tiers import seeds

MAP, VOLUME = (1, 8, 12, 12), (1, 8, 4, 6, 6)
FIRST, LAST = conv("a", "x", 8, 16), conv("y", "m", 16, 120)
BY_CHANNEL = "k = Const(seed=5) : float32[16, 1, 1]"
SLOPES = f"k = Const(value={np.linspace(-0.5, 2.5, 16).tolist()}) : float32[16]"
POOL = 'ksize=[1, 1, 3, 3], strides=[1, 1, 2, 2], padding="SAME"'
MIDDLES = {
    "relu": "m = Relu(a)",
    "relu6": "m = Clip(a, min=0, max=0.8)",
    "leaky": "m = LeakyRelu(a, negative_slope=0.1)",
    "prelu": f"{SLOPES} m = PRelu(a, k)",
    "max pool": f"m = MaxPool(a, {POOL})",
    "average pool": f"m = AvgPool(a, {POOL}, count_include_pad=true)",
    "average of what is there": f"m = AvgPool(a, {POOL})",
    "relu after a pool": f"p = MaxPool(a, {POOL}) m = Relu(p)",
    "residual": conv("b", "a", 16, 16) + "s = Add(a, b) m = Relu(s)",
    "activation, then residual": conv("b", "a", 16, 16) + "r = Relu(b) m = Add(r, a)",
    "difference": conv("b", "x", 8, 16) + "m = Sub(a, b)",
    "product": conv("b", "x", 8, 16) + "m = Mul(a, b)",
    "maximum": conv("b", "x", 8, 16) + "m = Maximum(a, b)",
    "by channel": f"{BY_CHANNEL} r = Relu(a) s = Mul(r, k) m = Sub(k, s)",
    "constant tensor": "k = Const(seed=1) : float32[1, 16, 12, 12] r = Relu(a) m = Sub(k, r)",
    "concat": conv("b", "a", 16, 5) + conv("c", "a", 16, 11) + "m = Concat(b, c, axis=1)",
    "depthwise": conv("m", "a", 1, 16),
    "slice": "m = Slice(a, starts=[1], ends=[9], axes=[2])",
    "transposed": """w = Const(seed=3) : float32[16, 16, 3, 3] NCHW
        m = Conv2DTranspose(a, w, strides=[1, 1, 2, 2], pads=[1])""",
}


@pytest.mark.parametrize("target", ["rknpu", "rocket"])
@pytest.mark.parametrize("name", MIDDLES)
def test_networks_stay_in_int8_on_the_npu(name, target):
    text = network((2, *MAP[1:]), FIRST, MIDDLES[name].replace("[1, 16, 12", "[2, 16, 12"), LAST)
    result, inputs = calibrated(text, target=target)
    assert (result.host_ops, result.warnings) == ([], [])
    assert all(layer.type.dtype != "float16" for layer in result.program.layers)
    assert all(
        m["evidence"] != "inferred" for m in result.program.summary()["unproven_modes"].values()
    )
    result.assert_bit_exact(inputs)
    assert result.error(inputs) < 0.04


def test_volumes_are_padded_with_the_zero_point_in_depth():
    taps = (3, 3, 3)
    text = network(VOLUME, conv("a", "x", 8, 40, taps), conv("y", "a", 40, 8, taps, stride=2))
    result, inputs = calibrated(text, cores=3)
    assert all(node.op.x_zero_point for node in result.lowered if node.op.name == "npu.Conv2D")
    result.assert_bit_exact(inputs)
    assert result.error(inputs) < 0.02


def test_a_dilation_in_depth_stays_in_one_task():
    dilated = conv("y", "a", 32, 32, (3, 3, 3)).replace(
        "padding=", "dilations=[1, 1, 2, 1, 2], padding="
    )
    result, inputs = calibrated(network((1, 8, 6, 8, 8), conv("a", "x", 8, 32, (1, 1, 1)), dilated))
    assert (result.convolutions, result.host_ops) == ({"a": "int8", "y": "int8"}, [])
    result.assert_bit_exact(inputs)
    assert result.error(inputs) < 0.02


def test_a_wide_first_layer_is_folded_to_fit_one_task():
    result, inputs = calibrated(
        network((1, 3, 4, 30, 30), conv("y", "x", 3, 600, (2, 14, 14), 14)).replace(
            'padding="SAME"', "pads=[1]"
        )
    )
    assert (result.convolutions, result.host_ops) == ({"y": "int8"}, [])
    result.assert_bit_exact(inputs)
    assert result.error(inputs) < 0.02


def test_a_mask_of_infinities_is_left_in_float16():
    mask = "k = Const(value=[0, 0, 0, -inf]) : float32[4] a = Add(x, k) y = Softmax(a)"
    result, inputs = calibrated(network((1, 2, 4), mask))
    assert result.error(inputs) < 0.002


def test_every_dump_is_valid_input_and_gives_about_the_same(tmp_path):
    graph = irc.parse(CHAIN)
    data = samples(graph)
    irc.compile(graph, "int8", calibration=data, dump_dir=tmp_path)
    expected = irc.evaluate(graph, data[0])["y"]
    dumps = {path.stem[3:]: irc.load(path) for path in sorted(tmp_path.glob("*.ir"))}
    for dump in dumps.values():
        assert irc.parse(str(dump)) == dump
        assert relative_error(irc.evaluate(dump, data[0])["y"], expected) < 0.03
    assert "Quantize(" in str(dumps["quantize"])
    assert "multipliers=[" in str(dumps["lower-quantized"])
    compiled(dumps["quantize"]).assert_bit_exact(data[0])


@pytest.mark.parametrize("name", ["residual", "leaky", "relu6", "concat"])
def test_proven_only_leaves_the_unreported_stages_to_float16(name):
    result, inputs = calibrated(network(MAP, FIRST, MIDDLES[name], LAST), proven_only=True)
    assert result.program.summary()["unproven_modes"] == {}
    assert result.error(inputs) < 0.04


@pytest.mark.parametrize("seed", seeds(24, quick=12))
def test_random_networks(seed, monkeypatch):
    if seed % 4:  # mostly without the lookup table, next to which small layers stay in float16
        monkeypatch.setattr(test_random_graphs, "UNARY", test_random_graphs.UNARY[:4])
    graph = test_random_graphs.RandomGraph(seed).build()
    target = ["rknpu", "rocket"][seed // 4 % 2]
    result, inputs = calibrated(graph, target=target)
    [marked] = (record.after for record in result.records if record.name == "quantize")
    outputs = result.run(inputs)
    for name, expected in irc.evaluate(marked, inputs).items():
        assert relative_error(outputs[name], expected) < 0.01
    assert result.error(inputs) < 0.1
    # At rocket's 198 MHz the host can requantize sooner than the NPU multiplies a detour's zeros.
    assert set(result.host_ops) <= ({"npu.Requantize"} if target == "rocket" else set())
    layer_errors(result.records, inputs)


def test_scores_leave_as_exact_sums():
    product = "w = Const(seed=1) : float32[64, 10] y = MatMul(x, w)"
    result, inputs = calibrated(network((3, 64), product))
    assert result.host_ops == []
    assert [str(n.type.dtype) for n in result.lowered if n.op.name == "npu.Conv2D"] == ["int32"]
    assert result.error({"x": np.sign(inputs["x"]).clip(0)}) < 0.01


def one_layer(weights, bias=None, shape=(1, 64, 24, 24)):
    b = irc.Builder()
    x = b.input("x", "float32", shape, "NCHW")
    operands = [b.const("w", weights, "NCHW", "float32")]
    operands += [] if bias is None else [b.const("b", bias, dtype="float32")]
    op = irc.ops.Conv2D(strides=[1] * 4, padding="SAME", data_format="NCHW")
    return b.build(b.add(op, x, *operands, name="y"))


def test_the_bias_takes_off_what_rounding_the_weights_adds():
    weights = np.full((2, 64, 3, 3), 0.4 / 127)  # each of which rounds to 0
    weights[:, 0, 1, 1] = 1
    result, inputs = calibrated(one_layer(weights))
    expected = irc.evaluate(result.source, inputs)["y"]
    assert expected.mean() > 1  # of which the lost weights give 0.68
    assert abs(result.run(inputs)["y"].mean() - expected.mean()) < 0.02


@pytest.mark.parametrize("side", [4, 80])  # int32 sums, and int8
def test_channels_with_next_to_no_weights_keep_their_bias(side):
    weights = np.random.default_rng(0).normal(0, 0.1, (4, 64, 3, 3))
    weights *= np.array([1, 1e-4, 1e-12, 0]).reshape(4, 1, 1, 1)
    result, inputs = calibrated(one_layer(weights, [0, 3, -4, 5], (1, 64, side, side)))
    means = result.run(inputs)["y"].mean((0, 2, 3))
    np.testing.assert_allclose(means[1:], [3, -4, 5], atol=0.06)


def test_data_that_is_all_zeros_still_gives_a_program():
    graph, zeros = irc.parse(CHAIN), {"x": np.zeros(MAP)}
    assert compiled(graph, precision="int8", calibration=[zeros]).error(zeros) < 0.03


def test_a_percentile_ignores_an_outlier_that_ruins_the_full_range():
    graph = irc.parse(network((1, 8, 40, 40), conv("y", "x", 8, 8)))
    data = samples(graph)
    data[1]["x"][0, 0, 0, 0] = 300
    errors = {
        method: compiled(
            graph, precision="int8", calibration=data, ranges=method, max_error=np.inf
        ).error(data[0])
        for method in ("minmax", "percentile")
    }
    assert errors["minmax"] > 0.2
    assert errors["percentile"] < 0.01


def test_least_squared_error_clips_long_tails():
    graph = irc.parse(network((1, 8, 200, 200), "y = LeakyRelu(x)"))
    data = [{"x": np.random.default_rng(0).laplace(size=(1, 8, 200, 200))}]
    minmax, mse = (
        compiled(graph, precision="int8", calibration=data, ranges=method).error(data[0])
        for method in ("minmax", "mse")
    )
    assert mse < minmax < 0.05


@pytest.mark.parametrize("kept", ["second", ["sum"], ("r2",), ["sec*"]])
def test_a_kept_layer_stays_in_float16_by_the_name_of_any_part_of_it(kept):
    result, inputs = calibrated(CHAIN, keep_float=kept)
    assert result.convolutions == {"first": "int8", "second": "float16", "third": "int8"}
    assert (result.host_ops, result.warnings) == ([], [])
    assert result.error(inputs) < 0.02


def test_keeping_every_layer_is_float16():
    result, inputs = calibrated(CHAIN, keep_float="*")
    assert result.error(inputs) < 0.002


@pytest.mark.parametrize(
    ("options", "rule", "words"),
    [
        ({"keep_float": ["secnd"]}, "unknown-layer", "did you mean second"),
        ({"keep_float": [3]}, "option-value", "keep_float"),
        *(({"max_error": e}, "option-value", "max_error") for e in (0, -1, np.nan, "1%", True)),
        ({"ranges": "percentil"}, "option-value", "did you mean percentile"),
        ({"calibration": None}, "calibration-missing", "--calibration"),
    ],
)
def test_bad_options(options, rule, words):
    graph = irc.parse(CHAIN)
    with pytest.raises(irc.IrcError, match=words) as refusal:
        irc.compile(graph, "int8", **{"calibration": samples(graph), **options})
    assert refusal.value.diagnostics[0].rule == rule


@pytest.mark.parametrize("gain", [30, 1000])
@pytest.mark.parametrize("joined_by", ["weights", "a factor", "a bias"])
def test_an_output_keeps_its_narrow_channels(joined_by, gain):
    rng, b = np.random.default_rng(0), irc.Builder("head")
    gains = np.float32([gain] * 4 + [1] * 2).reshape(6, 1, 1)
    weights = rng.normal(0, 32**-0.5, (6, 32, 1, 1)).astype("f")
    filter = b.const("w", weights * gains[..., None] if joined_by == "weights" else weights, "NCHW")
    x = b.input("x", "float32", [1, 32, 56, 56], "NCHW")
    y = b.add(irc.ops.Conv2D(strides=[1] * 4, pads=[0], data_format="NCHW"), x, filter)
    if joined_by != "weights":
        op = irc.ops.Mul() if joined_by == "a factor" else irc.ops.Add()
        y = b.add(op, b.add(irc.ops.Relu(), y), b.const("k", gains * 4 - 3.5))
    graph = b.build(b.add(irc.ops.Reshape(shape=[1, 6, -1]), y))
    result, inputs = calibrated(graph)
    [got], [expected] = result.run(inputs).values(), irc.evaluate(graph, inputs).values()
    assert relative_error(got[:, 4:], expected[:, 4:]) < 0.03


def test_a_layer_that_stays_float_is_widened_if_the_samples_overflow_it():
    graph = network(MAP, conv("a", "x", 8, 16), "y = Abs(a)")
    inputs = {"x": np.random.default_rng(0).normal(0, 1e5, MAP).astype("f")}
    result = compiled(graph, precision="int8", calibration=[inputs])
    assert result.error(inputs) < 0.03


def test_a_network_does_not_bounce_between_int8_and_float16():
    layers = [f"{conv(f'c{i}', f's{i}', 16, 16)} s{i + 1} = Erf(c{i})" for i in range(3)]
    result, inputs = calibrated(
        network(MAP, conv("s0", "x", 8, 16), *layers, conv("y", "s3", 16, 8))
    )
    assert {result.convolutions[name] for name in ("c1", "c2")} == {"float16"}
    assert "c1, c2" in result.warnings[0]
    assert result.error(inputs) < 0.02


def test_heavy_layers_pay_for_the_conversions_around_a_lookup_table():
    layers = conv("a", "x", 256, 256), "m = Erf(a)", conv("y", "m", 256, 256)
    result, inputs = calibrated(network((1, 256, 20, 20), *layers))
    assert result.convolutions == {"a": "int8", "y": "int8"}
    assert result.host_ops == []
    assert result.error(inputs) < 0.04


@pytest.mark.parametrize("reader", ["y = Identity(joined)", "y = LeakyRelu(joined)"])
def test_scores_survive_a_concat_with_boxes(reader):
    graph = irc.parse(f"""graph g(a: float32[1, 4, 1, 16] NCHW, b: float32[1, 2, 1, 16] NCHW) {{
        boxes = Relu(a)  scores = Relu(b)
        joined = Concat(boxes, scores, axis=1)
        {reader}
        return y }}""")
    rng = np.random.default_rng(0)
    inputs = {"a": rng.uniform(0, 640, (1, 4, 1, 16)), "b": rng.uniform(0, 1, (1, 2, 1, 16))}
    result = compiled(graph, precision="int8", calibration=[inputs])
    np.testing.assert_allclose(result.run(inputs)["y"][:, 4:], inputs["b"], atol=0.005)


def test_a_skip_connection_keeps_its_own_scale_beside_a_wider_branch():
    wider = "ten = Const(value=6) : float32[] r = Relu(a) b = Mul(r, ten) m = Concat(a, b, axis=1)"
    text = network(MAP, FIRST, wider, conv("y", "m", 32, 8), conv("z", "a", 16, 8), outputs="y, z")
    result, inputs = calibrated(text)
    expected = irc.evaluate(result.source, inputs)["z"]
    assert relative_error(result.run(inputs)["z"], expected) < 0.015
    result.assert_bit_exact(inputs)


def test_the_table_blames_the_layer_that_loses_the_accuracy():
    spike = np.zeros(16)
    spike[0] = 200  # which sets the range of `a`; `b` does not read that channel
    text = network(
        MAP,
        FIRST,
        f"k = Const(value={spike.reshape(16, 1, 1).tolist()}) : float32[16, 1, 1]",
        "s = Add(a, k) t = Slice(s, starts=[1], ends=[16], axes=[1])",
        conv("y", "t", 15, 120),
    )
    result, inputs = calibrated(text, max_error=np.inf)
    rows = layer_errors(result.records, inputs)
    assert rows[0].name == "a"
    assert {row.name for row in rows} == {"x", "a", "y"}
    assert rows[0].effect == pytest.approx(result.error(inputs), rel=0.1)
    assert rows == sorted(rows, key=lambda row: -row.effect)


def test_the_table_tells_a_layer_s_own_error_from_what_it_inherits_and_counts_clipping():
    result, inputs = calibrated(CHAIN)
    rows = {row.name: row for row in layer_errors(result.records, inputs)}
    assert 0 < rows["third"].alone < rows["third"].accumulated
    assert {row.clipped for name, row in rows.items() if name == "x"} == {0}
    loud = {"x": np.where(np.arange(12) < 3, 50, inputs["x"])}
    assert {r.name: r.clipped for r in layer_errors(result.records, loud)}["x"] == 0.25
    assert layer_errors(compiled(CHAIN).records, inputs) == []
