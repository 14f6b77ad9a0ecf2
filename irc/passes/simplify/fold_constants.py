"""fold-constants: computes the nodes that depend on no input, and removes trivial operations."""

import numpy as np

from irc.data.limits import check_tensor_size
from irc.diagnostics import IrcError
from irc.ir.graph import AnyNode
from irc.ops import BroadcastTo, Concat, Const, Dequantize, Mul, Reshape, Select
from irc.ops.recurrent import Recurrent
from irc.ops.sources import Data
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule

_SMALL = 4096  # A result with at most this many elements is always folded.
_GREATEST_GROWTH = 4


@rule()
def empty_result(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    type = node.type
    if isinstance(node.op, Const | Data) or not type.is_static or type.size:
        return None
    check_tensor_size(type, node.name)
    return rw.const(np.zeros(type.shape), type.dtype, type.format)


@rule()
def constant_result(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Evaluate a node whose operands are constants, unless its result is much larger than they are.

    Dequantize is not folded, because a quantized layer is built from its integers and scales.
    """
    operands = [rw.graph[name] for name in node.operands]
    if not operands or isinstance(node.op, Dequantize) or not node.type.is_static:
        return None
    if not all(isinstance(operand.op, Const) for operand in operands):
        return None
    if node.type.size > max(_SMALL, _GREATEST_GROWTH * sum(x.type.size for x in operands)):
        return None
    try:
        check_tensor_size(node.type, node.name)
        result = node.op.evaluate([rw.graph.constant(n) if n else None for n in node.inputs])
    except IrcError as refusal:
        raise refusal.at(node.location) from None
    return rw.add(Const.of(result.array, node.type.format, node.type.dtype))


@rule(on=Concat)
def drop_empty_parts(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    if not node.type.is_static:
        return None
    parts = [rw.graph[name] for name in node.operands if 0 not in rw.graph[name].type.shape]
    if not all(part.type.is_static for part in parts):
        return None
    if len(parts) == 1:
        return parts[0]
    return rw.add(node.op, *parts) if len(parts) < len(node.operands) else None


@rule(on=Mul)
def times_one(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    for position in (0, 1):
        x = rw.input(node, position)
        if _can_stand_for(x, node) and _is_ones(rw, rw.input(node, 1 - position)):
            return x
    return None


@rule(on=Select)
def constant_choice(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    for position, condition in ((1, True), (2, False)):
        x = rw.input(node, position)
        if _can_stand_for(x, node) and rw.is_all(rw.input(node), condition):
            return x
    return None


@rule(on=Recurrent)
def full_lengths(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """A recurrent layer needs no `lengths` if every sequence runs to the last step."""
    inputs, steps = rw.inputs(node), node.type.shape[0]
    if (lengths := inputs[5]) and rw.is_all(lengths, steps):
        return rw.add(node.op, *inputs[:5], None, *inputs[6:])
    return None


def _is_ones(rw: Rewriter, x: AnyNode) -> bool:
    """Whether x is a constant of all ones. A large broadcast is checked without computing it."""
    while isinstance(x.op, BroadcastTo | Reshape) and rw.is_constant(x):
        x = rw.input(x)
    return isinstance(x.op, Const) and rw.is_all(x, 1)


def _can_stand_for(x: AnyNode, node: AnyNode) -> bool:
    """Whether x already has the node's shape, so that the node does not broadcast it."""
    return node.type.is_static and x.type.shape == node.type.shape


fold_constants = Pass(
    "fold-constants",
    "Compute what depends on no input.",
    rewriting(
        empty_result, constant_result, drop_empty_parts, times_one, constant_choice, full_lengths
    ),
)
