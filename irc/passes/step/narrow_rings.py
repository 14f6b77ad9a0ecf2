"""narrow-rings: a window that is read in a narrower dtype is kept in that one.

The host then rounds each frame once, on its way in, and not a whole window in every step.
"""

from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops import Cast, npu
from irc.passes.analysis.moves import index_map
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule


@rule(on=Cast)
def on_the_way_in(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, dtype = rw.input(node), node.type.dtype
    if not (dtype.is_float and x.type.dtype.is_float and dtype.itemsize < x.type.dtype.itemsize):
        return None
    moves = []
    while index_map(rw.graph, x):
        moves.append(x)
        x = rw.input(x)
    if not isinstance(x.op, npu.Ring):
        return None
    is_alone = all(map(rw.used_once, [x, *moves]))
    if x.op.holds and not is_alone:
        return None
    ring = x.op if is_alone else replace(x.op, state=f"{x.op.state} in {dtype}")
    y = rw.add(ring, rw.cast(rw.input(x), dtype), rw.input(x, 1))
    for move in reversed(moves):
        y = rw.add(move.op, y)
    return y


narrow_rings = Pass(
    "narrow-rings",
    "Round frames before they enter a ring, where its window is read in a narrower dtype.",
    rewriting(on_the_way_in),
    after=("choose-precision",),
)
