"""Replaces deferred operators with ordinary ones, once the shapes that they depend on are known."""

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
    """Like `Graph.add`, but add a deferred operator's static form if its operands determine it."""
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
    """Rebuild the graph with the operators in `sources` in place of the inputs of those names.

    Every node is checked and its type inferred again. All errors are raised together, along with
    the `faults` that the caller has already found.
    """
    assembler = Assembler(graph.name, add_resolved)
    assembler.diagnostics += faults
    for node in graph:
        op = sources.get(node.name, node.op)
        for found in assembler.add(node.name, op, node.inputs, node.location, node.origin):
            # An ONNX model has no line numbers, so its errors are located by the node's name.
            named = replace(found, message=f"node {node.origin!r}: {found.message}")
            assembler.diagnostics.append(found if found.line else named)
        for warning in warnings_of(assembler.graph, node.name):
            if warning not in warnings_of(graph, node.name):  # Report only the new warnings.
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
