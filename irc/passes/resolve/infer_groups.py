"""infer-groups: sets `groups` on a convolution whose filter has fewer channels than its input."""

from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops.conv import Convolution
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule


@rule(on=Convolution)
def write_out_groups(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    groups = node.op.effective_groups(rw.input(node, 0).type, rw.input(node, 1).type)
    if groups == node.op.groups:
        return None
    return rw.add(replace(node.op, groups=groups), *rw.inputs(node))


infer_groups = Pass(
    "infer-groups",
    "Write out the group count that the channels imply.",
    rewriting(write_out_groups),
)
