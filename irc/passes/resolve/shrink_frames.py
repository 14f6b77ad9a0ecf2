"""shrink-frames: crop or shrink a frame of integer pixels before converting it, not after.

    f = Cast(pixels, dtype=float32)               small = npu.ResizePixels(pixels, ...)
    t = Transpose(f, perm=[0, 3, 1, 2])    ->     t = Transpose(small, perm=[0, 3, 1, 2])
    d = Div(t, c)                                 y = Div(t, c)
    y = Resize(d, sizes=[360, 640], ...)

A 1080p frame is 6 MB of bytes and 25 MB of floats, and the Resize reads a ninth of it. The weights
of an interpolation add up to 1, so it commutes with a constant scale and offset.
"""

from dataclasses import replace

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.npu.host import ResizePixels
from irc.ops.sources import Data
from irc.passes.analysis.edges import sources
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import DType, TensorType


def _changed_axes(op: Op, x: TensorType) -> list[int]:
    if isinstance(op, ops.Resize):
        return list(op.named_axes(x))
    assert isinstance(op, ops.Slice)
    return [axis for axis, taken in enumerate(op.places(x)) if taken != range(x.shape[axis])]


def _commutes(rw: Rewriter, node: AnyNode, axes: list[int]) -> bool:
    """Whether the node acts alike on all places of these axes, and keeps weighted means."""
    if isinstance(node.op, ops.Slice):
        return set(_changed_axes(node.op, rw.input(node).type)).isdisjoint(axes)
    if not isinstance(node.op, ops.Add | ops.Sub | ops.Mul | ops.Div):
        return isinstance(node.op, ops.Transpose)
    x, other = rw.input(node), rw.input(node, 1)
    dims = (1,) * (node.type.rank - other.type.rank) + other.type.shape
    is_uniform = rw.is_constant(other) and all(dims[axis] == 1 for axis in axes)
    return is_uniform and x.type.shape == node.type.shape


@lowering_rule(on=(ops.Resize, ops.Slice))
def before_converting(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = given = rw.input(node)
    if 2 * node.type.size > x.type.size:
        return None
    changed, places, passed = _changed_axes(node.op, x.type), list(range(x.type.rank)), []
    while _commutes(rw, x, [places[axis] for axis in changed]):
        passed.append(x)
        places = [x.op.perm[axis] for axis in places] if isinstance(x.op, ops.Transpose) else places
        x = rw.input(x)
    if not isinstance(x.op, ops.Cast | npu.Normalize) or x.type.dtype is not DType.FLOAT32:
        return None
    pixels, is_image = rw.input(x), isinstance(x.op, npu.Normalize)
    moved = {axis: places[axis] for axis in changed}
    if not (pixels.type.dtype.is_integer and isinstance(sources(rw.graph, pixels)[-1].op, Data)):
        return None
    if is_image and x.type.rank - 1 in moved.values():
        return None
    if isinstance(node.op, ops.Resize):
        op = node.op.renumbered(given.type, moved, given.type.rank)
    else:
        named = node.op.axes or range(len(node.op.starts))
        op = replace(node.op, axes=tuple(places[axis] for axis in named))
    y: AnyNode
    if node.op.only_moves:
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
