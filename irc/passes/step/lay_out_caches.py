"""lay-out-caches: a cache is kept in the order in which its reader needs it.

A step writes only a few elements of a cache, and their addresses can follow any order. So the
transposes between a cache and its attention cost nothing once the cache has absorbed them.
"""

import math
from dataclasses import replace

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.ops.traits import Move
from irc.passes.analysis.moves import index_map, moved, traced
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting


@lowering_rule(on=Move)
def absorb_move(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Fold a move into the cache before it.

    Any repeats, as in grouped-query attention, stay a move.
    """
    cache, map = rw.input(node), index_map(rw.graph, node)
    if not (isinstance(cache.op, npu.Cache) and map and rw.used_once(cache)):
        return None
    order = IndexMap.of((loop for loop in map.loops if loop.step), map.offset)
    back, axes = order.inverse(cache.type.size), map.by_axis(node.type.shape)
    copies, in_state = back and map.through(back), order.through(cache.op.map)
    if not (axes and copies and in_state):
        return None
    shape = tuple(math.prod(loop.size for loop in loops if loop.step) for loops in axes)
    op = replace(cache.op, **cache.op.ordered(in_state, shape), format=node.type.format)
    rw.credit(cache)
    return moved(rw, rw.add(op, *rw.inputs(cache)), copies, node.type.shape, node.type.format)


@lowering_rule(on=npu.Cache)
def skip_reshapes(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Read a cache's updates from before any reshape, since their shape does not matter."""
    source, map = traced(rw.graph, updates := rw.input(node))
    if source is updates or map != IndexMap.identity(source.type.size):
        return None
    return rw.add(node.op, source, *rw.inputs(node)[1:])


lay_out_caches = Pass(
    "lay-out-caches",
    "Keep each cache in the order of elements that its reader needs.",
    rewriting(skip_reshapes, absorb_move),
    after=("simplify-moves",),
)
