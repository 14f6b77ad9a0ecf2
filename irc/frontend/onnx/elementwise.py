"""Translates element-wise operators, and all others that irc has in the same form as ONNX."""

import functools
import math
from collections.abc import Iterator

from irc import ops
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.frontend.onnx.scope import Result
from irc.frontend.onnx.tensors import dtype_of
from irc.ops.base import OPERATORS
from irc.ops.elementwise import Elementwise
from irc.tensor import DType

_SAME_NAME = (
    *("Acos", "Asin", "Atan", "Tan"),
    *("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Round", "Sign"),
    *("Sin", "Sqrt", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Mish", "Relu", "Selu", "Sigmoid"),
    *("Softplus", "Softsign", "Tanh", "Add", "Div", "Mul", "Sub", "Equal", "Greater", "Less"),
    *("LeakyRelu", "ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Concat", "Flatten", "MatMul"),
    *("DepthToSpace", "SpaceToDepth", "GlobalAveragePool", "GlobalMaxPool"),
)
_RENAMED = {
    "And": "LogicalAnd",
    "GreaterOrEqual": "GreaterEqual",
    "InstanceNormalization": "InstanceNorm",
    "LessOrEqual": "LessEqual",
    "Not": "LogicalNot",
    "Or": "LogicalOr",
    "Where": "Select",
    "Xor": "NotEqual",
}


@maps(*_SAME_NAME, *_RENAMED)
def direct(call: Call) -> Value:
    """Translate an operator that has the same inputs and attributes in irc as in ONNX."""
    op = call.operator(OPERATORS[_RENAMED.get(call.op_type, call.op_type)])
    return (call.broadcasting if isinstance(op, Elementwise) else call.add)(op, *call.inputs)


@maps("IsNaN")
def is_nan(call: Call) -> Value:
    return call.add(ops.NotEqual(), call[0], call[0])


@maps("IsInf")
def is_infinite(call: Call) -> Value:
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    # To ignore one sign, x is compared with NaN instead, which equals nothing.
    sought = (value if call.attribute(name) else math.nan for name, value in signs.items())
    return call.add(ops.LogicalOr(), *(call.broadcasting(ops.Equal(), call[0], x) for x in sought))


@maps("Sum", "Mean", "Max", "Min")
def variadic(call: Call) -> Value:
    op = {"Max": ops.Maximum(), "Min": ops.Minimum()}.get(call.op_type, ops.Add())
    y = functools.reduce(functools.partial(call.broadcasting, op), call.inputs)
    return call.broadcasting(ops.Div(), y, len(call.inputs)) if call.op_type == "Mean" else y


@maps("Mod")
def mod(call: Call) -> Value:
    return call.broadcasting(ops.Mod() if call.attribute("fmod") else ops.FloorMod(), *call.inputs)


@maps("Pow")
def power(call: Call) -> Value:
    dtype = call[0].type.dtype
    work = DType.FLOAT64 if dtype.is_integer and call[1].type.dtype.is_float else dtype
    return call.cast(
        call.broadcasting(ops.Pow(), *(call.cast(x, work) for x in call.inputs)), dtype
    )


@maps("Clip")
def clip(call: Call) -> Value:
    y, low, high = call[0], call.optional(1), call.optional(2)
    if call.is_constant(low) and call.is_constant(high):
        return call.add(ops.Clip(min=call.number(1), max=call.number(2)), y)
    y = call.broadcasting(ops.Maximum(), y, low) if low else y
    return call.broadcasting(ops.Minimum(), y, high) if high else y


@maps("PRelu")
def prelu(call: Call) -> Value:
    x, slope = call.inputs
    if slope.type.rank == 1 and slope.type.shape != (1,) and call.rank(x) > 2:
        # ONNX broadcasts a 1-D slope along the last axis, while irc would use the channel axis.
        slope = call.add(ops.Unsqueeze(axes=(0,)), slope)
    return call.add(ops.PRelu(), x, slope)


@maps("Swish")
def swish(call: Call) -> Value:
    x, alpha = call[0], call.attribute("alpha")
    if alpha == 1:
        return call.add(ops.SiLU(), x)
    return call.add(ops.Mul(), x, call.add(ops.Sigmoid(), call.broadcasting(ops.Mul(), x, alpha)))


@maps("Celu")
def celu(call: Call) -> Value:
    alpha = call.attribute("alpha")
    if alpha <= 0:
        raise unsupported(f"alpha={alpha}")
    scaled = call.add(ops.Elu(), call.broadcasting(ops.Div(), call[0], alpha))
    return call.broadcasting(ops.Mul(), scaled, alpha)


@maps("ThresholdedRelu")
def thresholded_relu(call: Call) -> Value:
    passes = call.broadcasting(ops.Greater(), call[0], call.attribute("alpha"))
    return call.add(ops.Select(), passes, call[0], call.const(0, call[0].type.dtype))


@maps("Identity")
def identity(call: Call) -> Result:
    return call.scope.result(call.node.input[0])


@maps("Dropout", ignoring=["seed"])
def dropout(call: Call) -> Iterator[Value]:
    if call.number(2) and call.number(1) != 0:
        raise unsupported("training mode; export the model in evaluation mode")
    yield call[0]
    yield call.filled(call[0], True, DType.BOOL)


# The two ignored attributes apply only to 8-bit floats.
@maps("Cast", "CastLike", ignoring=["saturate", "round_mode"])
def cast(call: Call) -> Value:
    like = call.optional(1)
    return call.cast(
        call[0], like.type.dtype if like else dtype_of(call.attribute("to"), "its result")
    )
