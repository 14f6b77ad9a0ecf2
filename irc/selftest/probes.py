"""A small graph for each hardware mode that the compiler emits, named for that mode.

Three more try windows larger than any that a source reports, and count as composed.

They run in this order: by the weakest evidence among the modes that each uses, and then so that
each adds as little as it can to those above it.
"""

from dataclasses import dataclass

from irc.options import Precision

# What the vendor's driver does with tasks needs proof too, though it is no mode of a task.
LINKED_TASKS, THREE_CORES = "linked-tasks", "three-cores"


@dataclass(frozen=True)
class Probe:
    name: str
    x: str  # the input's type
    statements: str  # from x to y
    precision: Precision = Precision.FLOAT16

    @property
    def text(self) -> str:
        return f"graph probe(x: {self.x} NCHW) {{\n{self.statements}\nreturn y\n}}"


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


def _pool(kind: str, rows: int, columns: int, stride: int, then: str = "Identity(p)") -> str:
    window = f"ksize=[1, 1, {rows}, {columns}], strides=[1, 1, {stride}, {stride}]"
    return f'p = {kind}Pool(x, {window}, padding="SAME")\ny = {then}'


_X, _X8, _X32 = "float16[1, 32, 8, 8]", "int8[1, 32, 8, 8]", "float32[1, 32, 8, 8]"
_W, _W8, _W32 = "float16[32, 32, 3, 3]", "int8[32, 32, 3, 3]", "float32[32, 32, 3, 3]"
_POINTWISE, _BIAS = "float16[32, 32, 1, 1]", "float16[32]"
_BY_CHANNEL = "k = Const(seed=1) : float16[32, 1, 1]\n"
_TENSOR = f"k = Const(seed=1) : {_X}\n"
_DECONV = """
    w = Const(seed=1) : float16[32, 32, 3, 3] NCHW
    y = Conv2DTranspose(x, w, strides=[1, 1, 2, 2], pads=[1])"""

_SCALING = "x_zero_point=-9, multipliers=[20000], shift=22, output_shift=2, zero_point=5"


def _quantized(attributes: str = "", residual: str = "") -> str:
    return f"""
        w = Const(seed=1) : {_W8} NCHW
        b = Const(seed=2) : int32[32]
        y = npu.Conv2D(x, w, b, {residual} {_SCALING}, dtype=int8, {attributes})"""


