"""What operators need of their operands, carried back through the nodes that compute those.

A logarithm needs even the least element of its operand to be right relative to itself. In
`Log(Sigmoid(conv) + 1e-9)` that need passes through the sum and the sigmoid, which are positive,
and both stay in float32. It ends at the convolution: signed sums have no such precision to keep.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ops.logic import Comparison
from irc.ops.traits import Averaging, Product, Selecting, is_move
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.producers import (
    constant_affine,
    constant_operand,
    is_layer,
    joins_a_layer,
    unrounded,
)
from irc.passes.precision.sizes import Sizes, pole_operand
from irc.tensor import FLOAT16_LEAST_NORMAL, FLOAT16_MAX, DType

_STEPPED = (ops.Floor, ops.Ceil, ops.Round, ops.Sign, ops.Mod, ops.FloorMod)
_PERIODIC = (ops.Sin, ops.Cos, ops.Tan)
_EXPONENTIAL = (ops.Exp, ops.Softmax, ops.LogSoftmax)
# float16 is off by up to 1/128 from 16 on: too much in an angle, an exponent or a result near 1.
_COARSE = 16
_HOPELESS = 64
_PIXEL_MEAN = 200  # at most; with no scale after it, such an offset before a layer is taken for one
_MAGNIFIES = 2.0**14  # a gain that lifts what float16 coarsens to 1
_FAINT, _FAINT_SHARE = 2.0**-20, 0.005  # weights that keep 4 bits, and more of them than by chance


class Kind(IntEnum):
    RELATIVE = 1  # float32's range, for elements however small or large
    EXACT = 2  # float32's digits too


class Need(NamedTuple):
    kind: Kind
    why: str


class Needs:
    """`wide` has the nodes that must stay in float32; `unmet`, those for which that is no help."""

    def __init__(self, ranges: Ranges, sizes: Sizes) -> None:
        self._graph, self._ranges, self._sizes = ranges.graph, ranges, sizes
        self._unrounded, self._squared = unrounded(ranges.graph), self._squares()
        self.wide: dict[str, Need] = {}
        self.unmet: dict[str, str] = {}
        needed: dict[str, Need] = {}
        for node in reversed(list(self._graph)):
            passed = list(self._own_needs(node))
            if (need := needed.get(node.name)) and self._can_meet(node, need):
                self.wide[node.name] = need
                passed += [(name, need) for name in node.operands]
            for name, need in passed:
                if self._is_computed(name):
                    needed[name] = max(needed.get(name, need), need, key=lambda need: need.kind)
        for node in self._graph:
            if _rounds_nothing(node) and not any(map(self._is_precise, node.operands)):
                self.wide.pop(node.name, None)
            for name, need in self._own_needs(node):
                if self._is_precise(name):
                    self.wide.setdefault(node.name, need)

    def _is_computed(self, name: str) -> bool:
        return self._graph[name].type.dtype is DType.FLOAT32 and not self._graph.is_constant(name)

    def _is_precise(self, name: str) -> bool:
        return self._is_computed(name) and (name in self.wide or name in self._unrounded)

    def _can_meet(self, node: AnyNode, need: Need) -> bool:
        if node.name in self._unrounded:
            return bool(node.operands)
        if need.kind is Kind.EXACT:
            return False
        if isinstance(node.op, Product):
            return self._has_a_wide_range(node)
        found = self._ranges[node.name]
        return found.low >= 0 or found.high <= 0 or node.name in self._squared

    def _has_a_wide_range(self, product: AnyNode) -> bool:
        """A bank of filters over squares has; so may a product of two values, or faint weights."""
        factors = product.operands[:2]
        if not self._squared.isdisjoint(factors):
            return all(self._ranges[name].low >= 0 for name in factors)
        if not (name := next(filter(self._graph.is_constant, factors), None)):
            return True
        weights = np.abs(self._graph.constant(name).values)
        return bool(((weights > 0) & (weights < _FAINT)).mean() > _FAINT_SHARE)

    def _squares(self) -> set[str]:
        """Squares, and what follows them until a root, a quotient or a layer brings them back."""
        found: set[str] = set()
        for node in self._graph:
            is_square = isinstance(node.op, ops.Square) or self._is_whole_power(node)
            is_square |= isinstance(node.op, ops.Mul) and len(set(node.operands)) == 1
            ends = is_layer(self._graph, node) or pole_operand(node) in found
            follows = not ends and not found.isdisjoint(node.operands)
            if (is_square or follows) and self._ranges[node.name].peak > 1:
                found.add(node.name)
        return found

    def _is_whole_power(self, node: AnyNode) -> bool:
        if not isinstance(node.op, ops.Pow):
            return False
        power = self._ranges[node.operands[1]]
        return power.whole and power.low > 0

    def _own_needs(self, node: AnyNode) -> Iterator[tuple[str, Need]]:
        if self._graph.is_constant(node.name) or not any(map(self._is_computed, node.operands)):
            return
        user = f"the {node.op.name} {node.origin}"
        if self._needs_digits(node):
            need = Need(Kind.EXACT, f"{user} needs more digits than float16 has")
        elif self._subtracts_a_mean(node):
            need = Need(Kind.EXACT, f"{user} subtracts a large mean")
        elif self._needs_range(node):
            need = Need(Kind.RELATIVE, f"{user} needs values that float16 would flush or overflow")
        else:
            return
        yield from ((name, need) for name in node.operands)

    def _needs_range(self, node: AnyNode) -> bool:
        if isinstance(node.op, ops.ReduceSum | Averaging):
            return node.operands[0] in self._squared
        if self._gain(node) > _MAGNIFIES:
            return True
        name = pole_operand(node)
        if not name or self._graph.is_constant(name) or self._is_whole_power(node):
            return False
        x = self._ranges[name]
        fits = x.peak <= FLOAT16_MAX or (x.finite and name not in self._squared)  # as layers do
        is_safe = x.least >= FLOAT16_LEAST_NORMAL and fits
        return not is_safe or isinstance(node.op, ops.Log)  # which is as sensitive near 1

    def _needs_digits(self, node: AnyNode) -> bool:
        x = node.operands[0]
        if isinstance(node.op, _PERIODIC):
            if x not in self._unrounded and self._sizes[x].peak > _HOPELESS:
                self.unmet[node.name] = f"its angles may reach {self._sizes[x].peak:.3g}"
            return True
        if isinstance(node.op, _EXPONENTIAL):
            addends = self._graph[x].operands if isinstance(self._graph[x].op, ops.Add) else []
            may_be_masked = x in self._unrounded and sum(map(self._is_computed, addends)) > 1
            return self._sizes[x].high > _COARSE or may_be_masked
        if isinstance(node.op, Comparison):
            return self._unrounded.issuperset(node.operands) and not self._forgives_ties(node)
        truncates = isinstance(node.op, ops.Cast) and not node.type.dtype.is_float
        return truncates or isinstance(node.op, _STEPPED)

    def _forgives_ties(self, comparison: AnyNode) -> bool:
        """Rounding keeps a sign; and in a choice between the two sides, either of a tie will do."""
        users, sides = self._graph.users(comparison.name), set(comparison.operands)
        chooses = (isinstance(x.op, ops.Select) and set(x.operands[1:]) == sides for x in users)
        if all(chooses) and not self._graph.is_output(comparison.name):
            return True
        is_order = not isinstance(comparison.op, ops.Equal | ops.NotEqual)
        return is_order and not all(self._ranges[name].peak for name in sides)

    def _subtracts_a_mean(self, node: AnyNode) -> bool:
        graph = self._graph
        if isinstance(node.op, ops.BatchNorm):
            return not joins_a_layer(graph, node) and self._has_a_large_mean(node)
        if not isinstance(node.op, ops.Add | ops.Sub) or node.name not in self._unrounded:
            return False
        if not (name := constant_operand(graph, node)):
            x, mean = node.operands[0], graph[node.operands[1]]
            return (
                isinstance(node.op, ops.Sub)
                and isinstance(mean.op, Averaging)
                and x in mean.operands
            )
        if self._ranges[node.name].least or self._ranges[node.name].peak < math.inf:
            return False
        offset, users = self._ranges[name].peak, graph.users(node.name)
        if gains := [gain for user in users if (gain := self._gain(user))]:
            return offset * max(gains) > _COARSE
        is_scaled = any(self._gain(graph[name]) for name in node.operands)
        may_be_pixels = users and not is_scaled and not graph.is_output(node.name)
        return offset > (_PIXEL_MEAN if may_be_pixels else _COARSE)

    def _has_a_large_mean(self, norm: AnyNode) -> bool:
        """Beside its deviation. Channels count by their scale, so dead ones do not."""
        if not (affine := constant_affine(self._graph, norm)):
            return False
        scale, _, mean = (self._graph.constant(name).values for name in norm.operands[1:4])
        ratio = float(np.linalg.norm(mean * affine[0])) / (float(np.linalg.norm(scale)) or 1)
        if ratio > _HOPELESS and norm.name not in self._unrounded:
            self.unmet[norm.name] = f"its mean is {ratio:.3g} times its deviation"
        return ratio > _COARSE

    def _gain(self, node: AnyNode) -> float:
        """The greatest factor of a scaling by a constant; 0 for any other node."""
        if not (isinstance(node.op, ops.Mul | ops.Div) and self._is_computed(node.name)):
            return 0
        if not (name := constant_operand(self._graph, node)):
            return 0
        factors = self._ranges[name]
        return (factors.reciprocal() if isinstance(node.op, ops.Div) else factors).peak


def _rounds_nothing(node: AnyNode) -> bool:
    """Whether its result is float16 already if its operands are."""
    return is_move(node.op) or isinstance(node.op, Selecting | ops.Relu | ops.Abs | ops.Neg)
