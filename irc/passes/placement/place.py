"""place: each node goes to the NPU or to the host, with the transfers between them counted.

The target says what the NPU can run. That stays there unless it borders on work that only the
host can do; there a minimum cut of the estimated times decides. So in `Softmax -> Mul -> Log` the
Mul stays on the host, and saves two transfers.
"""

from collections.abc import Hashable
from typing import NamedTuple

from networkx.utils import UnionFind

from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.ir.target import Assessment, Target
from irc.ops import Cast, npu
from irc.ops.elementwise import Elementwise
from irc.ops.interval import Interval
from irc.ops.npu.geometry import Slides
from irc.ops.sources import Data
from irc.ops.traits import Move, Product
from irc.passes.analysis.edges import converts, input_edge, output_edge
from irc.passes.analysis.min_cut import FIRST, SECOND, Cut
from irc.passes.analysis.ranges import Ranges
from irc.passes.rewrite import Pass, PassContext
from irc.program.program import Place
from irc.tensor import DType

_NPU, _HOST = FIRST, SECOND
_PACKING = "it only converts a layout or a dtype"
_TOO_FEW_DIGITS = "the NPU multiplies with 11 bits at most, and it needs more"
_SAVES_TRANSFERS = "the NPU could run it, but the transfers would cost more than that saves"


class Placement(NamedTuple):
    on_npu: set[str]
    on_host: dict[str, str]  # with the reason for each
    not_finite: dict[str, Interval]  # the values for which routes must not multiply by 0


def placement(graph: Graph, target: Target, narrowed: bool = False) -> Placement:
    """With `narrowed`, as it will be once float32 has become what the precision makes of it."""
    ranges, packed = Ranges(graph), input_edge(graph)
    infinite = {name: ranges[name] for name in ranges.not_finite()}
    nodes = [n for n in graph if not (graph.is_constant(n.name) or isinstance(n.op, Data))]

    def assessed(node: AnyNode) -> Assessment:
        if node.name in packed:
            return Assessment(refusal=_PACKING)
        if isinstance(node.op, Product) and graph.facts.get(node.name, Facts()).exact:
            return Assessment(refusal=_TOO_FEW_DIGITS)
        narrows = narrowed and not graph.is_wide(node.name)
        return target.assess(graph, node, narrowed=narrows, finite=node.name not in infinite)

    answers = {node.name: assessed(node) for node in nodes}
    for node in nodes:
        if _is_window(node) and not _is_read_in_place(graph, node, answers):
            answers[node.name] = Assessment(refusal="only a convolution reads windows in place")
    on_host = {name: answer.refusal for name, answer in answers.items() if answer.refusal}
    on_host |= dict.fromkeys(_cheaper_on_host(graph, target, answers), _SAVES_TRANSFERS)
    return Placement(answers.keys() - on_host.keys(), on_host, infinite)


def _is_window(node: AnyNode) -> bool:
    return isinstance(node.op, npu.DepthWindow) and not node.op.is_each_frame


def _is_layer(node: AnyNode) -> bool:
    """Convolutions, pools, their windows and states stay on the NPU if it can run them."""
    if isinstance(node.op, npu.DepthWindow):
        return _is_window(node)
    return isinstance(node.op, npu.Stateful | Slides)


def _is_read_in_place(graph: Graph, window: AnyNode, answers: dict[str, Assessment]) -> bool:
    def reads(user: AnyNode) -> bool:
        answer = answers[user.name]
        is_input = isinstance(user.op, npu.Conv) and window.name not in user.inputs[1:]
        return is_input and not answer.refusal and 0 not in answer.host_inputs

    return not graph.is_output(window.name) and all(map(reads, graph.users(window.name)))


