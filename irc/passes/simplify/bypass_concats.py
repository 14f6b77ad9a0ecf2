"""bypass-concats: a move that reads from only one operand of a Concat reads it directly."""

import math
from bisect import bisect_right
from functools import cache
from itertools import accumulate

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode, Graph
from irc.ops import Concat
from irc.ops.traits import Move
from irc.passes.analysis.moves import index_map, moved, traced
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting


def _run(graph: Graph, context: PassContext) -> Graph:
    starts_of = cache(_starts)  # A Concat of n parts may be sliced n times.

    @lowering_rule(on=Move)
    def within_one_part(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        concat, map = traced(rw.graph, node) if index_map(rw.graph, node) else (node, None)
        if not (map and isinstance(concat.op, Concat) and map.size < concat.type.size):
            return None
        shape, axis = concat.type.shape, concat.op.axis % concat.type.rank
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        places = map.through(IndexMap.of([(outer, 0), (shape[axis], 1), (inner, 0)]))
        starts = starts_of(rw, concat.name)
        parts = {bisect_right(starts, place) - 1 for place in places.reach} if places else set()
        if len(parts) != 1:
            return None
        part = rw.input(concat, index := parts.pop())
        loops = [(outer, part.type.shape[axis] * inner), (shape[axis] * inner, 1)]
        within = map.through(IndexMap.of(loops, -starts[index] * inner))
        return moved(rw, part, within, node.type.shape, node.type.format) if within else None

    return rewriting(within_one_part)(graph, context)


def _starts(rw: Rewriter, name: str) -> list[int]:
    concat = rw.graph[name]
    sizes = (rw.graph[part].type.shape[concat.op.axis] for part in concat.operands)
    return list(accumulate(sizes, initial=0))


bypass_concats = Pass("bypass-concats", "Read a Concat's operand instead of its slice.", _run)
