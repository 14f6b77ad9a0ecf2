"""Registers the function that lowers each operator to NPU tasks."""

from collections.abc import Callable
from typing import TypeAlias

from irc.codegen.context import Context
from irc.codegen.routes import Declined, Lowered
from irc.ir.graph import AnyNode
from irc.ops.base import Op
from irc.tensor import DType

Lowering: TypeAlias = Callable[[Context, AnyNode], Lowered]

LOWERINGS: dict[type[Op], Lowering] = {}


def lowers(*operators: type[Op]) -> Callable[[Lowering], Lowering]:
    """Register a lowering for operator classes or traits.

    The lowering raises `Declined` for a node that it cannot handle.
    """

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators, lowering))
        return lowering

    return register


def lowered(ctx: Context, node: AnyNode) -> Lowered:
    types = [node.type, *(ctx.graph[name].type for name in node.operands)]
    kind = next((kind for kind in type(node.op).__mro__ if kind in LOWERINGS), None)
    if kind is None:
        raise Declined(f"irc has no route on the NPU for {node.op.name} on {types[1].dtype}")
    if not all(type.size for type in types):
        raise Declined("the NPU holds no empty tensor")
    return LOWERINGS[kind](ctx, node)


def require_dtype(node: AnyNode, *dtypes: DType) -> None:
    if node.type.dtype not in dtypes:
        known = " and ".join(dtypes)
        raise Declined(f"the NPU does this in {known} only, not in {node.type.dtype}")
