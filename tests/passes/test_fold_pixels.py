import random

import numpy as np
import pytest

import irc
from tests.compiling import matching_program
from tests.passes.quantization.quantized import calibrated, conv, network


def head(seed):
    """From wide to narrow, through narrow layers with a residual, and on."""
    rng = random.Random(seed)
    narrow, taps, dilation = rng.choice([1, 2, 3, 4]), rng.choice([1, 3, 5]), rng.choice([1, 2])
    first = rng.choice(
        [
            f"""w = Const(seed=1) : float32[16, {narrow}, 3, 3] NCHW
            a = Conv2DTranspose(x, w, b, strides=[2], pads=[1], output_padding=[1, 1])""",
            f"""w = Const(seed=1) : float32[{narrow}, 16, 3, 3] NCHW
            a = Conv2D(x, w, b, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")""",
        ]
    )
    return f"""graph g(x: float32[1, 16, 48, 96] NCHW) {{
        b = Const(seed=2) : float32[{narrow}]
        {first}
        p = PRelu(a, b)
        v = Const(seed=3) : float32[{narrow}, {narrow}, {taps}, {taps}] NCHW
        c = Conv2D(p, v, b, strides=[1, 1, 1, 1], dilations=[1, 1, {dilation}, {dilation}],
                   pads=[{taps // 2 * dilation}], data_format="NCHW")
        s = Add(c, p)
        y = {rng.choice(["Sigmoid(s)", "Mul(s, a)"])}
        return y
    }}"""


@pytest.mark.parametrize("seed", range(8))
def test_narrow_layers_keep_their_values_with_little_padding(seed):
    program = matching_program(head(seed))
    assert program.summary()["host_ops"] == []
    convolutions = [layer for layer in program.layers if "Conv" in layer.operator]
    assert all(layer.type.shape[1] > program.outputs["y"].shape[1] for layer in convolutions)


def assert_folding_changes_no_bit(result, inputs):
    (record,) = (record for record in result.records if record.name == "fold-pixels")
    assert record.after is not record.before and result.host_ops == []
    np.testing.assert_array_equal(result.run(inputs)["y"], irc.evaluate(record.before, inputs)["y"])


@pytest.mark.parametrize("seed", range(4))
def test_narrow_int8_layers_are_folded(seed):
    assert_folding_changes_no_bit(*calibrated(head(seed), max_error=np.inf))


def test_a_block_with_halves_of_16_channels_sends_no_padding_through_the_table():
    source = network(
        (1, 32, 32, 64),
        *(conv("a", "x", 32, 32, (1, 1)), "both = SiLU(a)"),
        "low = Slice(both, starts=[0], ends=[16], axes=[1])",
        "high = Slice(both, starts=[16], ends=[32], axes=[1])",
        *(conv("b", "high", 16, 16), "c = SiLU(b)", "d = Add(high, c)"),
        *("all = Concat(low, high, d, axis=1)", conv("e", "all", 48, 32, (1, 1)), "f = SiLU(e)"),
        *(conv("g", "f", 32, 64, stride=2), "y = Identity(g)"),
    )
    result, inputs = calibrated(source, max_error=np.inf)
    assert_folding_changes_no_bit(result, inputs)
    working = {result.program.layers[task.layer] for task in result.program.tasks}
    assert len(working) == 5 and all(layer.type.shape[1] % 32 == 0 for layer in working)
    assert result.error(inputs) < 0.05
