"""Estimates the NPU's time for the operators that it runs as expansions, such as norms.

The real expansion and the real fusion are applied to a graph of the operator alone, and the target
estimates the nodes that result.
"""

from collections.abc import Hashable

from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.ops.sources import Const, Data
from irc.passes.analysis.ranges import Ranges
from irc.passes.expand.lower_norms import in_parts
from irc.passes.expand.lower_powers import power
from irc.passes.expand.lower_reductions import reduction
from irc.passes.expand.lower_resizes import resize
from irc.passes.expand.lower_softmax import softmax
from irc.passes.lower.estimates import assess_lowered
from irc.passes.lower.fusion import fusing, saves_time
from irc.passes.rewrite import PassContext, rewriting

_EXPANSIONS = (in_parts, softmax, power, reduction, resize)
_EXPANDED = tuple(rule.on for rule in _EXPANSIONS)


def expansion_costs(ranges: Ranges, context: PassContext) -> dict[str, float]:
    """Return the time in microseconds, by name, of each node whose expansion the NPU can run."""
    graph, known, costs = ranges.graph, dict[Hashable, float | None](), {}
    for node in graph.computed_nodes():
        if isinstance(node.op, _EXPANDED):
            key = node.op, node.facts.float32, *(_operand_key(ranges, x) for x in node.operands)
            if key not in known:
                known[key] = _expanded_us(_alone(ranges, node), context)
            costs[node.name] = known[key]
    return {name: time for name, time in costs.items() if time is not None}


def _operand_key(ranges: Ranges, name: str) -> Hashable:
    """Return a cache key for an operand, with just what an expansion's time depends on.

    The values of a constant vector, such as a norm's gamma, do not affect that time.
    """
    type, is_constant = ranges.graph[name].type, ranges.graph.is_constant(name)
    return type, is_constant, None if is_constant and type.size > 1 else ranges[name]


def _alone(ranges: Ranges, node: AnyNode) -> Graph:
    """Return a graph of just this node, whose inputs carry their ranges as facts."""
    graph, alone = ranges.graph, Graph("expansion")
    for name in dict.fromkeys(node.operands):
        type = graph[name].type
        if graph.is_constant(name):
            alone.add(name, Const.of(graph.constant(name).array, type.format, type.dtype))
        else:
            alone.add(name, Data(type=type), facts=Facts(range=ranges[name]))
    alone.set_outputs([alone.append(node).name])
    return alone


def _expanded_us(alone: Graph, context: PassContext) -> float | None:
    if (graph := rewriting(*_EXPANSIONS)(alone, context)) is alone:
        return None
    graph = rewriting(fusing(lambda producer: bool(producer.operands), saves_time))(graph, context)
    target = context.target
    return sum(assess_lowered(target, graph, node).microseconds for node in graph.computed_nodes())
