"""lower-softmax: expands softmaxes into maxima, table lookups and sums."""

import math

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.passes.analysis.moves import moved
from irc.passes.expand.expansion import expansion
from irc.passes.expand.parts import ATOM_LANES, Ladder, as_maps, broadcast, channel_maximum, mixed
from irc.passes.layout.arrangement import Arrangement, Part
from irc.passes.rewrite import Pass, Rewriter, rewriting
from irc.tensor import Format

# The maximum is rounded, so the largest difference is only near 0, and its exponential only near 1.
# These two constants leave a margin for that.
_HEADROOM, LEAST_SUM = 0.25, 2.0**-4
# This gives exp(x) times a constant below 1. Below the table's start, that is 0 in float16.
EXPONENTIAL = npu.ExpTable(low=_HEADROOM - 22, high=_HEADROOM)
_FLOOR = -(2.0**15)  # replaces the -inf of a masked score
# the width of rows that are made from flattened pixels; a task takes under 1,000 rows
_WIDEST_ROW = 8
_BANDED_COUNTS = range(16, 129, 16)  # With more terms, the rotations take under 5% of the time.
MOST_TERMS = 1 << 16  # the longest softmax whose sum a ladder can invert


def below_peak(rw: Rewriter, x: AnyNode) -> AnyNode:
    """Return x minus its maximum over the channels."""
    x = _finite(rw, x)
    return rw.add(ops.Add(), broadcast(rw, channel_maximum(rw, x), x.type.shape[1], -1), x)


def _finite(rw: Rewriter, x: AnyNode) -> AnyNode:
    """Clip the -inf of a mask or of log(0), which `channel_maximum` would turn into NaN."""
    return rw.add(ops.Clip(min=_FLOOR), x) if rw.ranges.may_be_masked(x) else x


def _below_peak_in_bands(rw: Rewriter, x: AnyNode, rows: int) -> AnyNode:
    """`below_peak` with half the pixels, for an even axis `rows` and whole groups of channels.

    A frame is stored as surfaces of 8 channels. With the top and the bottom band of each surface
    seen as two surfaces, the same bytes hold twice the channels at half the height. Sweeps then
    take the maximum down to 8 lanes a band, and the rotations have half as much to read.
    """
    count, height = x.type.shape[1], x.type.shape[rows]
    slots = list(Arrangement.identity(x.type.rank).slots)
    slots[1] = (
        Part(1, count // ATOM_LANES, ATOM_LANES),
        Part(rows, 2, height // 2),
        Part(1, ATOM_LANES),
    )
    slots[rows] = (Part(rows, height // 2),)
    stored = Arrangement(tuple(slots)).stored(x.type.shape)
    bands = moved(rw, _finite(rw, x), stored.map, stored.shape, x.type.format)
    peaks = mixed(
        rw,
        channel_maximum(rw, bands, 2),
        -np.tile(np.eye(2 * ATOM_LANES), (count // ATOM_LANES, 1)),
    )
    return moved(rw, rw.add(ops.Add(), peaks, bands), stored.back, x.type.shape, x.type.format)


def _along_channels(rw: Rewriter, x: AnyNode) -> AnyNode:
    count = x.type.shape[1]
    rows = x.type.rank - 2 + (x.type.shape[-2] == 1)  # A single row is cut in two instead.
    has_bands = count in _BANDED_COUNTS and x.type.shape[rows] % 2 == 0
    differences = _below_peak_in_bands(rw, x, rows) if has_bands else below_peak(rw, x)
    powers = rw.add(EXPONENTIAL, differences)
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
    else:  # Transpose, so that the axis becomes the channels and all the others become pixels.
        count, width = shape[axis], math.gcd(outer * inner, _WIDEST_ROW)
        forth = IndexMap.transposing((outer, count, inner), (1, 0, 2))
        back = IndexMap.transposing((count, outer, inner), (1, 0, 2))
        maps = rw.add(
            npu.Strided.of(forth, (1, count, outer * inner // width, width), Format.NCHW), x
        )
        y = moved(rw, _along_channels(rw, maps), back, shape, node.type.format)
    return rw.reshape(y, shape, node.type.format)


lower_softmax = Pass(
    "lower-softmax",
    "Expand softmaxes into maxima, table lookups and sums.",
    rewriting(softmax),
    Accuracy.ROUNDING,
    after=("lower-attention", "lower-quantized"),
)
