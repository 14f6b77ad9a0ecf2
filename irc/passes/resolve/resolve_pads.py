"""resolve-pads: replaces SAME, VALID and the short forms of `pads` with one pad for each side."""

from dataclasses import replace

from irc.ir.graph import AnyNode
from irc.ops.conv import Convolution
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule


@rule(on=Convolution)
def write_out_pads(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, filter = rw.input(node, 0).type, rw.input(node, 1).type
    if node.op.padding == "SAME" and not all(w.is_known for w in node.op.windows(x, filter)):
        return None  # The pads depend on sizes that are not bound yet.
    op = replace(node.op, pads=node.op.resolved_pads(x, filter), padding=None)
    return None if op == node.op else rw.add(op, *rw.inputs(node))


resolve_pads = Pass(
    "resolve-pads", "Write out a pad for each side of each axis.", rewriting(write_out_pads)
)
