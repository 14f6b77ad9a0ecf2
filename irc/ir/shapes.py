"""Binds the unknown dims of a graph's inputs to sizes."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from irc.diagnostics import NOWHERE, Diagnostic, IrcError, error, listing, suggestion
from irc.ir.deferred import with_sources
from irc.ir.graph import Graph
from irc.ops.base import Ints
from irc.ops.deferred import Deferred
from irc.ops.sources import Data
from irc.ops.values import kind_of, shown
from irc.tensor import UNKNOWN_DIM, Format, TensorType


def bind_shapes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """Return the graph with these input shapes, checked again.

    A size of -1 leaves that dim as is.
    """
    if not isinstance(shapes, Mapping):
        raise error("shape-value", f"shapes go in a dict by input name, not {shown(shapes)}")
    inputs = graph.inputs
    faults: list[Diagnostic] = []
    bound: dict[str, TensorType] = {}
    for name, dims in shapes.items():
        try:
            bound[name] = _bound_type(inputs, name, dims)
        except IrcError as refusal:
            place = graph[name].location if name in inputs else NOWHERE
            faults += refusal.at(place).diagnostics
    waiting = any(isinstance(node.op, Deferred) for node in graph)
    if not (faults or waiting) and bound.items() <= inputs.items():
        return graph
    sources = {name: Data(type=type) for name, type in bound.items()}
    return with_sources(graph, sources, faults).pruned()


def require_static(graph: Graph) -> None:
    """Raise if any shape is still unknown.

    The error shows the `--shape` flag that would bind it.
    """
    found = []
    for name, type in graph.inputs.items():
        if not type.is_static:
            message = (
                f"the input {name} is {type}, and compiling needs every dim: pass "
                f"{shape_flag(name, type)} with the sizes filled in (in Python, shapes=)"
            )
            found.append(Diagnostic("unbound-shape", message, graph[name].location))
    if found := found or list(_run_time_shapes(graph)):
        raise IrcError(*found)


def _run_time_shapes(graph: Graph) -> Iterator[Diagnostic]:
    for node in graph:
        if isinstance(node.op, Deferred) and all(graph[n].type.is_static for n in node.operands):
            message = f"the shape of {node.name} depends on the elements of an input"
            yield Diagnostic("run-time-shape", f"{message}, so it cannot compile", node.location)


def shape_flag(name: str, type: TensorType) -> str:
    """Return the `--shape` flag for an input, with a letter in place of each unknown size."""
    return f"--shape {shlex.quote(f'{name}={_dims_to_fill(type)}')}"


def _dims_to_fill(type: TensorType) -> str:
    if type.format is Format.ND:
        return ",".join(str(d) if d >= 0 else "N" for d in type.shape) if type.has_rank else "DIMS"
    return ",".join(
        str(type.dim(axis)) if type.dim(axis) >= 0 else axis for axis in type.format.value
    )


def check_is_input(name: str, inputs: Mapping[str, TensorType], given: str) -> None:
    if name not in inputs:
        hint = suggestion(str(name), inputs) or f"; the inputs are {listing(inputs, 'and')}"
        raise error("input-name", f"{given} is given for {name}, which is not an input{hint}")


def _bound_type(inputs: Mapping[str, TensorType], name: str, dims: Sequence[int]) -> TensorType:
    check_is_input(name, inputs, "a shape")
    try:
        shape = kind_of(Ints).convert(dims)
    except (ValueError, OverflowError):
        message = f"the shape of {name} must be a list of sizes, not {shown(dims)}"
        raise error("shape-value", message) from None
    declared = inputs[name]
    if declared.has_rank and len(shape) == declared.rank:
        pairs = zip(shape, declared.shape, strict=True)
        shape = tuple(known if dim == UNKNOWN_DIM else dim for dim, known in pairs)
    if not declared.admits(shape):
        raise error("shape-conflict", f"{name} is {declared}, so it cannot be {list(shape)}")
    return declared.with_shape(shape)
