"""decompose-conv3d: turns a 3-D convolution into a 2-D one over windows of frames."""

import dataclasses

from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.ops.npu.geometry import geometry
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Format


@lowering_rule(on=npu.Conv3D)
def over_depth_windows(rw: Rewriter, node: AnyNode) -> AnyNode:
    (x, filter), (bias, residual) = rw.operands(node)[:2], rw.inputs(node)[2:]
    (kernels, channels), taps, sizes = (
        filter.type.shape[:2],
        filter.type.shape[2:],
        x.type.shape[2:],
    )
    depth, *plane = node.op.slidings(sizes, taps)
    window = geometry(sizes[:1], taps[:1], [depth])
    windows = rw.add(npu.DepthWindow(**window, taps=taps[:1], pad_value=node.op.x_zero_point), x)
    flat_filter = rw.reshape(filter, (kernels, channels * taps[0], *taps[1:]), Format.NCHW)
    residual_frames = rw.add(npu.DepthWindow(), residual) if residual else None
    attributes = {field.name: getattr(node.op, field.name) for field in dataclasses.fields(node.op)}
    conv = npu.Conv2D(**{**attributes, **geometry(sizes[1:], taps[1:], plane)})
    frames = rw.add(conv, windows, flat_filter, bias, residual_frames)
    return rw.add(npu.StackFrames(depth=depth.outputs), frames)


decompose_conv3d = Pass(
    "decompose-conv3d",
    "Turn each 3-D convolution into a 2-D one over a view of depth windows.",
    rewriting(over_depth_windows),
    requires=(lower_convolutions,),
    after=("fuse-epilogues", "fold-stems"),
)
