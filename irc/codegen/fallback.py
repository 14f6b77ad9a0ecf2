"""Moves to the host any node that was placed on the NPU but turns out to have no route there.

The target assesses a node alone, on dense tensors. In the whole program its operands may be views
with gaps, whose copies need a forbidden mode. The node is then moved, and the graph lowered again.
"""

from collections.abc import Mapping

from irc.codegen.lower import lower
from irc.codegen.plan import Plan
from irc.codegen.routes import Declined
from irc.ir.facts import Facts, Placement
from irc.ir.graph import Graph
from irc.ops import npu
from irc.options import Options, Place


def lower_or_fall_back(graph: Graph, options: Options) -> Plan:
    """Lower a graph, moving any node that is declined to the host and then trying again.

    Each failed attempt moves one more node, so the loop terminates.
    """
    reasons: dict[str, str] = {}
    while True:
        try:
            return lower(_with_partners(_on_host(graph, reasons)), options)
        except Declined as declined:
            if declined.node is None or declined.node in reasons:
                raise
            reasons[declined.node] = str(declined)


def _with_partners(graph: Graph) -> Graph:
    """Also move to the host the nodes that must be on the same side as a node that is there.

    A state is stored on one side, so its Recall and its Carry move together. A depth window on the
    NPU is not materialized, so one that the host reads must be computed on the host.
    """
    on_host = [n for n in graph if n.facts.side in (Place.HOST, Place.EDGE)]
    states = {node.op.state for node in on_host if isinstance(node.op, npu.Stateful)}
    read = {name for node in on_host for name in node.operands}
    reasons = {}
    for node in graph:
        if node.facts.side is not Place.NPU:
            continue
        if isinstance(node.op, npu.Stateful) and node.op.state in states:
            reasons[node.name] = "the host keeps this state"
        elif isinstance(node.op, npu.DepthWindow) and node.name in read:
            reasons[node.name] = "a convolution on the host reads it"
    return _on_host(graph, reasons)


def _on_host(graph: Graph, reasons: Mapping[str, str]) -> Graph:
    return graph.with_facts(
        {name: Facts(placement=Placement(Place.HOST, why)) for name, why in reasons.items()}
    )
