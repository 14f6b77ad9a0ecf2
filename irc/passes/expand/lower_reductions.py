"""lower-reductions: expands the sums, means, maxima and minima that a pool alone cannot compute.

Pixels are pooled first, as that shrinks the tensor the most. A convolution then reduces the
channels. Batch items have the same layout as frames, so they are pooled as a depth axis.
"""

import math

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.passes.analysis.moves import moved
from irc.passes.expand.expansion import expansion
from irc.passes.expand.parts import (
    as_maps,
    broadcast,
    channel_maximum,
    channel_sum,
    with_number,
)
from irc.passes.lower.lower_pools import LONGEST_MEAN, lower_pools, pooled
from irc.passes.rewrite import Pass, Rewriter, rewriting
from irc.tensor import FLOAT16_MAX, Format


def _along_batch(rw: Rewriter, x: AnyNode, averages: bool) -> AnyNode:
    batch, channels, *sizes = x.type.shape
    area = math.prod(sizes)
    as_depth = IndexMap.of([(channels, area), (batch, channels * area), (area, 1)])
    shape = (1, channels, batch, area // sizes[-1], sizes[-1])
    return pooled(rw, moved(rw, x, as_depth, shape, Format.NCDHW), averages, axes=[2])


@expansion(on=(ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin))
def reduction(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    op, given = node.op, rw.input(node).type
    if not (0 < given.rank < 6 and rw.ranges[node.operands[0]].finite):
        return None
    averages, count = isinstance(op, ops.ReduceSum | ops.ReduceMean), given.size // node.type.size
    if isinstance(op, ops.ReduceSum) and count > FLOAT16_MAX:
        return None
    y = as_maps(rw, rw.input(node))
    renumbered = {1: [1], 3: [0, 1, 3]}.get(given.rank, range(given.rank))
    axes = [renumbered[axis] for axis in op.reduced_axes(given) if given.shape[axis] > 1]
    if averages and 1 in axes and y.type.shape[1] > LONGEST_MEAN:
        return None
    y = rw.add(ops.Neg(), y) if isinstance(op, ops.ReduceMin) else y
    y = pooled(rw, y, averages, axes)
    factor = count if isinstance(op, ops.ReduceSum) else -1 if isinstance(op, ops.ReduceMin) else 1
    if 1 in axes and not averages:
        y = broadcast(rw, channel_maximum(rw, y), 1)
    elif 1 in axes and 0 not in axes:
        y, factor = channel_sum(rw, y, factor / y.type.shape[1]), 1
    elif 1 in axes:
        y = channel_sum(rw, y, 1 / y.type.shape[1])
    y = _along_batch(rw, y, averages) if 0 in axes else y
    y = y if factor == 1 else with_number(rw, ops.Mul(), y, factor)
    return rw.reshape(y, node.type.shape, node.type.format)


lower_reductions = Pass(
    "lower-reductions",
    "Express sums, means, maxima and minima along any axes as pools and convolutions.",
    rewriting(reduction),
    Accuracy.ROUNDING,
    requires=(lower_pools,),
    after=("lower-quantized",),
)
