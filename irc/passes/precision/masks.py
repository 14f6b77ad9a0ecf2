"""clamp-masks: clamps an attention mask's huge negative values to a number that float16 holds.

In `Softmax(scores + (1 - kept) * -3.4e38)` a masked score gets a weight of 0, and still does at
-32768. So the product is clamped there, and the sum and the softmax can be float16.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from irc import ops
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops.interval import Interval
from irc.ops.traits import is_move
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.baseline import finite_range, observe
from irc.passes.precision.evaluator import Evaluator
from irc.passes.precision.probes import probes
from irc.passes.precision.producers import constant_operand, unrounded
from irc.passes.precision.samples import sample_trials
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting
from irc.tensor import DType

# Masks that are added together divide this floor among them. It leaves room in float16 for the
# scores. Scores from -16 to 8 vanish when added to it, as they do beside float32's lowest number,
# so a fully masked row stays uniform.
_FLOOR = -(2.0**15)
_MOST_MASKS = 8
_GREATEST_SCORE = 1024  # A clamped mask still hides scores up to this.
_LEAST_GAIN = 2.0**-7  # The floor times a factor down to this still has an exponential of 0.
_SATURATING = (ops.Softmax, ops.Exp, ops.Sigmoid)
_JOINS = (ops.Add, ops.Sub, ops.Select, ops.Maximum, ops.Minimum)


def _carried(ranges: Ranges, node: AnyNode) -> list[str]:
    """Return the operands whose huge negatives stay huge and negative in the node's result."""
    if isinstance(node.op, ops.Mul | ops.Div) and (name := constant_operand(ranges.graph, node)):
        divides, factors = isinstance(node.op, ops.Div), ranges[name]
        is_mild = (factors.reciprocal() if divides else factors).within(_LEAST_GAIN, 1)
        return node.operands if is_mild and not (divides and name == node.operands[0]) else []
    if isinstance(node.op, ops.Sub):
        return node.operands[:1]
    return node.operands if isinstance(node.op, _JOINS) or is_move(node.op) else []


def saturating_readers(ranges: Ranges) -> dict[str, str]:
    """Find the values in which -1e4 acts like -1e9, because an exponential turns both into 0.

    Return a map from each one's name to a Softmax, Exp or Sigmoid that it leads to.
    """
    graph, readers = ranges.graph, dict[str, str]()
    for node in reversed(list(graph)) if any(isinstance(n.op, _SATURATING) for n in graph) else ():
        found = [
            user.name
            if isinstance(user.op, _SATURATING)
            else user.name in readers and node.name in _carried(ranges, user) and readers[user.name]
            for user in graph.users(node.name)
        ]
        is_inner = node.type.dtype is DType.FLOAT32 and not graph.is_output(node.name)
        if is_inner and found and all(found):
            readers[node.name] = str(found[0])
    return readers


class _Masks:
    """Finds the masks that are combined with a layer's scores. Other masks stay in float32."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._ranges, self._unrounded = graph, Ranges(graph), unrounded(graph)
        self._readers = saturating_readers(self._ranges)
        self._given = {name for name, type in graph.inputs.items() if type.dtype.is_float}
        for node in graph if self._readers else ():
            if not self._given.isdisjoint(_carried(self._ranges, node)):
                self._given.add(node.name)
        self.joins = {
            name: positions
            for name in self._readers
            if (positions := list(self._mask_positions(graph[name])))
        }

    def scores(self, join: str) -> list[str]:
        return [name for name in self._graph[join].operands if name not in self._unrounded]

    def _mask_positions(self, node: AnyNode) -> Iterator[int]:
        """The positions of the operands that are masks, if the node joins them with scores.

        A float input that is added before a softmax may hold anything, so it counts as a mask.
        """
        if not (isinstance(node.op, _JOINS) and self.scores(node.name)):
            return
        before_softmax = isinstance(self._graph[self._readers[node.name]].op, ops.Softmax)
        for position, name in enumerate(node.operands):
            if name in self._unrounded and self._graph[name].type.dtype.is_float:
                bounds = -self._ranges[name] if _subtracts(node, position) else self._ranges[name]
                is_given = before_softmax and isinstance(node.op, ops.Add) and name in self._given
                if is_given or (bounds.low < _FLOOR and self._has_a_huge_constant(name)):
                    yield position

    def _has_a_huge_constant(self, name: str) -> bool:
        """Whether the value depends on a finite constant beyond the floor.

        Infinities fit float16.
        """
        graph = self._graph
        sources = [name] if graph.is_constant(name) else graph.ancestry([name])
        constants = (x for x in sources if graph.is_constant(x) and graph[x].type.dtype.is_float)
        return any(finite_range(graph.constant(x).values).peak > -_FLOOR for x in constants)

    def clamped(self, context: PassContext) -> Graph:
        counts = Counter(self._readers[name] for name, at in self.joins.items() for _ in at)
        clamps: dict[tuple[str, ops.Clip], AnyNode] = {}

        @lowering_rule(on=_JOINS)
        def with_clamps(rw: Rewriter, node: AnyNode) -> AnyNode | None:
            if node.name not in self.joins or not rw.computes_in_float16(node.type.dtype):
                return None
            floor = _FLOOR / min(counts[self._readers[node.name]], _MOST_MASKS)
            inputs = rw.inputs(node)
            for position in self.joins[node.name]:
                mask = rw.input(node, position)
                clip = ops.Clip(max=-floor) if _subtracts(node, position) else ops.Clip(min=floor)
                if (mask.name, clip) not in clamps:
                    clamps[mask.name, clip] = (
                        rw.const(clip.apply(rw.values(mask)), mask.type.dtype, mask.type.format)
                        if rw.is_constant(mask)
                        else rw.add(clip, mask)
                    )
                inputs[position] = clamps[mask.name, clip]
            return rw.add(node.op, *inputs)

        graph = rewriting(with_clamps)(self._graph, context)
        computed = (x.name for x in clamps.values() if not graph.is_constant(x.name))
        facts = Facts(float32=Float32("it clamps a mask to float16's range"))
        return graph.with_facts(dict.fromkeys(computed, facts))


def _subtracts(node: AnyNode, position: int) -> bool:
    return isinstance(node.op, ops.Sub) and position == 1


def _run(graph: Graph, context: PassContext) -> Graph:
    """Clamp each mask, unless the first probe or a sample has scores too large for it to hide."""
    if not (masks := _Masks(graph)).joins:
        return graph
    evaluator, seen = Evaluator(graph), dict[str, Interval]()
    for trial in chain(islice(probes(graph), 1), sample_trials(graph, context.options)):
        observe(evaluator, trial, seen)
    for join in list(masks.joins):
        if any(x in seen and seen[x].high > _GREATEST_SCORE for x in masks.scores(join)):
            del masks.joins[join]
    return masks.clamped(context)


clamp_masks = Pass(
    "clamp-masks",
    "Raise the huge negatives of attention masks to a number that float16 holds.",
    _run,
    Accuracy.ROUNDING,
)
