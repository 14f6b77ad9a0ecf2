"""Which float16 values on the NPU may overflow, and which operators pass an infinity on."""

import math
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache, partial
from operator import ge

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.ops.elementwise import Binary, Unary
from irc.ops.interval import Interval
from irc.ops.npu import links
from irc.ops.npu.epilogue import Epilogue
from irc.ops.npu.links import Link
from irc.ops.traits import Operand, Product, is_move
from irc.passes.analysis.ranges import Ranges, result_range
from irc.tensor import FLOAT16_MAX, DType

_FINITE = Interval.around_zero(FLOAT16_MAX)
_BELOW_FLOAT16 = Interval(-math.inf, -FLOAT16_MAX)
_FEW_WEIGHTS = 1 << 16  # Larger filters are slow to read, and are read only to prove a bound.
_MIXED_SHARE = 0.9  # of a filter's input channels, which must meet weights of both signs
_KEEP_SIGN = (ops.Add, ops.LeakyRelu, ops.SiLU, ops.Gelu, ops.Mish, ops.HardSwish)


class StoredRanges(Ranges):
    """Bounds on each value before it is rounded, given that its operands did not overflow.

    Unlike `Ranges`, it bounds a convolution by its weights. Behind a Relu6, a kernel whose
    magnitudes add up to 40 gives at most 240, so most of a MobileNet cannot overflow.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # Unrolled layers share their filters, and reading one is slow.
        self._gain = cache(partial(_gain, graph))
        self.multiplied = cache(partial(_multiplied, graph))

    def may_overflow(self, node: AnyNode) -> bool:
        op = node.op
        averages = isinstance(op, npu.Pool) and all(map(ge, op.divisors or op.taps, op.taps))
        computes = node.type.dtype is DType.FLOAT16 and not (is_move(op) or averages)
        return computes and self[node.name].peak > FLOAT16_MAX * 1.0001

    def shrinks_a_negative_overflow(self, name: str) -> bool:
        """Whether a user may scale a -inf in this value, whose true size then matters to a Relu.

        `Relu(y * 0.001 + 100)` is 0 for -inf but 30 for -70000. `Relu(y * 2 + 100)` is 0 for both.
        """

        def range_of(operand: str) -> Interval:
            return _BELOW_FLOAT16 if operand == name else self._stored(operand)

        def shrinks(user: AnyNode) -> bool:
            if is_move(user.op):
                return self.shrinks_a_negative_overflow(user.name)
            if isinstance(user.op, npu.Pool):
                return bool(user.op.divisors)
            is_factor = isinstance(user.op, Product) and name in user.operands[:2]
            scales = any(isinstance(x.op, ops.Mul | ops.Div) for x in chain_of(user)[0])
            return is_factor or (scales and not self._result(user, range_of).within(0, 0))

        return self[name].low < -FLOAT16_MAX and any(map(shrinks, self.graph.users(name)))

    def partial_sign(self, node: AnyNode) -> "Sign | None":
        """The signs in which a product's partial sums may overflow, or None if they cannot."""
        is_half = isinstance(node.op, Product) and node.type.dtype is DType.FLOAT16
        if not is_half or self._sums(node).peak <= FLOAT16_MAX:
            return None
        return self.multiplied(node.operands[1], 1, True)[Sign.UNKNOWN]

    def hiding_link(self, product: AnyNode) -> int | None:
        """The position of the link in a product's epilogue that would hide an infinite partial sum.

        The sums of many different kernels overflow in both directions, so a Relu passes some on.
        """
        for position, link in enumerate(chain_of(product)[0]):
            sign = self.partial_sign(product)
            if sign and not _through(link, sign, link.swapped, factor_keeps_sign=False):
                return position
        return None

    def _sources(self, node: AnyNode) -> list[str]:
        if self.graph.is_constant(node.name) or self._proven(node):
            return []
        if isinstance(node.op, Product):
            has_weights = self.graph.is_constant(node.operands[1])
            return node.operands[:has_weights] + node.operands[2:]
        return node.operands

    def _proven(self, node: AnyNode) -> Interval | None:
        known = node.facts.range
        return known if known and known.peak <= FLOAT16_MAX else None

    def _range(self, node: AnyNode) -> Interval:
        if self.graph.is_constant(node.name):
            return super()._range(node)
        if proven := self._proven(node):
            return proven
        return self._result(node, self._stored)

    def _result(self, node: AnyNode, range_of: Callable[[str], Interval]) -> Interval:
        if not (isinstance(node.op, Epilogue) and isinstance(node.op, Product)):
            return result_range(self.graph, node, range_of)
        if not node.type.dtype.is_float:
            return Interval.of_dtype(node.type.dtype)
        chain, others = chain_of(node)
        sums = Operand(node.type.with_dtype(DType.FLOAT32), self._sums(node))
        return links.bounded(chain, sums, [Operand(node.type, range_of(x)) for x in others[1:]])

    def _stored(self, name: str) -> Interval:
        is_half = self.graph[name].type.dtype is DType.FLOAT16
        return self[name].clipped(_FINITE) if is_half else self[name]

    def _sums(self, node: AnyNode) -> Interval:
        x, filter = node.operands[:2]
        if not self.graph.is_constant(filter):
            return Interval()
        peak = self._stored(x).peak
        if peak >= FLOAT16_MAX and self.graph[filter].type.size > _FEW_WEIGHTS:
            return Interval()
        gain = self._gain(filter)
        bias = node.input_name(2) if isinstance(node.op, npu.Conv) else None
        return Interval.around_zero(gain and gain * peak) + (self[bias] if bias else Interval(0, 0))


