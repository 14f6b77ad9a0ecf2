"""The estimated time of nodes that split-phases has yet to rewrite, for the passes before it."""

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
    """The time of a convolution that is in no graph yet, in its fastest form."""
    ways = rewrites(op, x, filter.type)
    return min(trial_us(target, way, op, x, filter, *rest) for way in ways)


def assess_lowered(target: Target, graph: Graph, node: AnyNode, finite: bool = True) -> Assessment:
    """The target's answer for a node once its dtypes are chosen and its phases are split."""
    if isinstance(node.op, npu.Conv) and has_phases(node.op):
        ways = rewrites(node.op, *(graph[name].type for name in node.operands[:2]))
        if ways != [unchanged]:
            time = min(trial_us(target, way, node.op, *stand_ins(graph, node)) for way in ways)
            if time < math.inf:
                return Assessment(time)
    return target.assess(graph, node, narrowed=True, finite=finite)


def eventual_us(rw: Rewriter, node: AnyNode) -> float:
    """The NPU's time for a node, which is infinite if the NPU cannot run it."""
    return assess_lowered(rw.target, rw.graph, node).microseconds


def subgraph_us(rw: Rewriter, result: AnyNode, given: Container[str]) -> float:
    """The NPU's time for all the nodes between the `given` values and `result`."""
    names = sorted(rw.graph.ancestry([result.name], stop=given))
    return sum(eventual_us(rw, rw.graph[name]) for name in names if not rw.graph.is_constant(name))
