"""The modes of the DPU's stages when a convolution feeds them."""

from irc.npu.decode import Alu, Conv, Dpu, Element, Operand
from irc.npu.decode.dpu import MIN_OPERAND_PIXELS
from irc.npu.modes.mode import COMPOSED, INFERRED, REPORTED, Modes
from irc.npu.modes.stages import ew_is, ew_op, has_ew_gain, has_stages, keeps, looks_up_bits

CONV_FED = Modes[[Conv, Dpu]]()

_FLOAT16, _INT8 = Element.FLOAT16, Element.INT8


def _has_bias(dpu: Dpu) -> bool:
    alu = dpu.bs.alu
    return alu is not None and (alu.op, alu.source) == (Alu.ADD, Operand.CHANNEL)


def _scales_by_channel(dpu: Dpu) -> bool:
    mul = dpu.bs.mul
    return keeps(dpu, _INT8) and mul is not None and mul.source is Operand.CHANNEL


def _plain_operand(conv: Conv, dpu: Dpu) -> bool:
    operand = dpu.ew.operand
    alone = not (has_stages(dpu) or dpu.ew.relu or conv.filter.depthwise)
    whole = operand is not None and operand.element is _FLOAT16 and not operand.has_surface_gaps
    return alone and whole and keeps(dpu, _FLOAT16)


@CONV_FED.add(
    REPORTED, "A float16 or int8 convolution adds a bias in BS.", "iree-rocket, npu-notes"
)
def conv_bias(conv: Conv, dpu: Dpu) -> bool:
    return _has_bias(dpu) and (keeps(dpu, _FLOAT16) or keeps(dpu, _INT8))


@CONV_FED.add(REPORTED, "A float16 convolution ends with ReLU or ReLUx in BN.", "iree-rocket")
def conv_relu(conv: Conv, dpu: Dpu) -> bool:
    return dpu.bn.relu is not None and keeps(dpu, _FLOAT16)


@CONV_FED.add(REPORTED, "An int8 convolution has ReLU or ReLUx in BN.", "iree-rocket")
def conv_relu_int8(conv: Conv, dpu: Dpu) -> bool:
    return dpu.bn.relu is not None and keeps(dpu, _INT8)


@CONV_FED.add(
    COMPOSED,
    "A convolution with int32 or float32 output has a bias or an activation.",
    "the stages ran with int8 and float16 output; only matmul-open ran a bias with float32 output",
)
def conv_wide_epilogue(conv: Conv, dpu: Dpu) -> bool:
    active = has_stages(dpu) or dpu.ew.relu or dpu.ew.step or dpu.ew.lut
    return bool(active) and not (keeps(dpu, _FLOAT16) or keeps(dpu, _INT8) or looks_up_bits(dpu))


@CONV_FED.add(REPORTED, "A depthwise convolution uses BS or BN.", "Mesa, iree-rocket")
def depthwise_stages(conv: Conv, dpu: Dpu) -> bool:
    return conv.filter.depthwise and has_stages(dpu)


@CONV_FED.add(
    REPORTED, "An int8 depthwise convolution uses BS or BN to requantize.", "Mesa, npu-notes"
)
def depthwise_stages_int8(conv: Conv, dpu: Dpu) -> bool:
    return conv.filter.depthwise and has_stages(dpu) and conv.element is _INT8


@CONV_FED.add(
    REPORTED, "An int8 convolution scales its sums by channel, from a table in BS.", "npu-notes"
)
def conv_channel_scales(conv: Conv, dpu: Dpu) -> bool:
    return _scales_by_channel(dpu)


@CONV_FED.add(REPORTED, "An int8 convolution's weights have a zero point.", "Mesa, npu-notes")
def weight_zero_point(conv: Conv, dpu: Dpu) -> bool:
    return dpu.window_gain != 0


