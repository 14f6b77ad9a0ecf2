"""Operators that leave every value where it lies in the NPU's memory."""

from irc import ops
from irc.codegen.context import Context, layout_of
from irc.codegen.lowerings.convolution import reads_in_place
from irc.codegen.lowerings.registry import lowers
from irc.codegen.routes import Declined, Lowered
from irc.ir.graph import AnyNode, Graph
from irc.npu.layout import MAX_RANK
from irc.ops import npu


def is_view(graph: Graph, node: AnyNode) -> bool:
    if isinstance(node.op, npu.StackFrames) or node.op == npu.DepthWindow():
        return True
    if not isinstance(node.op, ops.Reshape | ops.Identity):
        return False
    types = graph[node.operands[0]].type, node.type
    before, after = (layout_of(type).volume for type in types)
    return max(type.rank for type in types) <= MAX_RANK and before[:3] == after[:3]


@lowers(ops.Identity, ops.Reshape, npu.StackFrames)
def view(ctx: Context, node: AnyNode) -> Lowered:
    x = ctx.input(node)
    if not ctx.is_on_npu(x.name):
        raise Declined("its input is on the host")
    if not is_view(ctx.graph, node):
        raise Declined("it moves values between the channels, the frames and the pixels")
    return Lowered(ctx.volume(x).with_plane(*layout_of(node.type).volume[3:]))


@lowers(npu.DepthWindow)
def depth_window(ctx: Context, node: AnyNode) -> Lowered:
    users = ctx.graph.users(node.name)
    if not ctx.graph.is_output(node.name) and all(
        reads_in_place(ctx, node, user) for user in users
    ):
        return Lowered(None)
    if not is_view(ctx.graph, node):
        raise Declined("only a convolution can read these windows in place")
    return Lowered(ctx.volume(ctx.input(node)))
