"""Recognizes arithmetic that applies a constant factor and offset to each channel."""

import math
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.ir.chains import chains_of
from irc.ir.graph import AnyNode, Graph
from irc.ops.npu.links import Link, applied
from irc.ops.shapes import padded
from irc.tensor import Array, Shape


class Scaling(NamedTuple):
    """Describes a node that computes `x * factors + offsets`, then applies the links in `rest`."""

    x: AnyNode
    factors: Array
    offsets: Array
    rest: tuple[Link, ...]


def by_channel(graph: Graph, node: AnyNode, shape: Shape) -> Array | None:
    """Return a finite constant's values as a vector, if `shape` makes it scalar or per-channel."""
    if not graph.is_constant(node.name) or math.prod(shape) not in (1, *shape[1:2]):
        return None
    values = graph.constant(node.name).values.astype(np.float64).ravel()
    return values if np.isfinite(values).all() else None


def _is_linear(link: Link) -> bool:
    divides = isinstance(link.op, ops.Div) and not link.swapped
    return divides or isinstance(link.op, ops.Add | ops.Sub | ops.Mul)


def scaling_of(graph: Graph, node: AnyNode) -> Scaling | None:
    """Return the per-channel factor and offset that an element-wise node applies first, if any.

    All its other operands must be per-channel constants. `Sub(y, 2); Mul(y, 3); Relu(y)` has the
    factor 3 and the offset -6, and the Relu is the rest.
    """
    for x, links, others in chains_of(graph, node) if node.operands and node.type.rank > 1 else ():
        found = (by_channel(graph, k, padded(k.type.shape, x.type.rank)) for k in others)
        values = [each for each in found if each is not None]
        is_linear = [_is_linear(link) for link in links]
        if len(values) == len(others) and (count := [*is_linear, False].index(False)):
            with np.errstate(all="ignore"):
                at_0, at_1 = (applied(links[:count], np.full(1, y), values) for y in (0.0, 1.0))
            return Scaling(x, at_1 - at_0, at_0, links[count:]) if np.isfinite(at_1).all() else None
    return None
