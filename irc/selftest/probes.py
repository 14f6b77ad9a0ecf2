"""Defines the probes: a small graph for each hardware mode that the compiler emits.

Most probes are named after their mode. The rest are named after a shape, which is either a window
larger than any source reports or the edge of a hardware limit. Their evidence counts as composed.

A probe that passes marks its whole mode as proven, so its graph must exercise every use of the mode
that the compiler emits. The probes are ordered by the weakest evidence among their modes, and then
so that each adds as few untested modes as possible.
"""

import re
from dataclasses import dataclass
from functools import partial

from irc.options import Precision

# These two features of the vendor's driver are tested too, although they are not modes of a task.
LINKED_TASKS, THREE_CORES = "linked-tasks", "three-cores"
LUT_AFTER_PRODUCT = "lut-after-product"
# These probes test how the chip rounds, and sequences of jobs that hung one board.
# Each counts only if its program uses the mode beside it.
BEHAVIOURS = {
    "tf32-truncation": "conv-tf32",
    "alternating-jobs": "conv-float16",
    LUT_AFTER_PRODUCT: "lut-other",
}


@dataclass(frozen=True)
class Probe:
    name: str
    x: str  # the input's type
    statements: str  # the graph's statements, which compute y from x
    precision: Precision = Precision.FLOAT16
    # The tolerance is relative to the largest value. It allows for the chip's unknown summation
    # order.
    tolerance: float = 0.005

    @property
    def text(self) -> str:
        return f"graph probe(x: {self.x} NCHW) {{\n{self.statements}\nreturn y\n}}"


def _chain(*layers: str) -> str:
    """Join several snippets, each of which computes y from x, so that each feeds the next."""
    steps = []
    for number, layer in enumerate(layers):
        names = {"x": f"y{number - 1}" if number else "x"}
        steps.append(_VALUE.sub(partial(_renamed, names, number), layer))
    return "\n".join([*steps, f"y = Identity(y{len(layers) - 1})"])


def _renamed(names: dict[str, str], number: int, value: re.Match[str]) -> str:
    return names.get(value[0], f"{value[0]}{number}")


# Every value in a probe has a one-letter name. A y right after "(" belongs to an epilogue's text,
# and is not renamed.
_VALUE = re.compile(r"\b(?:[a-xz]|(?<!\()y)\b")
_SLIDING = 'strides=[1, 1, 1, 1], padding="SAME", data_format="NCHW"'


def _conv(filter: str, bias: str = "", then: str = "Identity(c)") -> str:
    return f"""
        w = Const(seed=1) : {filter} NCHW
        {bias and f"b = Const(seed=2) : {bias}"}
        c = Conv2D(x, w, {bias and "b, "}{_SLIDING})
        y = {then}"""


def _window(taps: int, stride: int = 1, dilation: int = 1) -> str:
    steps = f"strides=[1, 1, {stride}, {stride}], dilations=[1, 1, {dilation}, {dilation}]"
    return f"""
        w = Const(seed=1) : float16[16, 32, {taps}, {taps}] NCHW
        y = Conv2D(x, w, {steps}, pads=[0], data_format="NCHW")"""


def _deconv(dtype: str, factor: int = 2) -> str:
    return f"""
        w = Const(seed=1) : {dtype}[32, 32, {factor + 1}, {factor + 1}] NCHW
        y = Conv2DTranspose(x, w, strides=[1, 1, {factor}, {factor}], pads=[1])"""


def _pool(
    kind: str, rows: int, columns: int, stride: int, then: str = "Identity(p)", pads: str = "SAME"
) -> str:
    window = f"ksize=[1, 1, {rows}, {columns}], strides=[1, 1, {stride}, {stride}]"
    return f'p = {kind}Pool(x, {window}, padding="{pads}")\ny = {then}'


def _unpadded_maximum(taps: int, stride: int) -> str:
    return _pool("Max", taps, taps, stride, pads="VALID")


