"""Evaluates one graph many times, with a callback that chooses how each node is computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

from irc import ops
from irc.diagnostics import IrcError
from irc.ir.copier import Copier
from irc.ir.graph import AnyNode, Graph
from irc.ir.steps import interface
from irc.ops.npu.state import Memory, Stateful
from irc.ops.recurrent import Recurrent
from irc.ops.sources import Data
from irc.ops.traits import Product, View
from irc.passes.precision.producers import terms_of
from irc.tensor import Array, Tensor, TensorType

Compute: TypeAlias = Callable[[int, AnyNode, list[Tensor | None]], Tensor]
STEP_FUNCTIONS = (ops.Floor, ops.Ceil, ops.Round, ops.Sign, ops.Mod, ops.FloorMod)
MOST_CACHED_BYTES = 1 << 30

# These rough speeds of numpy set how much measuring a graph gets. No clock is read, so that a
# model always compiles to the same program.
_NODE_SECONDS, _ELEMENT_SECONDS, _WEIGHT_SECONDS, _MAC_SECONDS = 6e-5, 3e-9, 1e-9, 3e-11
_INTERFACE_SECONDS = 2e-8  # the time to generate an input's element, or compare an output's


class Trial(NamedTuple):
    """The inputs of a probe or a sample, for each step. Only a sequence has more than one step."""

    name: str
    steps: Sequence[Mapping[str, Array]]
    is_probe: bool = False
    slack: float = 1  # A factor on the budget. Above 1, channels are not judged singly.
    total: int | None = None  # how many trials of this kind there are, if that is known


def evaluation_seconds(graph: Graph) -> float:
    """About how long numpy takes to run the graph once."""
    total = 0.0
    for node in graph:
        if isinstance(node.op, ops.Const):
            total += node.type.size * _WEIGHT_SECONDS
        elif not graph.is_constant(node.name):
            terms = terms_of(graph, node) if isinstance(node.op, Product) else 0
            each = 0 if isinstance(node.op, View) else _ELEMENT_SECONDS + terms * _MAC_SECONDS
            each += _INTERFACE_SECONDS * (not node.operands or graph.is_output(node.name))
            steps = 8 * node.type.shape[0] if isinstance(node.op, Recurrent) else 1
            total += steps * _NODE_SECONDS + node.type.size * each
    return total


def with_input_types(source: Graph, types: Mapping[str, TensorType]) -> Graph:
    if types == source.inputs:
        return source
    for node in (copier := Copier(source)):
        op = Data(type=types[node.name]) if node.name in types else node.op
        copier.define(node.name, op, *node.inputs)
    return copier.finish()


class Evaluator:
    """A graph, prepared for many runs.

    A decision is a node that turns floats into discrete values, as ArgMax and Floor do. Rounding
    flips a few near ties at any precision, so a decision's result is not judged. The floats that it
    reads are judged instead, as if they were outputs.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.seconds = graph, evaluation_seconds(graph)
        self.nodes = [node for node in graph if not graph.is_constant(node.name)]
        last_user = {name: node.name for node in self.nodes for name in node.operands}
        self._freed = {
            node.name: [x for x in node.operands if last_user[x] == node.name]
            for node in self.nodes
        }
        self.decisions = {node.name: read for node in self.nodes if (read := self._decided(node))}
        outputs = [name for name in interface(graph)[1] if not graph.is_constant(name)]
        self.outputs = {name for name in outputs if graph[name].type.dtype.is_float}
        self.judged = self.outputs.union(*self.decisions.values())
        weights = sum(node.type.nbytes for node in graph if isinstance(node.op, ops.Const))
        self.constant = cache(graph.constant) if weights < MOST_CACHED_BYTES else graph.constant

    @staticmethod
    def for_trial(graph: Graph, trial: Trial) -> "Evaluator":
        """An evaluator of the graph at the shapes of a trial, which may be a shrunk probe."""
        types = {name: graph[name].type.with_shape(x.shape) for name, x in trial.steps[0].items()}
        return Evaluator(with_input_types(graph, types))

    def _decided(self, node: AnyNode) -> list[str]:
        if node.type.dtype.is_float and not isinstance(node.op, STEP_FUNCTIONS):
            return []
        floats = (name for name in node.operands if self.graph[name].type.dtype.is_float)
        return [name for name in floats if not self.graph.is_constant(name)]

    def run(self, trial: Trial, compute: Compute) -> Iterator[tuple[int, AnyNode, Tensor]]:
        """Yield each step's number, each node that is not constant, and the node's value."""
        memory = Memory()
        for step, inputs in enumerate(trial.steps):
            live: dict[str, Tensor] = {}
            for node in self.nodes:
                operands = [(live.get(x) or self.constant(x)) if x else None for x in node.inputs]
                if not operands:
                    value = Tensor(node.type, inputs[node.name])
                elif isinstance(node.op, Stateful):
                    value = memory.evaluate(node.op, operands)
                else:
                    try:
                        value = compute(step, node, operands)
                    except IrcError as refusal:
                        raise refusal.at(node.location) from None
                live[node.name] = value
                for name in self._freed[node.name]:
                    live.pop(name, None)
                yield step, node, value
            memory.end_step()

    def reference(self, trial: Trial) -> Iterator[tuple[int, AnyNode, Tensor]]:
        """Like `run`, with every node computed exactly as it is declared."""
        return self.run(trial, lambda step, node, operands: node.op.evaluate(operands))

    def by_output(self, errors: Mapping[str, float]) -> dict[str, float]:
        """Return each output's error, including those of the floats that its decisions read."""
        found = {}
        for name in interface(self.graph)[1]:
            before = self.graph.ancestry([name]) & self.decisions.keys() if self.decisions else ()
            read = (x for decision in before for x in self.decisions[decision])
            found[name] = max(errors.get(x, 0.0) for x in (name, *read))
        return found
