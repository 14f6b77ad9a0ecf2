"""hoist-rounding: moves a Quantize and its Dequantize up, before the moves that feed them.

Other quantizers put such a pair after every move, which would keep the moves from merging.
"""

from irc.ir.graph import AnyNode
from irc.ops import Dequantize, Pad, Quantize
from irc.ops.base import Op
from irc.ops.traits import View
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting


def _keeps_values(op: Op) -> bool:
    """Whether the operator only moves values or pads with zeros, which any encoding holds."""
    adds_zeros = isinstance(op, Pad) and op.mode == "constant" and op.value == 0
    return adds_zeros or isinstance(op, View)


@lowering_rule(on=Dequantize)
def before_moves(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    mark = rw.input(node)
    if not isinstance(mark.op, Quantize) or {node.op.axis, mark.op.axis} != {None}:
        return None
    moves, source = [], rw.input(mark)
    while _keeps_values(source.op):
        moves.append(source)
        source = rw.input(source)
    is_rounded = (
        source.op == node.op
        and (mark.op.scale, mark.op.zero_point) == (node.op.scale, node.op.zero_point)
        and rw.input(source).type.dtype is mark.type.dtype
        and mark.type.dtype.itemsize == 1  # An 8-bit value survives a round trip through any float.
    )
    if is_rounded:
        return rw.input(mark)
    if not (moves and all(map(rw.used_once, (mark, *moves)))):
        return None
    y = rw.add(node.op, rw.add(mark.op, source))
    for move in reversed(moves):
        y = rw.add(move.op, y)
    return y


hoist_rounding = Pass(
    "hoist-rounding",
    "Quantize values before they are moved, and drop repeated quantizations.",
    rewriting(before_moves),
)
