"""Quantized models whose integers irc has no dtype for: 2-bit and 4-bit weights, and uint16."""

import numpy as np
import pytest

from irc.frontend.onnx import from_model
from tests.frontend.onnx.models import (
    assert_matches_onnxruntime,
    model_of,
    needs_new_onnxruntime,
    node,
    random,
)
from tests.refusals import rules


@needs_new_onnxruntime
@pytest.mark.parametrize(
    ("bits", "zero_points"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, None)]
)
def test_blockwise_weights(bits, zero_points):
    """K is no multiple of the block, and the 3 zero points of a row do not fill their bytes."""
    k, n, blocks, generator = 72, 5, 3, np.random.default_rng(bits)
    constants = {
        "w": generator.integers(0, 256, (n, blocks, 32 * bits // 8), np.uint8),
        "scales": random(n * blocks) / 50,
        "bias": random(n),
    }
    if zero_points == "packed":
        constants["zero"] = generator.integers(0, 256, n * -(-blocks * bits // 8), np.uint8)
    elif zero_points:
        constants["zero"] = random(n * blocks) + 7
    operands = ["x", "w", "scales", "zero" if zero_points else "", "", "bias"]
    attributes = {"K": k, "N": n, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
    inputs = {"x": random(2, 3, k)}
    model = model_of([node("MatMulNBits", operands, ["y"], **attributes)], inputs, constants)
    assert_matches_onnxruntime(model, inputs, 1e-4)


@pytest.mark.parametrize(
    ("zero", "attributes"),
    [(["zero"], {}), (["zero"], {"domain": "com.microsoft"}), ([], {"output_dtype": 4})],
)
def test_uint16_saturates_at_both_ends(zero, attributes):
    nodes = [
        node("QuantizeLinear", ["x", "scale", *zero], ["q"], **attributes),
        node("DequantizeLinear", ["q", "scale", *zero], ["d"], domain=attributes.get("domain")),
        node("DequantizeLinear", ["w", "scales", "zeros"], ["v"], axis=0),
        node("Add", ["d", "v"], ["y"]),
    ]
    constants = {"scale": np.float32(2**-15), "zero": np.uint16(20000), "scales": random(2) ** 2}
    constants |= {"w": np.uint16([[65535], [3]]), "zeros": np.uint16([65530, 0])}
    inputs = {"x": random(2, 40) * 2}
    assert_matches_onnxruntime(model_of(nodes, inputs, constants, opset=21), inputs)


@pytest.mark.parametrize("reader", ["Identity", "Cast"])
def test_nothing_else_reads_uint16(reader):
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node(reader, ["q"], ["y"], to=1 if reader == "Cast" else None),
    ]
    constants = {"scale": np.float32(0.1), "zero": np.uint16(5)}
    assert rules(from_model, model_of(nodes, {"x": random(4)}, constants, opset=21)) == [
        "onnx-dtype"
    ]
