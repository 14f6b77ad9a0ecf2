"""Walking a lowered graph: each node goes to the NPU by its best route, or to the host."""

from dataclasses import replace

from irc.codegen.context import Context
from irc.codegen.lowerings import LOWERINGS
from irc.codegen.lowerings.concat import assign_homes
from irc.codegen.plan import Plan
from irc.codegen.routes import Declined, Lowered, choose
from irc.diagnostics import IrcError
from irc.ir.edges import input_edge, output_edge
from irc.ir.graph import AnyNode, Graph
from irc.npu.layout import MAX_RANK
from irc.ops import Cast
from irc.ops.sources import Data
from irc.options import Options
from irc.program.program import Layer, Place
from irc.tensor import DType


def lower(graph: Graph, options: Options) -> Plan:
    ctx = Context(graph, options)
    assign_homes(ctx)
    for node in graph:
        if not (isinstance(node.op, Data) or graph.is_constant(node.name)):
            try:
                ctx.plan.layers.append(_place(ctx, node))
            except IrcError as refusal:
                raise refusal.at(node.location) from None
    for name in graph.outputs:
        ctx.fetch(name)
    ctx.plan.drop_unread_values(graph.outputs)
    ctx.plan.layers = _with_conversions_marked(graph, ctx.plan.layers)
    return ctx.plan


def _place(ctx: Context, node: AnyNode) -> Layer:
    described = (node.name, node.origin, node.op.name, node.type, str(node.location))
    try:
        lowered = _lowered(ctx, node)
        choice = choose(lowered.routes, node.origin, ctx.options)
    except Declined as declined:
        ctx.run_on_host(node)
        return Layer(*described, Place.HOST, "host", str(declined))
    ctx.run_on_npu(node, lowered.result, choice.phases)
    return Layer(*described, Place.NPU, choice.name, choice.reason, lowered.useful_macs)


def _lowered(ctx: Context, node: AnyNode) -> Lowered:
    types = [node.type, *(ctx.graph[name].type for name in node.operands)]
    if type(node.op) not in LOWERINGS:
        raise Declined(f"irc has no route on the NPU for {node.op.name} on {types[1].dtype}")
    if any(type.rank > MAX_RANK or type.size == 0 for type in types):
        raise Declined(f"the NPU holds no tensor that is empty or has more than {MAX_RANK} axes")
    return LOWERINGS[type(node.op)](ctx, node)


def _with_conversions_marked(graph: Graph, layers: list[Layer]) -> list[Layer]:
    """Converting what the host packs or unpacks anyway is not a host operator of its own."""
    edges = input_edge(graph) | output_edge(graph)
    on_host = {layer.name for layer in layers if layer.place is Place.HOST}
    computing = {name for name in on_host - edges if not isinstance(graph[name].op, Cast)}

    def converts(node: AnyNode) -> bool:
        dtypes = {node.type.dtype, graph[node.operands[0]].type.dtype}
        if not isinstance(node.op, Cast) or dtypes != {DType.FLOAT16, DType.FLOAT32}:
            return node.name in edges
        neighbours = [*node.operands, *(user.name for user in graph.users(node.name))]
        return node.name in edges or not computing.isdisjoint(neighbours)

    return [
        replace(
            layer, place=Place.EDGE, route="packing", reason="it only converts a layout or a dtype"
        )
        if layer.name in on_host and converts(graph[layer.name])
        else layer
        for layer in layers
    ]
