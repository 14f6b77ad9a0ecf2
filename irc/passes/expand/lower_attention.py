"""lower-attention: expands a softmax between two products, and divides after the second product.

Heads are frames, queries are pixels and keys are channels, so the second product reads the
exponentials in place. Kernels of ones are appended to the values, which makes that product also
compute each row's sum. Only its small result is then divided:

    p = ExpTable(scores - channel_maximum(scores))
    o = npu.MatMul(p, Concat(v, ones))
    y = o[:, :64] * (1 / o[:, 64:])

If there are many scores and they are a plain product, it is faster to compute them twice. The first
product finds each row's maximum. That is appended to the queries as more channels, and -1 to the
keys, so that the second product gives the scores with the maximum already subtracted.
"""

import math

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.npu.layout import channel_alignment
from irc.ops import npu
from irc.options import Place
from irc.passes.expand.expansion import expansion
from irc.passes.expand.lower_softmax import (
    EXPONENTIAL,
    LEAST_SUM,
    MOST_TERMS,
    below_peak,
)
from irc.passes.expand.parts import Ladder, channel_maximum, with_number
from irc.passes.lower.tile_attention import softmax_before
from irc.passes.rewrite import Pass, Rewriter, rewriting
from irc.tensor import Array, DType, Format, Shape, ceil_div, round_up

_LANES = channel_alignment(DType.FLOAT16)
# From this many scores in a head, the two sweeps that recomputing saves outweigh its 20 tasks.
_WORTH_RECOMPUTING = 1 << 18
_KEY_BLOCKS = 4
# Each row's sum is scaled to at most this, so that values up to 1,000 cannot overflow.
_GREATEST_SUM = 64


@expansion(on=npu.MatMul)
def attention(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    softmax = softmax_before(rw, node)
    if not softmax or softmax.facts.side is Place.HOST:
        return None
    rw.credit(softmax)
    scores, values = rw.input(softmax), rw.input(node, 1)
    if not 1 < scores.type.shape[1] <= MOST_TERMS:
        return None
    _, keys, queries, _ = scores.type.shape
    behind = _product_behind(rw, scores) if keys * queries >= _WORTH_RECOMPUTING else None
    return _weighted(rw, values, _recomputed(rw, *behind) if behind else below_peak(rw, scores))


def _product_behind(rw: Rewriter, scores: AnyNode) -> tuple[AnyNode, float] | None:
    """If the scores are just a matrix product times a scalar, return the product and the scalar."""
    factor = 1.0
    while isinstance(scores.op, ops.Mul) and rw.used_once(scores):
        scores, number = sorted((rw.input(scores, 0), rw.input(scores, 1)), key=rw.is_constant)
        if not rw.is_constant(number) or number.type.size > 1:
            return None
        factor *= rw.values(number).item()
    is_plain = scores.op == npu.MatMul() and len(scores.operands) == 2 and rw.used_once(scores)
    has_all_frames = is_plain and rw.input(scores).type.shape[0] == scores.type.shape[0]
    return (scores, factor) if has_all_frames else None


def _recomputed(rw: Rewriter, product: AnyNode, factor: float) -> AnyNode:
    """Add a product that gives each score minus its row's maximum, with no rounding in between."""
    queries, keys = rw.input(product, 0), rw.input(product, 1)
    queries = queries if factor == 1 else with_number(rw, ops.Mul(), queries, factor)
    peak = channel_maximum(rw, _running_maximum(rw, queries, keys))
    frames, lanes = peak.type.shape[:2]
    shape = (frames, lanes, *keys.type.shape[2:])
    minus_one = _stretched(rw, -np.eye(lanes, 1).reshape(lanes, 1, 1), keys, shape)
    joined = ((queries, peak), (keys, minus_one))
    return rw.add(npu.MatMul(), *(rw.add(ops.Concat(axis=1), *pair) for pair in joined))


def _running_maximum(rw: Rewriter, queries: AnyNode, keys: AnyNode) -> AnyNode:
    """Split the keys into a few blocks, and return the element-wise maximum of the blocks' scores.

    Each maximum is later fused into its block's product. The last block may overlap the one before.
    """
    count = keys.type.shape[2]
    size = min(count, round_up(ceil_div(count, _KEY_BLOCKS), _LANES))
    starts = (min(start, count - size) for start in range(0, count, size))
    blocks = (rw.part(keys, 2, start, size) for start in starts)
    peak: AnyNode = rw.add(npu.MatMul(), queries, next(blocks))
    for block in blocks:
        peak = rw.add(ops.Maximum(), rw.add(npu.MatMul(), queries, block), peak)
    return peak


def _stretched(rw: Rewriter, values: Array, like: AnyNode, shape: Shape) -> AnyNode:
    return rw.const(np.broadcast_to(values, shape), like.type.dtype, Format.NCHW)


def _weighted(rw: Rewriter, values: AnyNode, differences: AnyNode) -> AnyNode:
    """Add `softmax(scores) @ values`, given each score's difference from its row's maximum."""
    frames, keys, size, _ = values.type.shape
    powers = rw.add(EXPONENTIAL, differences)
    first_sum = round_up(size, _LANES)
    shape = (frames, keys, first_sum + _LANES - size, 1)
    scale = min(1, 2.0 ** -math.ceil(math.log2(keys / _GREATEST_SUM)))
    values = with_number(rw, ops.Mul(), values, scale) if scale < 1 else values
    ones = _stretched(rw, np.array(scale / _LANES), values, shape)
    sums = rw.add(npu.MatMul(), powers, rw.add(ops.Concat(axis=2), values, ones))

    span = (LEAST_SUM * scale, keys * scale)
    inverse = Ladder.of(rw, rw.part(sums, 1, first_sum, _LANES), -1, span)
    return rw.add(ops.Mul(), inverse.broadcast(rw, np.ones(size)), rw.part(sums, 1, 0, size))


lower_attention = Pass(
    "lower-attention",
    "Expand a softmax together with the product after it, and divide after that product.",
    rewriting(attention),
    Accuracy.ROUNDING,
    after=("tile-attention", "lower-quantized"),
)
