"""Adding nodes so that operators that were waiting for shapes become plain ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from irc.diagnostics import NOWHERE, Diagnostic, IrcError, Location, warn
from irc.ir.assembler import Assembler, warnings_of
from irc.ir.graph import Graph, Node
from irc.ops.base import Op
from irc.ops.deferred import Deferred


def add_resolved(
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
            resolved = _resolved(graph, op, inputs)
        except IrcError as refusal:
            raise refusal.at(location) from None
        if resolved:
            op, inputs = resolved, inputs[: len(resolved.signature.names)]
    return graph.add(name, op, inputs, location, origin)


def with_sources(
    graph: Graph, sources: Mapping[str, Op], faults: Sequence[Diagnostic] = ()
) -> Graph:
    """The graph with some inputs redefined, and every node checked and settled again.

    All that no longer fits is raised at once, with any `faults` that the caller has found.
    """
    assembler = Assembler(graph.name, add_resolved)
    assembler.diagnostics += faults
    for node in graph:
        op = sources.get(node.name, node.op)
        for found in assembler.add(node.name, op, node.inputs, node.location, node.origin):
            # A model with no lines has only its nodes' names to go by.
            named = replace(found, message=f"node {node.origin!r}: {found.message}")
            assembler.diagnostics.append(found if found.line else named)
        for warning in warnings_of(assembler.graph, node.name):
            if warning not in warnings_of(graph, node.name):  # The new shapes have revealed it.
                warn(warning)
    return assembler.finish(graph.outputs)


def _resolved(graph: Graph, op: Deferred, inputs: Sequence[str | None]) -> Op | None:
    op.result_type(graph.types(inputs))
    named = dict(zip(op.signature.names, filter(None, inputs), strict=True))
    if not all(role == "x" or graph.is_constant(name) for role, name in named.items()):
        return None
    return op.resolve_deferred(
        *(graph[n].type if role == "x" else graph.constant(n) for role, n in named.items())
    )
