"""A remedy for overflow: values that are too large for float16 are stored scaled down.

A transformer's residual stream may reach 200,000. If the layers that write to it divide their
weights by 16, it fits. Sums and ReLUs preserve that factor, a norm cancels it, and a layer that
reads the stream multiplies its own weights by 16. A power of two adds no rounding error.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from irc import ops
from irc.ir.copier import Copier
from irc.ir.graph import AnyNode, Graph
from irc.ops.norms import Standardization
from irc.ops.traits import Product, is_move
from irc.passes.analysis.flow import reachable
from irc.passes.precision.evaluator import Seen
from irc.tensor import DType

_ABSORBING = (Standardization, Product)  # A factor ends at these.
_SCALED_PEAK = 2.0**13  # This leaves room for inputs that are eight times as large.
_SMALLEST_FACTOR = 2.0**-8  # A smaller factor would make the scaled weights subnormal.


def _scaled_inputs(graph: Graph, node: AnyNode) -> list[int]:
    """Return the positions of the inputs to scale in order to scale the node's result, if any."""
    if node.facts.float32 or node.type.dtype is not DType.FLOAT32 or graph.is_output(node.name):
        return []
    if isinstance(node.op, Product) and graph.has_constant_weights(node):
        return [position for position in (1, 2) if node.input_name(position)]
    if is_move(node.op) and not node.op.fills:
        return list(node.op.moved_inputs(len(node.inputs)))
    if isinstance(node.op, ops.Add | ops.Sub | ops.Relu | ops.LeakyRelu):
        return list(range(len(node.inputs)))
    if isinstance(node.op, ops.Mul) and len(set(node.operands)) == 2:
        # Scaling one operand is enough. Prefer a constant or a layer to a gate's activation.
        first, second = (graph[name] for name in node.operands)
        return [int(graph.is_constant(first.name) or isinstance(second.op, Product))]
    return []


def _region(graph: Graph, large: Collection[str]) -> dict[str, list[int]]:
    """Return the values that must be scaled with the `large` ones, or {} if one cannot be."""

    def linked(name: str) -> list[str]:
        users = (x.name for x in graph.users(name) if not isinstance(x.op, _ABSORBING))
        return [*users, *(x for x in scaled(graph[name]) if not graph.is_constant(x))]

    def scaled(node: AnyNode) -> list[str]:
        return [node.inputs[position] or "" for position in _scaled_inputs(graph, node)]

    def allows(user: AnyNode, name: str) -> bool:
        if isinstance(user.op, _ABSORBING):
            return all(map(graph.is_constant, user.operands[1:]))
        return name in scaled(user)

    region = {name: _scaled_inputs(graph, graph[name]) for name in reachable(large, linked)}
    is_closed = all(allows(user, name) for name in region for user in graph.users(name))
    return region if is_closed and all(region.values()) else {}


def scaled_down(graph: Graph, large: Collection[str], seen: Seen) -> tuple[Graph, list[str]]:
    """Scale the `large` values down, if that needs only changes to constants.

    Return the graph, and the names of the values that are scaled.
    """
    factor = 2.0 ** math.floor(math.log2(_SCALED_PEAK / max(seen[name].peak for name in large)))
    region = _region(graph, large) if factor >= _SMALLEST_FACTOR else {}
    for node in (copier := Copier(graph)):
        factors, op = dict.fromkeys(region.get(node.name, ()), factor), node.op
        if node.input_name(0) in region and isinstance(op, Standardization):
            op = replace(op, epsilon=op.epsilon * factor**2)
        elif node.input_name(0) in region and isinstance(op, Product):
            factors[1] = factors.get(1, 1) / factor
        inputs = list(node.inputs)
        for position, gain in factors.items():
            if graph.is_constant((x := graph[inputs[position] or ""]).name):
                values = graph.constant(x.name).values * np.float32(gain)
                inputs[position] = copier.const(values, x.type.dtype, x.type.format).name
        copier.define(node.name, op, *inputs)
    return copier.finish(), [name for name in graph.names if name in region]
