"""Evaluates one graph many times, with a callback that chooses how each node is computed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from irc import ops
from irc.diagnostics import IrcError
from irc.ir.copier import Copier
from irc.ir.graph import AnyNode, Graph
from irc.ir.steps import interface
from irc.ops.interval import Interval
from irc.ops.npu.state import Memory, Stateful
from irc.ops.recurrent import Recurrent
from irc.ops.sources import Data
from irc.ops.traits import Product, View
from irc.passes.precision.producers import terms_of
from irc.tensor import Array, Tensor, TensorType

Compute: TypeAlias = Callable[[int, AnyNode, list[Tensor | None]], Tensor]
Values: TypeAlias = dict[tuple[int, str], Tensor]  # by step and name
Seen: TypeAlias = dict[str, Interval]  # the range of each value's finite elements, on some trials

# A value must fit float16 even if it is this many times larger than any that was seen.
HEADROOM = 1.5
LEAST_PEAK = 2.0**-10  # Below this, a hundredth of the peak has fewer than 8 bits in float16.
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


def finite_range(values: Array) -> Interval:
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    is_finite = math.isfinite(low) and math.isfinite(high)
    return Interval(low, high) if is_finite else finite_range(values[np.isfinite(values)])


class Evaluator:
    """A graph, prepared for many runs at the shapes of a trial, which may be a shrunk probe.

    A decision is a node that turns floats into discrete values, as ArgMax and Floor do. Rounding
    flips a few near ties at any precision, so a decision's result is not judged. The floats that it
    reads are judged instead, as if they were outputs.
    """

    def __init__(self, graph: Graph, trial: Trial) -> None:
        types = {name: graph[name].type.with_shape(x.shape) for name, x in trial.steps[0].items()}
        self.graph = graph = with_input_types(graph, types)
        self.seconds = evaluation_seconds(graph)
        self.nodes = [node for node in graph if not graph.is_constant(node.name)]
        self._last_user = {name: node for node in self.nodes for name in node.operands}
        self.decisions = {node.name: read for node in self.nodes if (read := self._decided(node))}
        outputs = [name for name in interface(graph)[1] if not graph.is_constant(name)]
        self.outputs = {name for name in outputs if graph[name].type.dtype.is_float}
        self.judged = self.outputs.union(*self.decisions.values())
        weights = sum(node.type.nbytes for node in graph if isinstance(node.op, ops.Const))
        self.constant = cache(graph.constant) if weights < MOST_CACHED_BYTES else graph.constant

    def _decided(self, node: AnyNode) -> list[str]:
        if node.type.dtype.is_float and not isinstance(node.op, STEP_FUNCTIONS):
            return []
        floats = (name for name in node.operands if self.graph[name].type.dtype.is_float)
        return [name for name in floats if not self.graph.is_constant(name)]

    def run(
        self, trial: Trial, compute: Compute | None = None
    ) -> Iterator[tuple[int, AnyNode, Tensor]]:
        """Yield each step's number, each node that is not constant, and the node's value.

        Without `compute`, every node is computed exactly as it is declared.
        """
        memory = Memory()
        for step, inputs in enumerate(trial.steps):
            live: dict[str, Tensor] = {}
            for node in self.nodes:
                operands = [(live.get(x) or self.constant(x)) if x else None for x in node.inputs]
                try:
                    if not operands:
                        live[node.name] = Tensor(node.type, inputs[node.name])
                    elif compute and not isinstance(node.op, Stateful):
                        live[node.name] = compute(step, node, operands)
                    else:
                        live[node.name] = memory.evaluate(node.op, operands)
                except IrcError as refusal:
                    raise refusal.at(node.location) from None
                for name in node.operands:
                    if self._last_user[name] is node:
                        live.pop(name, None)
                yield step, node, live[node.name]
            memory.end_step()

    def observe(self, trial: Trial, seen: Seen) -> Values:
        """Run a trial as declared, and widen each float value's range in `seen` to cover it.

        Return the judged values and the decisions. The result is empty for a probe that the graph
        refuses, for example because it puts an index out of range.
        """
        values = {}
        with suppress(*[IrcError] * trial.is_probe):
            for step, node, value in self.run(trial):
                if node.type.dtype.is_float:
                    found = finite_range(value.values)
                    seen[node.name] = found | seen[node.name] if node.name in seen else found
                if node.name in self.judged or node.name in self.decisions:
                    values[step, node.name] = value
            return values
        return {}

    def by_output(self, errors: Mapping[str, float]) -> dict[str, float]:
        """Return each output's error, including those of the floats that its decisions read."""
        found = {}
        for name in interface(self.graph)[1]:
            before = self.graph.ancestry([name]) & self.decisions.keys() if self.decisions else ()
            read = (x for decision in before for x in self.decisions[decision])
            found[name] = max(errors.get(x, 0.0) for x in (name, *read))
        return found
