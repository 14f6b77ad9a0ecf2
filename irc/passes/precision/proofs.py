"""require-float32: marks the nodes that need float32 for reasons that static analysis can show.

Probes have ordinary magnitudes, so they cannot show what a tiny value does near a pole, or a huge
angle in a sine. Such an operator demands precision of its operands, and the demand is propagated
back to their producers. In `Log(Sigmoid(conv) + 1e-9)` even the least element must keep its
relative precision, so the sum and the sigmoid stay in float32. The demand ends at the convolution,
because a sum of signed terms has no relative precision near zero anyway.
"""

from collections.abc import Collection, Iterator
from enum import IntEnum
from typing import NamedTuple

from irc import ops
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ops.logic import Comparison
from irc.ops.traits import Averaging, Product, Selecting, is_move
from irc.passes.analysis.flow import upstream
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.evaluator import STEP_FUNCTIONS
from irc.passes.precision.find_ranges import find_ranges
from irc.passes.precision.integers import large_integers
from irc.passes.precision.producers import can_be_promoted, is_layer, pole_operand, unrounded
from irc.passes.rewrite import Pass, PassContext
from irc.tensor import FLOAT16_LEAST_NORMAL, FLOAT16_MAX, DType

_READS_EVERY_BIT = (*STEP_FUNCTIONS, ops.Sin, ops.Cos, ops.Tan)
_EXPONENTIAL = (ops.Exp, ops.Softmax, ops.LogSoftmax)


class _Kind(IntEnum):
    RANGE = 1  # The operand needs float32's range, for elements however small or large.
    MANTISSA = 2  # The operand needs float32's mantissa too.


class _Demand(NamedTuple):
    kind: _Kind
    reason: str


class _Demands:
    def __init__(self, ranges: Ranges, inputs: set[str]) -> None:
        self._graph, self._ranges, self._inputs = ranges.graph, ranges, inputs
        self._unrounded, self._squared = unrounded(ranges.graph), self._squares()

    def promoted(self) -> dict[str, _Demand]:
        """The nodes that stay in float32, each with the demand that it meets."""
        own = {node.name: list(self._demands_of(node)) for node in self._graph}
        found: dict[str, _Demand] = {}
        wanted: dict[str, _Demand] = {}
        for node in reversed(list(self._graph)):
            passed = own[node.name]
            if (demand := wanted.get(node.name)) and self._can_meet(node, demand):
                found[node.name] = demand
                passed = [*passed, *((name, demand) for name in node.operands)]
            for name, demand in passed:
                if self._is_computed(name):
                    wanted[name] = max(wanted.get(name, demand), demand, key=lambda x: x.kind)

        def is_precise(name: str) -> bool:
            return self._is_computed(name) and (name in found or name in self._unrounded)

        for node in self._graph if wanted else ():
            if _rounds_nothing(node) and not any(map(is_precise, node.operands)):
                found.pop(node.name, None)
            for name, demand in own[node.name]:
                if is_precise(name):
                    found.setdefault(node.name, demand)
        return found

    def _is_computed(self, name: str) -> bool:
        return self._graph[name].type.dtype is DType.FLOAT32 and not self._graph.is_constant(name)

    def _can_meet(self, node: AnyNode, demand: _Demand) -> bool:
        """Whether computing the node in float32 gives its result the precision that is demanded."""
        if node.name in self._unrounded:
            return bool(node.operands)
        if demand.kind is _Kind.MANTISSA:
            return False
        if isinstance(node.op, Product):
            return self._may_exceed_float16(node)
        found = self._ranges[node.name]
        return found.low >= 0 or found.high <= 0 or node.name in self._squared

    def _may_exceed_float16(self, product: AnyNode) -> bool:
        """Whether the product's results may span more than float16's range.

        A mel filter bank's over squared magnitudes do, and so may a product of two computed values.
        """
        factors = product.operands[:2]
        if not self._squared.isdisjoint(factors):
            return all(self._ranges[name].low >= 0 for name in factors)
        return not any(map(self._graph.is_constant, factors))

    def _squares(self) -> set[str]:
        """Return the squares, and the values that follow them up to a root, division or layer."""
        found: set[str] = set()
        for node in self._graph:
            is_square = isinstance(node.op, ops.Square) or self._is_whole_power(node)
            is_square |= isinstance(node.op, ops.Mul) and len(set(node.operands)) == 1
            follows = not found.isdisjoint(node.operands) and not (
                is_layer(self._graph, node) or pole_operand(node) in found
            )
            if (is_square or follows) and self._ranges[node.name].peak > 1:
                found.add(node.name)
        return found

    def _is_whole_power(self, node: AnyNode) -> bool:
        if not isinstance(node.op, ops.Pow):
            return False
        power = self._ranges[node.operands[1]]
        return power.whole and power.low > 0

    def _demands_of(self, node: AnyNode) -> Iterator[tuple[str, _Demand]]:
        if self._graph.is_constant(node.name) or not any(map(self._is_computed, node.operands)):
            return
        if self._guards_against_nans(node):
            kind, reason = _Kind.MANTISSA, "guards against NaNs, which the NPU would spread"
        elif self._needs_every_bit(node):
            kind, reason = _Kind.MANTISSA, "needs more digits than float16 has"
        elif self._needs_full_range(node):
            kind, reason = _Kind.RANGE, "needs values that float16 would flush or overflow"
        else:
            return
        demand = _Demand(kind, f"the {node.op.name} {node.origin} {reason}")
        operands = node.operands[1:] if isinstance(node.op, ops.GridSample) else node.operands
        yield from ((name, demand) for name in operands)

    def _guards_against_nans(self, node: AnyNode) -> bool:
        """Whether the node is a select that can drop a NaN or an infinity of an input."""
        if not isinstance(node.op, ops.Select):
            return False
        tests = upstream(self._graph, node.operands[:1], _is_logic)
        has_floats = any(map(self._is_computed, node.operands[1:]))
        return (has_floats and any(map(self._finds_nans, tests))) or self._drops_an_input(node)

    def _finds_nans(self, test: AnyNode) -> bool:
        """Whether the node tests an input for NaN or infinity, as `x != x` does."""
        if not (isinstance(test.op, Comparison) and self._unrounded.issuperset(test.operands)):
            return False
        bounds = (self._ranges[x] for x in test.operands if self._graph.is_constant(x))
        is_equality = isinstance(test.op, ops.Equal | ops.NotEqual)
        return (is_equality and len(set(test.operands)) == 1) or not all(x.finite for x in bounds)

    def _drops_an_input(self, node: AnyNode) -> bool:
        """Whether only one of a select's choices reads some input, as in `Where(valid, x, 0)`."""
        test, choices = self._graph[node.operands[0]], set(node.operands[1:])
        if set(test.operands) == choices and all(map(self._is_computed, choices)):
            return False  # `Where(a > b, a, b)` is the maximum of two values.
        chosen, other = (
            {x.name for x in upstream(self._graph, [name], self._is_unrounded_float)}
            for name in node.operands[1:]
        )
        return any(map(self._is_computed, (chosen ^ other) & self._inputs))

    def _is_unrounded_float(self, node: AnyNode) -> bool:
        return node.type.dtype.is_float and node.name in self._unrounded

    def _needs_full_range(self, node: AnyNode) -> bool:
        if isinstance(node.op, ops.ReduceSum | Averaging):
            return node.operands[0] in self._squared
        name = pole_operand(node)
        if not name or self._graph.is_constant(name) or self._is_whole_power(node):
            return False
        x = self._ranges[name]
        fits = x.peak <= FLOAT16_MAX or (x.finite and name not in self._squared)
        is_safe = x.least >= FLOAT16_LEAST_NORMAL and fits
        return not is_safe or isinstance(node.op, ops.Log)  # A logarithm is sensitive near 1 too.

    def _needs_every_bit(self, node: AnyNode) -> bool:
        x = self._graph[node.operands[0]]
        if isinstance(node.op, _EXPONENTIAL):  # In a sum of two inputs, one may be a mask.
            is_sum = isinstance(x.op, ops.Add) and all(map(self._is_computed, x.operands))
            return is_sum and x.name in self._unrounded
        if isinstance(node.op, Comparison):
            return self._unrounded.issuperset(node.operands) and not self._tolerates_rounding(node)
        truncates = isinstance(node.op, ops.Cast) and not node.type.dtype.is_float
        return truncates or isinstance(node.op, (*_READS_EVERY_BIT, ops.GridSample))

    def _tolerates_rounding(self, comparison: AnyNode) -> bool:
        """Whether rounding the comparison's operands cannot change the outcome.

        That holds for a comparison with 0, since rounding keeps the sign. It also holds if a Select
        picks one of the two operands, since they are equal in a tie.
        """
        users, sides = self._graph.users(comparison.name), set(comparison.operands)
        chooses = (isinstance(x.op, ops.Select) and set(x.operands[1:]) == sides for x in users)
        if all(chooses) and not self._graph.is_output(comparison.name):
            return True
        is_order = not isinstance(comparison.op, ops.Equal | ops.NotEqual)
        return is_order and not all(self._ranges[name].peak for name in sides)


