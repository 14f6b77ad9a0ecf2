"""The modes of a convolution: its dtypes, how it fetches operands and how it writes results."""

from irc.npu.decode import ATOM, Conv, Cube, Element
from irc.npu.decode.conv import Pixels
from irc.npu.modes.mode import COMPOSED, INFERRED, REPORTED, Modes

PATHS = Modes[[Conv, Cube]]()

_FLOAT16, _FLOAT32, _INT8 = Element.FLOAT16, Element.FLOAT32, Element.INT8
_BFLOAT16 = Element.BFLOAT16
# For each mode's name: whether it is depthwise, its input and output types, and its source.
_DATAPATHS = {
    "conv-float16": (
        False,
        _FLOAT16,
        _FLOAT16,
        "rocket-userspace, allbilly, iree-rocket; kernels to 11 x 11; "
        "1 x 1 to 8192 channels and 4096 kernels, 3 x 3 to 1152 channels",
    ),
    "conv-float16-to-float32": (False, _FLOAT16, _FLOAT32, "rocket-userspace, mtx512"),
    "conv-float16-to-int16": (False, _FLOAT16, Element.INT16, "only matmul-open ran it"),
    "conv-bfloat16": (False, _BFLOAT16, _FLOAT32, "rocket-userspace; only as matrix products"),
    "conv-bfloat16-to-bfloat16": (False, _BFLOAT16, _BFLOAT16, "iree-rocket"),
    "conv-tf32": (False, Element.TF32, _FLOAT32, "rocket-userspace, iree-rocket"),
    "conv-int8": (
        False,
        _INT8,
        _INT8,
        "Mesa, Ecazy, iree-rocket; 5 x 5 to 320 channels, 7 x 7 to 208",
    ),
    "conv-int8-to-int32": (False, _INT8, Element.INT32, "rocket-userspace, mtx512, iree-rocket"),
    "conv-int8-to-float32": (False, _INT8, _FLOAT32, "rocket-userspace"),
    "conv-int8-to-float16": (
        False,
        _INT8,
        _FLOAT16,
        "only matmul-open ran it; with MINUS_EXP, which irc leaves off, a result of 0 wraps",
    ),
    "conv-int16": (False, Element.INT16, Element.INT32, "npu-notes"),
    "conv-int4": (False, Element.INT4, Element.INT16, "rocket-userspace"),
    "depthwise-float16": (
        True,
        _FLOAT16,
        _FLOAT16,
        "rocket-userspace, iree-rocket; to 1792 channels, 7 x 7 to 768; a stride of 3 on one row",
    ),
    "depthwise-int8": (True, _INT8, _INT8, "Mesa, npu-notes; kernels to 5 x 5"),
}
_OF_ONE_SOURCE = ("conv-float16-to-int16", "conv-int8-to-float16")


def _datapath(conv: Conv, output: Cube) -> tuple[bool, Element, Element]:
    return conv.filter.depthwise, conv.element, output.element


def _declare_datapath(name: str) -> None:
    depthwise, fed, made, source = _DATAPATHS[name]
    summary = (
        f"A {'depthwise' if depthwise else 'direct'} convolution takes {fed} and gives {made}."
    )
    PATHS.add(COMPOSED if name in _OF_ONE_SOURCE else REPORTED, summary, source, name)(
        lambda conv, output: _datapath(conv, output) == (depthwise, fed, made)
    )


for _name in _DATAPATHS:
    _declare_datapath(_name)


def _is_matrix(cube: Cube) -> bool:
    """Whether the input is one pixel wide and each pixel's atoms are contiguous, as in a matrix."""
    return cube.width == 1 and all(walk.plane_stride == ATOM for walk in cube.walks)


def _deconvolves(conv: Conv) -> bool:
    return conv.y.spread > 1 or conv.x.spread > 1


def _has_gaps(cube: Cube | Pixels) -> bool:
    return isinstance(cube, Cube) and (cube.has_row_gaps or cube.has_surface_gaps)


def _slides(conv: Conv) -> bool:
    return conv.reads_padding or any(w.kernel > 1 or w.stride > 1 for w in (conv.y, conv.x))


def _reported_pixels(pixels: Pixels) -> bool:
    return pixels.channels == 1 or not pixels.converters


