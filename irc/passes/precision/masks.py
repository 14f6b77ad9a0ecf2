"""A mask's huge negative becomes one that float16 holds, where the effect is the same.

In `Softmax(scores + (1 - kept) * -3.4e38)` a masked score weighs nothing, and still weighs nothing
at -32768. So the product is clamped there, and the sum and the softmax can be float16.
"""

from collections import Counter
from collections.abc import Iterator

from irc import ops
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ops.traits import is_move
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.producers import constant_operand, unrounded
from irc.passes.precision.sizes import Sizes
from irc.passes.rewrite import PassContext, Rewriter, lowering_rule, rewriting
from irc.tensor import DType

# Shared by the masks that add up. It leaves room for the scores, and absorbs those from -16 to 8
# as float32's does, so a row that is masked whole stays uniform.
_FLOOR = -(2.0**15)
_MOST_MASKS = 8
_GREATEST_SCORE = 1024  # which a share of the floor still outweighs
_LEAST_GAIN = 2.0**-7  # after which it still has an exponential of 0
_SATURATING = (ops.Softmax, ops.Exp, ops.Sigmoid)
_JOINS = (ops.Add, ops.Sub, ops.Select, ops.Maximum, ops.Minimum)


class Masks:
    """The masks that meet a layer's scores. Others stay in float32, with all that they touch."""

    def __init__(self, ranges: Ranges, sizes: Sizes) -> None:
        self._graph, self._ranges, self._sizes = ranges.graph, ranges, sizes
        self._unrounded, self._given = unrounded(ranges.graph), self._made_of_inputs()
        self._ends = self._saturations()
        self._joins = {
            node.name: positions
            for node in self._graph
            if node.name in self._ends and (positions := list(self._positions(node)))
        }
        self._counts = Counter(self._ends[name] for name, at in self._joins.items() for _ in at)
        self._clamps: dict[tuple[str, ops.Clip], AnyNode] = {}

    def clamped(self, context: PassContext) -> Graph:
        graph = rewriting(lowering_rule(on=_JOINS)(self._rewrite))(self._graph, context)
        computed = (x.name for x in self._clamps.values() if not graph.is_constant(x.name))
        facts = Facts(float32=Float32("it clamps a mask to float16's range"))
        return graph.with_facts(dict.fromkeys(computed, facts))

    def changed(self) -> set[str]:
        """The values that the clamps raise."""
        found = set(self._joins)
        for node in self._graph:
            if node.name in self._ends and not found.isdisjoint(node.operands):
                found.add(node.name)
        return found

    def _carried(self, node: AnyNode) -> list[str]:
        """The operands whose huge negatives stay huge and negative in the result."""
        if isinstance(node.op, ops.Mul | ops.Div) and (name := constant_operand(self._graph, node)):
            divides, factors = isinstance(node.op, ops.Div), self._ranges[name]
            is_mild = (factors.reciprocal() if divides else factors).within(_LEAST_GAIN, 1)
            return node.operands if is_mild and not (divides and name == node.operands[0]) else []
        if isinstance(node.op, ops.Sub):
            return node.operands[:1]
        return node.operands if isinstance(node.op, _JOINS) or is_move(node.op) else []

    def _saturations(self) -> dict[str, str]:
        """For each value whose users all treat huge negatives alike, a node that then does so."""
        ends: dict[str, str] = {}
        for node in reversed(list(self._graph)):
            found = [
                user.name
                if isinstance(user.op, _SATURATING)
                else user.name in ends and node.name in self._carried(user) and ends[user.name]
                for user in self._graph.users(node.name)
            ]
            is_hidden = node.type.dtype is DType.FLOAT32 and not self._graph.is_output(node.name)
            if is_hidden and found and all(found):
                ends[node.name] = str(found[0])
        return ends

    def _made_of_inputs(self) -> set[str]:
        """Float inputs and their moves and joins, which could hold anything."""
        found = {name for name, type in self._graph.inputs.items() if type.dtype.is_float}
        for node in self._graph:
            if not found.isdisjoint(node.operands) and not found.isdisjoint(self._carried(node)):
                found.add(node.name)
        return found

    def _positions(self, node: AnyNode) -> Iterator[int]:
        """Those of the operands that are masks, if the node joins them with a layer's scores."""
        scores = [name for name in node.operands if name not in self._unrounded]
        if not (isinstance(node.op, _JOINS) and scores):
            return
        if any(self._sizes[name].high > _GREATEST_SCORE for name in scores):
            return
        before_softmax = isinstance(self._graph[self._ends[node.name]].op, ops.Softmax)
        for position, name in enumerate(node.operands):
            if name in scores or not self._graph[name].type.dtype.is_float:
                continue
            size = -self._sizes[name] if _subtracts(node, position) else self._sizes[name]
            may_be_one = before_softmax and isinstance(node.op, ops.Add) and name in self._given
            if size.low < _FLOOR or may_be_one:
                yield position

    def _rewrite(self, rw: Rewriter, node: AnyNode) -> AnyNode | None:
        if node.name not in self._joins or not rw.computes_in_float16(node.type.dtype):
            return None
        floor, inputs = (
            _FLOOR / min(self._counts[self._ends[node.name]], _MOST_MASKS),
            rw.inputs(node),
        )
        for position in self._joins[node.name]:
            clip = ops.Clip(max=-floor) if _subtracts(node, position) else ops.Clip(min=floor)
            inputs[position] = self._clamp(rw, rw.input(node, position), clip)
        return rw.add(node.op, *inputs)

    def _clamp(self, rw: Rewriter, mask: AnyNode, clip: ops.Clip) -> AnyNode:
        if (mask.name, clip) not in self._clamps:
            self._clamps[mask.name, clip] = (
                rw.const(clip.apply(rw.values(mask)), mask.type.dtype, mask.type.format)
                if rw.is_constant(mask)
                else rw.add(clip, mask)
            )
        return self._clamps[mask.name, clip]


def _subtracts(node: AnyNode, position: int) -> bool:
    return isinstance(node.op, ops.Sub) and position == 1
