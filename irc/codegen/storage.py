"""Decides where tensors are stored, before any node is lowered.

A value that a Concat or a ring reads is written directly into it, if possible.

Other tensors may be interleaved, as `[C1][frames][H][W]`. In that layout the rows of consecutive
frames are evenly spaced. A pointwise layer or a sweep can then treat all the frames as one tall
frame, and a depthwise layer finds each surface's frames together. A convolution over all three axes
needs the ordinary layout instead, and so does the host.
"""

from enum import IntEnum

from irc.codegen.buffers import layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.copies.moves import view
from irc.codegen.copies.slab import Slab
from irc.codegen.depthwise import clips_in_a_task, is_depthwise_2d, is_depthwise_3d
from irc.codegen.lowerings.convolution import layer_of
from irc.codegen.lowerings.moves import concat_slots
from irc.codegen.lowerings.rings import new_frames
from irc.ir.graph import AnyNode
from irc.npu.tasks import MAX_NOTCH
from irc.ops import Concat, npu
from irc.ops.elementwise import Elementwise
from irc.ops.traits import Move
from irc.program.program import Place


class _Cost(IntEnum):
    """The cost to a tensor's readers if the tensor is interleaved."""

    NOTHING = 0
    A_TASK_A_FRAME = 1
    TOO_MUCH = 2


def assign_homes(ctx: Context) -> None:
    """Record in `ctx.homes` which values should be written directly into a Concat or a ring.

    The destination is propagated backwards through views to the node that computes the value.
    """
    for node in reversed([node for node in ctx.graph if node.facts.side is Place.NPU]):
        for name, home in zip(node.operands, _homes_of_operands(ctx, node), strict=False):
            if not ctx.graph.is_output(name):
                ctx.homes.setdefault(name, home)


def _homes_of_operands(ctx: Context, node: AnyNode) -> list[Slab]:
    if isinstance(node.op, Concat):
        return concat_slots(ctx, node)[1]
    if isinstance(node.op, npu.Ring | npu.Carry):
        is_shared = isinstance(node.op, npu.Ring) and node.op.shared and node.op.border
        return [] if is_shared else [new_frames(ctx, node)]
    volume = ctx.homes[node.name].volume() if node.name in ctx.homes else None
    if volume and node.operands and _relabels(node, ctx.input(node)):
        return [Slab.of(volume, layout_of(ctx.input(node).type))]
    return []


def _relabels(node: AnyNode, x: AnyNode) -> bool:
    """Whether the node's result occupies exactly the same memory as its whole input."""
    if not (isinstance(node.op, Move) and (map := node.op.index_map(x.type))):
        return False
    before, after = layout_of(x.type), layout_of(node.type)
    source = scratch(node.name, before)
    result = view(map, Slab.of(source, before), after)
    return result == source.with_plane(*after.volume[3:]) and before.area == after.area


def choose_interleaving(ctx: Context) -> None:
    """Fill `ctx.interleaved`.

    A convolution interleaves its result if that costs its readers nothing, and other nodes follow
    their inputs.
    """
    graph = ctx.graph
    nodes = [n for n in graph if n.facts.side is Place.NPU]
    costs: dict[str, _Cost] = {}
    for node in reversed(nodes):
        is_own = node.name not in ctx.homes and not graph.is_output(node.name)
        each = (_cost(ctx, node, user, costs) for user in graph.users(node.name))
        costs[node.name] = max(each, default=_Cost.NOTHING) if is_own else _Cost.TOO_MUCH
    for node in nodes:
        follows = not ctx.interleaved.isdisjoint(node.operands)
        starts = isinstance(node.op, npu.Conv2D) and _accepts_any_frame_layout(ctx, node)
        if isinstance(node.op, npu.DepthWindow | npu.StackFrames):
            interleaves = follows
        elif costs[node.name] is _Cost.NOTHING:
            interleaves = starts or follows
        else:  # A temporal layer can write large frames as rows only if they are interleaved.
            needs = starts and layer_of(ctx, node).depth.kernel > 1 and _has_large_frames(node)
            interleaves = needs and costs[node.name] is _Cost.A_TASK_A_FRAME
        if interleaves and layout_of(node.type).frames > 1:
            ctx.interleaved.add(node.name)


def _cost(ctx: Context, x: AnyNode, user: AnyNode, costs: dict[str, _Cost]) -> _Cost:
    if user.name not in costs:
        return _Cost.TOO_MUCH
    if isinstance(user.op, npu.DepthWindow | npu.StackFrames):
        return costs[user.name]
    if _accepts_any_frame_layout(ctx, user):
        return _Cost.NOTHING
    is_swept = isinstance(user.op, Elementwise) and user.type.shape == x.type.shape
    if isinstance(user.op, npu.Conv2D):
        layer = layer_of(ctx, user)
        if is_depthwise_3d(layer) and not clips_in_a_task(layer):
            return _Cost.NOTHING if _has_large_frames(x) else _Cost.TOO_MUCH
        if not (is_depthwise_3d(layer) or is_depthwise_2d(layer)):
            return _Cost.A_TASK_A_FRAME if layer.depth.kernel == 1 else _Cost.TOO_MUCH
    elif not (isinstance(user.op, npu.Pool) or is_swept):
        return _Cost.TOO_MUCH
    # The cost is nothing if the user's own result can be interleaved too.
    return min(costs[user.name], _Cost.A_TASK_A_FRAME)


def _accepts_any_frame_layout(ctx: Context, node: AnyNode) -> bool:
    """Whether a node works equally well on either layout, as it reads frames singly or as rows."""
    if isinstance(node.op, npu.Pool):
        return node.op.taps[1:] == (1, 1)
    if not isinstance(node.op, npu.Conv2D):
        return False
    layer = layer_of(ctx, node)
    return layer.is_temporal or (layer.depth.kernel == 1 and not layer.is_depthwise)


def _has_large_frames(x: AnyNode) -> bool:
    """Whether a frame is too large for the output DMA to skip, unless the tensor is interleaved."""
    layout = layout_of(x.type)
    return layout.surfaces * layout.area > MAX_NOTCH
