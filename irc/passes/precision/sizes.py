"""How large each value is likely to be, where bounds alone would allow anything.

Inputs and layers are taken to give values near 1, and the operators' bounds carry that through
the constants: in `Exp(x - 30) * 1e20` the three results are near 30, 1e-13 and 1e7. What samples
show replaces the guess.
"""

import math
from collections.abc import Mapping

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops import npu
from irc.ops.interval import Interval
from irc.ops.norms import Normalization
from irc.ops.shapes import channel_axis
from irc.ops.sources import Data
from irc.ops.traits import Product, Selecting
from irc.passes.analysis.ranges import Ranges, result_range
from irc.tensor import FLOAT16_LEAST_NORMAL, FLOAT16_MAX, Array

_ORDINARY = Interval(-1, 1)
_STANDARDIZED = Interval(-4, 4)
_SMALL_LAYER = 2.0**-8  # above this a layer's size is not carried on, since errors would compound


class Sizes(Ranges):
    """Likely ranges, which prove nothing. They leave out infinities, which float16 holds."""

    def __init__(self, proven: Ranges, seen: Mapping[str, Interval] | None = None) -> None:
        super().__init__(proven.graph)
        self._proven = proven
        self._known.update(seen or {})

    def is_large(self, name: str) -> bool:
        return self[name].peak > FLOAT16_MAX

    def is_small(self, name: str) -> bool:
        return 0 < self[name].peak < FLOAT16_LEAST_NORMAL

    def _sources(self, node: AnyNode) -> list[str]:
        return [] if self.graph.is_constant(node.name) else node.operands

    def _range(self, node: AnyNode) -> Interval:
        if self.graph.is_constant(node.name):
            if (proven := self._proven[node.name]).finite:
                return proven
            return finite_range(self.graph.constant(node.name).values)
        if isinstance(node.op, Data | npu.Recall):
            if node.type.dtype.is_float:
                return _ORDINARY
            return self._proven[node.name] if node.type.dtype.itemsize == 1 else Interval(0, 1)
        found = self._product(node) if isinstance(node.op, Product) else self._through(node)
        return found if 0 < found.peak < math.inf else _ORDINARY

    def _through(self, node: AnyNode) -> Interval:
        def operand(name: str) -> Interval:
            """A pole is taken to be avoided, so a divisor counts at its greatest."""
            x = self[name]
            avoids = name == pole_operand(node) and (not x.least or self._is_a_share(node))
            return Interval(x.peak, x.peak) if avoids else x

        found = result_range(self.graph, node, operand)
        if not node.type.dtype.is_float and not math.log2(found.peak or 1) < 30:
            return Interval(0, 1)
        if isinstance(node.op, Normalization):
            return found.clipped(_STANDARDIZED) if found.peak < math.inf else found
        if isinstance(node.op, Selecting) and found.low < 0 < found.high:  # it passes over a mask
            return Interval.around_zero(min(-found.low, found.high))
        return found

    def _is_a_share(self, node: AnyNode) -> bool:
        """As `x / (mean(x) + 1e-6)` is, whose epsilon matters only where x is as small."""
        if not isinstance(node.op, ops.Div) or self._proven[node.operands[0]].low < 0:
            return False
        x, guarded = (self.graph[name] for name in node.operands)
        terms = (self.graph[name] for name in guarded.operands if isinstance(guarded.op, ops.Add))
        totals = ops.ReduceMean | ops.ReduceSum | ops.ReduceMax
        return any(isinstance(term.op, totals) and term.operands == [x.name] for term in terms)

    def _product(self, node: AnyNode) -> Interval:
        term = self[node.operands[0]].peak * self[node.operands[1]].peak
        total = term * math.sqrt(terms_of(self.graph, node))
        size = term if term > FLOAT16_MAX else total if total < _SMALL_LAYER else 1
        bias = self[name].peak if (name := node.input_name(2)) else 0
        return Interval.around_zero(max(size, bias if bias > FLOAT16_MAX else min(bias, 1)))


def finite_range(values: Array) -> Interval:
    found = Interval.of(values)
    return found if found.finite else Interval.of(values[np.isfinite(values)])


def pole_operand(node: AnyNode) -> str | None:
    """The operand near whose 0 the result, or its slope, may have no bound."""
    if isinstance(node.op, ops.Div):
        return node.operands[1]
    has_pole = isinstance(node.op, ops.Reciprocal | ops.Rsqrt | ops.Sqrt | ops.Log | ops.Pow)
    return node.operands[0] if has_pole else None


def terms_of(graph: Graph, product: AnyNode) -> int:
    """About how many terms each sum of a product has."""
    x, weights = (graph[name].type for name in product.operands[:2])
    if isinstance(product.op, ops.MatMul):
        return product.op.matrix_shapes(x, weights)[0][-1]
    return weights.size // max(product.type.shape[channel_axis(product.type)], 1)
