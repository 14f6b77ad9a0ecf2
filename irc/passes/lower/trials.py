"""Chooses among rewrites of an operator, by timing each on a graph of that operator alone."""

import math
from collections.abc import Sequence

from irc.ir.graph import AnyNode, Graph
from irc.ir.target import Target, question
from irc.npu.layout import lanes
from irc.ops import Concat, Const
from irc.ops.base import Op
from irc.ops.traits import Move
from irc.options import Options
from irc.passes.rewrite import PassContext, Rewriter, Rule, RuleFunction, rewriting
from irc.tensor import DType, TensorType


def unchanged(rw: Rewriter, node: AnyNode) -> None:
    """The rewrite that leaves a node as it is."""


def trial_us(
    target: Target, rewrite: RuleFunction, op: Op, *operands: TensorType | Const | None
) -> float:
    """Apply `rewrite` to a graph of just `op`, and return the estimated time of the result."""
    context = PassContext(Options(), target)
    graph = rewriting(Rule(type(op), rewrite))(question(op, *operands), context)
    return sum(_node_us(target, graph, node) for node in graph.computed_nodes())


def stand_ins(graph: Graph, node: AnyNode) -> list[TensorType | Const | None]:
    """Return placeholders for the node's operands: a type for each, or ones for a constant."""
    return [
        Const.filled(type, 1) if name and type and graph.is_constant(name) else type
        for name, type in zip(node.inputs, graph.types(node.inputs), strict=True)
    ]


def fastest(rw: Rewriter, node: AnyNode, rewrites: Sequence[RuleFunction]) -> AnyNode | None:
    """Apply the rewrite with the least estimated time. Ties go to the first."""
    operands = stand_ins(rw.graph, node)
    return min(rewrites, key=lambda way: trial_us(rw.target, way, node.op, *operands))(rw, node)


def atom_channels(type: TensorType) -> int:
    """Return the number of channels in an atom. A move is cheap if it keeps them together.

    Floats of any dtype are moved as float16.
    """
    return lanes(DType.FLOAT16 if type.dtype.is_float else DType.INT8)


def _node_us(target: Target, graph: Graph, node: AnyNode) -> float:
    on_npu = target.assess(graph, node, narrowed=True).microseconds
    if not isinstance(node.op, Move):
        return on_npu
    if on_npu == math.inf:
        return target.host_us(graph, node) + 2 * target.transfer_us(node.type)
    return 0 if _is_written_in_place(graph, node) else on_npu


def _is_written_in_place(graph: Graph, node: AnyNode) -> bool:
    """Whether the node is a Concat that its producers can write in place, so that it is free.

    The target assesses a node alone, so it would count a copy.
    """
    if not isinstance(node.op, Concat):
        return False
    channels = (graph[name].type.shape[1] for name in node.operands)
    in_atoms = not any(count % atom_channels(node.type) for count in channels)
    return node.op.axis == 0 or (node.op.axis == 1 and in_atoms)
