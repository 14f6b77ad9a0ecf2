"""find-ranges: records the proven range of each value as a fact.

It runs before anything is lowered, while a softmax or a norm is still one node with known bounds.
"""

from irc.ir.facts import Facts
from irc.ir.graph import Graph
from irc.ops.interval import Interval
from irc.passes.analysis.ranges import Ranges
from irc.passes.rewrite import Pass, PassContext


def _run(graph: Graph, context: PassContext) -> Graph:
    ranges, facts = Ranges(graph), {}
    for node in graph.computed_nodes():
        proven, dtype = ranges[node.name], node.type.dtype
        if dtype.is_float or proven != Interval.of_dtype(dtype):
            facts[node.name] = Facts(range=proven)
    return graph.with_facts(facts)


find_ranges = Pass("find-ranges", "Record the proven range of each value.", _run)
