"""Building blocks for expanding norms, softmaxes and divisions: reduce, look up and broadcast.

They take feature maps, [N, C, (D,) H, W], and add only nodes that the NPU can run. A 1 x 1
convolution does most of the work, since only a convolution mixes channels, and it sums in float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from irc import ops
from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.npu.layout import channel_alignment, lanes, map_shape
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.elementwise import Unary
from irc.ops.npu.links import Link
from irc.passes.lower.estimates import subgraph_us
from irc.passes.lower.lower_pools import pooled
from irc.passes.rewrite import Rewriter
from irc.tensor import FLOAT16_LEAST_NORMAL, Array, DType, Format, Shape, ceil_div

LANES = channel_alignment(DType.FLOAT16)  # A convolution writes this many channels anyway.
ATOM_LANES = lanes(DType.FLOAT16)
_RUNG = 16  # One table is accurate to float16's rounding over inputs that span this ratio.
_LEAST_GAIN_US = 1
DEEPEST_SUM = 4096  # the most channels that one task is sure to sum without a partial result
# the widest range for which a ladder's weights are all normal float16s
WIDEST_SPAN = (2.0**-15, 2.0**17)


def as_maps(rw: Rewriter, x: AnyNode) -> AnyNode:
    """Reshape x to four or five axes without moving data. A vector becomes one pixel's channels."""
    shape = map_shape(x.type.shape if x.type.rank > 1 else (1, x.type.size))
    if len(shape) > 5:
        shape = (*shape[:2], math.prod(shape[2:-2]), *shape[-2:])
    return x if shape == x.type.shape else rw.reshape(x, shape, Format.channels_first(len(shape)))


def permuted(rw: Rewriter, x: AnyNode, axes: Shape, order: Shape, shape: Shape) -> AnyNode:
    """Reshape x to `axes`, transpose those into `order`, and reshape the result to `shape`.

    This is one move, so that it can be a view where the three steps would each be a copy.
    """
    map = IndexMap.transposing(axes, order)
    return rw.add(npu.Strided.of(map, shape, Format.channels_first(len(shape))), x)


def with_number(rw: Rewriter, op: Op, x: AnyNode, number: float) -> AnyNode:
    """Add the binary operator `op`, applied to x and a scalar constant."""
    return rw.add(op, x, rw.const(np.array(number), x.type.dtype))


