"""A remedy for overflow: values that are too large for float16 are stored scaled down.

A transformer's residual stream may reach 200,000. If the layers that write to it divide their
weights by 16, it fits. Sums and ReLUs preserve that factor, a norm cancels it, and a layer that
reads the stream multiplies its own weights by 16. A power of two adds no rounding error.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from irc import ops
from irc.ir.copier import Copier
from irc.ir.graph import AnyNode, Graph
from irc.ops.interval import Interval
from irc.ops.norms import Standardization
from irc.ops.traits import Product, is_move
from irc.passes.precision.centre import Rewritten
from irc.tensor import DType

_SCALED_PEAK = 2.0**13  # This leaves room for inputs that are eight times as large.
_SMALLEST_FACTOR = 2.0**-8  # A smaller factor would make the scaled weights subnormal.


def _scaled_inputs(graph: Graph, node: AnyNode) -> list[int] | None:
    """Return the positions of the inputs to scale in order to scale the node's result, or None."""
    if node.facts.float32 or node.type.dtype is not DType.FLOAT32 or graph.is_output(node.name):
        return None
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
    return None


def _region(graph: Graph, large: Collection[str]) -> dict[str, list[int]]:
    """Return the values that must be scaled with the `large` ones, or {} if one cannot be."""
    region, waiting = {}, list(large)
    while waiting:
        node = graph[waiting.pop()]
        if node.name in region:
            continue
        if (positions := _scaled_inputs(graph, node)) is None:
            return {}
        region[node.name] = positions
        sources = (node.inputs[position] or "" for position in positions)
        waiting += [name for name in sources if not graph.is_constant(name)]
        for user in graph.users(node.name):
            absorbs = isinstance(user.op, Standardization | Product)
            passed = [user.inputs[at] for at in _scaled_inputs(graph, user) or ()]
            if not (
                all(map(graph.is_constant, user.operands[1:])) if absorbs else node.name in passed
            ):
                return {}
            waiting += [] if absorbs else [user.name]
    return region


def scaled_down(graph: Graph, large: Collection[str], seen: Mapping[str, Interval]) -> Rewritten:
    """Scale the `large` values down, if that needs only changes to constants."""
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
    return Rewritten(
        copier.finish(), [graph[name].origin for name in graph.names if name in region]
    )
