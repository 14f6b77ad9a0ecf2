"""Translates the contrib operators that onnxruntime's optimizer and quantizer write.

Each is expressed in standard operators. Their inputs and attributes follow onnxruntime's
docs/ContribOperators.md.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import defs, helper
from onnx.defs import OpSchema

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, TranslateT, Value, maps, unsupported
from irc.frontend.onnx.elementwise import swish
from irc.frontend.onnx.quantization import (
    CONV_ATTRIBUTES,
    dequantized,
    dequantized_bias,
    dynamically_quantized,
    quantized,
)
from irc.frontend.onnx.sizes import Sizes
from irc.ops.shapes import agree
from irc.tensor import Array, DType, ceil_div

_ACTIVATIONS = {
    *("Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid"),
    *("Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
}
_GEMM_ATTRIBUTES = ("alpha", "beta", "transA", "transB")
_POOL_ATTRIBUTES = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


def _microsoft(
    *names: str, ignoring: Sequence[str] = (), **defaults: Any
) -> Callable[[TranslateT], TranslateT]:
    """Register a mapping for com.microsoft operators.

    `defaults` gives the default and the type of some attributes. The others are checked when they
    are passed on to `Call.onnx`.
    """
    attributes = [OpSchema.Attribute(n, helper.make_attribute(n, v)) for n, v in defaults.items()]
    schema = OpSchema(names[0], "com.microsoft", 1, attributes=attributes)
    return maps(*(f"com.microsoft.{name}" for name in names), ignoring=ignoring, schema=schema)


def _activated(call: Call, y: Value, *inputs: Value, **attributes: Any) -> Value:
    if (name := call.attribute("activation")) and name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name}")
    return call.onnx(name, y, *inputs, **attributes) if name else y


def _plus(call: Call, x: Value, *terms: Value | None) -> Value:
    return call.onnx("Sum", x, *filter(None, terms))


@_microsoft("FusedConv", activation="", activation_params=[0.0])
def fused_conv(call: Call) -> Value:
    y = call.onnx("Conv", call[0], call[1], call.optional(2), **call.attributes(*CONV_ATTRIBUTES))
    y = _plus(call, y, call.optional(3))
    numbers = call.attributes("activation_params").get("activation_params", ())
    if call.attribute("activation") == "Clip":
        return _activated(call, y, *(call.const(bound, y.type.dtype) for bound in numbers))
    return _activated(call, y, **dict(zip(("alpha", "beta"), numbers, strict=False)))


@_microsoft("FusedGemm", activation="")
def fused_gemm(call: Call) -> Value:
    y = call.onnx("Gemm", call[0], call[1], call.optional(2), **call.attributes(*_GEMM_ATTRIBUTES))
    given = call.attributes("activation_alpha", "activation_beta", "activation_gamma")
    return _activated(call, y, **{n.removeprefix("activation_"): v for n, v in given.items()})


@_microsoft("FusedMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(call: Call) -> Value:
    def operand(x: Value, side: str) -> Value:
        axes = list(range(call.rank(x)))
        if call.attribute(f"transBatch{side}") and len(axes) > 2:
            axes = [*axes[1:-1], 0, axes[-1]]
        if call.attribute(f"trans{side}"):
            axes[-2:] = reversed(axes[-2:])
        return call.transpose(x, axes)

    y = call.add(ops.MatMul(), operand(call[0], "A"), operand(call[1], "B"))
    alpha = call.attribute("alpha")
    return y if alpha == 1 else call.broadcasting(ops.Mul(), y, alpha)


@_microsoft("Gelu", "BiasGelu", "FastGelu")
def gelu(call: Call) -> Value:
    op = ops.Gelu(approximate="tanh" if call.op_type == "FastGelu" else "none")
    return call.add(op, _plus(call, call[0], call.optional(1)))


_microsoft("QuickGelu", alpha=1.702)(swish)


@_microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", epsilon=1e-12)
def skip_norm(call: Call) -> Iterator[Value | None]:
    simplified, epsilon = "Simplified" in call.op_type, call.attribute("epsilon")
    x = _plus(call, call[0], call.optional(3 if simplified else 4), call[1])
    if simplified:
        yield call.onnx("RMSNormalization", x, call[2], epsilon=epsilon)
    else:
        yield call.add(ops.LayerNorm(epsilon=epsilon), x, call[2], call.optional(3))
    # The second and third outputs are statistics for training, which are not supported.
    yield from (None, None, x)


# onnxruntime's optimizer writes this operator in the standard domain, not in com.microsoft.
@maps("SimplifiedLayerNormalization", schema=defs.get_schema("RMSNormalization"))
def simplified_norm(call: Call) -> Value:
    attributes = call.attributes("axis", "epsilon", "stash_type")
    return call.onnx("RMSNormalization", call[0], call[1], **attributes)


# The ignored attribute only says whether the second output is wanted.
@_microsoft("EmbedLayerNormalization", ignoring=["mask_index_type"], epsilon=1e-12)
def embedding_norm(call: Call) -> Iterator[Value | None]:
    words, segments, mask = call[0], call.optional(1), call.optional(7)
    positions = call.optional(8) or Sizes.of(call, words, [1]).positions()
    tables = ((2, words), (3, positions), (4, segments))
    x = _plus(call, *(call.add(ops.Gather(), call[table], ids) for table, ids in tables if ids))
    yield call.add(ops.LayerNorm(epsilon=call.attribute("epsilon")), x, call[5], call[6])
    yield mask and call.add(ops.ReduceSum(axes=(1,)), mask)
    yield x


_HEADS: dict[str, Any] = {
    "num_heads": 0,
    "scale": 0.0,
    "unidirectional": 0,
    "mask_filter_value": -10000.0,
}


@_microsoft("Attention", qkv_hidden_sizes=[0], **_HEADS)
def packed_attention(call: Call) -> Value:
    if call.optional(4):
        raise unsupported("its past state")
    sizes = call.attributes("qkv_hidden_sizes").get("qkv_hidden_sizes")
    sizes = sizes or [call.dim(call[1], 1) // 3] * 3
    if len(sizes) != 3:
        raise error("onnx-invalid", f"qkv_hidden_sizes is {list(sizes)}")
    weights, biases = _parts(call, call[1], sizes), _parts(call, call.optional(2), sizes)
    q, k, v = (call.add(ops.MatMul(), call[0], *pair) for pair in zip(weights, biases, strict=True))
    return _multi_head(call, q, k, v, call.optional(3))


@_microsoft("MultiHeadAttention", **_HEADS)
def multi_head_attention(call: Call) -> Value:
    if call.optional(6) or not all(x and x.type.rank == 3 for x in map(call.optional, range(3))):
        raise unsupported("packed inputs, or a past state")
    biases = _parts(call, call.optional(3), [call.dim(call[i], 2) for i in range(3)])
    q, k, v = (_plus(call, call[i], bias) for i, bias in enumerate(biases))
    return _multi_head(call, q, k, v, call.optional(4))


def _parts(call: Call, x: Value | None, sizes: Sequence[int]) -> Sequence[Value | None]:
    return call.split(x, -1, sizes) if x else [None] * len(sizes)


def _multi_head(call: Call, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    """Emit multi-head attention. `mask` holds each sample's length, or a 1 for each visible key."""
    bias, penalty = call.optional(5), call.attribute("mask_filter_value")
    if mask:
        if call.rank(mask) == 1 and agree(mask.type.shape[0], q.type.shape[0]):
            lengths = call.add(ops.Unsqueeze(axes=(1,)), call.cast(mask, DType.INT64))
            mask = call.add(ops.Less(), Sizes.of(call, k, [1]).positions(), lengths)
        if mask.type.rank not in (2, 3):
            raise unsupported(f"a mask that is {mask.type}")
        seen = call.add(
            ops.Unsqueeze(axes=(1, 2)[: 4 - mask.type.rank]), call.cast(mask, DType.BOOL)
        )
        choices = (call.const(number, q.type.dtype) for number in (0, penalty))
        bias = _plus(call, call.add(ops.Select(), seen, *choices), bias)
    heads = dict.fromkeys(("q_num_heads", "kv_num_heads"), call.attribute("num_heads"))
    scale, causal = call.attribute("scale") or None, call.attribute("unidirectional")
    return call.onnx("Attention", q, k, v, bias, scale=scale, is_causal=causal, **heads)