def mixed(
    rw: Rewriter, x: AnyNode, matrix: Array, bias: Array | None = None, then: Unary | None = None
) -> AnyNode:
    """Add a 1 x 1 convolution that computes `then(matrix @ channels + bias)` for each pixel.

    If the matrix has fewer columns than x has channels, it is a stack of matrices, one for each
    group.
    """
    dtype, rank, (batch, channels, *sizes) = x.type.dtype, x.type.rank, x.type.shape
    bias = np.zeros(len(matrix)) if bias is None else bias
    if math.prod(sizes) == 1 and (rows := _alike_rows(channels, matrix, bias)) > 1:
        kernels = len(matrix) // rows
        x = rw.reshape(x, (batch * rows, channels // rows, *sizes), x.type.format)
        y = mixed(rw, x, matrix[:kernels], bias[:kernels], then)
        return rw.reshape(y, (batch, len(matrix), *sizes), x.type.format)
    op = (npu.Conv3D if rank == 5 else npu.Conv2D)(
        groups=x.type.shape[1] // matrix.shape[1], dtype=dtype
    )
    op = op.with_links([Link(then)]) if then else op
    filter = rw.const(matrix.reshape(*matrix.shape, *[1] * (rank - 2)), dtype, x.type.format)
    added = rw.const(bias, DType.FLOAT32) if bias.any() else None
    return rw.add(op, x, filter, added)


def _alike_rows(channels: int, matrix: Array, bias: Array) -> int:
    """Return n if a grouped matrix is n identical runs of 16 groups each, and otherwise 1.

    The runs can then become n rows of one small product, which takes one task instead of one for
    each block of kernels.
    """
    rows, remainder = divmod(channels // matrix.shape[1], LANES)
    if remainder:
        return 1
    runs = np.column_stack([matrix, bias]).reshape(rows, -1)
    return rows if (runs == runs[0]).all() else 1


def channel_sum(rw: Rewriter, x: AnyNode, factor: float = 1, groups: int = 1) -> AnyNode:
    """Sum the channels of each group into one channel, and multiply by `factor`."""
    return mixed(rw, x, np.full((groups, x.type.shape[1] // groups), factor))


def broadcast(rw: Rewriter, x: AnyNode, channels: int, factor: float = 1) -> AnyNode:
    """Copy the first channel of x, times `factor`, to `channels` channels."""
    return mixed(rw, x, np.outer(np.full(channels, factor), np.eye(1, x.type.shape[1])))


def broadcast_mean(rw: Rewriter, x: AnyNode, groups: int = 1, factor: float = 1) -> AnyNode:
    """Replace each channel with the mean of its group, times `factor`.

    The mean passes through 16 lanes, each scaled differently, so that their rounding errors average
    out.
    """
    size = x.type.shape[1] // groups
    weights = (np.linspace(0.5, 1, LANES, endpoint=False) / size).astype(np.float16).astype(float)
    parts = mixed(rw, x, np.outer(np.tile(weights, groups), np.ones(size)))
    return mixed(rw, parts, np.tile(factor / (LANES * size * weights), (groups * size, 1)))


def _pooled_blocks(rw: Rewriter, x: AnyNode) -> AnyNode:
    """Return the maximum of each of 16 lanes over x's whole blocks of 16 channels, by a pool.

    A pool reduces only pixels. But the bytes of [48, 384, 392, 1] are also those of
    [1, 48 * 8, 24, 2 * 392], in which each frame is a surface and each block of channels is a row.
    """
    (batch, channels, *sizes), atom = x.type.shape, ATOM_LANES
    depth, area, size = math.prod(sizes[:-2]), math.prod(sizes[-2:]), math.prod(sizes)
    surfaces = (batch, channels * size), (depth, area), (atom, size)
    plane = (channels // LANES, LANES * size), (2, atom * size), (area, 1)
    shape = (1, batch * depth * atom, channels // LANES, 2 * area)
    rows = rw.add(npu.Strided.of(IndexMap.of(surfaces + plane), shape, Format.NCHW), x)
    back = IndexMap.transposing((batch, depth, atom, 2, area), (0, 3, 2, 1, 4))
    peaks = pooled(rw, rows, averages=False, axes=[2])
    return rw.add(npu.Strided.of(back, (batch, LANES, *sizes), x.type.format), peaks)


def channel_maximum(rw: Rewriter, x: AnyNode, bands: int = 1) -> AnyNode:
    """Return the maximum over x's channels, repeated in up to 16 channels. x must be finite.

    The two halves are compared until 16 channels are left: 80 become 48 (0..47 against 32..79),
    then 32, then 16. The PPU gives those 16 in one pass instead, if that is faster. They are then
    compared with themselves, rotated by 1, 2, 4 and 8. With two `bands`, each half of the 16 gets a
    maximum of its own.
    """
    blocks, remainder = divmod(x.type.shape[1], LANES)
    peak = x
    while blocks > 1:
        half = ceil_div(blocks, 2)
        halves = (rw.part(peak, 1, start * LANES, half * LANES) for start in (0, blocks - half))
        peak, blocks = rw.add(ops.Maximum(), *halves), half
    if peak is not x:
        peak = min(peak, _pooled_blocks(rw, x), key=lambda way: subgraph_us(rw, way, [x.name]))
    if blocks and remainder:
        last = rw.part(x, 1, x.type.shape[1] - LANES, LANES)
        peak = rw.add(ops.Maximum(), rw.part(peak, 1, 0, LANES), last)
    count = peak.type.shape[1] // bands
    for step in range((count - 1).bit_length()):
        rotation = np.kron(np.eye(bands), np.roll(np.eye(count), 1 << step, 1))
        peak = rw.add(ops.Maximum(), mixed(rw, peak, rotation), peak)
    return peak


@dataclass(frozen=True)
class Ladder:
    """Computes a power of a sum with one lookup, over a range far larger than a table's.

    A convolution writes the sum v to several lanes, the rungs, each 16 times smaller than the
    last. One table then serves them all, and a second convolution adds up what each rung gives.
    For 1 / v from 1 to 4096, the table is `1 / clip(u, 1, 16) - 1 / 16`, and at v = 32:

        rung      u    table    weight
        v        32    0        1
        v / 16    2    7 / 16   1 / 16
        v / 256   1/8  15 / 16  1 / 256     and with a bias of 1 / 4096, the sum is 1 / 32

    No term is negative, so nothing cancels. Outside the span, the result is that of the nearer end.
    """

    rungs: AnyNode  # the table's result for each rung
    weights: Array  # one for each rung
    bias: float

    @staticmethod
    def of(
        rw: Rewriter,
        x: AnyNode,
        exponent: float,
        span: Sequence[float] = WIDEST_SPAN,
        groups: int = 1,
        offset: float = 0,
    ) -> "Ladder":
        """Build the ladder for `(sum of each group of x's channels + offset) ** exponent`.

        The sum need not fit float16. `span` is its range, which must start at a power of two no
        less than 2^-15, and have a ratio of at most 2^32.
        """
        count = max(1, math.ceil(math.log2(span[1] / span[0]) / math.log2(_RUNG)))
        edges = span[0] * float(_RUNG) ** np.arange(count + 1)
        start = max(0.5, float(edges[-2]) * FLOAT16_LEAST_NORMAL)
        table = npu.PowerTable(low=start, high=start * _RUNG, exponent=exponent)
        scales = np.tile(start / edges[:-1], groups)
        matrix = np.outer(scales, np.ones(x.type.shape[1] // groups))
        fused = mixed(rw, x, matrix, scales * offset, table)
        apart = rw.add(
            table, mixed(rw, x, matrix, scales * offset, ops.Clip(min=0, max=table.high))
        )
        # If fusing the table gains nothing, the sums are stored before it, and so they must fit.
        fused_us, apart_us = (subgraph_us(rw, way, [x.name]) for way in (fused, apart))
        rungs = fused if fused_us < apart_us - _LEAST_GAIN_US else apart
        powers = edges**exponent
        return Ladder(rungs, np.maximum(powers[:-1], powers[1:]), powers.min())

    def times(self, gain: float) -> "Ladder":
        return replace(self, weights=self.weights * gain, bias=self.bias * gain)

    def broadcast(self, rw: Rewriter, gains: Array) -> AnyNode:
        """Add up the rungs into one channel per gain, which holds `gain * its group's power`."""
        return mixed(rw, self.rungs, np.outer(gains, self.weights), gains * self.bias)


def power(
    rw: Rewriter, x: AnyNode, exponent: float, span: Sequence[float] = WIDEST_SPAN
) -> AnyNode:
    """Raise each element to an exponent from -1 to 1. The error is within 0.1% over `span`."""
    channels = x.type.shape[1]
    return Ladder.of(rw, x, exponent, span, channels).broadcast(rw, np.ones(channels))
