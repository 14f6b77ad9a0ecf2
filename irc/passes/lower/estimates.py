"""Estimates times for the passes before split-phases, allowing for what that pass will do."""

import math
from collections.abc import Container

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ir.target import Assessment, Target
from irc.ops import npu
from irc.passes.lower.split_phases import has_phases, rewrites
from irc.passes.lower.trials import stand_ins, trial_us, unchanged
from irc.passes.rewrite import Rewriter
from irc.tensor import TensorType


def convolution_us(
    target: Target,
    op: npu.Conv,
    x: TensorType,
    filter: ops.Const,
    *rest: TensorType | ops.Const | None,
) -> float:
    """Estimate the time of a convolution on these operands, in its fastest form."""
    ways = rewrites(op, x, filter.type)
    return min(trial_us(target, way, op, x, filter, *rest) for way in ways)


def assess_lowered(target: Target, graph: Graph, node: AnyNode, finite: bool = True) -> Assessment:
    """Assess a node as it will be after its dtypes are chosen and split-phases has rewritten it."""
    if isinstance(node.op, npu.Conv) and has_phases(node.op):
        ways = rewrites(node.op, *(graph[name].type for name in node.operands[:2]))
        if ways != [unchanged]:
            time = min(trial_us(target, way, node.op, *stand_ins(graph, node)) for way in ways)
            if time < math.inf:
                return Assessment(time)
    return target.assess(graph, node, narrowed=True, finite=finite)


def eventual_us(rw: Rewriter, node: AnyNode) -> float:
    """Estimate the NPU's time for a node once it is fully lowered.

    It is infinite if unsupported.
    """
    return assess_lowered(rw.target, rw.graph, node).microseconds


def subgraph_us(rw: Rewriter, result: AnyNode, given: Container[str]) -> float:
    """Estimate the NPU's time for the nodes that compute `result` from the `given` values."""
    names = sorted(rw.graph.ancestry([result.name], stop=given))
    return sum(eventual_us(rw, rw.graph[name]) for name in names if not rw.graph.is_constant(name))
