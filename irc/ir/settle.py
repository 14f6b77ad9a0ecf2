"""Adding nodes so that operators that were waiting for shapes become plain ones."""

from collections.abc import Sequence
from typing import Any

from irc.diagnostics import NOWHERE, IrcError, Location
from irc.ir.graph import Graph, Node
from irc.ops.base import Op
from irc.ops.deferred import Deferred


def add_settled(
    graph: Graph,
    name: str,
    op: Op,
    inputs: Sequence[str | None] = (),
    location: Location = NOWHERE,
    origin: str | None = None,
) -> Node[Any]:
    """`Graph.add`, but a deferred operator gives way to its plain form if enough is known."""
    if isinstance(op, Deferred):
        try:
            settled = _settled(graph, op, inputs)
        except IrcError as refusal:
            raise refusal.at(location) from None
        if settled:
            op, inputs = settled, inputs[: len(settled.signature.names)]
    return graph.add(name, op, inputs, location, origin)


def _settled(graph: Graph, op: Deferred, inputs: Sequence[str | None]) -> Op | None:
    op.result_type(graph.types(inputs))
    named = dict(zip(op.signature.names, filter(None, inputs), strict=True))
    if not all(role == "x" or graph.is_constant(name) for role, name in named.items()):
        return None
    return op.settle(
        *(graph[n].type if role == "x" else graph.constant(n) for role, n in named.items())
    )
