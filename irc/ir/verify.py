"""Verifies a finished graph. Passes may append nodes unchecked, so it runs after each pass."""

from dataclasses import replace

from irc.data.limits import MAX_NESTING
from irc.diagnostics import Diagnostic, IrcError
from irc.ir.graph import Graph
from irc.tensor import INT64_MAX, UNKNOWN_DIM, Format, TensorType


def verify(graph: Graph) -> None:
    """Raise unless each node follows its inputs, meets its constraints and has the right type."""
    types: dict[str | None, TensorType | None] = {None: None}
    found: list[Diagnostic] = []
    for node in graph:
        try:
            if missing := [name for name in node.operands if name not in types]:
                message = f"{node.name} uses {missing[0]}, which is not defined before it"
                found.append(Diagnostic("undefined-name", message, node.location))
            elif (type := node.op.result_type([types[n] for n in node.inputs])) != node.type:
                message = f"{node.name} is marked {node.type}, but {node.op.name} gives {type}"
                found.append(Diagnostic("type-mismatch", message, node.location))
            elif flaw := type_flaw(node.name, type):
                found.append(replace(flaw, location=node.location))
        except IrcError as refusal:
            found += refusal.at(node.location).diagnostics
        types[node.name] = node.type
    for name in graph.output_names:
        if name not in graph:
            found.append(Diagnostic("undefined-name", f"the output {name} is not defined"))
    if found:
        raise IrcError(*found)


def type_flaw(name: str, type: TensorType) -> Diagnostic | None:
    """Return an error if no tensor can have this type, for example because it has too many dims."""
    if not type.has_rank:
        return None
    if type.rank > MAX_NESTING:
        message = f"{name} has {type.rank} dims; a tensor may have {MAX_NESTING}"
        return Diagnostic("too-deep", message)
    if not all(UNKNOWN_DIM <= dim <= INT64_MAX for dim in type.shape):
        message = f"{name} is {type}, but a dim is a size below 2^63, or -1 for an unknown one"
        return Diagnostic("dim-value", message)
    if type.format is not Format.ND and type.rank != len(type.format):
        message = f"{name} is {type}, but {type.format} names {len(type.format)} axes"
        return Diagnostic("format-rank", message)
    return None