PROBES = (
    Probe("conv-float16", _X, _conv(_W)),
    Probe("conv-bias", _X, _conv(_W, bias=_BIAS)),
    Probe("conv-relu", _X, _conv(_W, then="Relu(c)")),
    Probe("conv-int8-to-int32", _X8, _conv(_W8)),
    Probe("memory-float16", _X, _TENSOR + "y = Add(x, k)"),
    Probe("memory-elementwise", _X, _TENSOR + "y = Mul(x, k)"),
    Probe("memory-stages", _X, "y = LeakyRelu(x, negative_slope=0.25)"),
    Probe("depthwise-float16", "float16[1, 64, 8, 8]", _conv("float16[64, 1, 3, 3]")),
    Probe("conv-int8", "int8[1, 32, 3, 3]", _pool("Max", 1, 1, 2)),
    Probe("depthwise-int8", "int8[1, 64, 3, 3]", _pool("Max", 1, 1, 2)),
    Probe("conv-channel-scales", _X8, _quantized()),
    Probe("pad-zero-point", _X8, _quantized("pads=[1, 1, 1, 1]")),
    Probe("weight-zero-point", _X8, _quantized("filter_zero_points=[7]")),
    Probe("conv-bfloat16", _X32, _conv("float32[32, 32, 1, 1]"), Precision.BFLOAT16),
    Probe("conv-tf32", _X32, _conv("float32[32, 32, 1, 1]"), Precision.TF32),
    Probe("weight-streaming", "float16[1, 64, 8, 8]", _conv("float16[512, 64, 3, 3]")),
    Probe("row-major-input", "int8[8, 64, 1, 1]", _conv("int8[32, 64, 1, 1]")),
    Probe("row-major-output", "int8[8, 32, 1, 1]", _conv("int8[64, 32, 1, 1]")),
    Probe("conv-operand", _X, _conv(_W, then="Add(c, x)")),
    Probe("memory-int32", "int8[1, 4096, 3, 3]", _conv("int8[32, 4096, 3, 3]")),
    Probe("deconv", _X, _DECONV),
    Probe("lut", "float16[1, 32, 16, 16]", "y = Sigmoid(x)"),
    Probe("pool-float16", _X, _pool("Max", 2, 2, 2)),
    Probe("pool-integer", _X8, _pool("Max", 2, 2, 2)),
    Probe("memory-int8", "int8[2, 32, 4, 4]", _pool("Max", 3, 3, 1, then="Concat(p, x, axis=1)")),
    Probe(LINKED_TASKS, _X, _conv(_W, then=f"Conv2D(c, w, {_SLIDING})")),
    Probe("weight-reuse", "float16[2, 32, 8, 8]", _conv(_W)),
    Probe("data-reuse", "float16[1, 32, 2, 2]", _conv("float16[8224, 32, 1, 1]")),
    Probe(THREE_CORES, "float16[3, 32, 32, 32]", _conv(_W)),
    Probe("lut-small", "float16[1, 16, 1, 1]", "y = Sigmoid(x)"),
    Probe("conv-arithmetic", _X, _conv(_W, then="LeakyRelu(c, negative_slope=0.25)")),
    Probe("conv-operand-combined", _X, _conv(_W, bias=_BIAS, then="Add(c, x)")),
    Probe("conv-wide-epilogue", _X8, _conv(_W8, bias="int32[32]")),
    Probe("conv-window-other-type", _X32, _conv(_W32), Precision.BFLOAT16),
    Probe("memory-elementwise-combined", _X, _BY_CHANNEL + "y = Maximum(x, k)"),
    Probe("prelu-table", _X, _BY_CHANNEL + "y = PRelu(x, k)"),
    Probe("lut-combined", "float16[1, 32, 16, 16]", _conv(_W, bias=_BIAS, then="Sigmoid(c)")),
    Probe("output-notch", "float16[8, 32, 1, 1]", _conv(_POINTWISE)),
    Probe("strided-rows", "float16[1, 32, 3, 2100]", _conv(_W)),
    Probe("int32-surface-pitch", "int8[1, 128, 56, 56]", _conv("int8[32, 128, 3, 3]")),
    Probe("deconv-tile", "float16[1, 32, 40, 48]", _DECONV),
    Probe("conv-operand-int8", "int8[1, 64, 4, 4]", _pool("Max", 2, 1, 2)),
    Probe("conv-relu-int8", _X8, _quantized('activation="Relu"')),
    Probe("memory-integer-stages", _X8, "y = npu.Requantize(x, multipliers=[5], shift=3)"),
    Probe("ew-gain", _X8, _quantized("pads=[1, 1, 1, 1], residual_multiplier=3", residual="x,")),
    Probe("memory-strided-output", "float16[1, 16, 4, 40]", _pool("Max", 3, 3, 1)),
    Probe("pool-strided-input", "int8[1, 32, 4, 40]", _pool("Max", 3, 3, 1)),
    Probe("pool-surface-pitch", "float16[1, 16, 2, 300]", _pool("Max", 2, 2, 2)),
    Probe("long-stride", "float16[1, 32, 24, 31]", _window(3, stride=7)),
    Probe("long-dilation", "float16[1, 32, 36, 40]", _window(2, dilation=32)),
    Probe("large-kernel", "float16[1, 32, 16, 18]", _window(13)),
    Probe("pool-unit-reciprocal", _X, _pool("Avg", 1, 3, 1)),
    Probe(
        "memory-float32", "float32[1, 1024, 3, 3]", _conv("float32[16, 1024, 3, 3]"), Precision.TF32
    ),
)
