"""Changes a graph's interface: fixes inputs as constants, or starts and ends at inner values."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from irc.data.arrays import as_numbers, fit
from irc.data.limits import check_tensor_size
from irc.diagnostics import error, suggestion
from irc.ir.deferred import with_sources
from irc.ir.graph import Graph
from irc.ir.shapes import bind_shapes, check_is_input
from irc.ops.sources import Const, Data, Held
from irc.ops.values import shown
from irc.tensor import TensorType

T = TypeVar("T")


def value_names(given: Sequence[str], known: Collection[str], keyword: str) -> list[str]:
    """Validate the names given to `inputs=` or `outputs=` (the `keyword`) against `known`."""
    names = [given] if isinstance(given, str) else given
    names = list(names) if isinstance(names, Iterable) else []
    verb = "start" if keyword == "inputs" else "cut"
    if not names or not all(isinstance(name, str) for name in names):
        message = f"{keyword} is a list of the names of values, not {shown(given)}"
        raise error(f"{verb}-name", message)
    for name in names:
        if name not in known:
            message = f"the model has no value named {name} to {verb} at{suggestion(name, known)}"
            raise error(f"{verb}-name", message)
    return list(dict.fromkeys(names))


def check_starts_are_used(starts: Iterable[str], used: Collection[str]) -> None:
    for name in starts:
        if name not in used:
            raise error("start-name", f"the graph is to start at {name}, but no output needs it")


def split_by_name(
    given: Mapping[str, T] | None, names: Collection[str]
) -> tuple[dict[str, T], Mapping[str, T]]:
    """Split `given` into the entries whose keys are in `names`, and the rest.

    A value that is not a dict is returned as the rest, so that a later check reports it.
    """
    if not isinstance(given, Mapping):
        return {}, {} if given is None else given
    named = {name: value for name, value in given.items() if name in names}
    return named, {name: value for name, value in given.items() if name not in names}


def with_boundary(
    graph: Graph,
    shapes: Mapping[str, Sequence[int]] | None,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Any] | None,
) -> Graph:
    """Apply the `shapes`, `inputs`, `outputs` and `constants` arguments of `irc.load`."""
    sources = (node.op.source for node in graph if isinstance(node.op, Const))
    files = {held.file for held in sources if isinstance(held, Held) and held.file}
    starts = [] if inputs is None else value_names(inputs, [n.name for n in graph], "inputs")
    late_shapes, early_shapes = split_by_name(shapes, starts)
    late_constants, early_constants = split_by_name(constants, starts)
    graph = graph if shapes is None else bind_shapes(graph, early_shapes)
    graph = with_constants(graph, early_constants)
    if outputs is not None:
        graph = cut(graph, value_names(outputs, [n.name for n in graph], "outputs"))
    if starts:
        rest = Graph(graph.name)
        for node in (graph[name] for name in starts if name in graph):
            rest.add(node.name, Data(type=node.type), (), node.location)
        for node in (node for node in graph if node.name not in rest):
            rest.append(node)
        graph = cut(rest, graph.output_names)
        check_starts_are_used(starts, graph.inputs)
        graph = with_constants(bind_shapes(graph, late_shapes), late_constants)
    graph.side_files = files
    return graph


def with_constants(graph: Graph, constants: Mapping[str, Any] | None) -> Graph:
    """Replace the named inputs by constants. A single number fills the input's whole shape."""
    if not isinstance(constants, Mapping | None):
        raise error("const-value", f"constants go in a dict by input name, not {shown(constants)}")
    if not constants:
        return graph
    inputs = graph.inputs
    for name in constants:
        check_is_input(name, inputs, "a value")
    return with_sources(graph, {n: _fixed(n, inputs[n], value) for n, value in constants.items()})


def _fixed(name: str, type: TensorType, value: Any) -> Const:
    what = f"the value of {name}"
    array = as_numbers(value, what, "const")
    if array.ndim == 0 and type.has_rank:
        shape = tuple(1 if dim < 0 else dim for dim in type.shape)
        check_tensor_size(type.with_shape(shape), what)
        array = np.broadcast_to(array, shape)
    return Const.of(fit(array, type, what, "const"), type.format, type.dtype)


def cut(graph: Graph, outputs: Sequence[str]) -> Graph:
    """Return the subgraph that computes `outputs`, with only the inputs that it needs."""
    return graph.subgraph(graph.ancestry(outputs), outputs)
