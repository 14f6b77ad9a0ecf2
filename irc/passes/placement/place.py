"""place: each node goes to the NPU or to the host, with the transfers between them counted.

This is the only pass that compares the two sides. A node that the NPU can run stays there, unless
it borders on work that the host must do or does faster. In those regions a minimum cut of the
estimated times decides. So in `Sin -> Mul -> Log` the Mul runs on the host, which saves two
transfers. The nodes that later passes make inherit the side of the node that they come from.
"""

from collections.abc import Hashable

from networkx.utils import UnionFind

from irc.ir.facts import Facts, Placement
from irc.ir.graph import AnyNode, Graph
from irc.ir.target import Assessment, Target
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.ops.npu.geometry import Slides
from irc.ops.traits import Product
from irc.options import Place
from irc.passes.analysis.edges import converts, input_edge, output_edge
from irc.passes.analysis.min_cut import FIRST, SECOND, Cut
from irc.passes.analysis.ranges import Ranges
from irc.passes.lower.estimates import assess_lowered
from irc.passes.placement.expansion_costs import expansion_costs
from irc.passes.rewrite import Pass, PassContext

_NPU, _HOST = FIRST, SECOND
ON_NPU = Placement(Place.NPU)
PACKING = Placement(Place.EDGE, "it only converts a layout or a dtype")
_HOST_IS_FASTER = "the NPU could run it, but the host is faster once transfers are counted"


def is_layer(node: AnyNode) -> bool:
    """Whether the node is a convolution, a pool or a state.

    These always run on the NPU if they can.
    """
    return isinstance(node.op, npu.Stateful | Slides) and not isinstance(node.op, npu.DepthWindow)


def needs_exact_products(node: AnyNode) -> bool:
    return isinstance(node.op, Product) and bool(node.facts.float32 and node.facts.float32.exact)


def _run(graph: Graph, context: PassContext) -> Graph:
    target, ranges, packed = context.target, Ranges(graph), input_edge(graph)
    expanded = expansion_costs(ranges, context)

    def assessed(node: AnyNode) -> Assessment:
        if node.name in packed:
            return Assessment(refusal=PACKING.reason)
        if needs_exact_products(node):
            return Assessment(refusal="the NPU multiplies with 11 bits at most, and it needs more")
        if node.name in expanded:
            return Assessment(expanded[node.name])
        return assess_lowered(target, graph, node, ranges[node.name].finite)

    answers = {node.name: assessed(node) for node in graph.computed_nodes()}
    slow = {name for name, us in expanded.items() if us > target.host_us(graph, graph[name])}
    reasons = {name: answer.refusal for name, answer in answers.items() if answer.refusal}
    reasons |= dict.fromkeys(_cheaper_on_host(graph, target, answers, slow), _HOST_IS_FASTER)
    sides = dict.fromkeys(answers, Facts(placement=ON_NPU))
    sides |= {name: Facts(placement=Placement(Place.HOST, why)) for name, why in reasons.items()}
    return graph.with_facts(sides)


def _undecided(graph: Graph, answers: dict[str, Assessment], too_slow: set[str]) -> set[str]:
    """Return the nodes whose side the minimum cut must choose.

    The NPU can run them, and they are not layers. A path of non-layer nodes joins them to a node
    that the NPU refuses, or to one in `too_slow`, which is faster on the host even with transfers.
    """
    regions: UnionFind[str] = UnionFind()
    packed, host_work, members = input_edge(graph), set(too_slow), set()
    for name, answer in answers.items():
        node = graph[name]
        if name in packed:
            continue
        if answer.refusal and not converts(graph, node):
            host_work.add(name)
        elif is_layer(node) and not answer.refusal:
            continue
        members.add(name)
        # A small operand from the host, such as a mean, is no reason to move a large node there.
        least = node.type.size if isinstance(node.op, Elementwise) else 0
        joins = (x for x in node.operands if graph[x].type.size >= least)
        regions.union(name, *members.intersection(joins))
    for name, answer in answers.items():
        host_work.update(filter(None, map(graph[name].input_name, answer.host_inputs)))
    bordering = {regions[name] for name in host_work & members}
    return {name for name in members if regions[name] in bordering and not answers[name].refusal}


def _round_trip_us(graph: Graph, target: Target, name: str) -> float:
    """Return the node's time on the host, plus the transfers of its operands and its result."""
    crossing = (x for x in (name, *graph[name].operands) if not graph.is_constant(x))
    return target.host_us(graph, graph[name]) + sum(
        target.transfer_us(graph[x].type) for x in crossing
    )


def _cheaper_on_host(
    graph: Graph, target: Target, answers: dict[str, Assessment], slow: set[str]
) -> list[str]:
    """Return the nodes that the NPU can run, but that a minimum cut assigns to the host.

    `slow` holds the nodes whose expansion takes longer than the host's kernel.
    """
    unpacked = output_edge(graph)
    too_slow = {n for n in slow if answers[n].microseconds > _round_trip_us(graph, target, n)}
    free = (
        slow
        | _undecided(graph, answers, too_slow)
        | {name for name in unpacked if name in answers and not answers[name].refusal}
    )
    cut = Cut()
    for name in free:
        node, on_npu = graph[name], answers[name].microseconds
        on_host = 0 if name in unpacked else target.host_us(graph, node)
        # Plain arithmetic may still be fused for free, so it goes to the host only to save
        # transfers.
        is_plain = not (converts(graph, node) or name in slow)
        cut.add_node(name, on_npu, max(on_host, on_npu) if is_plain else on_host)

    def side(name: str) -> Hashable:
        runs = name in answers and not answers[name].refusal
        return name if name in free else _NPU if runs else _HOST

    for name in {value for node in free for value in (node, *graph[node].operands)}:
        if not graph.is_constant(name):
            sides = {side(name), *([_HOST] if graph.is_output(name) else [])}
            for user in graph.users(name):
                needs_host = name in map(user.input_name, answers[user.name].host_inputs)
                sides.add(_HOST if needs_host else side(user.name))
            cut.add_value(name, sides, target.transfer_us(graph[name].type))
    return sorted(free - cut.first_side()) if free else []


place = Pass(
    "place",
    "Decide which nodes the NPU runs, and which the host.",
    _run,
    after=("fuse-epilogues", "lower-quantized", "tile-attention"),
)
