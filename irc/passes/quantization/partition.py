"""Which nodes compute in int8: a minimum cut of their estimated times and of the conversions."""

from collections.abc import Hashable, Mapping

from irc.ir.graph import Graph
from irc.passes.analysis.edges import input_edge
from irc.passes.analysis.min_cut import SECOND, Cut
from irc.passes.quantization import costs
from irc.passes.quantization.forms import Form, Selection, keeps_sums
from irc.passes.rewrite import PassContext


def integer_nodes(graph: Graph, forms: Mapping[str, Form], context: PassContext) -> set[str]:
    """Of the nodes in `forms`, those to quantize.

    Only the NPU's own float operators count against their neighbours. The host converts whatever
    it packs anyway, and a layer that the user keeps in float16 must not take others with it.
    """
    target, packed = context.target, input_edge(graph)
    cut = Cut()
    sides: dict[str, Hashable] = {}
    for node in graph:
        if node.name in packed or graph.is_constant(node.name) or node.facts.kept_in:
            continue
        if form := forms.get(node.name):
            sides[node.name] = node.name
            cut.add_node(node.name, *costs.both_ways(node, form, target))
        elif target.supports(graph, node):
            sides[node.name] = SECOND
    for name, side in sides.items():
        met = {side, *(sides[user.name] for user in graph.users(name) if user.name in sides)}
        if len(met) > 1:
            cut.add_value(name, met, costs.conversion(graph[name].type, target))
    chosen = cut.first_side()
    found: set[str] = set()  # without the moves that no int8 value reaches
    for name, form in forms.items():
        is_idle = isinstance(form, Selection) and all(
            x not in found or keeps_sums(graph, graph[x], target) for x in form.activations
        )
        if name in chosen and not is_idle:
            found.add(name)
    return found
