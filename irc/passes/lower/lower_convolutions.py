"""lower-convolutions: turns ordinary and transposed convolutions into npu.Conv2D and npu.Conv3D."""

from collections.abc import Sequence

from irc.ir.graph import AnyNode
from irc.ops import Conv2DTranspose, Conv3DTranspose, Slice, npu
from irc.ops.conv import Convolution
from irc.ops.npu.geometry import geometry
from irc.ops.window import Sliding
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Format


def convolve(
    rw: Rewriter,
    x: AnyNode,
    filter: AnyNode,
    bias: AnyNode | None = None,
    axes: Sequence[Sliding] | None = None,
    groups: int = 1,
) -> AnyNode:
    """Add an `npu.` convolution. Without `axes`, it has a stride of 1 and no padding."""
    op = npu.Conv3D if x.type.rank == 5 else npu.Conv2D
    dtype = x.type.dtype.of_products
    if axes is None:
        return rw.add(op(groups=groups, dtype=dtype), x, filter, bias)
    window = geometry(x.type.shape[2:], filter.type.shape[2:], axes)
    return rw.add(op(**window, groups=groups, dtype=dtype), x, filter, bias)


@lowering_rule(on=Convolution)
def ordinary(rw: Rewriter, node: AnyNode) -> AnyNode:
    x, filter, bias = rw.input(node, 0), rw.input(node, 1), rw.inputs(node)[2]
    axes = [window.sliding for window in node.op.windows(x.type, filter.type)]
    return convolve(rw, x, filter, bias, axes, node.op.effective_groups(x.type, filter.type))


@lowering_rule(on=(Conv2DTranspose, Conv3DTranspose))
def transposed(rw: Rewriter, node: AnyNode) -> AnyNode:
    """Lower to a convolution of the upsampled input, with the filter transposed and flipped."""
    x, given, bias = rw.input(node, 0), rw.input(node, 1), rw.inputs(node)[2]
    groups, rank = node.op.groups, x.type.rank
    inputs, outputs, *taps = node.op.filter_shape(given.type)
    filter = rw.transpose(given, node.op.filter_perm(given.type))
    filter = rw.reshape(filter, (groups, inputs // groups, outputs, -1))
    backwards = Slice(starts=(-1,), ends=(-filter.type.shape[3] - 1,), axes=(3,), steps=(-1,))
    filter = rw.transpose(rw.add(backwards, filter), (0, 2, 1, 3))
    shape = (groups * outputs, inputs // groups, *taps)
    filter = rw.reshape(filter, shape, Format.channels_first(rank))
    return convolve(rw, x, filter, bias, node.op.slidings(x.type, given.type), groups)


lower_convolutions = Pass(
    "lower-convolutions",
    "Turn ordinary and transposed convolutions into npu.Conv2D and npu.Conv3D.",
    rewriting(ordinary, transposed),
    requires=(canonicalize_formats,),
    after=("fold-dilations", "fold-pads", "fold-crops"),
)
