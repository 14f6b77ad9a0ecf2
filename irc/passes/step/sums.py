"""A float32 state that is only added to, such as a count, as a pair of float16 values.

One float16 stops counting at 2,048, and ends at 65,504. A pair stands for `2048 * high + low`,
which has 22 bits and ends at 1.3e8. It is added to by Kahan's compensated summation: `high` takes
as much of the addend as it can, and `low` keeps the rest. Counting on from 4,096:

    count   4096   4097   4098   4099         4100
    high    2      2      2      2 + 1/512    2 + 1/512
    low     0      1      2      -1           0
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ops.base import Op
from irc.ops.traits import Move
from irc.passes.step.frames import StepBuilder
from irc.tensor import DType

UNIT = 2048.0  # of `high`
_LEAST_DIVISOR = UNIT * 2.0**-14  # below it, `high` is not a normal float16


def keeps_a_sum(graph: Graph, node: AnyNode, position: int) -> bool:
    """Whether the node only moves the operand at `position`, or adds something else to it."""
    op, operand = node.op, node.operands[position]
    if isinstance(op, ops.Add | ops.Sub):
        return isinstance(op, ops.Add) or position == 0
    is_regular = isinstance(op, Move) and len(node.operands) == 1 and node.type.size > 0
    return is_regular and op.index_map(graph[operand].type) is not None


def additions(graph: Graph, state: str, following: str) -> dict[str, int]:
    """The nodes from a state to its next value, with the position of the sum so far in each.

    There are none unless the state is only moved and added to.
    """
    reached: dict[str, dict[str, int]] = {state: {}}
    for node in graph:
        for position, name in enumerate(node.operands):
            if name in reached and keeps_a_sum(graph, node, position):
                reached.setdefault(node.name, reached[name] | {node.name: position})
    return reached.get(following, {})


def least_addend(graph: Graph, node: AnyNode, position: int) -> float:
    """What such a node is known to add at least."""
    if len(node.operands) == 1:
        return 0
    if not graph.is_constant(addend := node.operands[1 - position]):
        return -math.inf
    values = graph.constant(addend).values
    return float(values.min() if isinstance(node.op, ops.Add) else -values.max())


class Pair(NamedTuple):
    high: AnyNode
    low: AnyNode
    least: float  # no value of it is smaller

    @property
    def can_divide(self) -> bool:
        return self.least >= _LEAST_DIVISOR

    def plus(self, b: StepBuilder, op: Op, x: AnyNode, least: float) -> Pair:
        """The pair after an Add or a Sub of x, which changes it by at least so much."""
        rest = b.emit(op, self.low, b.cast(x, DType.FLOAT16))
        high = b.emit(ops.Add(), _times(b, rest, 1 / UNIT), self.high)
        untaken = _times(b, b.emit(ops.Sub(), self.high, high), UNIT)
        return Pair(high, b.emit(ops.Add(), untaken, rest), self.least + least)

    def moved(self, b: StepBuilder, op: Op) -> Pair:
        return Pair(b.emit(op, self.high), b.emit(op, self.low), self.least)

    def joined(self, b: StepBuilder) -> AnyNode:
        high, low = (b.cast(x, DType.FLOAT32) for x in (self.high, self.low))
        return b.emit(ops.Add(), _times(b, high, UNIT), low)

    def dividing(self, b: StepBuilder, x: Pair | AnyNode) -> AnyNode:
        """x over this count. Neither of them need fit float16, if their quotient does."""
        least = _number(b, self.least / UNIT, DType.FLOAT16)
        excess = b.emit(ops.Relu(), b.emit(ops.Sub(), self.high, least))  # so that it is proven
        factor = b.emit(ops.Reciprocal(), b.emit(ops.Add(), excess, least))
        low = x.low if isinstance(x, Pair) else b.cast(x, DType.FLOAT16)
        y = b.emit(ops.Mul(), _times(b, low, 1 / UNIT), factor)
        if isinstance(x, Pair):
            y = b.emit(ops.Add(), y, b.emit(ops.Mul(), x.high, factor))
        return b.cast(y, DType.FLOAT32)


def _times(b: StepBuilder, x: AnyNode, factor: float) -> AnyNode:
    return b.emit(ops.Mul(), x, _number(b, factor, x.type.dtype))


def _number(b: StepBuilder, value: float, dtype: DType) -> AnyNode:
    return b.emit(ops.Const.of(dtype.narrow(np.array(value))))