@PATHS.add(
    INFERRED, "A convolution has a pair of input and output types that no other mode names.", "TRM"
)
def conv_other_output(conv: Conv, output: Cube) -> bool:
    return all(_datapath(conv, output) != row[:3] for row in _DATAPATHS.values())


@PATHS.add(
    REPORTED,
    "A convolution in bfloat16, tf32, int16 or int4 has a kernel past 1 x 1, a stride or padding.",
    "iree-rocket; kernels to 7 x 7 and a stride of 2, and its bfloat16 writes bfloat16",
)
def conv_window_other_type(conv: Conv, output: Cube) -> bool:
    return _slides(conv) and conv.element not in (_FLOAT16, _INT8)


@PATHS.add(
    REPORTED,
    "A tf32 convolution, whose weights lie in smaller groups, has a kernel past 1 x 1, a stride "
    "or padding.",
    "iree-rocket",
)
def conv_window_tf32(conv: Conv, output: Cube) -> bool:
    return _slides(conv) and conv.element is Element.TF32


@PATHS.add(REPORTED, "A convolution reads its input as a row-major matrix.", "allbilly, ork-driver")
def row_major_input(conv: Conv, output: Cube) -> bool:
    features = conv.features
    return isinstance(features, Cube) and features.has_row_gaps and _is_matrix(features)


@PATHS.add(
    REPORTED,
    "A convolution reads rows that have a pitch of their own, as a column tile's do.",
    "iree-rocket; float16 and int8 on 8 to 32 rows, other types on one row",
)
def strided_rows(conv: Conv, output: Cube) -> bool:
    features = conv.features
    return isinstance(features, Cube) and features.has_row_gaps and not _is_matrix(features)


@PATHS.add(REPORTED, "A convolution writes a row-major matrix of float32 or int32.", "allbilly")
def row_major_output(conv: Conv, output: Cube) -> bool:
    return output.has_row_gaps and _is_matrix(output) and output.element.bits == 32


@PATHS.add(
    REPORTED,
    "A convolution skips atoms after each output row, as a column tile does.",
    "iree-rocket; float16 and int8 on 8 to 32 rows; row-major matrices in int8 (ork-driver) and "
    "in float16 and bfloat16 (matmul-open)",
)
def output_notch(conv: Conv, output: Cube) -> bool:
    return output.has_row_gaps and not (_is_matrix(output) and output.element.bits == 32)


@PATHS.add(
    COMPOSED,
    "A convolution skips atoms after each row of its float32 or int32 output.",
    "the notch ran for 32-bit matrices; only matmul-open ran it for tiles, on rows of 8 pixels",
)
def output_notch_32_bit(conv: Conv, output: Cube) -> bool:
    return output.has_row_gaps and not _is_matrix(output) and output.element.bits == 32


@PATHS.add(
    COMPOSED,
    "A depthwise convolution reads or writes rows with a pitch of their own.",
    "both pitches ran in direct convolutions",
)
def depthwise_tile(conv: Conv, output: Cube) -> bool:
    features = conv.features
    reads_tile = isinstance(features, Cube) and features.has_row_gaps
    return conv.filter.depthwise and (reads_tile or output.has_row_gaps)


@PATHS.add(
    COMPOSED,
    "A convolution writes int32 into the surfaces of a larger cube.",
    "the pitch ran for int8 and float16",
)
def int32_surface_pitch(conv: Conv, output: Cube) -> bool:
    return output.element is Element.INT32 and output.has_surface_gaps and not _is_matrix(output)


@PATHS.add(
    REPORTED,
    "A deconvolution enlarges its input 2, 4 or 8 times on one axis or both.",
    "npu-notes, Ecazy",
)
def deconv(conv: Conv, output: Cube) -> bool:
    return _deconvolves(conv)


@PATHS.add(REPORTED, "A deconvolution computes in int8.", "Ecazy")
def deconv_int8(conv: Conv, output: Cube) -> bool:
    return _deconvolves(conv) and conv.element is _INT8


@PATHS.add(
    COMPOSED, "A deconvolution computes in a type other than float16 and int8.", "each ran alone"
)
def deconv_other_type(conv: Conv, output: Cube) -> bool:
    return _deconvolves(conv) and conv.element not in (_FLOAT16, _INT8)


