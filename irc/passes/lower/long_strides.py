"""Rewrites a convolution whose stride is too long for the chip as a stride-1 one over phases.

With stride 8, tap 11 of output o reads position 8o + 11, which is position o + 1 of phase 3. So the
8 phases become channels, and 16 taps become 2 taps of stride 1.
"""

from dataclasses import replace

import numpy as np

from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.ops.npu.geometry import geometry
from irc.ops.shapes import along
from irc.ops.window import Sliding
from irc.passes.lower.lower_shuffles import bordered
from irc.passes.lower.phases import LONGEST_STRIDE, space_to_depth, subsampled
from irc.passes.rewrite import Rewriter
from irc.tensor import Array, ceil_div


def picked_taps(rw: Rewriter, filter: AnyNode, axis: int, picks: Array, op: npu.Conv) -> AnyNode:
    """Gather the filter's taps `picks` along `axis`.

    The index after the last tap gives a zero weight.
    """
    if picks.max() == filter.type.shape[axis]:
        zeros = np.reshape(op.filter_zero_points, along(0, -1, filter.type.rank))
        filter = bordered(rw, filter, axis, (0, 1), zeros)
    return rw.gather(filter, axis, picks)


def strides_as_channels(rw: Rewriter, node: AnyNode) -> AnyNode:
    """Apply a space-to-depth to both the input and the filter, which removes the long strides."""
    op, x, filter = node.op, rw.input(node, 0), rw.input(node, 1)
    taps = filter.type.shape[2:]
    x, axes = subsampled(rw, x, taps, op.slidings(x.type.shape[2:], taps))
    factors, phases = [1] * len(axes), [1] * len(axes)
    blocks, lengths = list(x.type.shape[2:]), list(taps)
    for index in range(len(axes))[-2:]:
        axis, size = axes[index], blocks[index]
        if axis.stride <= LONGEST_STRIDE:
            continue
        span = (taps[index] - 1) * axis.dilation + 1
        factor, used, length = axis.stride, min(axis.stride, span), ceil_div(span, axis.stride)
        # Whole blocks of padding remain the convolution's pads. The rest is stored in x.
        before, front = divmod(axis.before, factor)
        count = max(1, min(ceil_div(front + size, factor), axis.outputs + length - 1 - before))
        back = max(0, (count - 1) * factor + used - front - size)
        x = bordered(rw, x, 2 + index, (front, back), op.x_zero_point)
        picks = np.full(length * used, taps[index])
        picks[: span : axis.dilation] = range(taps[index])
        filter = picked_taps(rw, filter, 2 + index, picks, op)
        axes[index] = Sliding(axis.outputs, before=before)
        factors[index], phases[index], blocks[index], lengths[index] = factor, used, count, length
    x = space_to_depth(rw, x, factors, phases, blocks, op.groups)
    filter = space_to_depth(rw, filter, phases, phases, lengths)
    op = replace(op, **geometry(tuple(blocks), tuple(lengths), axes))
    return rw.add(op, x, filter, *rw.inputs(node)[2:])
