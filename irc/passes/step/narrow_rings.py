"""narrow-rings: a window that is read in a narrower dtype is kept in that one.

Each frame is then rounded once, on its way in, and not with a whole window in every step.
"""

from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops import Cast, Quantize, npu
from irc.passes.analysis.moves import index_map
from irc.passes.quantization.encoding import Encoding
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule


@rule(on=(Cast, Quantize))
def on_the_way_in(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, dtype, moves = rw.input(node), node.type.dtype, []
    while index_map(rw.graph, x):
        moves.append(x)
        x = rw.input(x)
    if not isinstance(ring := x.op, npu.Ring) or dtype.itemsize >= x.type.dtype.itemsize:
        return None
    state = f"{ring.state} in {dtype}"
    if isinstance(node.op, Quantize) and (to := Encoding.of(node.op, dtype)) and not ring.value:
        ring = replace(ring, value=to.zero_point, scale=to.scale)
        state += f" by {to.scale} from {to.zero_point}"
    elif not (dtype.is_float and x.type.dtype.is_float):
        return None
    if not all(map(rw.used_once, [x, *moves])):  # its other readers keep it as it is
        if ring.holds:
            return None
        ring = replace(ring, state=state)
    y = rw.add(ring, rw.add(node.op, rw.input(x)), rw.input(x, 1))
    for move in reversed(moves):
        y = rw.add(move.op, y)
    return y


narrow_rings = Pass(
    "narrow-rings",
    "Round frames before they enter a ring, where its window is read in a narrower dtype.",
    rewriting(on_the_way_in),
    after=("choose-precision",),
)
