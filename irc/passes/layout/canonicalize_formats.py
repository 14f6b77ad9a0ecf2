"""canonicalize-formats: makes convolutions, pools and norms channels-first, between transposes.

assign-layouts then gives the same layout to the operators between them, so the transposes cancel.
"""

from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops.conv import Convolution
from irc.ops.norms import ChannelNorm
from irc.ops.reductions import GlobalPool
from irc.ops.window import arranged
from irc.ops.windowed import Windowed
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Format

CHANNELS_LAST = (Format.NHWC, Format.NDHWC)


def _to_first(rw: Rewriter, x: AnyNode, format: Format | None = None) -> AnyNode:
    first = Format.channels_first(x.type.rank)
    return rw.transpose(x, (format or x.type.format).permutation_to(first), first)


def _back_to(rw: Rewriter, y: AnyNode, format: Format) -> AnyNode:
    return rw.transpose(y, Format.channels_first(y.type.rank).permutation_to(format), format)


@lowering_rule(on=Convolution)
def convolution(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    if node.type.format not in CHANNELS_LAST:
        return None
    first = Format.channels_first(node.type.rank)
    op = replace(
        node.op,
        strides=arranged(first, node.op.spatial_strides),
        dilations=arranged(first, node.op.spatial_dilations),
        data_format=first.value,
    )
    x, filter = (_to_first(rw, rw.input(node, position)) for position in (0, 1))
    return _back_to(rw, rw.add(op, x, filter, *rw.inputs(node)[2:]), node.type.format)


@lowering_rule(on=(Windowed, GlobalPool, ChannelNorm))
def map_operator(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    if x.type.format not in CHANNELS_LAST:
        return None
    op = node.op.channels_first(x.type) if isinstance(node.op, Windowed) else node.op
    return _back_to(rw, rw.add(op, _to_first(rw, x), *rw.inputs(node)[1:]), x.type.format)


canonicalize_formats = Pass(
    "canonicalize-formats",
    "Make convolutions, pools and norms channels-first, between transposes.",
    rewriting(convolution, map_operator),
)
