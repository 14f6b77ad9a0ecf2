"""Views any element-wise node as a chain of links that is applied to one of its operands."""

from typing import NamedTuple

from irc.ir.graph import AnyNode, Graph
from irc.ops import PRelu, npu
from irc.ops.elementwise import Binary, Unary
from irc.ops.npu.links import Link


class LinkChain(NamedTuple):
    x: AnyNode
    links: tuple[Link, ...]
    operands: tuple[AnyNode, ...] = ()


def chains_of(graph: Graph, node: AnyNode) -> list[LinkChain]:
    """Return a chain for each non-constant operand that has the result's shape and dtype.

    For example, `Sub(a, b)` has two: `Sub(y, b)` applied to a, and `Sub(a, y)` applied to b.
    """
    op, (x, *others) = node.op, (graph[name] for name in node.operands)
    found = []
    if isinstance(op, npu.Fused):
        found = [LinkChain(x, op.then, tuple(others))]
    elif isinstance(op, Unary):
        found = [LinkChain(x, (Link(op),))]
    elif isinstance(op, PRelu):
        found = [LinkChain(x, (Link(op, 1),), tuple(others))]
    elif isinstance(op, Binary):
        found = [
            LinkChain(x, (Link(op, 1),), tuple(others)),
            LinkChain(others[0], (Link(op, 1, swapped=True),), (x,)),
        ]
    whole = node.type.shape, node.type.dtype
    fitting = (chain for chain in found if (chain.x.type.shape, chain.x.type.dtype) == whole)
    return [chain for chain in fitting if not graph.is_constant(chain.x.name)]
