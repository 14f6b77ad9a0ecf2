"""place-conversions: places the nodes that were added after `place`, without comparing times.

Since `place`, passes have added casts and windows, and have fixed every dtype. A cast runs on the
NPU if its operand and one of its users do. A node that the NPU cannot run in its final form falls
back to the host. The host's conversions become part of packing and unpacking where they can.
"""

from irc.ir.facts import Facts, Placement
from irc.ir.graph import AnyNode, Graph
from irc.ir.target import Assessment
from irc.ops import Cast, npu
from irc.ops.traits import Move
from irc.options import Place
from irc.passes.analysis.edges import (
    converts,
    downstream,
    input_edge,
    output_edge,
    upstream_of_outputs,
)
from irc.passes.analysis.ranges import Ranges
from irc.passes.placement.place import (
    ON_NPU,
    PACKING,
    is_layer,
    needs_exact_products,
    place,
)
from irc.passes.rewrite import Pass, PassContext
from irc.tensor import DType


def _run(graph: Graph, context: PassContext) -> Graph:
    ranges, nodes = Ranges(graph), graph.computed_nodes()
    packed, unpacked = input_edge(graph), output_edge(graph)
    answers: dict[str, Assessment] = {}
    on_npu: set[str] = set()

    def leads_to_npu(node: AnyNode) -> bool:
        """Whether some user is not on the host, looking through casts that have no side yet."""
        return any(
            leads_to_npu(user)
            if isinstance(user.op, Cast) and not user.facts.side
            else user.facts.side is not Place.HOST
            for user in graph.users(node.name)
        )

    def may_run_on_npu(node: AnyNode) -> bool:
        # A layer that the NPU refused earlier may have a route after fold-stems.
        if is_layer(node):
            return not needs_exact_products(node)
        follows_npu = node.operands[0] in on_npu
        if node.facts.side is Place.NPU:
            return follows_npu or node.name not in unpacked
        is_between = follows_npu and converts(graph, node) and leads_to_npu(node)
        return is_between and node.name not in unpacked

    for node in nodes:
        if node.name not in packed and may_run_on_npu(node):
            answers[node.name] = context.target.assess(graph, node, finite=ranges[node.name].finite)
            if not answers[node.name].refusal:
                on_npu.add(node.name)
    on_npu -= {n.name for n in nodes if _is_window(n) and not _is_read_in_place(graph, n, answers)}
    packing = _packing(graph, on_npu, {node.name for node in nodes} - on_npu)

    def placement(node: AnyNode) -> Placement:
        if node.name in on_npu or node.name in packing:
            return ON_NPU if node.name in on_npu else PACKING
        if node.facts.placement and node.facts.side is not Place.NPU:
            return node.facts.placement
        refusal = answers.get(node.name, Assessment()).refusal
        return Placement(Place.HOST, refusal or "it prepares a value that passes through the host")

    # Record the values that may be infinite, so that the code generator never multiplies them by 0.
    infinite = {name: ranges[name] for name in ranges.not_finite()}
    return graph.with_facts(
        {n.name: Facts(placement=placement(n), range=infinite.get(n.name)) for n in nodes}
    )


def _is_window(node: AnyNode) -> bool:
    return isinstance(node.op, npu.DepthWindow) and not node.op.is_each_frame


def _is_read_in_place(graph: Graph, window: AnyNode, answers: dict[str, Assessment]) -> bool:
    """Whether every user of a depth window is an NPU convolution that reads it as its input.

    The NPU never stores overlapping windows of frames, so no other user could read them there.
    """

    def reads(user: AnyNode) -> bool:
        answer = answers.get(user.name)
        is_input = isinstance(user.op, npu.Conv) and window.name not in user.inputs[1:]
        return bool(is_input and answer and not answer.refusal and 0 not in answer.host_inputs)

    return not graph.is_output(window.name) and all(map(reads, graph.users(window.name)))


def _packing(graph: Graph, on_npu: set[str], on_host: set[str]) -> set[str]:
    """Return the host's nodes that merge into packing or unpacking, and need no step of their own.

    They convert the graph's inputs or outputs, or are strided copies. A strided copy from the NPU
    straight back to the NPU is excluded, because it costs two transfers of its own.
    """
    plain = {name for name in on_host if _is_strided_copy(graph, graph[name])}
    from_npu = downstream(graph, on_npu, lambda node: node.name in plain)
    read_by_npu = (operand for name in on_npu for operand in graph[name].operands)
    round_trips = from_npu & graph.ancestry(read_by_npu, stop=graph.names - plain)

    def converts_on_host(node: AnyNode) -> bool:
        return node.name in on_host and converts(graph, node)

    from_inputs = downstream(graph, graph.inputs, converts_on_host)
    to_outputs = upstream_of_outputs(graph, converts_on_host)
    return on_host & (from_inputs | to_outputs | (plain - round_trips))


def _is_strided_copy(graph: Graph, node: AnyNode) -> bool:
    x = graph[node.operands[0]].type
    if isinstance(node.op, Cast):
        return {x.dtype, node.type.dtype} == {DType.FLOAT16, DType.FLOAT32}
    return isinstance(node.op, Move) and x.size > 0 and node.op.index_map(x) is not None


place_conversions = Pass(
    "place-conversions",
    "Place the casts and windows, and mark the nodes that packing and unpacking perform.",
    _run,
    requires=(place,),
    after=("choose-precision", "decompose-conv3d"),
)
