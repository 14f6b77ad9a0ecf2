"""fold-repeats: turns a Gather or a Concat that reads one value at regular strides into a move.

Exporters write nearest-neighbour resizes, strided views and space-to-depth in this way.
"""

import math
from itertools import groupby

import numpy as np

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ops import Concat, Gather
from irc.passes.analysis.moves import constant_indices, moved, traced
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting


@lowering_rule(on=Gather)
def regular_gather(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, picks = rw.input(node), constant_indices(rw, node)
    if picks is None or not (walk := IndexMap.fitting(picks)):
        return None
    map = IndexMap.along(x.type.shape, node.op.axis % x.type.rank, walk)
    return moved(rw, x, map, node.type.shape, node.type.format)


def _joined_map(rw: Rewriter, parts: list[AnyNode], axis: int) -> IndexMap | None:
    """Return one index map for the Concat of `parts`, if only their offsets differ, evenly."""
    maps = [traced(rw.graph, part)[1] for part in parts]
    outer = math.prod(parts[0].type.shape[:axis])
    halves = maps[0].by_axis((outer, maps[0].size // outer))
    along = IndexMap.fitting(np.array([map.offset for map in maps]))
    if not (halves and along) or len({map.loops for map in maps}) > 1:
        return None
    return IndexMap.of((*halves[0], *along.loops, *halves[1]), along.offset)


@lowering_rule(on=Concat)
def regular_concat(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Replace a regular Concat with one move, and adjacent slices of a whole value with that value.

    YOLO's C2f block concatenates both halves of a layer's result with other values. Once the halves
    are replaced with the result itself, the layer can write it in place.
    """
    axis, given = node.op.axis % node.type.rank, [rw.graph[name] for name in node.operands]
    parts = []
    for name, group in groupby(given, lambda part: traced(rw.graph, part)[0].name):
        source, run = rw.graph[name], list(group)
        map = _joined_map(rw, run, axis)
        if map and len(run) == len(given):
            return moved(rw, source, map, node.type.shape, node.type.format)
        shape = [*node.type.shape]
        shape[axis] = sum(part.type.shape[axis] for part in run)
        is_whole = [*source.type.shape] == shape and map == IndexMap.identity(source.type.size)
        parts += [source] if is_whole else run
    return rw.add(node.op, *parts) if len(parts) < len(given) else None


fold_repeats = Pass(
    "fold-repeats",
    "Turn a gather or a concatenation that reads at regular strides into one move.",
    rewriting(regular_gather, regular_concat),
)
