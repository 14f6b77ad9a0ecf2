"""Gives the readers of one value a single ring buffer, unless they pad it differently."""

from collections import defaultdict
from dataclasses import replace

from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.passes.rewrite import Rewriter, rule


def _shared(graph: Graph) -> dict[str, npu.Ring]:
    """For each ring's state, one ring that is long enough for all those that it can share with."""
    by_value: dict[object, dict[object, list[npu.Ring]]] = defaultdict(dict)
    nodes = (node for node in graph if isinstance(node.op, npu.Ring))
    for node in sorted(nodes, key=lambda node: not node.op.border):
        ring = node.op
        groups = by_value[node.inputs, ring.axis, ring.delay, ring.lengths]
        border = ring.border, ring.value, ring.spacing, ring.shared
        # A ring with no border is never read outside the sequence, so it joins the first group.
        groups.setdefault(border if ring.border else next(iter(groups), border), []).append(ring)
    return {
        ring.state: replace(group[0], keep=max(each.keep for each in group))
        for groups in by_value.values()
        for group in groups.values()
        for ring in group
    }


@rule(on=npu.Ring)
def read_shared_ring(rw: Rewriter, node: AnyNode) -> AnyNode:
    """Read the end of the shared ring. merge-duplicates then leaves one copy of that ring."""
    ring = rw.analysis(_shared)[node.op.state]
    frames = rw.add(ring, *rw.inputs(node))
    return rw.part(frames, ring.axis, ring.keep - node.op.keep, node.type.shape[ring.axis])