@CONV_FED.add(
    COMPOSED,
    "A convolution's stages do arithmetic beyond a bias, requantization and a ReLU, such as a "
    "leaky ReLU.",
    "the stages ran fed from memory; only matmul-open ran them behind a convolution",
)
def conv_arithmetic(conv: Conv, dpu: Dpu) -> bool:
    in_bs = (dpu.bs.alu and not _has_bias(dpu)) or (dpu.bs.mul and not _scales_by_channel(dpu))
    in_bn = dpu.bn.steps and not dpu.ew.lut
    in_ew = not dpu.ew.operand and (ew_op(dpu) or dpu.ew.relu)
    return bool(in_bs or dpu.bs.relu or in_bn or in_ew)


@CONV_FED.add(INFERRED, "BN reads a table behind a convolution.", "TRM")
def conv_bn_table(conv: Conv, dpu: Dpu) -> bool:
    return dpu.bn.table is not None


@CONV_FED.add(
    REPORTED,
    "A direct float16 convolution with no bias or activation takes a whole tensor in EW.",
    "npu-notes; only a 1 x 1 kernel, one pixel wide, up to 512 rows and 384 channels",
)
def conv_operand(conv: Conv, dpu: Dpu) -> bool:
    return _plain_operand(conv, dpu)


@CONV_FED.add(
    COMPOSED,
    "A convolution takes a float16 tensor in EW together with a bias or an activation, as a tile, "
    "or in depthwise mode.",
    "each ran alone; only matmul-open ran a tensor with BS and BN, on 4 to 128 pixels",
)
def conv_operand_combined(conv: Conv, dpu: Dpu) -> bool:
    operand = dpu.ew.operand
    return operand is not None and operand.element is _FLOAT16 and not _plain_operand(conv, dpu)


@CONV_FED.add(
    COMPOSED,
    "An int8 convolution takes an int8 tensor in EW.",
    "Mesa ships it; the fetch ran in float16, and the arithmetic fed from memory",
)
def conv_operand_int8(conv: Conv, dpu: Dpu) -> bool:
    return dpu.ew.operand is not None and dpu.ew.operand.element is _INT8


@CONV_FED.add(
    COMPOSED,
    "A depthwise convolution takes a tensor in EW.",
    "no source reports it; the fetch ran behind direct convolutions",
)
def depthwise_operand(conv: Conv, dpu: Dpu) -> bool:
    return conv.filter.depthwise and dpu.ew.operand is not None


@CONV_FED.add(
    COMPOSED,
    "An int8 depthwise convolution, whose groups have 64 channels, takes a tensor in EW.",
    "no source reports it",
)
def depthwise_operand_int8(conv: Conv, dpu: Dpu) -> bool:
    return conv.filter.depthwise and dpu.ew.operand is not None and conv.element is _INT8


@CONV_FED.add(
    REPORTED,
    "EW combines a convolution's sums with a tensor by an operation other than addition, such as "
    "a pool's maximum.",
    "npu-notes; in float16",
)
def conv_operand_not_added(conv: Conv, dpu: Dpu) -> bool:
    return dpu.ew.operand is not None and not ew_is(dpu, Alu.ADD)


@CONV_FED.add(
    COMPOSED,
    "The EW converter rescales a convolution's integer operand.",
    "Mesa ships it; the gain ran fed from memory",
)
def conv_ew_gain(conv: Conv, dpu: Dpu) -> bool:
    return has_ew_gain(dpu)


@CONV_FED.add(
    INFERRED, "A convolution takes a tensor that is neither float16 nor int8 in EW.", "TRM"
)
def conv_operand_other(conv: Conv, dpu: Dpu) -> bool:
    return dpu.ew.operand is not None and dpu.ew.operand.element not in (_FLOAT16, _INT8)


@CONV_FED.add(
    INFERRED,
    "A convolution with two or three output pixels takes a tensor in EW.",
    "matmul-open: one pixel gives wrong values, and four pass",
)
def conv_operand_few_pixels(conv: Conv, dpu: Dpu) -> bool:
    return dpu.ew.operand is not None and 1 < dpu.output.area < MIN_OPERAND_PIXELS
