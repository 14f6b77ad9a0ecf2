"""Per-channel arithmetic in int8 takes one pass, or joins a convolution."""

import numpy as np
import pytest

import irc
from tests.passes.quantization.quantized import calibrated, compiled, conv, network, samples

NORM = """gain = Const(value=[1.5, -0.7, 0.8, 0.9]) : float32[4]
    one = Const(value=1) : float32[4]
    shift = Const(seed=7) : float32[4]"""


@pytest.mark.parametrize("activation", ["Relu", "Relu6", "SiLU", "Identity"])
def test_a_batch_norm_and_its_activation_take_one_task(activation):
    layers = (conv("a", "x", 32, 4), "n = BatchNorm(a, gain, shift, shift, one)")
    source = network((1, 32, 8, 8), NORM, *layers, f"y = {activation}(n)", outputs="a, y")
    result, inputs = calibrated(source, max_error=np.inf)
    assert len(result.program.tasks) == 2 and result.error(inputs) < 0.03
    result.assert_bit_exact(inputs)


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_a_batch_norm_on_the_input_joins_the_stem(precision):
    layers = ("n = BatchNorm(x, gain, shift, shift, one)", conv("a", "n", 4, 32, (7, 7), 2))
    graph = irc.parse(network((1, 4, 64, 64), NORM, *layers, "y = Relu(a)"))
    data = samples(graph)
    result = compiled(graph, precision=precision, calibration=data, max_error=np.inf)
    assert len(result.program.tasks) == 1 and result.host_ops == []
    assert "npu.Unfold" in str(result.lowered)
    assert result.error(data[0]) < (0.03 if precision == "int8" else 0.002)


@pytest.mark.parametrize(
    "rounding",
    [
        "scale=[0.002, 0.003, 0.004, 0.005], axis=0",
        "scale=[0.0005]",  # Some weights saturate at -128, which has no negative in int8.
        "scale=[0.004], zero_point=[9]",
    ],
)
def test_a_batch_norm_joins_a_layer_whose_weights_are_rounded(rounding):
    result = compiled(f"""graph g(x: int8[1, 32, 8, 8] NCHW) {{
        {NORM}
        real = Dequantize(x, scale=[0.02], zero_point=[5])
        w = Const(seed=1) : float32[4, 32, 3, 3] NCHW
        q = Quantize(w, {rounding})
        rounded = Dequantize(q, {rounding})
        c = Conv2D(real, rounded, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
        some_zero = Const(value=[1.5, -0.7, 0, 0.9]) : float32[4]
        n = BatchNorm(c, some_zero, shift, shift, one)
        y = Quantize(n, scale=[0.05])
        return y
    }}""")
    inputs = {"x": np.random.default_rng(0).integers(-128, 128, (1, 32, 8, 8), np.int8)}
    assert result.convolutions.keys() == {"c"} and len(result.program.tasks) == 1
    expected = irc.evaluate(result.source, inputs)["y"]
    assert np.abs(result.run(inputs)["y"].astype(int) - expected).max() <= 1


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
def test_a_sum_over_the_channels_stays_in_int8(reduction):
    reduced = f"y = {reduction}(s, axes=[1], keep_dims=true)"
    source = network((1, 32, 20, 20), conv("a", "x", 32, 80), "s = Sigmoid(a)", reduced)
    result, inputs = calibrated(source)
    assert set(result.convolutions.values()) == {"int8"} and len(result.program.tasks) == 2
    assert result.error(inputs) < 0.01
    result.assert_bit_exact(inputs)
