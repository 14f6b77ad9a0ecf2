"""check-overflow: let the host see every overflow that a later layer would hide.

The chip overflows in silence. A session looks for infinities in all that the host reads back,
which is enough while every layer passes an infinity on. Here the Sigmoid does not:

    a = npu.Conv2D(x, w1)                        // may overflow
    y = npu.Conv2D(a, w2, then="Sigmoid(y)")

So the host also reads `a`, after an average pool has shrunk it:

    a_pool = npu.Pool(a, taps=[8, 8], strides=[8, 8], divisors=[8, 8])
    a_checkfinite = npu.CheckFinite(a_pool)

One check covers all the layers whose infinities reach it, and the smallest values that do so are
chosen. A negative overflow that meets a Relu or a maximum unscaled needs none: the result
is right. A layer that stores partial sums can hide their overflow itself, so its clamp or table
becomes a node of its own first.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from operator import ge

from irc.ir.copier import Copier
from irc.ir.facts import Facts, Placement
from irc.ir.graph import AnyNode, Graph
from irc.ir.target import Target
from irc.ops import Reshape, npu
from irc.ops.base import Op
from irc.ops.npu.geometry import Slides
from irc.ops.npu.host import CheckFinite
from irc.ops.npu.links import Chain, Link
from irc.ops.traits import Product, is_move
from irc.options import Place
from irc.passes.analysis.overflow import Sign, StoredRanges, chain_of, passed_on
from irc.passes.placement.place import ON_NPU
from irc.passes.placement.place_conversions import place_conversions
from irc.passes.rewrite import Pass, PassContext, Rewriter, rewriting, rule
from irc.tensor import TensorType, ceil_div

_CHECKED = Placement(Place.EDGE, "the host looks for an overflow that a later layer would hide")
_WINDOWS = (8, 7, 4)  # The PPU's longest window, a convolution's longest stride, and a small one.
_LEAST_SAVING_US = 60  # A pool must also pay for the barriers that it may need between cores.

Checks = frozenset[str]  # The values that the host must read to see an infinity in another.


class _Planner:
    """Walks the NPU's nodes from the last to the first, and chooses the values to check."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target, self._ranges = graph, target, StoredRanges(graph)
        self._cheapest: dict[str, dict[Sign | None, Checks]] = {}
        self._chosen: set[str] = set()
        self._expanded = {node.origin for node in self._graph if _uses_a_table(node)}

    def checked_values(self) -> set[str]:
        ranges = self._ranges
        for node in reversed(list(self._graph)):
            if node.facts.side is Place.NPU and node.type.dtype.is_float:
                checks = self._cheapest[node.name] = self._checks_for(node)
                may_hide = any(found - self._chosen for found in checks.values())
                if may_hide and not self._is_scaled_to_fit(node) and ranges.may_overflow(node):
                    self._chosen |= checks.get(self._harmful_sign(node), Checks())
        return self._chosen

    def _harmful_sign(self, node: AnyNode) -> Sign:
        """The sign of the overflows that need a check.

        The positive ones suffice if the node overflows both ways, or if a -inf does no harm. It
        does harm in a partial sum, since the whole sum may be positive.
        """
        if (sign := self._ranges.partial_sign(node)) is Sign.BOTH:
            return Sign.POSITIVE
        is_partial = sign and self._target.stores_partial_sums(self._graph, node)
        is_harmful = is_partial or self._ranges.shrinks_a_negative_overflow(node.name)
        return Sign.UNKNOWN if is_harmful else Sign.POSITIVE

    def _checks_for(self, node: AnyNode) -> dict[Sign | None, Checks]:
        """The cheapest checks that show an infinity of each sign anywhere in the node's result."""
        graph, users = self._graph, self._graph.users(node.name)
        # A feed checks each value that it carries or caches, but not the frames that enter a ring.
        is_state = isinstance(node.op, npu.Recall | npu.Carry | npu.Cache) and node.op.holds
        is_read = graph.is_output(node.name) or any(u.facts.side is not Place.NPU for u in users)
        if is_read or is_state:
            return dict.fromkeys(Sign, Checks())
        signs = [passed_on(self._ranges, user, node.name) for user in users]

        def ways(sign: Sign) -> Iterator[Checks]:
            behind = [
                (user, _share_read(user, node), checks)
                for user, results in zip(users, signs, strict=True)
                if (checks := self._cheapest.get(user.name, {}).get(results[sign])) is not None
            ]
            # Of equally cheap ways the first wins. A later layer's result covers more overflows,
            # but a move only makes a value harder to pool.
            whole = [(is_move(user.op), checks) for user, share, checks in behind if share == 1]
            yield from (checks for moves, checks in whole if not moves)
            if not isinstance(node.op, npu.DepthWindow):  # It exists only inside a convolution.
                yield Checks([node.name])
            yield from (checks for moves, checks in whole if moves)
            # Slices may cover the value together. And if no user hides anything, then the elements
            # that none of them reads do not matter.
            parts = [(share, checks) for _, share, checks in behind if share < 1]
            if len(parts) == len(users) or sum(share for share, _ in parts) > 0.999:
                yield Checks().union(*(checks for _, checks in parts))

        return {sign: min(found, key=self._cost) for sign in Sign if (found := list(ways(sign)))}

    def _cost(self, checks: Checks) -> float:
        return sum(self._target.transfer_us(self._graph[x].type) for x in checks - self._chosen)

    def _is_scaled_to_fit(self, node: AnyNode) -> bool:
        """Whether the node is an inner step of a norm or a softmax, other than attention's scores.

        Those expansions scale their own steps to fit, in ways that intervals cannot follow.
        """
        graph = self._graph
        is_inner = all(user.origin == node.origin for user in graph.users(node.name))
        factors = [graph[x] for x in node.operands[:2]] if isinstance(node.op, Product) else []
        is_free = not any(graph.is_constant(x.name) or _uses_a_table(x) for x in factors)
        return is_inner and node.origin in self._expanded and not (factors and is_free)


