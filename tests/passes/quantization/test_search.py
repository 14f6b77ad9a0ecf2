"""How int8 is held to the error budget, and to the speed of float16."""

import math

import numpy as np
import pytest

import irc
from irc.compiler import compile_once
from irc.frontend.onnx import from_model
from irc.options import checked_options
from irc.passes.quantization.layer_errors import layer_errors
from tests.compiling import relative_error
from tests.frontend.onnx.models import model_of
from tests.passes.precision.nets import Net
from tests.passes.quantization.quantized import CHAIN, calibrated, compiled, conv, network, samples


def graph_of(n, y):
    return from_model(model_of(n.nodes, n.inputs, n.constants, [y], opset=17))


def remedies(result):
    return {remedy["remedy"]: remedy for remedy in result.program.summary()["remedies"]}


@pytest.mark.parametrize("maker", ["a layer", "a norm"])
@pytest.mark.parametrize("groups", [1, 32])
def test_uneven_channels_are_equalized_and_stay_in_int8(maker, groups):
    n, gains = Net(), np.geomspace(0.02, 2, 32, dtype="f")
    x = n.input(n.normal(1, 32, 32, 32))
    if maker == "a layer":
        y = n.Relu(n.Conv(x, n.normal(32, 32, 1, 1, scale=0.2) * gains.reshape(32, 1, 1, 1)))
    else:
        y = n.InstanceNormalization(n.conv(x, channels=32), gains, gains * 0)
    undone = gains.reshape((32, 1, 1, 1) if groups > 1 else (32, 1, 1))
    y = n.Conv(y, n.normal(32, 32 // groups, 5, 5, scale=0.1) / undone, group=groups)
    graph = graph_of(n, n.Conv(y, n.normal(128, 32, 3, 3, scale=0.1)))
    (result, _), (fastest, _) = calibrated(graph), calibrated(graph, max_error=math.inf)
    unseen = samples(graph, 5)[-1]
    assert result.error(unseen) < 0.04 < fastest.error(unseen)
    assert list(remedies(result)) == ["equalized channels"]
    assert result.convolutions == fastest.convolutions
    assert max(row.alone for row in layer_errors(result.records, samples(graph)[0])) < 0.05


def residual_stream():
    """Two blocks of a transformer, whose stream has one huge channel."""
    n, outlier = Net(), np.float32(np.arange(64) == 3)
    x = n.Add(n.MatMul(n.input(n.normal(1, 256, 64)), n.normal(64, 64, scale=0.12)), outlier * 200)
    for _ in range(2):
        normed = n.LayerNormalization(x, 25 * (1 - outlier))
        hidden = n.Relu(n.MatMul(normed, n.normal(64, 1024, scale=0.12)))
        x = n.Add(x, n.MatMul(hidden, n.normal(1024, 64, scale=0.02)))
    normed = n.LayerNormalization(x, 25 * (1 - outlier))
    return graph_of(n, n.MatMul(normed, n.normal(64, 64, scale=0.12)))


def test_a_residual_stream_goes_to_float16_and_its_layers_stay_in_int8():
    graph = residual_stream()
    (result, inputs), (fastest, _) = calibrated(graph), calibrated(graph, max_error=math.inf)
    summary = result.program.summary()
    assert result.error(inputs) < 0.05 < fastest.error(inputs)
    assert max(summary["measured_error"].values()) > 0.9 * result.error(inputs)
    assert list(result.convolutions.values()).count("int8") >= 4
    assert remedies(result)["float16 for int8"]["estimated_us"] > 0
    assert layer_errors(fastest.records, inputs)[0].effect > 0.05


def test_a_rare_spike_is_clipped_where_the_outputs_do_not_need_it():
    graph = irc.parse(network((1, 32, 40, 40), "t = Tanh(x)", conv("y", "t", 32, 64)))
    data = samples(graph)
    data[1]["x"][0, 0, 0, 0] = 300
    result = compiled(graph, precision="int8", calibration=data)
    assert list(remedies(result)) == ["clipped ranges"]
    assert max(result.error(inputs) for inputs in data) < 0.02
    named = compiled(graph, precision="int8", calibration=data, ranges="minmax")
    assert list(remedies(named)) == ["float16 for int8"]


def test_an_output_s_peak_is_not_clipped():
    graph = irc.parse(network((1, 32, 96, 96), conv("a", "x", 32, 64), "y = Mul(a, a)"))
    data = samples(graph)[:1]
    data[0]["x"][0, :, 40, 40] *= 4
    with irc.Session(irc.compile(graph, "int8", calibration=data, max_error=0.03)) as session:
        got, expected = session.run(data[0])["y"], irc.evaluate(graph, data[0])["y"]
    assert got.max() == pytest.approx(expected.max(), rel=0.03)


@pytest.mark.parametrize("budget", [0.05, 0.012, 0.002, 1e-4])
def test_every_sample_meets_any_budget(budget):
    graph = irc.parse(CHAIN)
    data = samples(graph, 3)
    data.append({"x": data[0]["x"] / 4})
    result = compiled(graph, precision="int8", calibration=iter(data), max_error=budget)
    assert max(result.error(inputs) for inputs in data) <= budget
    assert result.program.summary()["measured_on"]["samples"] == 4


def test_a_late_sample_that_float16_misses_too_gets_its_remedies():
    n = Net()
    near = n.normal(1, 16, 8, 8, mean=800)
    y = n.conv(n.Sub(n.conv(n.input(near), channels=16), n.input(near)))
    n.constants["c0"] = np.eye(16, dtype="f").reshape(16, 16, 1, 1)
    hard = {"x0": near, "x1": near + n.normal(*near.shape)}
    data = [*({name: n.normal(*near.shape) for name in hard} for _ in range(2)), hard]
    graph = graph_of(n, y)
    with pytest.warns(irc.IrcWarning, match="no layer can be int8"):
        program = irc.compile(graph, "int8", calibration=data)
    with irc.Session(program) as session:
        assert relative_error(session.run(hard)[y], irc.evaluate(graph, hard)[y]) < 0.05


def test_a_layer_that_loses_int8_and_has_no_float16_route_still_has_a_cost(tmp_path):
    graph = irc.parse(CHAIN)
    options = checked_options(
        precision="int8",
        calibration=samples(graph, 1),
        max_error=0.002,
        board_modes={"conv-float16": False},
    )
    compile_once(graph, options).save(tmp_path / "a.npu")
    remedies = irc.Program.load(tmp_path / "a.npu").summary()["remedies"]
    assert 0 < remedies[0]["estimated_us"] < math.inf


def test_int8_is_not_taken_where_float16_is_faster():
    layers = conv("a", "x", 16, 16, (1, 1)), "p = LeakyRelu(a)", conv("y", "p", 16, 16, (1, 1))
    graph = irc.parse(network((1, 16, 63, 63), *layers))
    with pytest.warns(irc.IrcWarning, match="so the program is in float16"):
        summary = irc.compile(graph, "int8", calibration=samples(graph, 1)).summary()
    assert summary["precision"] == "float16"
    assert summary["estimated_us"] == irc.compile(graph).summary()["estimated_us"]


def test_the_summary_sets_int8_beside_float16():
    graph = irc.parse(network((1, 128, 16, 16), conv("y", "x", 128, 128)))
    summary = irc.compile(graph, "int8", calibration=samples(graph, 1)).summary()
    in_float16 = irc.compile(graph).summary()["estimated_us"]
    assert summary["estimated_us"] < summary["float16_estimated_us"] == in_float16


@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
@pytest.mark.parametrize("shape", [(1, 8, 4, 4), (1, 32, 12, 12), (1, 128, 8, 8)])
def test_int8_is_never_slower_even_by_a_microsecond(shape):
    graph = irc.parse(network(shape, conv("y", "x", shape[1], shape[1])))
    ours = irc.compile(graph, "int8", calibration=samples(graph, 1)).summary()
    assert ours["estimated_us"] <= irc.compile(graph).summary()["estimated_us"]
