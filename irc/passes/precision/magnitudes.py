"""The nodes whose numbers float16 cannot hold: too large, too small, or integers past 2048."""

from collections.abc import Iterator

from irc import ops
from irc.ir.graph import AnyNode
from irc.ops.norms import Normalization
from irc.ops.traits import Product
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.producers import constant_affine, is_layer, unrounded
from irc.passes.precision.sizes import Sizes, finite_range
from irc.tensor import FLOAT16_LEAST_NORMAL, FLOAT16_MAX, DType

_WHOLE_IN_FLOAT16 = 2048
_WHOLE_IN_FLOAT32 = 2**24
_SUMS = (ops.Add, ops.Sub, ops.Maximum, ops.Minimum, ops.Select, ops.Concat)


def out_of_range(sizes: Sizes) -> Iterator[tuple[str, str]]:
    """Each node that would overflow or be flushed, with the reason."""
    graph, negligible = sizes.graph, _negligible(sizes)
    for node in graph:
        if graph.is_constant(node.name) or not node.operands:
            continue
        if affine := constant_affine(graph, node):
            peak = finite_range(affine[0]).peak
            if peak and not FLOAT16_LEAST_NORMAL <= peak <= FLOAT16_MAX:
                yield node.name, f"it multiplies by {peak:.3g}, outside float16's range"
        for name in (*_narrowed_operands(sizes, node), node.name):
            if graph[name].type.dtype is not DType.FLOAT32:
                continue
            what = "its result" if name == node.name else graph[name].origin
            reach = f"{what} {'holds' if graph.is_constant(name) else 'may reach'}"
            if sizes.is_large(name):
                yield node.name, f"{reach} {sizes[name].peak:.3g}, beyond float16"
            elif sizes.is_small(name) and not (node.name in negligible or _absorbs(sizes, node)):
                yield node.name, f"{reach} only {sizes[name].peak:.3g}, which float16 coarsens"


def _narrowed_operands(sizes: Sizes, node: AnyNode) -> list[str]:
    """Not a bias, which is added in float32, nor a bound, for which an infinity will do."""
    if isinstance(node.op, Product):
        return node.operands[:2]
    if isinstance(node.op, ops.BatchNorm):
        return node.operands[:1]
    if isinstance(node.op, Normalization):
        return node.operands[:2]
    if isinstance(node.op, ops.Maximum | ops.Minimum):
        return [name for name in node.operands if not sizes.graph.is_constant(name)]
    return node.operands


def _absorbs(sizes: Sizes, node: AnyNode) -> bool:
    return isinstance(node.op, _SUMS) and not sizes.is_small(node.name)


def _negligible(sizes: Sizes) -> set[str]:
    """A layer's small values that are only added to larger ones, as after a scale of 1e-6.

    Not an input's, which may be large enough to make up for its factor.
    """
    graph, exact, found = sizes.graph, unrounded(sizes.graph), set[str]()
    for node in reversed(list(graph)):
        if node.name in exact or graph.is_output(node.name):
            continue
        if sizes.is_small(node.name) and all(
            user.name in found or _absorbs(sizes, user) for user in graph.users(node.name)
        ):
            found.add(node.name)
    return found


def large_integers(ranges: Ranges) -> Iterator[str]:
    """The nodes that give or read integers that may pass 2048, or numbers as large from those.

    An index has known bounds, and stays exact up to the next layer. Integers of unknown size are
    often masks of 0 and 1, so they stay exact only until they meet a layer's values.
    """
    graph, exact = ranges.graph, unrounded(ranges.graph)
    large: set[str] = set()
    for node in graph:
        if graph.is_constant(node.name) or node.type.dtype is not DType.FLOAT32:
            continue
        read = [ranges[name] for name in node.operands if name in large]
        if is_layer(graph, node):
            if _multiplies_large_integers(ranges, node):
                yield node.name
            continue
        if node.name in exact:
            is_wide = bool(read) or _is_large_integer(ranges, node.name)
        else:
            is_wide = any(x.peak < _WHOLE_IN_FLOAT32 for x in read)
        if is_wide:
            yield node.name
            # A clamped mask is whole too, but its sum with the scores need not be exact.
            is_mask = isinstance(node.op, ops.Clip) and bool(node.facts.float32)
            if ranges[node.name].peak > _WHOLE_IN_FLOAT16 and not is_mask:
                large.add(node.name)


def _is_large_integer(ranges: Ranges, name: str) -> bool:
    return ranges[name].whole and ranges[name].peak > _WHOLE_IN_FLOAT16


def _multiplies_large_integers(ranges: Ranges, layer: AnyNode) -> bool:
    """As a one-hot vector times a list of positions does."""
    factors = layer.operands[:2]
    if not (isinstance(layer.op, ops.MatMul) and all(ranges[name].whole for name in factors)):
        return False
    return any(_is_large_integer(ranges, name) for name in factors)
