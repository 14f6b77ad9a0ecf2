"""A state that is only added to, such as a count, as a pair of float16 values.

One float16 stops counting at 2,048, and ends at 65,504. A pair stands for `2048 * high + low`,
which has 22 bits and ends at 1.3e8. It is added to by Kahan's compensated summation: `high` takes
as much of the addend as it can, and `low` keeps the rest. Counting on from 4,096:

    count   4096   4097   4098   4099         4100
    high    2      2      2      2 + 1/512    2 + 1/512
    low     0      1      2      -1           0

The increments of `mean + 0.002 * (x - mean)` would underflow where x itself does not. So that pair
counts in units of 1/512, in which an increment is about as large as x.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.ir.copier import Copier
from irc.ir.facts import NO_FACTS, Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ops.base import Op
from irc.ops.elementwise import Unary
from irc.ops.traits import Move, Product
from irc.passes.precision.producers import constant_operand, pole_operand, variable_operand
from irc.passes.step.frames import StepBuilder
from irc.tensor import Array, DType

UNIT = 2048.0  # the value of 1 in `high`
WIDE = Facts(float32=Float32("a sum over all steps may outgrow float16"))
_INTEGERS = (DType.INT32, DType.INT64)
_LEAST_DIVISOR = UNIT * 2.0**-14  # below it, `high` is not a normal float16


class Pair(NamedTuple):
    """A value that is stored as `unit * (UNIT * high + low)`, in two float16 tensors."""

    high: AnyNode
    low: AnyNode
    least: float  # a lower bound on the value
    unit: float = 1

    def plus(self, b: StepBuilder, op: Op, x: AnyNode, least: float) -> Pair:
        """The pair after an Add or a Sub of x. `least` bounds the signed change from below."""
        rest = b.add(op, self.low, b.cast(scaled(b, x, 1 / self.unit), DType.FLOAT16))
        high = b.add(ops.Add(), _times(b, rest, 1 / UNIT), self.high)
        untaken = _times(b, b.add(ops.Sub(), self.high, high), UNIT)
        return Pair(high, b.add(ops.Add(), untaken, rest), self.least + least, self.unit)

    def moved(self, b: StepBuilder, op: Op) -> Pair:
        return Pair(b.add(op, self.high), b.add(op, self.low), self.least, self.unit)

    def dividing(self, b: StepBuilder, x: Pair | AnyNode) -> AnyNode:
        """Divide x by this pair, a count. Only the quotient has to fit float16."""
        least = _number(b, self.least / UNIT, DType.FLOAT16)
        # The Relu changes nothing, but lets the range analysis prove that the divisor is positive.
        excess = b.add(ops.Relu(), b.add(ops.Sub(), self.high, least))
        factor = b.add(ops.Reciprocal(), b.add(ops.Add(), excess, least))
        low = x.low if isinstance(x, Pair) else b.cast(x, DType.FLOAT16)
        y: AnyNode = b.add(ops.Mul(), _times(b, low, 1 / UNIT), factor)
        if isinstance(x, Pair):
            y = b.add(ops.Add(), y, b.add(ops.Mul(), x.high, factor))
        return b.cast(y, DType.FLOAT32)


def scaled(b: Copier, x: AnyNode, factor: float) -> AnyNode:
    """Multiply x by a factor. If x is a product with a constant, only that constant changes."""
    if factor == 1:
        return x
    k, y = _factors(b.graph, x)
    return b.add(ops.Mul(), y, b.const(k * factor, x.type.dtype))


def _factors(graph: Graph, x: AnyNode) -> tuple[Array, AnyNode]:
    """Split x into a constant and a value, whose product it is."""
    if isinstance(x.op, ops.Mul) and (y := variable_operand(graph, x)):
        return graph.constant(constant_operand(graph, x) or "").values, graph[y]
    return np.ones((), np.float32), x


def unit_for(factors: Array) -> float:
    """The unit of a pair whose increments have these factors: a power of two, from 2^-11 to 1."""
    return float(2 ** np.floor(np.log2(np.clip(np.abs(factors).max(), 1 / UNIT, 1))))


def _times(b: StepBuilder, x: AnyNode, factor: float) -> AnyNode:
    return b.add(ops.Mul(), x, _number(b, factor, x.type.dtype))


def _number(b: StepBuilder, value: float, dtype: DType) -> AnyNode:
    return b.add(ops.Const.of(dtype.narrow(np.array(value))))


def _keeps_a_sum(graph: Graph, node: AnyNode, position: int) -> bool:
    """Whether the node only moves its operand at `position`, or adds something to that operand."""
    op, x = node.op, graph[node.operands[position]].type
    if isinstance(op, ops.Add | ops.Sub):
        return isinstance(op, ops.Add) or position == 0
    if isinstance(op, ops.Cast):
        return op.dtype is DType.FLOAT32
    is_regular = isinstance(op, Move) and len(node.operands) == 1 and node.type.size > 0
    return is_regular and op.index_map(x) is not None


def additions(graph: Graph, state: str, following: str) -> dict[str, int]:
    """The nodes on the path from a state to its next value, if they only move it and add to it.

    Each node's name maps to the position of its operand that holds the running sum. Without such a
    path the result is empty.
    """
    reached: dict[str, dict[str, int]] = {state: {}}
    for node in graph:
        for position, name in enumerate(node.operands):
            if name in reached and _keeps_a_sum(graph, node, position):
                reached.setdefault(node.name, reached[name] | {node.name: position})
    return reached.get(following, {})


def _addends(node: AnyNode, position: int) -> list[str]:
    return node.operands[:position] + node.operands[position + 1 :]


def _least_change(graph: Graph, node: AnyNode, position: int) -> float:
    """A lower bound on what the node adds to its operand at `position`."""
    if not all(map(graph.is_constant, addends := _addends(node, position))):
        return -math.inf
    sign = -1.0 if isinstance(node.op, ops.Sub) else 1.0
    return sum(float((sign * graph.constant(x).values).min()) for x in addends)


class Sums:
    """Tracks the states that are stored as pairs, and rewrites the arithmetic on them."""

    def __init__(self, b: StepBuilder, results: Collection[str]) -> None:
        self._b, self._source, self._results = b, b.source, results
        self.pairs: dict[str, Pair] = {}
        self.least: dict[str, float] = {}  # a lower bound on each state that is a pair
        self.units: dict[str, float] = {}
        self._added: dict[str, int] = {}  # the `additions` of all those states
        # Sums whose addends depend on the sum itself, as in a running mean, do not grow for ever.
        self._bounded: set[str] = set()

    def admit(self, state: str, way: Mapping[str, int]) -> bool:
        """Store the state as a pair if that suits its `additions`, and return whether it does."""
        source, dtype = self._source, self._source[state].type.dtype
        addends = [x for name, at in way.items() for x in _addends(source[name], at)]
        constants = (source.constant(x).values for x in addends if source.is_constant(x))
        would_drift = any((DType.FLOAT16.narrow(x) != x).any() for x in constants)
        suits = dtype is DType.FLOAT32 or (dtype in _INTEGERS and self._is_a_count(state))
        if not (suits and addends and way.keys().isdisjoint(self._added)) or would_drift:
            return False
        grows = all(_least_change(source, source[name], at) >= 0 for name, at in way.items())
        self.least[state] = 0 if grows else -math.inf
        self._added |= way
        self._bounded.update([state, *way] if state in source.ancestry(addends) else [])
        units = (unit_for(_factors(source, source[x])[0]) for x in addends)
        self.units[state] = max(units) if state in self._bounded else 1
        return True

    def _is_a_count(self, name: str) -> bool:
        """Whether an integer value only grows by constants, and is otherwise only cast to float."""
        source = self._source
        if source[name].type.dtype.is_float:
            return True
        return name not in self._results and all(
            _keeps_a_sum(source, user, position := user.operands.index(name))
            and _least_change(source, user, position) >= 0
            and self._is_a_count(user.name)
            for user in source.users(name)
        )

    def rewritten(self, node: AnyNode) -> AnyNode | None:
        """Rewrite a node that adds to a pair, moves one or divides by one. Return None for any
        other.
        """
        b, at = self._b, self._added.get(node.name, 0)
        if not node.operands:
            return None
        x = self.pairs.get(node.operands[at])
        if isinstance(node.op, ops.Div) and not node.facts.float32:
            count = self.pairs.get(node.operands[1])
            divides = count and count.least >= _LEAST_DIVISOR and node.type.dtype.is_float
            dividend = x if x and x.unit == 1 else b.graph[node.operands[0]]
            return count.dividing(b, dividend) if count and divides else None
        if not (x and _keeps_a_sum(self._source, node, at)):
            return None
        if not (addends := _addends(node, at)):
            return self.joined(node, x if isinstance(node.op, ops.Cast) else x.moved(b, node.op))
        if node.name in self._added or self._source.is_constant(*addends):
            least = _least_change(self._source, node, at)
            return self.joined(node, x.plus(b, node.op, b.graph[addends[0]], least))
        return None

    def joined(self, node: AnyNode, pair: Pair) -> AnyNode:
        """Record that `node` is this pair, and return it as one tensor for its ordinary readers."""
        b, self.pairs[node.name] = self._b, pair
        b.inherited = WIDE if self._may_be_large(node) else NO_FACTS
        high, low = (b.cast(x, DType.FLOAT32) for x in (pair.high, pair.low))
        terms = _times(b, high, UNIT * pair.unit), scaled(b, low, pair.unit)
        return b.cast(b.add(ops.Add(), *terms), node.type.dtype)

    def _may_be_large(self, node: AnyNode) -> bool:
        """Whether a sum must reach its readers in float32, because it may exceed float16's range.

        Layers and activations take it in float16. Other arithmetic might scale a huge sum down
        again.
        """
        users = (user for user in self._source.users(node.name) if user.name not in self._added)
        fits = all(isinstance(u.op, Product | Move | Unary) and not pole_operand(u) for u in users)
        return node.name not in self._bounded and (node.name in self._results or not fits)
