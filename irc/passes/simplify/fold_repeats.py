"""fold-repeats: a Gather or a Concat that reads one value in a regular way gets an index map.

Exporters spell a nearest resize, a strided view or a space-to-depth so.
"""

import math

import numpy as np

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ops import Concat, Gather
from irc.passes.analysis.moves import moved, traced
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting


@lowering_rule(on=Gather)
def regular_gather(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, indices = rw.input(node, 0), rw.input(node, 1)
    if not rw.is_constant(indices):
        return None
    shape, axis, picks = x.type.shape, node.op.axis % x.type.rank, rw.values(indices)
    size, inner = shape[axis], math.prod(shape[axis + 1 :])
    in_range = ((-size <= picks) & (picks < size)).all()
    if not (in_range and (along := IndexMap.fitting(picks % size * inner))):
        return None
    loops = ((math.prod(shape[:axis]), size * inner), *along.loops, (inner, 1))
    return moved(rw, x, IndexMap.of(loops, along.offset), node.type.shape, node.type.format)


@lowering_rule(on=Concat)
def regular_concat(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Parts that are the same move of one value, from evenly spaced starts."""
    parts = [rw.graph[name] for name in node.operands]
    sources, maps = zip(*(traced(rw.graph, part) for part in parts), strict=True)
    if len({(x.name, map.loops) for x, map in zip(sources, maps, strict=True)}) > 1:
        return None
    outer = math.prod(node.type.shape[: node.op.axis % node.type.rank])
    halves = maps[0].by_axis((outer, maps[0].size // outer))
    along = IndexMap.fitting(np.array([map.offset for map in maps]))
    if not (halves and along):
        return None
    map = IndexMap.of((*halves[0], *along.loops, *halves[1]), along.offset)
    return moved(rw, sources[0], map, node.type.shape, node.type.format)


fold_repeats = Pass(
    "fold-repeats",
    "Make one strided move of a gather or a concatenation that is regular.",
    rewriting(regular_gather, regular_concat),
)
