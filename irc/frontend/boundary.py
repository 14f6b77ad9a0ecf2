"""Moving a graph's boundary: inputs that become constants, and inner values that become outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from irc.data.arrays import as_numbers, fit
from irc.data.limits import check_tensor_size
from irc.diagnostics import error, suggestion
from irc.ir.deferred import with_sources
from irc.ir.graph import Graph
from irc.ir.shapes import check_is_input
from irc.ops.sources import Const, Held
from irc.ops.values import shown
from irc.tensor import TensorType


def output_names(outputs: Sequence[str], known: Collection[str]) -> list[str]:
    """What `outputs=` or `--cut` names, each of which must be among `known`."""
    names = [outputs] if isinstance(outputs, str) else outputs
    names = list(names) if isinstance(names, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise error("cut-name", f"outputs is a list of the names of values, not {shown(outputs)}")
    for name in names:
        if name not in known:
            message = f"the model has no value named {name} to cut at{suggestion(name, known)}"
            raise error("cut-name", message)
    return list(dict.fromkeys(names))


def with_constants(graph: Graph, constants: Mapping[str, Any] | None) -> Graph:
    """The graph with these inputs fixed. A single number fills an input of any known shape."""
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
    """The graph up to these values, with only the inputs that they need."""
    result = graph.subgraph(graph.ancestry(outputs), outputs)
    sources = (node.op.source for node in graph if isinstance(node.op, Const))
    result.side_files = {held.file for held in sources if isinstance(held, Held) and held.file}
    return result
