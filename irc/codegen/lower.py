"""Lowers a placed graph: each node becomes either the tasks of its best route or a host step.

The target assesses a node alone, on dense tensors. In the whole program its operands may be views
with gaps, whose copies need a forbidden mode. The node is then moved to the host, and the graph
lowered again.
"""

from collections.abc import Iterator, Mapping

from irc.codegen.context import Context
from irc.codegen.lowerings import lowered
from irc.codegen.lowerings.rings import add_upkeep
from irc.codegen.plan import Plan
from irc.codegen.routes import Choice, Declined, Lowered, blaming, choose
from irc.codegen.storage import assign_homes, choose_interleaving
from irc.diagnostics import IrcError
from irc.ir.facts import Facts, Placement
from irc.ir.graph import AnyNode, Graph
from irc.ir.steps import interface
from irc.ops import npu
from irc.ops.npu.host import CheckFinite
from irc.ops.sources import Data
from irc.options import Options
from irc.program.program import Layer, Place


def lower(graph: Graph, options: Options) -> Plan:
    """Lower a graph, moving any node that is declined to the host and then trying again.

    Each failed attempt moves one more node, so the loop terminates.
    """
    reasons: dict[str, str] = {}
    while True:
        try:
            return _plan(_with_partners(_on_host(graph, reasons)), options)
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


def _plan(graph: Graph, options: Options) -> Plan:
    masked = {node.name for node in graph if node.facts.range and not node.facts.range.finite}
    ctx = Context(graph, options, masked, is_final=True)
    assign_homes(ctx)
    choose_interleaving(ctx)
    for node in graph:
        if not (isinstance(node.op, Data) or graph.is_constant(node.name)):
            try:
                with blaming(node.name):
                    ctx.plan.layers.append(_layer(ctx, node))
            except IrcError as refusal:
                raise refusal.at(node.location) from None
    for name in interface(graph)[1]:
        ctx.fetch(name)
    add_upkeep(ctx)
    checked = [node.operands[0] for node in graph if isinstance(node.op, CheckFinite)]
    ctx.plan.drop_unread_values([*graph.outputs, *checked])
    return ctx.plan


def _layer(ctx: Context, node: AnyNode) -> Layer:
    location = str(node.location.without_folders())
    described = (node.name, node.origin, node.op.name, node.type, location)
    facts = node.facts
    assert facts.placement
    notes = facts.layout or "", facts.float32.reason if facts.float32 else ""
    if isinstance(node.op, CheckFinite):  # A session checks every value that it unpacks.
        ctx.fetch(node.operands[0])
        return Layer(*described, Place.EDGE, "overflow check", facts.placement.reason, 0, *notes)
    if facts.side is not Place.NPU:
        ctx.run_on_host(node)
        route = "packing" if facts.side is Place.EDGE else "host"
        return Layer(*described, facts.placement.side, route, facts.placement.reason, 0, *notes)
    try:
        found, choice = _chosen(ctx, node)
    # The target approved this node for dense tensors, but these have gaps, so retry with dense
    # copies.
    except Declined:
        ctx.close_gaps(node)
        found, choice = _chosen(ctx, node)
    ctx.run_on_npu(node, found.result, choice.phases)
    reason = "; ".join([choice.reason, *_storage(ctx, node)])
    return Layer(*described, Place.NPU, choice.route.name, reason, found.useful_macs, *notes)


def _storage(ctx: Context, node: AnyNode) -> Iterator[str]:
    """Yield notes for users on how a node's result is stored, which graph dumps cannot show."""
    if node.name in ctx.interleaved:
        yield "its frames are interleaved"
    if (home := ctx.homes.get(node.name)) and ctx.slab(node).is_at(home):
        yield "it is written in place, in the Concat or the ring that reads it"


def _chosen(ctx: Context, node: AnyNode) -> tuple[Lowered, Choice]:
    found = lowered(ctx, node)
    return found, choose(found.routes, ctx.options)
