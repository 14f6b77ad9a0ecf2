"""Range analysis: bounds on every value, from the constants and what each operator declares.

    ranges = Ranges(graph)
    ranges["y"].within(0, 1)      # proven for every finite input
    ranges["y"].finite            # no infinity or NaN, which a multiplication by 0 would spread

In `Log(Sigmoid(x) + 0.5)` the sigmoid is from 0 to 1, the sum from 0.5 to 1.5, and the logarithm
from -0.69 to 0.41. The bounds are those of real arithmetic: rounding may pass them by its error.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import or_

from irc.ir.graph import AnyNode, Graph
from irc.ops.elementwise import Elementwise
from irc.ops.interval import Interval
from irc.ops.moves import Cast
from irc.ops.traits import Bounded, Move, Operand, Product, is_move
from irc.passes.analysis.flow import reachable
from irc.tensor import FLOAT16_MAX

_LARGE_CONSTANT = 1 << 20  # elements


class Ranges:
    """Computes each value's range on first request, so nodes may still be added to the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._known: dict[str, Interval] = {}

    def __getitem__(self, name: str) -> Interval:
        waiting = [name]
        while waiting:
            node = self.graph[waiting[-1]]
            if missing := [x for x in self._sources(node) if x not in self._known]:
                waiting += missing
            elif waiting.pop() not in self._known:
                self._known[node.name] = self._range(node)
        return self._known[name]

    def not_finite(self) -> set[str]:
        """Return the non-constant values that may be infinite or NaN even for finite inputs."""
        computed = (node.name for node in self.graph if not self.graph.is_constant(node.name))
        return {name for name in computed if not self[name].finite}

    def may_be_masked(self, x: AnyNode) -> bool:
        """Whether x may contain an attention mask, that is, values too negative for float16.

        It may if it can be infinite, or if an input or a hugely negative constant reaches it
        through only moves and element-wise operators.
        """

        def sources(name: str) -> list[str]:
            op, operands = self.graph[name].op, self.graph[name].operands
            if isinstance(op, Product):  # A mask may have been fused in as its residual.
                return low(operands[2:])
            return low(operands) if is_move(op) or isinstance(op, Elementwise | Cast) else []

        def low(names: list[str]) -> list[str]:
            return [name for name in names if self[name].low < -FLOAT16_MAX]

        way = (self.graph[name] for name in reachable(low([x.name]), sources))
        return self[x.name].infinite or any(
            self.graph.is_constant(y.name) or (y.type.dtype.is_float and not y.inputs) for y in way
        )

    def _sources(self, node: AnyNode) -> list[str]:
        if self.graph.is_constant(node.name) or node.facts.range:
            return []
        return node.operands[2:] if isinstance(node.op, Product) else node.operands

    def _range(self, node: AnyNode) -> Interval:
        if self.graph.is_constant(node.name):
            return self._constant_range(node)
        # A range that find-ranges proved before lowering is tighter than one proved from the parts.
        return node.facts.range or result_range(self.graph, node, self._known.__getitem__)

    def _constant_range(self, node: AnyNode) -> Interval:
        """Read a constant's range off its elements, unless it is large and its operands bound it.

        A mask that is broadcast to every window of an attention takes long to compute. Only the
        elements show whether arithmetic overflowed, so bounds beyond float16 are not used.
        """
        if node.operands and node.type.size > _LARGE_CONSTANT:
            derived = result_range(self.graph, node, self.__getitem__)
            if (is_move(node.op) and not node.op.fills) or derived.peak <= FLOAT16_MAX:
                return derived
        return Interval.of(self.graph.constant(node.name).values)


def result_range(graph: Graph, node: AnyNode, range_of: Callable[[str], Interval]) -> Interval:
    """Return bounds on a node's result, given the bounds on its operands.

    If the operator declares no bounds, the result may be any number, and is finite if the operands
    are.
    """
    op, dtype = node.op, node.type.dtype
    limits = Interval.of_dtype(dtype)
    if isinstance(op, Product):  # Bounds from the weights would be loose and slow to compute.
        # A bias or a residual may be a mask.
        added = [range_of(name) for name in node.operands[2:]]
        return replace(
            limits, infinite=any(x.infinite for x in added), nan=any(x.nan for x in added)
        )
    operands = {name: Operand(graph[name].type, range_of(name)) for name in node.operands}
    if isinstance(op, Bounded):
        found = op.bounds(*(None if name is None else operands[name] for name in node.inputs))
    elif isinstance(op, Move) and is_move(op) and not op.fills:
        moved = (node.operands[position] for position in op.moved_inputs(len(node.operands)))
        found = reduce(or_, (operands[name].range for name in moved))
    else:
        found = reduce(or_, (x.range for x in operands.values()), limits)
    if dtype.is_float:
        return found
    wraps = not found.within(limits.low, limits.high)
    return limits if wraps else replace(found, low=found.low // 1, whole=True)
