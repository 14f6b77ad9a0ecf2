"""Translates quantized operators. Constant scales and zero points become attributes.

A QLinear operator becomes its float operator between a Dequantize and a Quantize, as in the QDQ
format.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import TensorProto

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps
from irc.frontend.onnx.scope import UINT16_SHIFT
from irc.frontend.onnx.sizes import Sizes
from irc.frontend.onnx.tensors import dtype_of
from irc.ir.graph import Node
from irc.tensor import DType

CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


# onnxruntime's quantizer may write QuantizeLinear and DequantizeLinear in its own domain, with the
# standard meaning. `saturate` applies only to 8-bit floats.
@maps("QuantizeLinear", "com.microsoft.QuantizeLinear", ignoring=["saturate"])
def quantize(call: Call) -> Value:
    if _uint16(call, 2) or call.attribute("output_dtype") == TensorProto.UINT16:
        y = _in_int16(call, "QuantizeLinear", call[0], TensorProto.INT16)
        call.scope.shifted.add(y.name)
        return y
    x, scale, zero_point = call[0], call[1], call.optional(2)
    dtype = _output_dtype(call, zero_point.type.dtype if zero_point else DType.UINT8)
    if parameters := _as_attributes(call):
        return call.add(ops.Quantize(dtype=dtype, **parameters), x)
    if not dtype.is_integer:
        raise error("onnx-invalid", f"its result would be {dtype}")
    y = call.broadcasting(ops.Div(), call.cast(x, scale.type.dtype), _spread(call, scale))
    y = call.add(ops.Round(), call.cast(y, DType.FLOAT32))
    if zero_point:
        y = call.broadcasting(ops.Add(), y, call.cast(_spread(call, zero_point), DType.FLOAT32))
    return call.cast(call.add(ops.Clip(min=dtype.bounds[0], max=dtype.bounds[1]), y), dtype)


@maps("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(call: Call) -> Value:
    if x := _uint16(call, 0):
        return _in_int16(call, "DequantizeLinear", x, call.attribute("output_dtype"))
    x, scale, zero_point = call[0], call[1], call.optional(2)
    dtype = _output_dtype(call, scale.type.dtype)
    if parameters := _as_attributes(call):
        return call.add(ops.Dequantize(dtype=dtype, **parameters), x)
    y = call.cast(x, DType.FLOAT32)
    if zero_point:
        y = call.broadcasting(ops.Sub(), y, call.cast(_spread(call, zero_point), DType.FLOAT32))
    scale = call.cast(_spread(call, scale), DType.FLOAT32)
    return call.cast(call.broadcasting(ops.Mul(), y, scale), dtype)


def _uint16(call: Call, position: int) -> Value | None:
    """Return a uint16 input as an int16 value shifted down by 32768, or None for other dtypes."""
    name = "".join(call.node.input[position : position + 1])
    x = call.scope.held(name) if name else None
    if isinstance(x, Node) and x.name in call.scope.shifted:
        return call.add(ops.Identity(), x)
    return None


def _in_int16(call: Call, op_type: str, x: Value, output_dtype: int | None) -> Value:
    """Emit a uint16 (de)quantization in int16, shifting its zero point down by 32768 to match."""
    zero_point = _uint16(call, 2) or call.const(-UINT16_SHIFT, DType.INT16)
    attributes = call.attributes("axis", "block_size")
    return call.onnx(op_type, x, call[1], zero_point, output_dtype=output_dtype, **attributes)


def _output_dtype(call: Call, otherwise: DType) -> DType:
    code = call.attribute("output_dtype")
    return dtype_of(code, "its result") if code else otherwise


def _as_attributes(call: Call) -> dict[str, Any] | None:
    """Return the node's scale, zero point and axis as attributes for Quantize or Dequantize.

    Returns None if they are computed at run time, are blocked, or vary along several axes.
    """
    scale, axis, blocked = call[1], call.attribute("axis"), call.attribute("block_size")
    known = call.is_constant(scale) and call.is_constant(call.optional(2))
    if blocked or not known or (scale.type.rank > 1 and scale.type.size > 1):
        return None
    scales, zero_points = np.asarray(call.constant(1)).ravel().tolist(), call.ints(2) or (0,)
    return {
        "scale": scales,
        "zero_point": zero_points if len(set(zero_points)) > 1 else zero_points[:1],
        "axis": axis if len(scales) > 1 else None,
    }


def _spread(call: Call, parameter: Value) -> Value:
    """Reshape or expand a scale or a zero point so that it broadcasts against the node's input."""
    x, axis = call[0], call.attribute("axis")
    if parameter.type.shape in ((), (1,)):
        return call.reshape(parameter, ())
    if block_size := call.attribute("block_size"):
        blocks = call.broadcasting(ops.Div(), Sizes.of(call, x, [axis]).positions(), block_size)
        return call.add(ops.Gather(axis=axis), parameter, blocks)
    return _along(call, parameter, call.axis(x, axis) - x.type.rank)


def _along(call: Call, parameter: Value, axis: int) -> Value:
    """Reshape a vector so that it broadcasts along `axis`, which must be negative."""
    if parameter.type.rank != 1 or parameter.type.shape == (1,):
        return parameter
    return call.add(ops.Unsqueeze(axes=tuple(range(1, -axis))), parameter)


def dequantized(call: Call, position: int, axis: int = 1) -> Value:
    """Dequantize the input at `position`, whose scale and zero point are the next two inputs."""
    x, scale, zero_point = call[position], call[position + 1], call.optional(position + 2)
    return call.onnx("DequantizeLinear", x, scale, zero_point, axis=axis)


