"""A graph of single-result operators, kept in an order in which it can run."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Iterator, KeysView, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import networkx as nx

from irc.data.limits import MAX_NESTING
from irc.diagnostics import NOWHERE, IrcError, Location, error
from irc.ir.facts import NO_FACTS, Facts
from irc.ir.node import AnyNode as AnyNode
from irc.ir.node import Node as Node
from irc.ir.printer import format_constant, format_facts, format_graph, format_node
from irc.ops.base import Op
from irc.ops.sources import Const, Data
from irc.stepping.timing import Stepping
from irc.tensor import DType, Tensor, TensorType


class Graph:
    """A dataflow graph. Nodes are only appended, after their inputs, so it is typed and acyclic.

    A finished graph does not change: a pass builds a new one.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.side_files: set[Path] = set()  # other files that were read to load the model
        self.stepping: Stepping | None = None  # set if the graph is one step of a sequence
        self._nodes: dict[str, Node[Any]] = {}
        self._constants: set[str] = set()
        self._outputs: dict[str, None] = {}

    @cached_property
    def _uses(self) -> nx.MultiDiGraph[str]:
        """A graph with an edge from each value to each of its users. It is built on first use."""
        uses: nx.MultiDiGraph[str] = nx.MultiDiGraph()
        for node in self:
            _add_uses(uses, node)
        return uses

    @cached_property
    def _small_integers(self) -> dict[Any, Tensor]:
        """The shapes and counters that `constant` has computed. They often form long chains."""
        return {}

    @property
    def names(self) -> KeysView[str]:
        return self._nodes.keys()

    @property
    def inputs(self) -> dict[str, TensorType]:
        return {node.name: node.type for node in self if isinstance(node.op, Data)}

    @property
    def outputs(self) -> dict[str, TensorType]:
        return {name: self[name].type for name in self._outputs}

    @property
    def is_static(self) -> bool:
        return all(type.is_static for type in self.inputs.values())

    @property
    def output_names(self) -> list[str]:
        return list(self._outputs)

    def __iter__(self) -> Iterator[Node[Any]]:
        return iter(self._nodes.values())

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __getitem__(self, name: str) -> Node[Any]:
        return self._nodes[name]

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, constants: Callable[[Const], str] = format_constant) -> str:
        """Return the graph as `.ir` text. `constants` formats the arguments of each `Const`."""
        body = (
            format_node(node, constants) + format_facts(node.facts)
            for node in self
            if not isinstance(node.op, Data)
        )
        return format_graph(self.name, self.inputs, body, self.outputs)

    def __repr__(self) -> str:
        return f"<Graph {self.name} of {len(self)} nodes>"

    def __eq__(self, other: object) -> bool:
        """Compare the name, the inputs, the outputs and the nodes. Source locations are ignored."""
        return isinstance(other, Graph) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.name)

    def _identity(self) -> object:
        return self.name, list(self.inputs), self.output_names, self._nodes

    def add(
        self,
        name: str,
        op: Op,
        inputs: Sequence[str | None] = (),
        location: Location = NOWHERE,
        origin: str | None = None,
        facts: Facts = NO_FACTS,
    ) -> Node[Any]:
        """Append a node, after checking its operator's rules and inferring its type."""
        if name in self:
            raise error("duplicate-name", f"{name} is already defined", location)
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        try:
            type = op.result_type(self.types(given))
        except IrcError as refusal:
            raise refusal.at(location) from None
        return self.append(Node(name, op, tuple(given), type, location, origin or name, facts))

    def append(self, node: Node[Any]) -> Node[Any]:
        """Append a node without checking it. The caller guarantees that it is well typed."""
        self._nodes[node.name] = node
        if "_uses" in vars(self):
            _add_uses(self._uses, node)
        if not isinstance(node.op, Data) and self._constants.issuperset(node.operands):
            self._constants.add(node.name)
        return node

    def rename_last(self, name: str, facts: Facts | None = None) -> Node[Any]:
        """Rename the last node that was added, which cannot have any users yet."""
        old_name, node = self._nodes.popitem()
        if "_uses" in vars(self):
            self._uses.remove_node(old_name)
        self._constants.discard(old_name)
        self._small_integers.pop(old_name, None)
        return self.append(replace(node, name=name, facts=facts or node.facts))

    def set_outputs(self, names: Iterable[str]) -> None:
        self._outputs = dict.fromkeys(names)

    def with_facts(self, decided: Mapping[str, Facts]) -> Graph:
        """Return a graph with facts added to the named nodes. Names that it lacks are ignored."""
        changed = {
            name: replace(node, facts=merged)
            for name, facts in decided.items()
            if (node := self._nodes.get(name)) and (merged := facts.over(node.facts)) != node.facts
        }
        if not changed:
            return self
        graph = copy.copy(self)
        graph._nodes = self._nodes | changed
        return graph

    def as_step(self, stepping: Stepping | None) -> Graph:
        """Return the graph with `stepping` attached, unless it already has its own."""
        if self.stepping or not stepping:
            return self
        graph = copy.copy(self)
        graph.stepping = stepping
        return graph

    def types(self, names: Iterable[str | None]) -> list[TensorType | None]:
        return [None if name is None else self._nodes[name].type for name in names]

    def users(self, name: str) -> list[Node[Any]]:
        return [self._nodes[user] for user in self._uses.successors(name)]

    def use_count(self, name: str) -> int:
        """Count the uses of a value: each node input that reads it, plus one if it is an output."""
        return sum(map(len, self._uses.succ[name].values())) + self.is_output(name)

    def is_output(self, name: str) -> bool:
        return name in self._outputs

    def is_constant(self, name: str) -> bool:
        """Whether the value depends on no input of the graph."""
        return name in self._constants

    def computed_nodes(self) -> list[Node[Any]]:
        """Return the nodes that do work on each run: all but the inputs and the constants."""
        return [node for node in self if node.inputs and node.name not in self._constants]

    def has_constant_weights(self, convolution: Node[Any]) -> bool:
        """Whether a convolution's filter and its bias, if it has one, are constants."""
        return all(self.is_constant(name) for name in convolution.inputs[1:3] if name)

    def constant(self, name: str) -> Tensor:
        """Compute a constant value. Weights are not cached, and take memory only while in use."""
        known = self._small_integers
        order = TopologicalSorter({n: self[n].operands for n in self.ancestry([name], known)})
        nodes = [self[n] for n in order.static_order() if n not in known]
        last_user = {operand: node for node in nodes for operand in node.operands}
        tensors = ChainMap({}, known)
        for node in nodes:
            tensors[node.name] = node.op.evaluate([tensors.get(n) for n in node.inputs])
            for operand in node.operands:
                if last_user[operand] is node:
                    tensors.pop(operand, None)
        if self[name].type.dtype is DType.INT64 and tensors[name].array.size <= MAX_NESTING:
            known[name] = tensors[name]
        return tensors[name]

    def ancestry(self, names: Iterable[str], stop: Container[str] = ()) -> set[str]:
        """Return `names` and all their transitive operands.

        The search excludes and ends at `stop`.
        """
        found, newest = set[str](), set(names)
        while newest:
            newest = {name for name in newest if name not in stop}
            found |= newest
            newest = {operand for name in newest for operand in self[name].operands} - found
        return found

    def pruned(self, outputs: Iterable[str] | None = None) -> Graph:
        """Return the graph without the nodes that `outputs` do not need. The inputs always stay.

        `outputs` defaults to the graph's own outputs.
        """
        names = list(self._outputs if outputs is None else outputs)
        needed = self.ancestry(names).union(self.inputs)
        if outputs is None and len(needed) == len(self):
            return self
        return self.subgraph(needed, names)

    def subgraph(self, names: Container[str], outputs: Iterable[str]) -> Graph:
        """Return a graph of just the named nodes. `names` must include all their operands."""
        graph = Graph(self.name)
        for node in self:
            if node.name in names:
                graph.append(node)
        graph.set_outputs(outputs)
        return graph.as_step(self.stepping)


def _add_uses(uses: nx.MultiDiGraph[str], node: AnyNode) -> None:
    uses.add_node(node.name)
    for position, operand in enumerate(node.inputs):
        if operand is not None:
            uses.add_edge(operand, node.name, key=position)


def check_is_graph(given: object) -> None:
    if not isinstance(given, Graph):
        message = f"expected a graph, not {type(given).__name__}; irc.load reads one from a file"
        raise error("not-a-graph", message)
