"""canonicalize-formats: makes every operator channels-first, between transposes that cancel."""

from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops.activations import PRelu
from irc.ops.conv import Convolution
from irc.ops.elementwise import Elementwise
from irc.ops.norms import ChannelNorm
from irc.ops.reductions import GlobalPool, Reduction
from irc.ops.shapes import padded
from irc.ops.window import arranged
from irc.ops.windowed import Windowed
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Format

_CHANNELS_LAST = (Format.NHWC, Format.NDHWC)


def _to_first(rw: Rewriter, x: AnyNode, format: Format | None = None) -> AnyNode:
    first = Format.channels_first(x.type.rank)
    return rw.transpose(x, (format or x.type.format).permutation_to(first), first)


def _back_to(rw: Rewriter, y: AnyNode, format: Format) -> AnyNode:
    return rw.transpose(y, Format.channels_first(y.type.rank).permutation_to(format), format)


@lowering_rule(on=Convolution)
def convolution(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    if node.type.format not in _CHANNELS_LAST:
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
    if x.type.format not in _CHANNELS_LAST:
        return None
    op = node.op.channels_first(x.type) if isinstance(node.op, Windowed) else node.op
    return _back_to(rw, rw.add(op, _to_first(rw, x), *rw.inputs(node)[1:]), x.type.format)


@lowering_rule(on=Reduction)
def reduction(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    if (format := x.type.format) not in _CHANNELS_LAST:
        return None
    first = Format.channels_first(x.type.rank)
    axes = tuple(sorted(first.index(format[axis]) for axis in node.op.reduced_axes(x.type)))
    y = rw.add(replace(node.op, axes=axes, keep_dims=True), _to_first(rw, x))
    return rw.reshape(_back_to(rw, y, format), node.type.shape, node.type.format)


@lowering_rule(on=Elementwise)
def elementwise(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    if (format := node.type.format) not in _CHANNELS_LAST:
        return None
    operands = [rw.graph[name] for name in node.operands]
    shapes = [padded(operand.type.shape, node.type.rank) for operand in operands]
    if isinstance(node.op, PRelu):
        shapes[1] = PRelu.slope_shape(operands[0].type, operands[1].type)
    moved = [
        _to_first(rw, rw.reshape(operand, shape, format)) if operand.type.rank else operand
        for operand, shape in zip(operands, shapes, strict=True)
    ]
    return _back_to(rw, rw.add(node.op, *moved), format)


canonicalize_formats = Pass(
    "canonicalize-formats",
    "Make every operator channels-first, between transposes.",
    rewriting(convolution, map_operator, reduction, elementwise),
)
