"""lower-attention: expands a softmax between two products, and divides after the second product.

Heads are frames, queries are pixels and keys are channels, so the second product reads the
exponentials in place. Kernels of ones are appended to the values, which makes that product also
compute each row's sum. Only its small result is then divided:

    p = ExpTable(scores - maximum(scores))
    o = npu.MatMul(p, Concat(v, ones))
    y = o[:, :64] * (1 / o[:, 64:])

The table and an element-wise subtraction would both need the DPU's EW stage, and so two passes over
the scores. `_recomputed` and `_in_rows` each subtract in an earlier stage, which takes no pass.
"""

import math
from functools import partial

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.shapes import with_dims
from irc.options import Place
from irc.passes.expand.expansion import expansion
from irc.passes.expand.lower_softmax import EXPONENTIAL, LEAST_SUM, MOST_TERMS, below_peak
from irc.passes.expand.parts import (
    ATOM_LANES,
    LANES,
    Ladder,
    channel_maximum,
    permuted,
    with_number,
)
from irc.passes.lower.lower_pools import pooled
from irc.passes.lower.tile_attention import selected, softmax_before
from irc.passes.rewrite import Pass, Rewriter, rewriting
from irc.tensor import FLOAT16_MAX, Array, Format, Shape, ceil_div, round_up

# From this many scores in a head, the traffic that recomputing saves outweighs its 20 tasks.
_WORTH_RECOMPUTING = 1 << 18
_KEY_BLOCKS = 4
_SWAP = 0, 2, 1  # the order that transposes each matrix of a batch
# Each row's sum is scaled to at most this, so that values up to 1,000 cannot overflow.
_GREATEST_SUM = 64


