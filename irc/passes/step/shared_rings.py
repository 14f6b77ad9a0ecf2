"""Merges the ring buffers that hold the same value, unless they pad it differently."""

from collections import defaultdict
from dataclasses import replace

from irc.ir.graph import AnyNode, Graph
from irc.ops import Slice, npu
from irc.passes.rewrite import PassContext, Rewriter, rewriting, rule


def share_rings(graph: Graph, context: PassContext) -> Graph:
    """Replace each group of compatible rings by its longest, of which the others become slices."""
    alike: dict[str, list[npu.Ring]] = {}
    for rings in _rings_of_each_value(graph):
        # A ring with no border is never read outside the sequence, so it can join any group.
        padded = next((ring for ring in rings if ring.border), rings[0])
        groups: dict[object, list[npu.Ring]] = defaultdict(list)
        for ring in rings:
            own = ring if ring.border else padded
            alike[ring.state] = groups[own.border, own.value, own.spacing, own.shared]
            alike[ring.state].append(ring)
    made: dict[npu.Ring, AnyNode] = {}

    @rule(on=npu.Ring)
    def share(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        if len(rings := alike[node.op.state]) == 1:
            return None
        longest = max(ring.keep for ring in rings)
        ring = replace(max(rings, key=lambda ring: bool(ring.border)), keep=longest)
        if ring not in made:
            made[ring] = rw.add(ring, *rw.inputs(node))
        starts, ends = (longest - node.op.keep,), (made[ring].type.shape[ring.axis],)
        return rw.add(Slice(starts=starts, ends=ends, axes=(ring.axis,)), made[ring])

    return rewriting(share)(graph, context)


def _rings_of_each_value(graph: Graph) -> list[list[npu.Ring]]:
    """The rings, grouped by the value that they hold and by its timing."""
    found = defaultdict(list)
    for node in graph:
        if isinstance(ring := node.op, npu.Ring):
            found[node.inputs, ring.axis, ring.delay, ring.lengths].append(ring)
    return list(found.values())
