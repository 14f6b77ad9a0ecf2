"""Splits a spatial axis into phases. With factor f, phase p is the indices p, p + f, p + 2f, ..."""

import math
from collections.abc import Sequence
from dataclasses import replace

from irc.index_map import IndexMap, row_major_steps
from irc.ir.graph import AnyNode
from irc.npu.axes import Limits
from irc.ops.window import Sliding
from irc.passes.analysis.moves import moved, taken
from irc.passes.rewrite import Rewriter
from irc.tensor import Shape, ceil_div

# With a longer stride, a task can compute only one output along the axis.
LONGEST_STRIDE = Limits().stride


def subsampled(
    rw: Rewriter, x: AnyNode, taps: Shape, axes: Sequence[Sliding]
) -> tuple[AnyNode, list[Sliding]]:
    """If the taps read only one phase of x, slice that out. Return it, and the adjusted slidings.

    With stride 10, dilation 15 and a pad of 2, the taps read only x[3::5]. On that slice the stride
    is 2, the dilation 3 and the pad 1.
    """
    slidings = list(axes)
    for index, (size, count, axis) in enumerate(zip(x.type.shape[2:], taps, axes, strict=True)):
        step = math.gcd(axis.stride, axis.dilation) if count > 1 else axis.stride
        first = -axis.before % step
        pays = step > (1 if count > 1 else LONGEST_STRIDE) and axis.outputs > 1
        if pays and first < size:
            x = taken(rw, x, 2 + index, range(first, size, step))
            slidings[index] = replace(
                axis,
                stride=axis.stride // step,
                dilation=ceil_div(axis.dilation, step),
                before=(axis.before + first) // step,
            )
    return x, slidings


def space_to_depth(
    rw: Rewriter,
    x: AnyNode,
    factors: Sequence[int],
    phases: Sequence[int],
    blocks: Sequence[int],
    groups: int = 1,
) -> AnyNode:
    """Move the phases of each spatial axis into the channels.

    Axis i is split into `factors[i]` phases. The first `phases[i]` of them are kept, each
    `blocks[i]` long. The channels are in the order (group, phase, channel), so that each group
    stays together.
    """
    (batch, channels, *_), (whole, plane, *steps) = x.type.shape, row_major_steps(x.type.shape)
    own = channels // groups
    loops = [
        (batch, whole),
        (groups, own * plane),
        *zip(phases, steps, strict=True),
        (own, plane),
        *((n, factor * step) for n, factor, step in zip(blocks, factors, steps, strict=True)),
    ]
    shape = (batch, channels * math.prod(phases), *blocks)
    return moved(rw, x, IndexMap.of(loops), shape, x.type.format)