@_microsoft("QLinearAdd", "QLinearMul")
def linear_binary(call: Call) -> Value:
    y = call.onnx(call.op_type.removeprefix("QLinear"), dequantized(call, 0), dequantized(call, 3))
    return quantized(call, y, 6, call[0])


@_microsoft("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", opset=13, axis=-1)
def linear_unary(call: Call) -> Value:
    x, attributes = dequantized(call, 0), call.attributes("alpha", "axis")
    if call.attribute("opset") < 13 and call.axis(x, call.attribute("axis")) != x.type.rank - 1:
        raise unsupported("a softmax over several axes")
    y = call.onnx(call.op_type.removeprefix("QLinear"), x, **attributes)
    return quantized(call, y, 3, call[0])


@_microsoft("QLinearAveragePool", "QLinearGlobalAveragePool", channels_last=0)
def linear_pool(call: Call) -> Value:
    name, attributes = call.op_type.removeprefix("QLinear"), call.attributes(*_POOL_ATTRIBUTES)
    return quantized(call, call.onnx(name, dequantized(call, 0), **attributes), 3, call[0])


@_microsoft("QLinearConcat")
def linear_concat(call: Call) -> Value:
    parts = (dequantized(call, position) for position in range(2, len(call.node.input), 3))
    return quantized(call, call.onnx("Concat", *parts, **call.attributes("axis")), 0, call[2])


