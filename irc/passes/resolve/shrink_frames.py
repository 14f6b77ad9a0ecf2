"""shrink-frames: crop or shrink a frame of integer pixels before converting it, not after.

    f = Cast(pixels, dtype=float32)               small = npu.ResizePixels(pixels, ...)
    t = Transpose(f, perm=[0, 3, 1, 2])    ->     t = Transpose(small, perm=[0, 3, 1, 2])
    d = Div(t, c)                                 y = Div(t, c)
    y = Resize(d, sizes=[360, 640], ...)

A 1080p frame is 6 MB of bytes and 25 MB of floats, and the Resize reads a ninth of it. The weights
of an interpolation add up to 1, so it commutes with a constant scale and offset.
"""

from collections.abc import Sequence
from dataclasses import replace

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.npu.host import ResizePixels
from irc.ops.shapes import padded
from irc.ops.sources import Data
from irc.passes.analysis.edges import sources
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import DType, TensorType


def _changed_axes(op: ops.Resize | ops.Slice, x: TensorType) -> set[int]:
    if isinstance(op, ops.Resize):
        return set(op.named_axes(x))
    return {axis for axis, taken in enumerate(op.places(x)) if taken != range(x.shape[axis])}


def _commutes(rw: Rewriter, node: AnyNode, axes: set[int]) -> bool:
    """Whether the node acts alike on all places of these axes, and keeps weighted means."""
    if isinstance(node.op, ops.Slice):
        return axes.isdisjoint(_changed_axes(node.op, rw.input(node).type))
    if not isinstance(node.op, ops.Add | ops.Sub | ops.Mul | ops.Div):
        return isinstance(node.op, ops.Transpose)
    x, other = rw.operands(node)
    is_uniform = all(padded(other.type.shape, node.type.rank)[axis] == 1 for axis in axes)
    return is_uniform and rw.is_constant(other) and x.type.shape == node.type.shape


def _transposed(
    op: ops.Resize | ops.Slice, x: TensorType, perm: Sequence[int]
) -> ops.Resize | ops.Slice:
    """Renumber the axes of `op`, so that it can run before the Transpose that gives x."""
    if isinstance(op, ops.Resize):
        return op.renumbered(x, {axis: perm[axis] for axis in op.named_axes(x)}, x.rank)
    return replace(op, axes=tuple(perm[axis] for axis in op.axes or range(len(op.starts))))


@lowering_rule(on=(ops.Resize, ops.Slice))
def before_converting(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, passed = rw.input(node), []
    op = _transposed(node.op, x.type, range(x.type.rank))  # This names only the axes that change.
    while _commutes(rw, x, axes := _changed_axes(op, x.type)):
        op = _transposed(op, x.type, x.op.perm) if isinstance(x.op, ops.Transpose) else op
        passed.append(x)
        x = rw.input(x)
    keeps_colours = isinstance(x.op, npu.Normalize) and x.type.rank - 1 not in axes
    if not (isinstance(x.op, ops.Cast) or keeps_colours) or x.type.dtype is not DType.FLOAT32:
        return None
    pixels = rw.input(x)
    is_frame = pixels.type.dtype.is_integer and isinstance(sources(rw.graph, pixels)[-1].op, Data)
    if not is_frame or 2 * node.type.size > rw.input(node).type.size:
        return None
    y: AnyNode
    if op.only_moves:
        y = rw.add(x.op, rw.add(op, pixels))
    else:  # It takes over the conversion's dtype, and its mean and std if it has them.
        y = rw.add(ResizePixels(**op.attributes(), **x.op.attributes()), pixels)
    for later in reversed(passed):
        y = rw.add(later.op, y, *rw.inputs(later)[1:])
    return y


shrink_frames = Pass(
    "shrink-frames",
    "Crop or shrink a frame of integer pixels before it is converted to floats.",
    rewriting(before_converting),
    Accuracy.ROUNDING,
)