def _is_logic(node: AnyNode) -> bool:
    return node.type.dtype is DType.BOOL and not isinstance(node.op, Comparison | ops.Cast)


def _rounds_nothing(node: AnyNode) -> bool:
    """Whether the node's result is exact in float16 if its operands are."""
    return is_move(node.op) or isinstance(node.op, Selecting | ops.Relu | ops.Abs | ops.Neg)


def _requirements(graph: Graph, states: Collection[str]) -> Iterator[tuple[str, str, bool]]:
    """Yield (name, reason, whether the mantissa matters too) for each node that needs float32."""
    ranges = Ranges(graph)
    for node in graph:
        if node.facts.kept_in is DType.FLOAT32:
            yield node.name, "it was asked for by name", False
    for name in large_integers(ranges):
        yield name, "it works on integers, which float16 holds only up to 2048", True
    for name, demand in _Demands(ranges, set(graph.inputs).difference(states)).promoted().items():
        yield name, demand.reason, demand.kind is _Kind.MANTISSA


def _run(graph: Graph, context: PassContext) -> Graph:
    found: dict[str, Float32] = {}
    narrows_all = context.options.computes_in_float16(DType.FLOAT32)
    for name, reason, needs_mantissa in _requirements(graph, context.options.states):
        node = graph[name]
        is_exact = needs_mantissa and isinstance(node.op, Product)
        matters = narrows_all or is_exact or node.facts.kept_in is DType.FLOAT32
        if matters and can_be_promoted(graph, node):
            first = found.get(name) or node.facts.float32 or Float32(reason)
            found[name] = Float32(first.reason, first.exact or is_exact)
    return graph.with_facts({name: Facts(float32=fact) for name, fact in found.items()})


require_float32 = Pass(
    "require-float32",
    "Mark the nodes that need float32 whatever their inputs: poles, large integers, steps.",
    _run,
    requires=(find_ranges,),
)
