"""Evaluates a whole graph with numpy. This is the reference, and involves no NPU."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from irc.data.arrays import conform
from irc.data.limits import check_tensor_size
from irc.diagnostics import IrcError, error
from irc.ir.graph import Graph, Node, check_is_graph
from irc.ir.shapes import bind_shapes
from irc.ops.npu.host import CheckFinite
from irc.ops.npu.state import Memory
from irc.ops.sources import Const
from irc.tensor import Array, Tensor


def evaluate(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Return the graph's outputs by name. Unknown dims take their sizes from the given arrays."""
    check_is_graph(graph)
    outputs = {
        node.name: np.array(tensor.array, order="C")  # never a view of an input or a constant
        for node, tensor in trace(graph.pruned(), inputs)
        if graph.is_output(node.name)
    }
    return {n: outputs[n] for n in graph.outputs if not isinstance(graph[n].op, CheckFinite)}


def trace(
    graph: Graph, inputs: Mapping[str, Any], memory: Memory | None = None
) -> Iterator[tuple[Node[Any], Tensor]]:
    """Yield each node with its value, in execution order. Values are freed after their last use.

    A stepped graph reads its state from `memory`, and writes the state for the next step there.
    """
    memory = memory or Memory()
    arrays = conform(inputs, graph.inputs)
    graph = bind_shapes(graph, {name: array.shape for name, array in arrays.items()})
    check_tensor_sizes(graph)
    uses_left = Counter(name for node in graph for name in node.operands)
    live: dict[str | None, Tensor] = {}
    for node in _with_constants_delayed(graph):
        if node.name in arrays:
            tensor = Tensor(node.type, arrays.pop(node.name))
        else:
            tensor = _computed(node, [live.get(name) for name in node.inputs], memory)
        for name in node.operands:
            uses_left[name] -= 1
            if not uses_left[name]:
                del live[name]
        if uses_left[node.name]:
            live[node.name] = tensor
        yield node, tensor
    memory.end_step()


def check_tensor_sizes(graph: Graph) -> None:
    """Raise if any value of the graph would exceed the size limit, before anything is computed."""
    for node in graph:
        try:
            check_tensor_size(node.type, node.origin or node.name)
        except IrcError as refusal:
            raise refusal.at(node.location) from None


def _with_constants_delayed(graph: Graph) -> Iterator[Node[Any]]:
    """Yield the nodes in order, but delay each constant until its first use, to save memory."""
    waiting = {}
    for node in graph:
        if isinstance(node.op, Const):
            waiting[node.name] = node
        else:
            yield from (waiting.pop(name) for name in node.operands if name in waiting)
            yield node
    yield from waiting.values()


def _computed(node: Node[Any], operands: list[Tensor | None], memory: Memory) -> Tensor:
    try:
        return memory.evaluate(node.op, operands)
    except IrcError as refusal:
        raise refusal.at(node.location) from None
    except MemoryError:
        message = f"there is not enough memory to compute {node.name}, which is {node.type}"
        raise error("out-of-memory", message, node.location) from None