@PATHS.add(COMPOSED, "A deconvolution reads or writes a tile of a larger cube.", "each ran alone")
def deconv_tile(conv: Conv, output: Cube) -> bool:
    return _deconvolves(conv) and (_has_gaps(conv.features) or _has_gaps(output))


@PATHS.add(
    INFERRED,
    "A deconvolution is depthwise or dilated, or has a pad value other than 0.",
    "taken to be a convolution over inserted padding",
)
def deconv_general(conv: Conv, output: Cube) -> bool:
    dilated = conv.y.dilation > 1 or conv.x.dilation > 1
    return _deconvolves(conv) and (conv.filter.depthwise or dilated or conv.pad_value != 0)


@PATHS.add(
    REPORTED,
    "An int8 convolution pads its input with a zero point.",
    "Mesa, npu-notes, iree-rocket",
)
def pad_zero_point(conv: Conv, output: Cube) -> bool:
    return conv.reads_padding and conv.pad_value != 0 and conv.element is _INT8


@PATHS.add(
    INFERRED, "A convolution in a type other than int8 pads with a value other than 0.", "TRM"
)
def pad_other_value(conv: Conv, output: Cube) -> bool:
    return conv.reads_padding and conv.pad_value != 0 and conv.element is not _INT8


@PATHS.add(
    INFERRED,
    "A pixel of a convolution's input fills three of the four atoms of its last CBUF entry.",
    "NVDLA's rule, which iree-rocket applies",
)
def three_atom_entry(conv: Conv, output: Cube) -> bool:
    return isinstance(conv.features, Cube) and conv.features.surfaces % 4 == 3


@PATHS.add(
    COMPOSED,
    "A direct convolution's input channels are not a multiple of 16.",
    "the vendor's tasks have such sizes; the weights' order ran with packed pixels",
)
def short_channel_group(conv: Conv, output: Cube) -> bool:
    direct = isinstance(conv.features, Cube) and not conv.filter.depthwise
    return direct and conv.filter.channels % 16 != 0


@PATHS.add(
    INFERRED, "A depthwise convolution's last group of channels is not full.", "it can hang in int8"
)
def depthwise_short_group(conv: Conv, output: Cube) -> bool:
    return conv.filter.depthwise and conv.filter.channels % conv.filter.channel_group != 0


@PATHS.add(
    REPORTED,
    "A convolution reads packed pixels: float16, int8, or one 8-bit channel through the input "
    "converter.",
    "allbilly, Mesa, iree-rocket; 1 to 4 channels, and up to 7 x 7 with a stride of 2",
)
def packed_pixels(conv: Conv, output: Cube) -> bool:
    return isinstance(conv.features, Pixels) and _reported_pixels(conv.features)


@PATHS.add(
    REPORTED,
    "A convolution reads packed pixels of several channels through the input converter.",
    "librocketnpu; uint8 in 3 channels, in the vendor's compiled networks",
)
def packed_pixels_other(conv: Conv, output: Cube) -> bool:
    return isinstance(conv.features, Pixels) and not _reported_pixels(conv.features)


@PATHS.add(
    REPORTED,
    "A convolution's weights stream through fewer CBUF banks than they would fill.",
    "Ecazy, mtx512",
)
def weight_streaming(conv: Conv, output: Cube) -> bool:
    return not conv.weights_resident


@PATHS.add(
    REPORTED,
    "A convolution reuses the weights that the previous task left in the CBUF.",
    "Mesa, npu-notes",
)
def weight_reuse(conv: Conv, output: Cube) -> bool:
    return conv.reuses_weights


@PATHS.add(
    REPORTED,
    "A convolution reuses the features that the previous task left in the CBUF.",
    "npu-notes",
)
def data_reuse(conv: Conv, output: Cube) -> bool:
    return conv.reuses_data


@PATHS.add(
    COMPOSED,
    "A depthwise convolution reuses the features that the previous task left in the CBUF.",
    "the features stayed for direct ones, and are fetched alike",
)
def depthwise_data_reuse(conv: Conv, output: Cube) -> bool:
    return conv.reuses_data and conv.filter.depthwise


@PATHS.add(INFERRED, "The CORE shifts a convolution's integer sums right.", "Mesa, after NVDLA")
def accumulator_shift(conv: Conv, output: Cube) -> bool:
    return conv.truncate != 0
