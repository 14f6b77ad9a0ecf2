"""bypass-concats: a move that reads from only one operand of a Concat reads it directly."""

import math
from bisect import bisect_right
from itertools import accumulate

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode, Graph
from irc.ops import Concat
from irc.ops.traits import Move
from irc.passes.analysis.moves import index_map, moved, traced
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting


@lowering_rule(on=Move)
def within_one_part(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    concat, map = traced(rw.graph, node) if index_map(rw.graph, node) else (node, None)
    if not (map and isinstance(concat.op, Concat) and map.size < concat.type.size):
        return None
    shape, axis = concat.type.shape, concat.op.axis % concat.type.rank
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    places = map.through(IndexMap.of([(outer, 0), (shape[axis], 1), (inner, 0)]))
    starts = rw.analysis(_starts)[concat.name]
    parts = {bisect_right(starts, place) - 1 for place in places.reach} if places else set()
    if len(parts) != 1:
        return None
    part = rw.input(concat, index := parts.pop())
    loops = [(outer, part.type.shape[axis] * inner), (shape[axis] * inner, 1)]
    within = map.through(IndexMap.of(loops, -starts[index] * inner))
    return moved(rw, part, within, node.type.shape, node.type.format) if within else None


def _starts(graph: Graph) -> dict[str, list[int]]:
    """Return where the parts of each Concat start. A Concat of n parts may be sliced n times."""
    return {
        node.name: [0, *accumulate(graph[x].type.shape[node.op.axis] for x in node.operands)]
        for node in graph
        if isinstance(node.op, Concat) and node.type.is_static
    }


bypass_concats = Pass(
    "bypass-concats", "Read a Concat's operand instead of its slice.", rewriting(within_one_part)
)