def _gain(graph: Graph, filter: str) -> float:
    """The greatest sum of the magnitudes of one kernel's weights."""
    weights = np.abs(graph.constant(filter).values)
    return float(weights.reshape(len(weights), -1).sum(1).max())


class Sign(Enum):
    """The signs of the infinities that one overflow has become, some operators later."""

    POSITIVE = "positive"
    UNKNOWN = "one sign, which may be either"
    BOTH = "both"

    @property
    def scaled(self) -> "Sign":
        """The sign after a multiplication by a factor that may be negative."""
        return self if self is Sign.BOTH else Sign.UNKNOWN

    @property
    def rectified(self) -> "Sign | None":
        """The sign after a Relu or a maximum, which hide an infinity that is negative."""
        return None if self is Sign.UNKNOWN else Sign.POSITIVE


def passed_on(ranges: StoredRanges, node: AnyNode, operand: str) -> Mapping[Sign, Sign | None]:
    """For an infinity of each sign in `operand`, what the NPU's result holds; None if it is hidden.

    A NaN counts as an infinity, since `inf - inf` and `inf * 0` show an overflow just as well.
    A lookup table, a clamp from above, a comparison and a conversion to integers hide both.
    """
    graph, op, (chain, others) = ranges.graph, node.op, chain_of(node)
    signs: Mapping[Sign, Sign | None] = {sign: sign for sign in Sign}
    if not node.type.dtype.is_float:
        return dict.fromkeys(Sign)
    if is_move(op) or isinstance(op, ops.Cast) or (isinstance(op, npu.Carry) and op.holds):
        return signs
    if isinstance(op, npu.Pool):
        return signs if op.divisors else {sign: sign.rectified for sign in Sign}
    if isinstance(op, Product) and operand in node.operands[:2]:
        signs = ranges.multiplied(node.operands[1], getattr(op, "groups", 1))
    elif not chain or operand not in others:
        return dict.fromkeys(Sign)
    # A further operand joins the chain at the link that reads it.
    position = others.index(operand) if operand in others else 0
    first = [link.operand for link in chain].index(position) if position else 0
    for index, link in enumerate(chain[first:]):
        is_other = bool(position) and not index
        other = others[0 if is_other else link.operand] if link.operand else None
        is_factor = isinstance(link.op, ops.Mul | ops.Div)  # An addend may be a huge mask.
        is_positive = is_factor and _is_positive(graph, other) if other else (link.number or 0) > 0
        is_second = link.swapped != is_other
        factor_keeps_sign = is_positive and not (is_other and index + first)
        signs = {
            given: sign and _through(link, sign, is_second, factor_keeps_sign)
            for given, sign in signs.items()
        }
    return signs


def chain_of(node: AnyNode) -> tuple[tuple[Link, ...], list[str]]:
    """A node's element-wise operators, and the names of their operands y, x1, x2 and so on."""
    op = node.op
    if isinstance(op, Epilogue):
        residual = node.input_name(len(op.signature.names) - 1)
        return op.links(bool(residual)), ["", residual] if residual else [""]
    if isinstance(op, npu.Fused):
        return op.then, node.operands
    if isinstance(op, Unary | Binary | ops.PRelu):
        return (Link(op, None if isinstance(op, Unary) else 1),), node.operands
    return (), node.operands


def _is_positive(graph: Graph, name: str) -> bool:
    return graph.is_constant(name) and bool((graph.constant(name).values >= 0).all())


def _through(link: Link, sign: Sign, is_second: bool, factor_keeps_sign: bool) -> Sign | None:
    match link.op:
        case ops.Abs() | ops.Square():
            return Sign.POSITIVE
        case ops.Relu() | ops.Maximum() | ops.Clip(max=None | math.inf):
            return sign.rectified
        case ops.Sub():
            return sign.scaled if is_second else sign
        case ops.Mul() | ops.Div() if not (is_second and isinstance(link.op, ops.Div)):
            return sign if factor_keeps_sign else sign.scaled
        case ops.Neg():
            return sign.scaled
        case ops.PRelu():
            return sign.scaled if is_second else sign
    return sign if isinstance(link.op, _KEEP_SIGN) else None


def _multiplied(graph: Graph, name: str, groups: int, by_tap: bool = False) -> Mapping[Sign, Sign]:
    """Weights of both signs turn one infinity into infinities of both signs.

    With `by_tap`, each tap must have both signs among the kernels,
    since a partial sum may be that of a single tap.
    """
    filter = graph[name]
    if graph.is_constant(name) and filter.type.size <= _FEW_WEIGHTS:
        weights = graph.constant(name).values
        if weights.min() >= 0:
            return {sign: sign for sign in Sign}
        by_channel = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        axes = (1,) if by_tap else (1, 3)
        low, high = by_channel.min(axes), by_channel.max(axes)
        if np.mean((low < 0) == (high > 0)) < _MIXED_SHARE:  # A channel of zeros is not read.
            return {sign: sign.scaled for sign in Sign}
    return dict.fromkeys(Sign, Sign.BOTH)
