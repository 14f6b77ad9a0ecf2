"""lower-resizes: expands an interpolating resize into one convolution for each axis.

A linear resize by an integer factor repeats the edges, and then applies a transposed convolution
with a triangular kernel. To double with half-pixel centres, the taps are 1/4, 3/4, 3/4 and 1/4. Any
other resize, such as one with aligned corners, has different weights at each position. Its axis
becomes the channels, and is multiplied by an interpolation matrix.
"""

import math

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops.shapes import along
from irc.ops.window import Sliding
from irc.passes.expand.expansion import expansion
from irc.passes.expand.parts import as_maps, mixed
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.lower.lower_convolutions import convolve
from irc.passes.lower.lower_shuffles import picked
from irc.passes.rewrite import Pass, Rewriter, rewriting
from irc.tensor import Array, TensorType

_LARGEST_MATRIX = 1 << 22  # in elements
_DRIFT = 1e-3  # the float32 rounding error allowed in a sample's position, in input pixels


def _is_periodic(op: ops.Resize, x: TensorType, axis: int) -> bool:
    """Whether the axis is upsampled linearly by an integer factor, so its weights repeat."""
    positions = op.positions(x, axis)
    factor, remainder = divmod(len(positions), x.shape[axis])
    if op.mode != "linear" or axis < 2 or remainder or not -1 < positions[0] <= 0:
        return False
    return np.allclose(positions - positions[0], np.arange(len(positions)) / factor, 0, _DRIFT)


def _by_triangle(rw: Rewriter, x: AnyNode, axis: int, positions: Array) -> AnyNode:
    """Upsample one axis by a depthwise transposed convolution with a triangular kernel."""
    _, channels, *sizes = x.type.shape
    size, outputs = x.type.shape[axis], len(positions)
    factor = outputs // size
    # The offsets from an input's first output to the outputs that it contributes to.
    steps = np.arange(2 * factor, -factor, -1)
    triangle = 1 - np.abs(positions[0] + steps / factor)
    steps, triangle = steps[triangle > _DRIFT], triangle[triangle > _DRIFT]
    filter = np.multiply.outer(
        np.ones((channels, 1)), triangle.reshape(along(axis - 2, -1, len(sizes)))
    )
    axes = [Sliding(each) for each in sizes]
    axes[axis - 2] = Sliding(outputs, before=int(steps[0]) - factor, upsampling=factor)
    x = picked(rw, x, axis, np.pad(np.arange(size), 1, "edge"))
    return convolve(rw, x, rw.const(filter, x.type.dtype, x.type.format), None, axes, channels)


def _matrix(op: ops.Resize, x: TensorType, axis: int) -> Array:
    """Return the [outputs, inputs] matrix that interpolates along one axis."""
    outputs = np.arange(op.infer(x).shape[axis])
    matrix = np.zeros((len(outputs), x.shape[axis]))
    for indices, weights in op.taps(x, axis):
        matrix[outputs, indices] += weights
    return matrix


@expansion(on=ops.Resize)
def resize(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    op, x = node.op, rw.input(node)
    if op.only_moves or not (1 < x.type.rank < 6 and rw.ranges[x.name].finite):
        return None
    given, y = x.type, as_maps(rw, x)
    # Upsampling the width costs the most, so that is done first, while the tensor is small.
    named = {(3 if (axis, given.rank) == (2, 3) else axis): axis for axis in op.named_axes(given)}
    order = list(range(y.type.rank))  # for each axis of y, the original axis that it holds
    periodic = [axis for axis, own in named.items() if _is_periodic(op, given, own)]
    for axis in sorted(periodic, reverse=True):
        y = _by_triangle(rw, y, axis, op.positions(given, named[axis]))
    for axis in sorted(named.keys() - periodic, reverse=True):
        own = named[axis]
        if math.prod(type.shape[own] for type in (given, node.type)) > _LARGEST_MATRIX:
            return None
        place = order.index(axis)
        swap = [{1: place, place: 1}.get(each, each) for each in range(y.type.rank)]
        y = mixed(rw, rw.transpose(y, swap, y.type.format), _matrix(op, given, own))
        order = [order[each] for each in swap]
    y = rw.transpose(y, np.argsort(order).tolist(), y.type.format)
    return rw.reshape(y, node.type.shape, node.type.format)


lower_resizes = Pass(
    "lower-resizes",
    "Express linear and cubic resizes as convolutions.",
    rewriting(resize),
    Accuracy.ROUNDING,
    requires=(canonicalize_formats,),
    after=("assign-layouts", "lower-quantized"),
)
