"""Lowers Concat on any axis. It costs nothing if the producers can write into it directly."""

from itertools import accumulate

import numpy as np

from irc import ops
from irc.codegen.buffers import layout_of
from irc.codegen.context import Context
from irc.codegen.copies import moves
from irc.codegen.copies.slab import Slab
from irc.codegen.lowerings.moves import MOVED_DTYPES, relabels, volume_axis
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.lowerings.rings import new_frames
from irc.codegen.routes import Lowered, alongside, followed_by
from irc.ir.graph import AnyNode
from irc.npu.layout import CHANNELS, Layout, lanes
from irc.ops import npu
from irc.program.program import Place
from irc.tensor import Array


def _gathering(ctx: Context, node: AnyNode) -> tuple[Slab, list[Slab], Array | None]:
    """Return the memory in which a Concat collects its operands, and each operand's slot in it.

    If the slots have gaps between them, also return the indices of the real channels.
    """
    axis = volume_axis(node.op.axis % node.type.rank, node.type.rank)
    parts = [layout_of(ctx.graph[name].type) for name in node.operands]
    sizes = [part.volume[axis] for part in parts]
    if axis != CHANNELS or not any(size % lanes(node.type.dtype) for size in sizes[:-1]):
        whole = ctx.result_slab(node)
        starts = accumulate(sizes, initial=0)
        return whole, [whole.part(axis, *s) for s in zip(starts, sizes, strict=False)], None
    # The operands do not end on atoms. Store each one at an aligned channel, and close the gaps
    # afterwards with a selection matrix.
    *firsts, total = accumulate((part.padded_channels for part in parts), initial=0)
    batch, _, *extent = parts[0].volume
    layout = Layout(node.type.dtype, (batch, total, *extent))
    whole = Slab.of(ctx.scratch(f"{node.name} gathered", layout), layout)
    placed = list(zip(firsts, parts, strict=True))
    slots = [whole.part(axis, n, p.padded_channels)._replace(shape=p.volume) for n, p in placed]
    return whole, slots, np.concatenate([n + np.arange(p.channels) for n, p in placed])


def assign_homes(ctx: Context) -> None:
    """Record in `ctx.homes` which values should be written directly into a Concat or a ring.

    The destination is propagated backwards through views to the node that computes the value.
    """
    graph = ctx.graph
    for node in reversed(list(graph)):
        if node.facts.side is not Place.NPU:
            continue
        homes: dict[str, Slab] = {}
        if isinstance(node.op, ops.Concat):
            _, slots, _ = _gathering(ctx, node)
            homes = dict(zip(node.operands[::-1], slots[::-1], strict=True))
        elif isinstance(node.op, npu.Ring | npu.Carry):
            is_shared = isinstance(node.op, npu.Ring) and node.op.shared and node.op.border
            homes = {} if is_shared else {node.operands[0]: new_frames(ctx, node)}
        elif (
            (home := ctx.homes.get(node.name))
            and (volume := home.volume())
            and relabels(graph, node)
        ):
            homes = {node.operands[0]: Slab.of(volume, layout_of(ctx.input(node).type))}
        for name, home in homes.items():
            if not graph.is_output(name):
                ctx.homes.setdefault(name, home)


@lowers(ops.Concat)
def concat(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(node, *MOVED_DTYPES)
    whole, slots, picks = _gathering(ctx, node)
    copier = ctx.copier(node)
    copies = [
        moves.move(copier, ctx.slab(x), slot)
        for name, slot in zip(node.operands, slots, strict=True)
        if not ctx.slab(x := ctx.graph[name]).is_at(slot)
    ]
    route = alongside(copies, "copied together" if copies else "written in place")
    if picks is None:
        return Lowered(whole, [route])
    target = ctx.result_slab(node)
    closing = moves.gather(copier, CHANNELS, picks, whole, target)
    return Lowered(target, [followed_by(route, closing)])