def _uses_a_table(node: AnyNode) -> bool:
    return any(isinstance(link.op, npu.Table) for link in chain_of(node)[0])


def _share_read(user: AnyNode, x: AnyNode) -> float:
    """The share of x that a user is sure to read. A window with a stride may step over pixels."""
    if isinstance(user.op, Slides) and max(user.op.strides, default=1) > 1:
        return float(isinstance(user.op, npu.Pool) and all(map(ge, user.op.taps, user.op.strides)))
    return min(user.type.size / x.type.size, 1) if is_move(user.op) else 1


def _shrinking(x: TensorType, target: Target) -> list[Op]:
    """The reshapes and average pools of x that save the host more time than they take.

    An average passes on infinities of both signs and NaNs, and cannot overflow by itself.
    """

    def microseconds(pool: npu.Pool) -> float:
        return target.estimate(pool, square) + target.transfer_us(pool.infer(square))

    if x.rank not in (3, 4, 5):
        return []
    square, views = x, []
    if min((1, *x.shape[2:])[-2:]) < _WINDOWS[0]:  # A row of tokens pools faster as a square.
        area, outer = math.prod(x.shape[2:][-2:]), x.shape[: max(x.rank - 2, 2)]
        height = max(n for n in range(1, math.isqrt(area) + 1) if area % n == 0)
        views = [Reshape(shape=(*outer, height, area // height))]
        square = views[0].infer(x)
    pool = min((_average_pool(square, window) for window in _WINDOWS), key=microseconds)
    if microseconds(pool) + _LEAST_SAVING_US >= target.transfer_us(x):
        return []
    return [*views, pool, *_shrinking(pool.infer(square), target)]


def _average_pool(x: TensorType, window: int) -> npu.Pool:
    """Windows that do not overlap, and cover every pixel of a frame with the least padding."""
    sizes = x.shape[2:]
    taps = (1,) * (len(sizes) - 2) + tuple(ceil_div(n, ceil_div(n, window)) for n in sizes[-2:])
    pads = [pad for size, tap in zip(sizes, taps, strict=True) for pad in (0, -size % tap)]
    return npu.Pool(taps=taps, strides=taps, pads=tuple(pads), divisors=tuple(map(float, taps)))


@rule(on=npu.Epilogue)
def unfuse_hiding_link(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Split a layer before the link of its epilogue that would hide an infinite partial sum."""
    ranges = rw.analysis(StoredRanges)
    position = ranges.hiding_link(node) if node.facts.side is Place.NPU else None
    if position is None or not rw.target.stores_partial_sums(rw.graph, node):
        return None
    (*factors, residual), (chain, _) = rw.inputs(node), chain_of(node)

    def operands(links: Sequence[Link]) -> list[AnyNode | None]:
        return [residual for link in links if link.operand]

    head, tail = chain[:position], chain[position:]
    sums = rw.add(node.op.with_links(head), *factors, *operands(head))
    return rw.add(npu.Fused(then=Chain(tail)), sums, *operands(tail))


def _run(graph: Graph, context: PassContext) -> Graph:
    graph = rewriting(unfuse_hiding_link)(graph, context)
    if not (checked := _Planner(graph, context.target).checked_values()):
        return graph
    copier, outputs = Copier(graph), list(graph.outputs)
    shrinking = cache(partial(_shrinking, target=context.target))
    for node in copier:
        x = copier.keep(node)
        if node.name in checked:
            copier.inherited = Facts(placement=ON_NPU)
            for op in shrinking(x.type):
                x = copier.add(op, x)
            copier.inherited = Facts(placement=_CHECKED)
            outputs.append(copier.add(CheckFinite(), x).name)
    return copier.finish(outputs=outputs)


check_overflow = Pass(
    "check-overflow",
    "Let the host see the infinities that a Sigmoid, a clamp or a conversion would hide.",
    _run,
    requires=(place_conversions,),
)