def quantized(call: Call, y: Value, position: int, like: Value) -> Value:
    """Quantize y with the scale at input `position` and the zero point after it.

    A missing zero point is 0 in the dtype of `like`.
    """
    zero_point = call.optional(position + 1) or call.const(0, like.type.dtype)
    return call.onnx("QuantizeLinear", y, call[position], zero_point)


def dequantized_bias(call: Call, position: int, *scales: Value) -> Value | None:
    """Dequantize the optional int32 bias at `position`, whose scale is the product of `scales`."""
    bias = call.optional(position)
    return bias and call.onnx("DequantizeLinear", bias, call.add(ops.Mul(), *scales), axis=-1)


@maps("DynamicQuantizeLinear")
def dynamically_quantized(call: Call) -> Iterator[Value]:
    """Quantize x to uint8 over its own range, extended to include 0.

    Yields the result, the scale and the zero point.
    """
    x = call[0]
    low = call.add(ops.Clip(max=0), call.add(ops.ReduceMin(), x))
    span = call.add(ops.Sub(), call.add(ops.Clip(min=0), call.add(ops.ReduceMax(), x)), low)
    # An all-zero input gets the scale 1. ONNX's own function body would divide by 0.
    is_flat = call.broadcasting(ops.Equal(), span, 0)
    step = call.broadcasting(ops.Div(), span, 255)
    scale = call.add(ops.Select(), is_flat, call.const(1, x.type.dtype), step)
    zero_point = call.onnx("QuantizeLinear", call.add(ops.Neg(), low), scale)
    yield from (call.onnx("QuantizeLinear", x, scale, zero_point), scale, zero_point)


@maps("QLinearConv")
def linear_conv(call: Call) -> Value:
    x, filter = dequantized(call, 0), dequantized(call, 3, axis=0)
    bias = dequantized_bias(call, 8, call[1], call[4])
    y = call.onnx("Conv", x, filter, bias, **call.attributes(*CONV_ATTRIBUTES))
    return quantized(call, y, 6, call[0])


@maps("QLinearMatMul")
def linear_matmul(call: Call) -> Value:
    y = call.add(ops.MatMul(), dequantized(call, 0, axis=-2), dequantized(call, 3, axis=-1))
    return quantized(call, y, 6, call[0])


@maps("MatMulInteger")
def integer_matmul(call: Call) -> Value:
    def product(a: Value, b: Value) -> Value:
        return call.add(ops.MatMul(), a, b)

    return _exact_product(call, product, _as_int8(call, 0, -2), _as_int8(call, 1, -1))


@maps("ConvInteger")
def integer_conv(call: Call) -> Value:
    """Translate ConvInteger.

    With a constant zero point, x is padded with it beforehand, which makes the zero point's
    correction the same at every output position.
    """
    attributes, (x, point) = call.attributes(*CONV_ATTRIBUTES), _as_int8(call, 0, -1)
    pads, axes = attributes.get("pads", ()), call.rank(x) - 2
    is_known = point and point.type.size == 1 and call.is_constant(point)
    if point and is_known and len(pads) == 2 * axes and min(pads) >= 0 and any(pads):
        sides = (pad for axis in range(axes) for pad in pads[axis::axes])
        x = call.add(ops.Pad(pads=(0,) * 4 + (*sides,), value=call.scope.elements(point).item()), x)
        del attributes["pads"]

    def product(x: Value, filter: Value) -> Value:
        return call.onnx("Conv", x, filter, **attributes)

    return _exact_product(call, product, (x, point), _as_int8(call, 1, 1 - call.rank(call[0])))


def _exact_product(
    call: Call,
    product: Callable[[Value, Value], Value],
    left: tuple[Value, Value | None],
    right: tuple[Value, Value | None],
) -> Value:
    """Compute the product of (a - p) and (b - q) from int8 products; p and q are zero points.

    With 1 for a tensor of ones, (a - p)(b - q) = ab - p (1b) - q (a1 - p (11)). This also holds at
    a convolution's border, since the ones are padded with zeros just as a is.
    """
    (a, p), (b, q) = left, right

    def less(y: Value, zero_point: Value, sums: Value) -> Value:
        return call.broadcasting(ops.Sub(), y, call.broadcasting(ops.Mul(), sums, zero_point))

    def centred_product(other: Value) -> Value:
        y = product(a, other)
        return less(y, p, product(call.filled(a, 1, DType.INT8), other)) if p else y

    y = centred_product(b)
    return less(y, q, centred_product(call.filled(b, 1, DType.INT8))) if q else y


def _as_int8(call: Call, position: int, axis: int) -> tuple[Value, Value | None]:
    """Return the operand at `position` as int8, with its int32 zero point, or None if that is 0.

    A uint8 operand and its zero point are shifted down by 128. A vector of zero points is shaped to
    broadcast along `axis` of the product.
    """
    x, given = call[position], call.optional(position + 2)
    zero_point = (
        _along(call, call.cast(given, DType.INT32), axis) if given else call.const(0, DType.INT32)
    )
    if x.type.dtype is DType.UINT8:
        # The subtraction and the cast both wrap around, which together gives x - 128.
        x = call.cast(call.broadcasting(ops.Sub(), x, 128), DType.INT8)
        zero_point = call.broadcasting(ops.Sub(), zero_point, 128)
    is_zero = call.is_constant(zero_point) and not call.scope.elements(zero_point).any()
    return x, None if is_zero else zero_point