def _undecided(graph: Graph, answers: dict[str, Assessment]) -> set[str]:
    """The nodes that could go to either side: the NPU can run them, they are no layers, and a
    path of such nodes joins them to work that only the host can do.
    """
    regions: UnionFind[str] = UnionFind()
    host_work, members = set(), set()
    for name, answer in answers.items():
        node = graph[name]
        if answer.refusal == _PACKING:
            continue
        if answer.refusal and not converts(graph, node):
            host_work.add(name)
        elif _is_layer(node) and not answer.refusal:
            continue
        members.add(name)
        # A statistic that comes from the host is no reason to take the whole tensor there.
        least = node.type.size if isinstance(node.op, Elementwise) else 0
        joins = (x for x in node.operands if graph[x].type.size >= least)
        regions.union(name, *members.intersection(joins))
    for name, answer in answers.items():
        host_work.update(filter(None, map(graph[name].input_name, answer.host_inputs)))
    bordering = {regions[name] for name in host_work & members}
    return {name for name in members if regions[name] in bordering and not answers[name].refusal}


def _cheaper_on_host(graph: Graph, target: Target, answers: dict[str, Assessment]) -> list[str]:
    unpacked = output_edge(graph)
    free = _undecided(graph, answers) | {
        name for name in unpacked if name in answers and not answers[name].refusal
    }
    cut = Cut()
    for name in free:
        node, on_npu = graph[name], answers[name].microseconds
        on_host = 0 if name in unpacked else target.host_us(graph, node)
        # Arithmetic leaves the NPU only to save transfers: the host has other work to do.
        cut.add_node(name, on_npu, on_host if converts(graph, node) else max(on_host, on_npu))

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


def _packing(graph: Graph, placed: Placement) -> set[str]:
    """The host's nodes that become part of packing or unpacking, and so count as no operators.

    They convert the graph's inputs or outputs, or are strided copies. A strided copy from the NPU
    straight back to it is not among them: it costs two transfers of its own.
    """
    plain = {name for name in placed.on_host if _is_strided_copy(graph, graph[name])}
    from_npu, to_npu = set(placed.on_npu), set(placed.on_npu)
    from_inputs, to_outputs = set(graph.inputs), set[str]()
    for node in graph:
        if node.name in plain and node.operands[0] in from_npu:
            from_npu.add(node.name)
        given = all(name in from_inputs or graph.is_constant(name) for name in node.operands)
        if given and node.name in placed.on_host and converts(graph, node):
            from_inputs.add(node.name)
    for node in reversed(list(graph)):
        users = {user.name for user in graph.users(node.name)}
        if node.name in plain and not to_npu.isdisjoint(users):
            to_npu.add(node.name)
        if node.name in placed.on_host and users <= to_outputs and converts(graph, node):
            to_outputs.add(node.name)
    round_trips = from_npu & to_npu
    return placed.on_host.keys() & (from_inputs | to_outputs | (plain - round_trips))


def _is_strided_copy(graph: Graph, node: AnyNode) -> bool:
    x = graph[node.operands[0]].type
    if isinstance(node.op, Cast):
        return {x.dtype, node.type.dtype} == {DType.FLOAT16, DType.FLOAT32}
    return isinstance(node.op, Move) and x.size > 0 and node.op.index_map(x) is not None


def _run(graph: Graph, context: PassContext) -> Graph:
    if not graph.is_static:
        return graph
    placed = placement(graph, context.target)
    facts = dict.fromkeys(placed.on_npu, Facts(place=Place.NPU))
    facts |= {name: Facts(place=Place.HOST, place_reason=r) for name, r in placed.on_host.items()}
    facts |= dict.fromkeys(_packing(graph, placed), Facts(place=Place.EDGE, place_reason=_PACKING))
    ranges = {name: Facts(range=found) for name, found in placed.not_finite.items()}
    return graph.with_facts(facts).with_facts(ranges)


place = Pass(
    "place",
    "Decide which nodes the NPU runs, and which the host.",
    _run,
    after=("choose-precision", "decompose-conv3d"),
)
