"""Finds the operators that were fused into a layer. The graph records them; a program does not."""

from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.ops.npu.epilogue import Epilogue


def fused_into(node: AnyNode) -> list[str]:
    """Return the names of the operators fused into `node`, in the order in which they run."""
    op = node.op
    if isinstance(op, Epilogue):
        links = op.links(bool(op.signature.bind(node.inputs).get("residual")))
    else:
        links = op.then if isinstance(op, npu.Fused) else ()
    return [link.op.name for link in links]
