"""Finds the nodes that compute on integers, which float16 holds exactly only up to 2048."""

from collections.abc import Iterator

from irc import ops
from irc.ir.graph import AnyNode
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.masks import saturating_readers
from irc.passes.precision.producers import is_layer, unrounded
from irc.tensor import DType

_WHOLE_IN_FLOAT16 = 2048
_WHOLE_IN_FLOAT32 = 2**24


def large_integers(ranges: Ranges) -> Iterator[str]:
    """Yield the nodes that compute with integers that may exceed 2048, or with values from those.

    An index has known bounds, and is kept exact up to the next layer. Integers of unknown size are
    often masks of 0 and 1, so they are kept exact only until they are combined with a layer's
    result. A mask of 0 and -10,000 also holds integers, but its exact value does not matter to a
    softmax.
    """
    graph, exact = ranges.graph, unrounded(ranges.graph)
    saturated, large = saturating_readers(graph), set[str]()
    for node in graph:
        if graph.is_constant(node.name) or node.type.dtype is not DType.FLOAT32:
            continue
        read = [ranges[name] for name in node.operands if name in large]
        if is_layer(graph, node):
            if _multiplies_large_integers(ranges, node):
                yield node.name
            continue
        is_mask = bool(saturated) and all(x.name in saturated for x in graph.users(node.name))
        is_mask &= not graph.is_output(node.name)
        if node.name in exact:
            is_large = bool(read) or (_is_large_integer(ranges, node.name) and not is_mask)
        else:
            is_large = any(x.peak < _WHOLE_IN_FLOAT32 for x in read)
        if is_large:
            yield node.name
            if ranges[node.name].peak > _WHOLE_IN_FLOAT16 and not is_mask:
                large.add(node.name)


def _is_large_integer(ranges: Ranges, name: str) -> bool:
    return ranges[name].whole and ranges[name].peak > _WHOLE_IN_FLOAT16


def _multiplies_large_integers(ranges: Ranges, layer: AnyNode) -> bool:
    """Whether the layer is an integer product, such as a one-hot vector times large positions."""
    factors = layer.operands[:2]
    if not (isinstance(layer.op, ops.MatMul) and all(ranges[name].whole for name in factors)):
        return False
    return any(_is_large_integer(ranges, name) for name in factors)
