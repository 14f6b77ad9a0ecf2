"""lower-softmax: softmaxes and exponentials, from a maximum, a table, a sum and a reciprocal."""

import math

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.traits import Operand
from irc.passes.analysis.moves import moved
from irc.passes.expand.expansion import expansion
from irc.passes.expand.parts import Ladder, as_maps, broadcast, channel_maximum, with_number
from irc.passes.rewrite import Pass, Rewriter, rewriting
from irc.tensor import Format

# A rounded maximum leaves a difference a little above or below 0, so the greatest term is near 1.
_HEADROOM, LEAST_SUM = 0.25, 2.0**-4
_TABLE_SPAN = 16  # of the exponent; the table's least step is reached after 10.4
_FLOOR = -(2.0**15)  # for a score that is masked by minus infinity
_WIDEST_ROW = 8  # of pixels that have no shape of their own; a task takes under 1,000 rows
MOST_TERMS = 1 << 16  # of a sum that the ladder inverts


def below_peak(rw: Rewriter, x: AnyNode) -> AnyNode:
    """Each channel of x less the greatest."""
    x = _finite(rw, x)
    return rw.add(ops.Add(), broadcast(rw, channel_maximum(rw, x), x.type.shape[1], -1), x)


def exponentials(rw: Rewriter, x: AnyNode, *, squared: bool) -> AnyNode:
    """exp(x) for x up to about 0, times a constant below 1.

    The table counts in steps of 2^-15, so it loses the terms below e^-10. The square of a table of
    exp(x / 2) takes one more pass, and keeps all that float16 can hold.
    """
    rate = 0.5 if squared else 1
    table = npu.ExpTable(low=_HEADROOM - _TABLE_SPAN / rate, high=_HEADROOM, rate=rate)
    return rw.add(ops.Square(), rw.add(table, x)) if squared else rw.add(table, x)


def _finite(rw: Rewriter, x: AnyNode) -> AnyNode:
    """The maximum's matrices would make NaNs of infinities: a mask's, or the logarithm of 0."""
    return rw.add(ops.Clip(min=_FLOOR), x) if rw.ranges.may_be_masked(x) else x


def _along_channels(rw: Rewriter, x: AnyNode) -> AnyNode:
    count = x.type.shape[1]
    powers = exponentials(rw, below_peak(rw, x), squared=True)
    inverse = Ladder.of(rw, powers, -1, (LEAST_SUM, count))
    return rw.add(ops.Mul(), inverse.broadcast(rw, np.ones(count)), powers)


@expansion(on=ops.Softmax)
def softmax(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    axis, shape = node.op.axis % x.type.rank, x.type.shape
    if not 1 < shape[axis] <= MOST_TERMS:
        return None
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if axis == 1 and (inner > 1 or outer == 1):
        y = _along_channels(rw, as_maps(rw, x))
    else:  # the axis becomes the channels, and all the others the pixels
        count, width = shape[axis], math.gcd(outer * inner, _WIDEST_ROW)
        forth = IndexMap.transposing((outer, count, inner), (1, 0, 2))
        back = IndexMap.transposing((count, outer, inner), (1, 0, 2))
        maps = rw.add(
            npu.Strided.of(forth, (1, count, outer * inner // width, width), Format.NCHW), x
        )
        y = moved(rw, _along_channels(rw, maps), back, shape, node.type.format)
    return rw.reshape(y, shape, node.type.format)


@expansion(on=ops.Exp)
def exp(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """The fourth power of a table of exp(x / 4), which spans all of float16's range."""
    x = rw.input(node)
    proven = ops.Exp().bounds(Operand(x.type, rw.ranges[x.name]))
    # The table is finest at its top, so that is the least power of two that the root can reach.
    greatest = next((top for top in (1, 2, 4, 8) if proven.high <= top**4), 16)
    high = 4 * math.log(greatest)
    table = npu.ExpTable(low=high - 32, high=high, rate=1 / 4)
    root = with_number(rw, ops.Mul(), rw.add(table, x), greatest)
    root = with_number(rw, ops.Add(), root, math.exp(table.low / 4))
    return rw.add(ops.Square(), rw.add(ops.Square(), root))


lower_softmax = Pass(
    "lower-softmax",
    "Express softmaxes and exponentials in the NPU's parts.",
    rewriting(softmax, exp),
    Accuracy.ROUNDING,
    after=("lower-attention", "lower-quantized"),
)
