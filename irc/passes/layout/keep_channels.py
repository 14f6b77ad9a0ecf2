"""keep-channels: stores the value between two moves so that neither move changes the channels.

Joining attention windows and then rolling the image takes two copies, since the roll cuts across
windows. The value between them has the user's shape, say [1, 56, 56, 96]. Stored in that shape it
has 56 channels, so both copies must move elements between lanes. Stored as [1, 96, 3136, 1] it
keeps the 96 channels, and both copies move whole atoms.
"""

import math

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ops.traits import Move
from irc.passes.analysis.edges import sources
from irc.passes.analysis.moves import index_map, moved
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.passes.simplify.simplify_moves import simplify_moves
from irc.tensor import Format, Shape


@lowering_rule(on=Move)
def second_move(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    between = rw.input(node)
    first, second = index_map(rw.graph, between), index_map(rw.graph, node)
    if not (first and second) or second.through(first) or not sources(rw.graph, node)[-1].operands:
        return None
    source = rw.input(between).type.shape
    if _keeps_channels(first, between.type.shape, source):
        return None
    [loops] = first.on_axes((first.size,), source) or [[]]
    sizes = [loop.size for loop in loops]
    order = sorted(range(len(loops)), key=lambda position: loops[position].axis != 1)
    channels = math.prod(loop.size for loop in loops if loop.axis == 1)
    shape, forth = (
        (1, channels, first.size // channels, 1),
        IndexMap.transposing(tuple(sizes), order),
    )
    back = forth.inverse(first.size)
    onward = back and second.through(back)
    if not (onward and _keeps_channels(onward, node.type.shape, shape)):
        return None
    rw.credit(between)
    stored = moved(rw, between, forth, shape, Format.NCHW)
    rw.credit(node)
    return moved(rw, stored, onward, node.type.shape, node.type.format)


def _keeps_channels(map: IndexMap, shape: Shape, source: Shape) -> bool:
    """Whether the channel axis of the move's result reads only along the source's channel axis."""
    axes = map.on_axes(shape, source) if min(len(shape), len(source)) > 1 else None
    return axes is not None and {loop.axis for loop in axes[1]} == {1}


keep_channels = Pass(
    "keep-channels",
    "Store the value between two moves so that neither changes its channels.",
    rewriting(second_move),
    requires=(simplify_moves,),
)