_X, _X8, _X32 = "float16[1, 32, 8, 8]", "int8[1, 32, 8, 8]", "float32[1, 32, 8, 8]"
_W, _W8, _W32 = "float16[32, 32, 3, 3]", "int8[32, 32, 3, 3]", "float32[32, 32, 3, 3]"
_POINTWISE, _BIAS = "float16[32, 32, 1, 1]", "float16[32]"
_WIDE8, _DEPTHWISE = "int8[1, 64, 8, 8]", "float16[32, 1, 3, 3]"
_DEEP, _DEEP_FILTER = "int8[1, 4096, 3, 3]", "int8[32, 4096, 3, 3]"
_BY_CHANNEL = "k = Const(seed=1) : float16[32, 1, 1]\n"
_TENSOR = f"k = Const(seed=1) : {_X}\n"
# The PPU cannot dilate, so this pool runs as a convolution.
_SPACED_MAXIMUM = "y = npu.Pool(x, taps=[2, 1], dilations=[2, 1])"
_PLUS_A_PIXEL = "v = Slice(x, starts=[0, 0], ends=[1, 1], axes=[2, 3])\ny = Add(x, v)"
_PLUS_A_TENSOR = _TENSOR + "s = Add(x, k)\ny = Relu(s)"
_PRODUCT_PLUS_INPUT = _conv("float16[256, 256, 1, 1]", then="Add(c, x)")
_ON_THE_HOST = "y = CumSum(x, axis=3)"  # A host step ends the current job.
_RELU, _RELUX = "Relu(c)", "Clip(c, min=0, max=0.5)"

_SCALING = "x_zero_point=-9, multipliers=[20000], output_shift=2, zero_point=5"
_PADDED = "pads=[1, 1, 1, 1]"
_RELU8, _RELUX8 = 'then="Relu(y)"', 'then="Clip(y, min=0, max=200)"'
_ADD_RELU8, _ADD_RELUX8 = (clamp.replace('"', '"Add(y, x1); ', 1) for clamp in (_RELU8, _RELUX8))
_TABLE8 = 'then="SiLU(y)", table_units=[0.01, 0.004]'
_GAIN = "residual_zero_point=7, residual_multiplier=12000, residual_shift=12"


def _quantized(attributes: str = "", residual: str = "", depthwise: bool = False) -> str:
    filter, kernels = ("int8[64, 1, 3, 3]", 64) if depthwise else (_W8, 32)
    scaling = f"{_SCALING}, shift={20 if depthwise else 22}, groups={64 if depthwise else 1}"
    return f"""
        w = Const(seed=1) : {filter} NCHW
        b = Const(seed=2) : int32[{kernels}]
        y = npu.Conv2D(x, w, b, {residual} {scaling}, dtype=int8, {attributes})"""


_TWO_TABLES8 = f"""{_quantized(f"{_PADDED}, {_TABLE8}", depthwise=True).replace("y = ", "d = ")}
        v = Const(seed=3) : int8[64, 64, 1, 1] NCHW
        y = npu.Conv2D(d, v, {_SCALING}, shift=20, dtype=int8, {_TABLE8})"""


_AS_FLOAT16 = """
        w = Const(seed=1) : int8[64, 32, 3, 3] NCHW
        b = Const(seed=2) : int32[64]
        y = npu.Conv2D(x, w, b, multipliers=[20000], shift=22, output_shift=2, zero_point=-128,
                       then="Clip(y, min=0, max=1020)", dtype=int8, as_float16=true)"""


def _with_residual(attributes: str, depthwise: bool = False) -> str:
    return _quantized(f"{_PADDED}, {_GAIN}, {attributes}", "x,", depthwise)


def _rescaled(attributes: str = "", residual: str = "") -> str:
    return f"""
        {residual and f"k = Const(seed=1) : {_X8}"}
        y = npu.Requantize(x, {residual} {_SCALING}, shift=13, {attributes})"""


_TABLE_AFTER_PRODUCT8 = f"""{_quantized(_PADDED).replace("y = ", "p = ")}
        y = npu.Requantize(p, {_SCALING}, shift=13, {_TABLE8})"""


def _joined(operation: str, operand: str = _X8) -> str:
    """Return an int8 binary operation whose scales let both operands affect the result."""
    gains = "multipliers=[3], residual_multiplier=2, output_shift=2"
    if operation == "Mul":
        gains = "multipliers=[3], output_shift=8"
    points = "x_zero_point=-9, residual_zero_point=7"
    return f"""
        k = Const(seed=1) : {operand}
        y = npu.Requantize(x, k, then="{operation}(y, x1)", {points}, {gains})"""


