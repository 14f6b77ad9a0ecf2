"""tile-attention: computes attention a few queries at a time, so no buffer holds all the scores.

Queries are the pixels of every value from the first product to the second, and no node there mixes
pixels. So each tile is that whole chain on a slice of the queries and of any bias:

    y = npu.MatMul(Softmax(Add(npu.MatMul(q, k), bias)), v)
    y = Concat(npu.MatMul(Softmax(Add(npu.MatMul(q[:784], k), bias[:784])), v), ...)

The slices are views, the tiles are written in place, and k and v are packed as weights once.
"""

from collections.abc import Callable
from functools import cache

from irc import ops
from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.passes.analysis.moves import taken
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import ceil_div

_MOST_SCORES = 8 << 20  # the most scores in a tile; each tile adds about 20 small tasks
_FEWEST_QUERIES = 64  # A smaller tile would spend longer refetching weights than computing.
_QUERIES = 2  # the axis of the queries


def softmax_before(rw: Rewriter, product: AnyNode) -> AnyNode | None:
    """Return the softmax over the keys that feeds `product`, if it has no other use."""
    x = rw.input(product)
    over_keys = isinstance(x.op, ops.Softmax) and x.op.axis % x.type.rank == 1
    is_plain = product.op == npu.MatMul() and not product.input_name(2)
    return x if over_keys and is_plain and rw.used_once(x) else None


@lowering_rule(on=npu.MatMul)
def tile(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    if not (weights := softmax_before(rw, node)):
        return None
    queries = weights.type.shape[_QUERIES]
    count = min(ceil_div(weights.type.size, _MOST_SCORES), queries // _FEWEST_QUERIES)
    if count < 2:
        return None
    step = ceil_div(queries, count)
    runs = (range(first, min(first + step, queries)) for first in range(0, queries, step))

    def output(run: range) -> AnyNode:
        cut = selected(rw, weights, _QUERIES, lambda x, axis: taken(rw, x, axis, run))
        rw.credit(node)
        return rw.add(node.op, cut, rw.input(node, 1))

    return rw.concat(list(map(output, runs)), _QUERIES)


def selected(
    rw: Rewriter, scores: AnyNode, axis: int, pick: Callable[[AnyNode, int], AnyNode]
) -> AnyNode:
    """Add the scores for a selection of the keys or the queries, selecting as early as possible.

    `pick(x, axis)` selects along one axis of x. It is applied to the operands of the product, and
    to any bias or mask.
    """
    whole = scores.type.shape

    @cache
    def picked(name: str) -> AnyNode:
        x = rw.graph[name]
        own_axis = x.type.rank + axis - len(whole)
        if own_axis < 0 or x.type.shape[own_axis] == 1:
            return x
        is_softmax = x is scores and isinstance(x.op, ops.Softmax) and axis == _QUERIES
        if x.type.shape == whole and (is_softmax or isinstance(x.op, Elementwise | ops.Cast)):
            operands = list(map(picked, x.operands))
        elif x.type.shape == whole and x.op == npu.MatMul() and len(x.operands) == 2:
            operands, position = rw.operands(x), int(axis != _QUERIES)
            operands[position] = pick(operands[position], _QUERIES)
        else:
            return pick(x, own_axis)
        rw.credit(x)
        return rw.add(x.op, *operands)

    return picked(scores.name)


tile_attention = Pass(
    "tile-attention",
    "Cut a large attention into tiles of queries.",
    rewriting(tile),
    after=("simplify-moves", "lower-elementwise", "transpose-by-products"),
)
