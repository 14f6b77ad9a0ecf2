"""Which nodes compute in int8: a minimum cut of their estimated times and of the conversions."""

from collections.abc import Collection, Mapping
from typing import Any

import networkx as nx

from irc.ir.edges import input_edge
from irc.ir.graph import Graph
from irc.ops import npu
from irc.ops.base import Op
from irc.options import Options
from irc.passes.quantization import costs
from irc.passes.quantization.forms import Form, Move, keeps_sums

_INT8, _FLOAT = ("side", "int8"), ("side", "float16")
_HOPELESS_US = 1e12


def integer_nodes(
    graph: Graph, forms: Mapping[str, Form], npu_operators: Collection[type[Op]], options: Options
) -> set[str]:
    """Of the nodes in `forms`, those to quantize.

    Only the NPU's own float operators count against their neighbours. The host converts whatever
    it packs anyway, and a layer that the user keeps in float16 must not take others with it.
    """
    network: nx.DiGraph[Any] = nx.DiGraph()
    network.add_nodes_from((_INT8, _FLOAT))

    def link(start: object, end: object, microseconds: float) -> None:
        network.add_edge(start, end, capacity=round(min(microseconds, _HOPELESS_US) * 1000))

    sides: dict[str, object] = {}
    packed = input_edge(graph)
    for node in graph:
        if node.name in packed or graph.is_constant(node.name) or node.origin in options.keep_float:
            continue
        if form := forms.get(node.name):
            sides[node.name] = node.name
            in_int8, in_float16 = costs.both_ways(node, form, options)
            link(node.name, _FLOAT, in_int8)
            link(_INT8, node.name, in_float16)
        elif type(node.op) in npu_operators or isinstance(node.op, npu.Conv):
            sides[node.name] = _FLOAT
    for name, side in sides.items():
        met = {side, *(sides[user.name] for user in graph.users(name) if user.name in sides)}
        if len(met) > 1:  # one conversion serves all, and is needed unless all are on one side
            link(("before", name), ("after", name), costs.conversion(graph[name].type, options))
            network.add_edges_from((member, ("before", name)) for member in met)
            network.add_edges_from((("after", name), member) for member in met)
    _, (chosen, _) = nx.minimum_cut(network, _INT8, _FLOAT)
    found: set[str] = set()
    for name, form in forms.items():
        is_idle = isinstance(form, Move) and all(
            x not in found or keeps_sums(graph, graph[x], options) for x in form.activations
        )
        if name in chosen and not is_idle:
            found.add(name)
    return found
