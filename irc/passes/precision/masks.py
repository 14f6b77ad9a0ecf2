"""clamp-masks: clamps an attention mask's huge negative values to a number that float16 holds.

In `Softmax(scores + (1 - kept) * -3.4e38)` a masked score gets a weight of 0, and still does at
-32768. So the product is clamped there, and the sum and the softmax can be float16.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from irc import ops
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops.base import Op
from irc.ops.traits import is_move
from irc.passes.analysis.flow import reachable
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.evaluator import Evaluator, Seen, finite_range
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
_CLAMP = Facts(float32=Float32("it clamps a mask to float16's range"))
_JOINS = (ops.Add, ops.Sub, ops.Select, ops.Maximum, ops.Minimum)


def _carried(graph: Graph, node: AnyNode) -> list[str]:
    """Return the operands whose huge negatives stay huge and negative in the node's result."""
    if isinstance(node.op, ops.Mul | ops.Div) and (name := constant_operand(graph, node)):
        divides, factors = isinstance(node.op, ops.Div), Ranges(graph)[name]
        is_mild = (factors.reciprocal() if divides else factors).within(_LEAST_GAIN, 1)
        return node.operands if is_mild and not (divides and name == node.operands[0]) else []
    if isinstance(node.op, ops.Sub):
        return node.operands[:1]
    return node.operands if isinstance(node.op, _JOINS) or is_move(node.op) else []


def saturating_readers(graph: Graph) -> dict[str, AnyNode]:
    """Find the values in which -1e4 acts like -1e9, because an exponential turns both into 0.

    Return a map from each one's name to a Softmax, Exp or Sigmoid that it leads to.
    """
    found: dict[str, AnyNode] = {}
    for node in reversed(list(graph)) if any(isinstance(n.op, _SATURATING) for n in graph) else ():
        users = graph.users(node.name)
        saturates = all(
            isinstance(x.op, _SATURATING) or (x.name in found and node.name in _carried(graph, x))
            for x in users
        )
        is_inner = node.type.dtype is DType.FLOAT32 and not graph.is_output(node.name)
        if is_inner and users and saturates:
            found[node.name] = (
                users[0] if isinstance(users[0].op, _SATURATING) else found[users[0].name]
            )
    return found


class _Mask(NamedTuple):
    """The operand of `join` at `position`, which masks a layer's `scores` for `reader`."""

    join: str
    position: int
    scores: list[str]
    reader: str


def _masks(graph: Graph) -> Iterator[_Mask]:
    """Yield the masks that are combined with a layer's scores. Other masks stay in float32.

    A float input that is added before a softmax may hold anything, so it counts as a mask.
    """
    ranges, exact = Ranges(graph), unrounded(graph)
    inputs = (name for name, type in graph.inputs.items() if type.dtype.is_float)
    given = reachable(inputs, lambda x: (y.name for y in graph.users(x) if x in _carried(graph, y)))
    for join, reader in saturating_readers(graph).items():
        op, operands = graph[join].op, graph[join].operands
        scores = [name for name in operands if name not in exact]
        for position, name in enumerate(operands) if scores and isinstance(op, _JOINS) else ():
            if name in exact and graph[name].type.dtype.is_float:
                bounds = -ranges[name] if _subtracts(op, position) else ranges[name]
                is_given = name in given and (op, type(reader.op)) == (ops.Add(), ops.Softmax)
                if is_given or (bounds.low < _FLOOR and _has_a_huge_constant(graph, name)):
                    yield _Mask(join, position, scores, reader.name)


def _has_a_huge_constant(graph: Graph, name: str) -> bool:
    """Whether the value depends on a finite constant beyond the floor. Infinities fit float16."""
    sources = [name] if graph.is_constant(name) else graph.ancestry([name])
    constants = (x for x in sources if graph.is_constant(x) and graph[x].type.dtype.is_float)
    return any(finite_range(graph.constant(x).values).peak > -_FLOOR for x in constants)


def _subtracts(op: Op, position: int) -> bool:
    return isinstance(op, ops.Sub) and position == 1


def _run(graph: Graph, context: PassContext) -> Graph:
    """Clamp each mask, unless the first probe or a sample has scores too large for it to hide."""
    if not (masks := list(_masks(graph))):
        return graph
    seen: Seen = {}
    for trial in chain(islice(probes(graph), 1), sample_trials(graph, context.options)):
        Evaluator(graph, trial).observe(trial, seen)
    large = {name for name, found in seen.items() if found.high > _GREATEST_SCORE}
    masks = [mask for mask in masks if large.isdisjoint(mask.scores)]
    counts = Counter(mask.reader for mask in masks)

    @lowering_rule(on=_JOINS)
    def with_clamps(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        inputs, own = rw.inputs(node), [mask for mask in masks if mask.join == node.name]
        if not (own and rw.computes_in_float16(node.type.dtype)):
            return None
        for _, position, _, reader in own:
            floor = _FLOOR / min(counts[reader], _MOST_MASKS)
            clip = ops.Clip(max=-floor) if _subtracts(node.op, position) else ops.Clip(min=floor)
            clamped = rw.add(clip, inputs[position])
            inputs[position] = clamped if rw.is_constant(clamped) else rw.annotate_newest(_CLAMP)
        return rw.add(node.op, *inputs)

    return rewriting(with_clamps)(graph, context)


clamp_masks = Pass(
    "clamp-masks",
    "Raise the huge negatives of attention masks to a number that float16 holds.",
    _run,
    Accuracy.ROUNDING,
)
