"""Activations through the int8 table, and squeeze-and-excitation."""

import numpy as np
import pytest

import irc
from tests.compiling import relative_error
from tests.passes.quantization.quantized import calibrated, compiled, conv, network, samples

CURVES = ["SiLU", "HardSwish", "Sigmoid", "Gelu", "Tanh", "HardSigmoid", "Mish", "Elu"]


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("scale", "zero_point"), [(0.05, -128), (0.031, 17), (0.7, 127)])
def test_a_quantized_curve_is_exact_at_every_int8(curve, scale, zero_point):
    result = compiled(f"""graph g(x: int8[1, 32, 4, 2]) {{
        real = Dequantize(x, scale=[{scale}], zero_point=[{zero_point}])
        a = {curve}(real)
        y = Quantize(a, scale=[0.0173], zero_point=[-60])
        return y
    }}""")
    inputs = {"x": np.arange(-128, 128, dtype=np.int8).reshape(1, 32, 4, 2)}
    assert len(result.program.tasks) == 1 and result.host_ops == []
    np.testing.assert_array_equal(result.run(inputs)["y"], irc.evaluate(result.source, inputs)["y"])


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("gain", [1e-3, 0.1, 1, 40])
def test_behind_a_convolution_a_curve_is_off_by_under_a_step_at_any_scale(curve, gain):
    """The weights and the input are exact in int8, so all the error is the table's."""
    graph = irc.parse(f"""graph g(x: float32[1, 1, 16, 16] NCHW) {{
        w = Const(value={gain}) : float32[1, 1, 1, 1] NCHW
        c = Conv2D(x, w, strides=[1, 1, 1, 1], padding="SAME", data_format="NCHW")
        y = {curve}(c)
        return y
    }}""")
    inputs = {"x": np.arange(-128, 128, dtype=np.float32).reshape(1, 1, 16, 16) / 32}
    result = compiled(graph, precision="int8", calibration=[inputs])
    assert result.convolutions == {"c": "int8"} and len(result.program.tasks) == 1
    expected = irc.evaluate(graph, inputs)["y"]
    step = (expected.max() - min(expected.min(), 0)) / 255
    assert np.abs(result.run(inputs)["y"] - expected).max() < 0.75 * step
    result.assert_bit_exact(inputs)


EXCITED = network(
    (2, 24, 12, 12),
    *(conv("first", "x", 24, 40), "a = HardSwish(first)", "mean = GlobalAveragePool(a)"),
    *(conv("down", "mean", 40, 8, (1, 1)), "r = SiLU(down)", conv("up", "r", 8, 40, (1, 1))),
    *("gate = Sigmoid(up)", "excited = Mul(gate, a)", conv("last", "excited", 40, 16)),
    "y = Gelu(last)",
)


@pytest.mark.parametrize("target", ["rknpu", "rocket"])
def test_squeeze_and_excitation_stays_in_int8(target):
    result, inputs = calibrated(EXCITED, target=target)
    on_npu = {str(layer.type.dtype) for layer in result.program.layers if layer.place == "npu"}
    assert on_npu == {"int8"} and result.host_ops == []
    modes = result.program.summary()["unproven_modes"]
    assert {"lut-combined", "memory-int8-vector"} <= modes.keys()
    assert {mode["evidence"] for mode in modes.values()} == {"composed"}
    result.assert_bit_exact(inputs)
    assert result.error(inputs) < 0.04


@pytest.mark.parametrize(
    "options", [{"proven_only": True}, {"keep_float": ["a", "excited"]}], ids=str
)
def test_without_the_table_the_same_network_still_runs(options):
    graph = irc.parse(EXCITED)
    data = samples(graph)
    result = compiled(graph, precision="int8", calibration=data, **options)
    assert "proven_only" not in options or not result.program.summary()["unproven_modes"]
    assert relative_error(result.run(data[0])["y"], irc.evaluate(graph, data[0])["y"]) < 0.04
