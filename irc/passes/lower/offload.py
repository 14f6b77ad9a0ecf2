"""Whether an operator is better spelled in the NPU's parts than left whole for the host."""

from collections.abc import Collection

from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.passes.analysis.edges import converts, sources
from irc.passes.lower.split_phases import eventual_us
from irc.passes.rewrite import Rewriter

# A host step between two of the NPU's also ends a job, wakes a thread, and takes the moves and
# arithmetic beside it to the host. This is a guess at all that.
_INTERRUPTION_US = 400
_FUSED_SHARE = 0.4  # of its time alone, that an operator is likely to add to a task it joins


def if_faster(
    rw: Rewriter, node: AnyNode, spelled: AnyNode, otherwise: AnyNode | None = None
) -> AnyNode | None:
    """`spelled`, which was just added in place of `node`, if the NPU may run it and is faster.

    Or else `otherwise`: another spelling, with parts for the host, or None for the node itself.
    """
    on_npu = _time_us(rw, node, _parts(rw, node.operands, spelled), on_host=set())
    others = _parts(rw, node.operands, otherwise) if otherwise else [node]
    on_host = {x.name for x in others if x is node or not rw.target.supports(rw.graph, x)}
    return spelled if on_npu <= _time_us(rw, node, others, on_host) else otherwise


def host_step_us(rw: Rewriter, node: AnyNode) -> float:
    """The time of a node of one operand on the host, between two steps of the NPU."""
    transfers = sum(rw.target.transfer_us(x.type) for x in (rw.input(node), node))
    return rw.target.host_us(rw.graph, node) + transfers + _INTERRUPTION_US


def parts_us(rw: Rewriter, result: AnyNode, given: Collection[str]) -> float:
    """The NPU's time for the work between the given values and a result."""
    parts = _parts(rw, given, result)
    return sum(_npu_us(rw, part, parts, set()) for part in parts)


def _npu_us(rw: Rewriter, part: AnyNode, parts: list[AnyNode], on_host: set[str]) -> float:
    share = _FUSED_SHARE if _may_fuse(part, parts, on_host) else 1
    return share * eventual_us(rw, part)


def _parts(rw: Rewriter, given: Collection[str], result: AnyNode) -> list[AnyNode]:
    """The work between the given values and `result`, which comes first."""
    # A move of a given value may have been made from one behind it, which is given too.
    known = {x.name for name in given for x in sources(rw.graph, rw.graph[name])}
    found, waiting = {}, [result]
    while waiting:
        part = waiting.pop()
        if not (part.name in found or part.name in known or rw.is_constant(part)):
            found[part.name] = part
            waiting += (rw.graph[name] for name in part.operands)
    return list(found.values())


def _time_us(rw: Rewriter, node: AnyNode, parts: list[AnyNode], on_host: set[str]) -> float:
    """The graph's inputs and outputs are on the host; other values are taken to be on the NPU."""
    graph, target = rw.graph, rw.target
    read = {name for x in (node, *parts) for name in x.operands if not graph.is_constant(name)}
    inputs = {name for name in read if not sources(graph, graph[name])[-1].operands}
    is_output = _is_output(rw.source, rw.source[node.name])
    total, transferred = 0.0, set()
    for part in parts:
        if part.name in on_host:
            total += target.host_us(graph, part)
        else:
            total += _npu_us(rw, part, parts, on_host)
        for name in part.operands:
            if name in read and (name in on_host | inputs) != (part.name in on_host):
                transferred.add(name)
    total += sum(target.transfer_us(graph[name].type) for name in transferred)
    if parts and (parts[0].name in on_host) != is_output:
        total += target.transfer_us(node.type)
    interrupts = on_host and read.intersection(node.operands) - inputs and not is_output
    return total + (_INTERRUPTION_US if interrupts else 0)


def _may_fuse(part: AnyNode, parts: list[AnyNode], on_host: set[str]) -> bool:
    """Whether it is element-wise, and the only reader of a part that it could join."""
    reads = [name for other in parts for name in other.operands]
    return isinstance(part.op, Elementwise) and any(
        isinstance(x.op, Elementwise | npu.Epilogue) and x.type.shape == part.type.shape
        for x in parts
        if x.name in part.operands and reads.count(x.name) == 1 and x.name not in on_host
    )


def _is_output(graph: Graph, y: AnyNode) -> bool:
    while len(users := graph.users(y.name)) == 1 and converts(graph, users[0]):
        y = users[0]
    return not users