@expansion(on=npu.MatMul)
def attention(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    softmax = softmax_before(rw, node)
    if (
        not softmax
        or softmax.facts.side is Place.HOST
        or not 1 < softmax.type.shape[1] <= MOST_TERMS
    ):
        return None
    rw.credit(softmax)
    scores = rw.input(softmax)
    powers = _recomputed(rw, scores) or _in_rows(rw, softmax)
    return _weighted(rw, rw.input(node, 1), powers or rw.add(EXPONENTIAL, below_peak(rw, scores)))


def _recomputed(rw: Rewriter, scores: AnyNode) -> AnyNode | None:
    """Add the exponentials by a second product, if the scores are a large product times a scalar.

    The first product only finds each row's maximum. That is appended to the queries as more
    channels, and -1 to the keys, so the second product subtracts it from scores that are never
    stored or rounded.
    """
    factor, (frames, count, rows, _) = 1.0, scores.type.shape
    while isinstance(scores.op, ops.Mul) and rw.used_once(scores):
        scores, number = sorted(rw.operands(scores), key=rw.is_constant)
        if not rw.is_constant(number) or number.type.size > 1:
            return None
        factor *= rw.values(number).item()
    is_plain = scores.op == npu.MatMul() and len(scores.operands) == 2 and rw.used_once(scores)
    if (
        not is_plain
        or count * rows < _WORTH_RECOMPUTING
        or rw.input(scores).type.shape[0] != frames
    ):
        return None
    queries, keys = rw.operands(scores)
    queries = queries if factor == 1 else with_number(rw, ops.Mul(), queries, factor)
    peak = channel_maximum(rw, _running_maximum(rw, queries, keys))
    lanes = peak.type.shape[1]
    minus_one = _stretched(rw, -np.eye(lanes, 1)[..., None], keys, (frames, lanes, count, 1))
    joined = rw.concat([queries, peak], 1), rw.concat([keys, minus_one], 1)
    return rw.add(EXPONENTIAL, rw.add(npu.MatMul(), *joined))


def _running_maximum(rw: Rewriter, queries: AnyNode, keys: AnyNode) -> AnyNode:
    """Split the keys into a few blocks, and return the element-wise maximum of the blocks' scores.

    Each maximum is later fused into its block's product. The last block may overlap the one before.
    """
    count = keys.type.shape[2]
    size = min(count, round_up(ceil_div(count, _KEY_BLOCKS), LANES))
    starts = (min(start, count - size) for start in range(0, count, size))
    blocks = (rw.part(keys, 2, start, size) for start in starts)
    peak: AnyNode = rw.add(npu.MatMul(), queries, next(blocks))
    for block in blocks:
        peak = rw.add(ops.Maximum(), rw.add(npu.MatMul(), queries, block), peak)
    return peak


def _in_rows(rw: Rewriter, softmax: AnyNode) -> AnyNode | None:
    """Add the exponentials as a row-major matrix, or return None if that would be no faster.

    The product writes its scores row-major. A row of 400 scores then has the same bytes as 8
    channels of 50 pixels. So a pool leaves 8 candidates for each row's maximum, and the sweep that
    looks up the table subtracts the maximum as a per-channel operand, in the BS stage.
    """
    scores, (frames, keys, queries, _) = rw.input(softmax), softmax.type.shape
    count, atoms = frames * queries, round_up(keys, LANES) // ATOM_LANES
    if count % 2 or not rw.target.has_pooling_unit:  # Channels come in pairs of atoms.
        return None
    may_be_masked = rw.ranges.may_be_masked(scores)
    if keys % LANES:
        scores = selected(rw, scores, 1, partial(_padded, rw))
        rw.credit(softmax)
        added = rw.graph.ancestry([scores.name], stop=rw.source)
        if not any(isinstance(rw.graph[name].op, npu.MatMul) for name in added):
            return None  # The scores themselves would be copied to pad them.
    rows = rw.add(npu.MatMul.to_rows(scores.type), scores)
    x = permuted(rw, rows, (count, atoms, ATOM_LANES), _SWAP, (1, count * ATOM_LANES, 1, atoms))
    peaks = pooled(rw, x, averages=False)
    pairs = permuted(rw, peaks, (2, count // 2, ATOM_LANES), _SWAP, (1, LANES, count // 2, 1))
    pairs = rw.add(ops.Clip(min=-FLOAT16_MAX), pairs) if may_be_masked else pairs
    pairs = channel_maximum(rw, pairs, bands=2)
    peaks = permuted(rw, pairs, (2, ATOM_LANES, count // 2), _SWAP, peaks.type.shape)
    powers = rw.add(EXPONENTIAL, rw.add(ops.Sub(), x, peaks))
    return permuted(rw, powers, (count, ATOM_LANES, atoms), _SWAP, rows.type.shape)


def _padded(rw: Rewriter, x: AnyNode, axis: int) -> AnyNode:
    """Fill the keys up to a multiple of 16 with copies of the first, which change no maximum."""
    shape = with_dims(x.type, [(axis, -x.type.shape[axis] % LANES)]).shape
    return rw.concat([x, rw.broadcast(rw.part(x, axis, 0, 1), shape)], axis)


def _stretched(rw: Rewriter, values: Array, like: AnyNode, shape: Shape) -> AnyNode:
    return rw.const(np.broadcast_to(values, shape), like.type.dtype, Format.NCHW)


def _weighted(rw: Rewriter, values: AnyNode, powers: AnyNode) -> AnyNode:
    """Add `softmax(scores) @ values`, given the scores' exponentials."""
    frames, keys, size, _ = values.type.shape
    first_sum = round_up(size, LANES)
    shape = (frames, keys, first_sum + LANES - size, 1)
    scale = min(1, 2.0 ** -math.ceil(math.log2(keys / _GREATEST_SUM)))
    values = with_number(rw, ops.Mul(), values, scale) if scale < 1 else values
    ones = _stretched(rw, np.array(scale / LANES), values, shape)
    sums = rw.add(npu.MatMul(), powers, rw.concat([values, ones], 2))

    span = (LEAST_SUM * scale, keys * scale)
    inverse = Ladder.of(rw, rw.part(sums, 1, first_sum, LANES), -1, span)
    return rw.add(ops.Mul(), inverse.broadcast(rw, np.ones(size)), rw.part(sums, 1, 0, size))


lower_attention = Pass(
    "lower-attention",
    "Expand a softmax together with the product after it, and divide after that product.",
    rewriting(attention),
    Accuracy.ROUNDING,
    after=("tile-attention", "lower-quantized"),
)