@_microsoft("QGemm", alpha=1.0, transA=0, transB=0)
def linear_gemm(call: Call) -> Value:
    a, b = dequantized(call, 0), dequantized(call, 3, axis=0 if call.attribute("transB") else 1)
    bias = dequantized_bias(call, 6, call[1], call[4])
    attributes = call.attributes(*_GEMM_ATTRIBUTES)
    y = call.onnx("Gemm", a, b, bias, **attributes | {"beta": call.attribute("alpha")})
    return quantized(call, y, 7, call[0]) if call.optional(7) else y


@_microsoft("MatMulIntegerToFloat")
def scaled_integer_matmul(call: Call) -> Value:
    sums = call.onnx("MatMulInteger", call[0], call[1], call.optional(4), call.optional(5))
    return _rescaled(call, sums, call[2], call[3], call.optional(6))


@_microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(call: Call) -> Value:
    a, scale, zero_point = dynamically_quantized(call)
    sums = call.onnx("MatMulInteger", a, call[1], zero_point, call.optional(3))
    return _rescaled(call, sums, scale, call[2], call.optional(4))


def _rescaled(call: Call, sums: Value, a_scale: Value, b_scale: Value, bias: Value | None) -> Value:
    scale = call.add(ops.Mul(), a_scale, b_scale)
    return _plus(call, call.add(ops.Mul(), call.cast(sums, scale.type.dtype), scale), bias)


# The ignored attribute only allows onnxruntime to round the input.
@_microsoft("MatMulNBits", ignoring=["accuracy_level"], K=0, N=0, bits=4, block_size=0)
def low_bit_matmul(call: Call) -> Value:
    """Translate a low-bit MatMul by dequantizing its weights, as the NPU has no block scales."""
    k, n, bits, block_size = map(call.attribute, ("K", "N", "bits", "block_size"))
    if bits not in (2, 4, 8) or min(k, n, block_size) < 1:
        raise unsupported(f"bits={bits} with K={k}, N={n} and block_size={block_size}")
    packed, scales, zero_points, groups = map(call.constant, range(1, 5))
    if packed is None or scales is None:
        raise error("onnx-invalid", "its weights or its scales are missing")
    try:
        blocks = ceil_div(k, block_size)
        levels = _unpacked(packed.reshape(n, -1), bits)[:, :k].astype(np.float32).reshape(n, k)
        if zero_points is None:
            zero_points = np.full((n, blocks), 1 << (bits - 1))
        elif not call[3].type.dtype.is_float:
            zero_points = _unpacked(zero_points.reshape(n, -1), bits)[:, :blocks]
        block = np.arange(k) // block_size if groups is None else groups[:k]
        levels -= zero_points.reshape(n, blocks)[:, block]
        levels *= scales.reshape(n, blocks)[:, block]
    except (ValueError, IndexError):
        raise error("onnx-invalid", f"its weights and scales do not fit K={k} and N={n}") from None
    weights = call.const(levels.T, call[0].type.dtype)
    return call.add(ops.MatMul(), call[0], weights, call.optional(5))


def _unpacked(rows: Array, bits: int) -> Array:
    """Unpack rows of bytes into `bits`-bit numbers, low bits first: 0x21 gives 1, 2 at 4 bits."""
    fields = rows.astype(np.uint8)[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (fields & ((1 << bits) - 1)).reshape(len(rows), -1)
