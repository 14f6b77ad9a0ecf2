"""narrow-rings: a ring that is only read in a narrower dtype is stored in that dtype.

Each frame is then rounded once, as it enters its ring, instead of once in every step that reads it.
"""

from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops import Cast, Quantize, npu
from irc.passes.analysis.moves import index_map
from irc.passes.quantization.encoding import Encoding
from irc.passes.quantization.marks import clips_a_state
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule


@rule(on=(Cast, Quantize))
def narrow_before_ring(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Move a narrowing Cast or Quantize from after a ring to before it."""
    x, dtype, moves = rw.input(node), node.type.dtype, []
    while index_map(rw.graph, x):
        moves.append(x)
        x = rw.input(x)
    if not isinstance(ring := x.op, npu.Ring) or dtype.itemsize >= x.type.dtype.itemsize:
        return None
    if isinstance(node.op, Quantize) and clips_a_state(rw, rw.input(node)):
        return None
    state = f"{ring.state} in {dtype}"
    if isinstance(node.op, Quantize) and (to := Encoding.of(node.op, dtype)) and not ring.value:
        ring = replace(ring, value=to.zero_point, scale=to.scale)
        state += f" by {to.scale} from {to.zero_point}"
    elif not (dtype.is_float and x.type.dtype.is_float):
        return None
    if not all(map(rw.used_once, [x, *moves])):  # Other readers still need the wider ring.
        if ring.holds:
            return None
        ring = replace(ring, state=state)
    y = rw.add(ring, rw.add(node.op, rw.input(x)), rw.input(x, 1))
    for move in reversed(moves):
        y = rw.add(move.op, y)
    return y


narrow_rings = Pass(
    "narrow-rings",
    "Store each ring in the narrower dtype in which it is read.",
    rewriting(narrow_before_ring),
    after=("choose-precision",),
)