_REPORTED = (
    Probe("conv-float16", _X, _conv(_W)),
    Probe("conv-bias", _X, _conv(_W, bias=_BIAS)),
    Probe("conv-relu", _X, _chain(_conv(_W, then=_RELUX), _conv(_W, then=_RELU))),
    Probe("conv-int8-to-int32", _X8, _conv(_W8)),
    Probe("memory-float16", _X, _TENSOR + "y = Add(x, k)"),
    Probe(
        "memory-elementwise",
        _X,
        _chain(
            *(f"{_TENSOR}y = {op}(x, k)" for op in ("Minimum", "Mul", "Maximum", "Sub")),
            _PLUS_A_TENSOR,
            _PLUS_A_PIXEL,
        ),
    ),
    Probe(
        "memory-stages",
        _X,
        _chain(
            "y = LeakyRelu(x, negative_slope=0.25)",
            "y = HardSwish(x)",
            "y = Clip(x, min=0, max=1.5)",
        ),
    ),
    Probe(
        "memory-surface-notch",
        _X,
        "a = Neg(x) s = Slice(a, starts=[2], ends=[6], axes=[2]) y = Abs(s)",
    ),
    Probe("depthwise-float16", "float16[1, 64, 8, 8]", _conv("float16[64, 1, 3, 3]")),
    Probe("depthwise-stages", _X, _conv(_DEPTHWISE, bias=_BIAS, then=_RELUX)),
    Probe("conv-int8", "int8[1, 32, 3, 3]", _pool("Max", 1, 1, 2)),
    Probe("depthwise-int8", "int8[1, 64, 3, 3]", _pool("Max", 1, 1, 2)),
    Probe("conv-channel-scales", _X8, _quantized()),
    Probe("pad-zero-point", _X8, _quantized(_PADDED)),
    Probe("weight-zero-point", _X8, _quantized("filter_zero_points=[7]")),
    Probe("conv-relu-int8", _X8, _chain(_quantized(_RELUX8), _quantized(_RELU8))),
    Probe(
        "depthwise-stages-int8",
        _WIDE8,
        _chain(*(_quantized(f"{_PADDED}, {clamp}", depthwise=True) for clamp in (_RELUX8, _RELU8))),
    ),
    Probe(
        "memory-table",
        _X8,
        _chain(
            _quantized(),
            "y = Dequantize(x, scale=[0.02], zero_point=[3], dtype=float16)",
            _BY_CHANNEL + "m = Mul(x, k)\ny = Add(m, k)",
        ),
    ),
    Probe("conv-bfloat16", _X32, _conv("float32[32, 32, 1, 1]"), Precision.BFLOAT16),
    Probe("conv-tf32", _X32, _conv("float32[32, 32, 1, 1]"), Precision.TF32),
    # The simulator truncates. A chip that rounded its inputs instead would miss this tolerance
    # tenfold.
    Probe("tf32-truncation", _X32, _conv("float32[32, 32, 1, 1]"), Precision.TF32, tolerance=4e-5),
    Probe("conv-window-other-type", _X32, _conv(_W32), Precision.BFLOAT16),
    Probe("conv-window-tf32", _X32, _conv(_W32), Precision.TF32),
    Probe("weight-streaming", "float16[1, 64, 8, 8]", _conv("float16[512, 64, 3, 3]")),
    Probe("row-major-input", "int8[8, 64, 1, 1]", _conv("int8[32, 64, 1, 1]")),
    Probe("row-major-output", "int8[8, 32, 1, 1]", _conv("int8[64, 32, 1, 1]")),
    Probe("output-notch", "float16[8, 32, 1, 1]", _conv(_POINTWISE)),
    Probe("strided-rows", "float16[1, 32, 3, 2100]", _conv(_W)),
    Probe("conv-operand", _X, _conv(_W, then="Add(c, x)")),
    Probe("conv-operand-not-added", "float16[1, 16, 4, 2]", _pool("Max", 2, 1, 2)),
    Probe("memory-int32", _DEEP, _conv(_DEEP_FILTER)),
    Probe("deconv", "float16[1, 32, 2, 2]", _chain(*(_deconv("float16", n) for n in (8, 4, 2)))),
    Probe("deconv-int8", _X8, _deconv("int8")),
    Probe("lut", "float16[1, 32, 16, 16]", _chain("y = Sigmoid(x)", _conv(_W, then="Sigmoid(c)"))),
    Probe("pool-float16", _X, _pool("Max", 2, 2, 2)),
    Probe("pool-integer", _X8, _pool("Max", 2, 2, 2)),
    Probe("pool-average", _X, _pool("Avg", 2, 2, 2)),
    Probe(
        "pool-padding",
        _X,
        _chain(
            _pool("Max", 3, 3, 1),
            "y = npu.Pool(x, taps=[3, 3], divisors=[3, 3], pads=[1, 1, 1, 1])",
        ),
    ),
    Probe("pool-strided-input", "float16[1, 16, 2, 9]", _unpadded_maximum(2, 2)),
    Probe("pool-surface-pitch", "float16[1, 16, 2, 300]", _pool("Max", 2, 2, 2)),
    Probe("memory-int8", "int8[2, 32, 4, 4]", _pool("Max", 3, 3, 1, then="Concat(p, x, axis=1)")),
    Probe("memory-integer-stages", _X8, _chain(_rescaled(), _rescaled(_RELUX8), _rescaled(_RELU8))),
    Probe("ew-gain", _X8, _rescaled(f"{_GAIN}, {_ADD_RELU8}", "k,")),
    Probe(LINKED_TASKS, _X, _conv(_W, then=f"Conv2D(c, w, {_SLIDING})")),
    Probe("weight-reuse", "float16[2, 32, 8, 8]", _conv(_W)),
    Probe("data-reuse", "float16[1, 32, 2, 2]", _conv("float16[8224, 32, 1, 1]")),
    Probe(THREE_CORES, "float16[3, 32, 32, 32]", _conv(_W)),
    Probe("lut-small", "float16[1, 16, 1, 1]", "y = Sigmoid(x)"),
)
_COMPOSED = (
    Probe(
        "conv-arithmetic",
        _X,
        _chain(
            _conv(_W, then="HardSigmoid(c)"), _conv(_W, then="LeakyRelu(c, negative_slope=0.25)")
        ),
    ),
    Probe(
        "conv-operand-combined", _X, _chain(_conv(_W, bias=_BIAS, then="Add(c, x)"), "y = Relu(x)")
    ),
    Probe(
        "depthwise-operand",
        "float16[1, 256, 8, 8]",
        _chain(_conv("float16[256, 1, 3, 3]", "float16[256]", "Add(c, x)"), _SPACED_MAXIMUM),
    ),
    Probe("conv-wide-epilogue", _X8, _conv(_W8, bias="int32[32]", then=_RELU)),
    Probe(
        "memory-elementwise-combined",
        _X,
        _chain(_BY_CHANNEL + "y = Maximum(x, k)", "y = Tanh(x)", "y = Clip(x, min=-0.5, max=0.8)"),
    ),
    # When one task does two additions, the first operand is a float32 table that a convolution
    # writes.
    Probe("conv-float16-to-float32", _X, _chain("y = Neg(x)", _PLUS_A_PIXEL, _PLUS_A_TENSOR)),
    Probe("memory-int8-combined", _X8, _chain(*map(_joined, ("Minimum", "Mul", "Maximum", "Sub")))),
    Probe("memory-int32-stages", _DEEP, _conv(_DEEP_FILTER, then=_RELU)),
    Probe("prelu-table", _X, _BY_CHANNEL + "y = PRelu(x, k)"),
    Probe("lut-combined", "float16[1, 32, 16, 16]", _conv(_W, bias=_BIAS, then="Sigmoid(c)")),
    Probe("lut-other", "int8[1, 32, 16, 16]", _rescaled(_TABLE8)),
    Probe("conv-lut-int8", _WIDE8, _TWO_TABLES8),
    Probe("lut-float16-to-int16", "float16[1, 32, 16, 16]", "y = Exp(x)"),
    Probe("conv-float16-to-int16", "float16[1, 32, 16, 16]", _conv(_W, _BIAS, "Exp(c)")),
    Probe(
        "lut-moved",
        "float16[1, 32, 16, 16]",
        _chain(
            "y = npu.ExpTable(x, low=-30, high=2)",
            "y = npu.PowerTable(x, low=0.125, high=4, exponent=0.5)",
        ),
    ),
    Probe(
        "memory-float32", "float32[1, 1024, 3, 3]", _conv("float32[16, 1024, 3, 3]"), Precision.TF32
    ),
    Probe(
        "depthwise-data-reuse",
        "float16[1, 256, 8, 8]",
        _conv("float16[256, 1, 5, 5]", "float16[256]", "SiLU(c)"),
    ),
    Probe("memory-int8-vector", _X8, _joined("Mul", "int8[1, 32, 1, 1]")),
    Probe("depthwise-tile", "float16[1, 32, 3, 2100]", _conv(_DEPTHWISE)),
    Probe("int32-surface-pitch", "int8[1, 128, 56, 56]", _conv("int8[32, 128, 3, 3]")),
    Probe("output-notch-32-bit", "int8[1, 32, 3, 2100]", _conv(_W8)),
    Probe("deconv-tile", "float16[1, 32, 40, 48]", _deconv("float16")),
    Probe("deconv-other-type", _X32, _deconv("float32"), Precision.BFLOAT16),
    # Two groups of kernels, since one would not show a wrong step between them. Some of the
    # results saturate, and some are exactly 0.
    Probe("conv-int8-to-float16", _X8, _AS_FLOAT16),
    Probe("conv-operand-int8", "int8[1, 32, 4, 4]", _pool("Max", 2, 1, 2)),
    Probe(
        "conv-ew-gain",
        _X8,
        _chain(
            _with_residual(_ADD_RELU8),
            *(_with_residual(f'then="{op}(y, x1)"') for op in ("Minimum", "Sub")),
        ),
    ),
    Probe(
        "depthwise-operand-int8",
        _WIDE8,
        _chain(_with_residual("", depthwise=True), _SPACED_MAXIMUM),
    ),
    Probe(
        "memory-strided-output",
        "float16[1, 16, 4, 40]",
        "a = Neg(x) b = Concat(a, x, axis=3) y = Abs(b)",
    ),
)
_LARGE_WINDOWS = (
    Probe("long-stride", "float16[1, 32, 24, 31]", _window(3, stride=7)),
    Probe("long-dilation", "float16[1, 32, 36, 40]", _window(2, dilation=32)),
    Probe("large-kernel", "float16[1, 32, 16, 18]", _window(13)),
    Probe("strided-large-kernel", "float16[1, 32, 15, 17]", _window(7, stride=2)),
)
# Each of these is the largest shape that the compiler emits under a limit that was found on a
# board.
_EDGES = (
    Probe("widest-row", "float16[1, 256, 1, 292]", _conv("float16[16, 256, 1, 1]")),
    Probe("widest-depthwise-row", "float16[1, 256, 1, 292]", _conv("float16[256, 1, 1, 3]")),
    Probe("full-data-banks", "float16[1, 32, 88, 64]", _conv(_POINTWISE)),
    Probe("fewest-weight-banks", "float16[1, 96, 7, 7]", _conv("float16[64, 96, 7, 7]")),
    Probe("one-pixel-second-task", "float16[1, 256, 1, 1]", _PRODUCT_PLUS_INPUT),
    Probe("four-pixel-operand", "float16[1, 256, 2, 2]", _PRODUCT_PLUS_INPUT),
    Probe("one-tf32-group", _X32, _conv("float32[8, 32, 1, 1]"), Precision.TF32),
    Probe("pool-64-wide", "float16[1, 16, 5, 129]", _unpadded_maximum(3, 2)),
    Probe("pool-32-wide", "float16[1, 16, 8, 35]", _unpadded_maximum(4, 1)),
    Probe("pool-16-wide", "float16[1, 16, 16, 23]", _unpadded_maximum(8, 1)),
    Probe("pool-int8-64-wide", "int8[1, 32, 4, 128]", _unpadded_maximum(2, 2)),
    Probe("pool-last-row", "float16[1, 16, 12, 12]", _unpadded_maximum(3, 2)),
    Probe("pool-longest-stride", "float16[1, 16, 16, 16]", _unpadded_maximum(8, 8)),
    Probe("pool-one-pixel-window", _X, "y = npu.Pool(x, taps=[8, 8], pads=[7, 7, 7, 7])"),
)
_INFERRED = (
    Probe("ew-relux", _X8, _with_residual(_ADD_RELUX8)),
    Probe("deconv-general", _X8, _quantized(f"{_PADDED}, upsampling=[2, 2]")),
    Probe("pool-unit-reciprocal", _X, _pool("Avg", 1, 3, 1)),
    Probe("conv-operand-few-pixels", "int8[1, 32, 2, 1]", _with_residual("")),
    # Each product directly follows the small tasks that pack its weights, so that a race would
    # show.
    Probe(
        "written-weights",
        "float16[2, 48, 40, 1]",
        "a = Neg(x) b = npu.MatMul(x, a) c = Abs(b) y = npu.MatMul(b, c)",
    ),
)
# These probes use only reported modes, but they may hang, and a hang ends the self-test. So they
# come last.
_SEQUENCES = (
    Probe(
        "alternating-jobs",
        _X,
        _chain(*[_conv(_W), _conv(_W), _ON_THE_HOST, _conv(_W), _ON_THE_HOST] * 3),
    ),
    Probe(LUT_AFTER_PRODUCT, "int8[1, 32, 16, 16]", _TABLE_AFTER_PRODUCT8),
)
PROBES = (*_REPORTED, *_COMPOSED, *_LARGE_WINDOWS, *_EDGES, *_INFERRED, *_SEQUENCES)
