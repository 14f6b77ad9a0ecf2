"""Channel concatenation, which is free where the producers can write in place."""

from itertools import accumulate

import numpy as np

from irc import ops
from irc.codegen.context import Context, layout_of, scratch
from irc.codegen.lowerings.picks import select_channels
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.lowerings.views import is_view
from irc.codegen.routes import Declined, Lowered, built_route, followed_by
from irc.codegen.streams import Stream, stream_phase
from irc.ir.graph import AnyNode
from irc.npu.cubes import Volume
from irc.npu.layout import MAX_RANK, Layout
from irc.tensor import DType

_DTYPES = (DType.FLOAT16, DType.INT8)


def _joins_channels(node: AnyNode) -> bool:
    is_map = 2 <= node.type.rank <= MAX_RANK and node.type.size > 0
    return isinstance(node.op, ops.Concat) and is_map and node.op.axis % node.type.rank == 1


class _Gathering:
    """A volume with a slot for each operand, each starting at a whole group of channels."""

    def __init__(self, ctx: Context, node: AnyNode) -> None:
        self.operands = [ctx.graph[name] for name in node.operands]
        layouts = [layout_of(operand.type) for operand in self.operands]
        *starts, total = accumulate((layout.padded_channels for layout in layouts), initial=0)
        self.picks = np.concatenate(
            [s + np.arange(x.channels) for s, x in zip(starts, layouts, strict=True)]
        )
        self.has_gaps = self.picks[-1] >= len(self.picks)
        self.layout = Layout(node.type.dtype, (node.type.shape[0], total, *node.type.shape[2:]))
        self.volume = (
            scratch(f"{node.name} gathered", self.layout) if self.has_gaps else ctx.result(node)
        )
        self.volume = ctx.gatherings.setdefault(node.name, self.volume)
        self.slots = [
            self.volume.channels(s, x.padded_channels) for s, x in zip(starts, layouts, strict=True)
        ]


def assign_homes(ctx: Context) -> None:
    """Tell the producers of each concatenation's operands, through any views, where to write."""

    def settle(node: AnyNode, home: Volume) -> None:
        if not ctx.graph.is_output(node.name):
            ctx.homes.setdefault(node.name, home.with_plane(*layout_of(node.type).volume[3:]))

    for node in reversed(list(ctx.graph)):
        if _joins_channels(node) and node.type.dtype in _DTYPES:
            gathering = _Gathering(ctx, node)
            for operand, slot in zip(gathering.operands, gathering.slots, strict=True):
                settle(operand, slot)
        elif node.name in ctx.homes and is_view(ctx.graph, node):
            settle(ctx.input(node), ctx.homes[node.name])


@lowers(ops.Concat)
def concat(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(node, *_DTYPES)
    if not _joins_channels(node):
        raise Declined("the NPU joins tensors along their channels only")
    if not any(map(ctx.is_on_npu, node.operands)):
        raise Declined("its inputs are on the host")
    gathering = _Gathering(ctx, node)
    moves = zip(map(ctx.volume, gathering.operands), gathering.slots, strict=True)
    copies = [c for x, slot in moves if x != slot for c in stream_phase(x, slot, Stream())]
    gather = built_route(
        "copied together" if copies else "written in place", [copies] if copies else [], ctx.timing
    )
    if not gathering.has_gaps:
        return Lowered(gathering.volume, [gather])
    target = ctx.result(node)
    closing = select_channels(
        ctx, node, gathering.layout, gathering.volume, gathering.picks, target
    )
    return Lowered(target, [followed_by(gather, closing)])
