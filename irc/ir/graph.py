"""A graph of single-result operators, kept in an order in which it can run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx

from irc.diagnostics import NOWHERE, IrcError, Location, error
from irc.ir.facts import Facts
from irc.ir.node import AnyNode as AnyNode
from irc.ir.node import Node as Node
from irc.ir.printer import format_constant, format_facts, format_graph, format_node
from irc.ops.base import Op
from irc.ops.sources import Const, Data
from irc.stepping.timing import Stepping
from irc.tensor import Tensor, TensorType


class Graph:
    """Nodes are only ever appended, after their inputs, so every graph is typed and acyclic.

    A finished graph does not change: a pass builds a new one.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.side_files: set[Path] = set()  # read with the model, and named by none of its nodes
        self.facts: Mapping[str, Facts] = {}  # by node; like locations, no part of its meaning
        self.stepping: Stepping | None = None  # if the graph is one step of a sequence
        self._nodes: dict[str, Node[Any]] = {}
        self._uses: nx.MultiDiGraph[str] = nx.MultiDiGraph()
        self._constants: set[str] = set()
        self._outputs: dict[str, None] = {}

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
        """The text that parses back to it. `constants` spells the arguments of each `Const`."""
        body = (
            format_node(node, constants) + format_facts(self.facts.get(node.name))
            for node in self
            if not isinstance(node.op, Data)
        )
        return format_graph(self.name, self.inputs, body, self.outputs)

    def __repr__(self) -> str:
        return f"<Graph {self.name} of {len(self)} nodes>"

    def __eq__(self, other: object) -> bool:
        """The same name, interface and nodes; where the nodes were written plays no part."""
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
        return self.append(Node(name, op, tuple(given), type, location, origin or name))

    def append(self, node: Node[Any]) -> Node[Any]:
        """Append a node that is known to be well typed here."""
        self._nodes[node.name] = node
        self._uses.add_node(node.name)
        for position, operand in enumerate(node.inputs):
            if operand is not None:
                self._uses.add_edge(operand, node.name, key=position)
        if not isinstance(node.op, Data) and self._constants.issuperset(node.operands):
            self._constants.add(node.name)
        return node

    def rename_last(self, name: str) -> Node[Any]:
        """Rename the newest node, which nothing can be using yet."""
        old_name, node = self._nodes.popitem()
        self._uses.remove_node(old_name)
        self._constants.discard(old_name)
        return self.append(replace(node, name=name))

    def set_outputs(self, names: Iterable[str]) -> None:
        self._outputs = dict.fromkeys(names)

    def with_facts(self, decided: Mapping[str, Facts]) -> Graph:
        """The same nodes, with these facts over those that they have."""
        known = ((name, facts) for name, facts in decided.items() if name in self)
        merged = {name: facts.over(self.facts.get(name)) for name, facts in known}
        if merged.items() <= self.facts.items():
            return self
        graph = copy.copy(self)
        graph.facts = {**self.facts, **merged}
        return graph

    def as_step(self, stepping: Stepping | None) -> Graph:
        """The same nodes as one step of a sequence, unless they already are one."""
        if self.stepping or not stepping:
            return self
        graph = copy.copy(self)
        graph.stepping = stepping
        return graph

    def with_facts_of(self, earlier: Graph) -> Graph:
        """With what was decided of its nodes in the graph that it was made from."""
        if self is earlier:
            return self
        graph = copy.copy(self)
        graph.facts = {name: facts for name, facts in earlier.facts.items() if name in self}
        return graph.with_facts(self.facts).as_step(earlier.stepping)

    def is_wide(self, name: str) -> bool:
        """Whether the node must stay in float32, whatever the precision."""
        return name in self.facts and bool(self.facts[name].precision)

    def types(self, names: Iterable[str | None]) -> list[TensorType | None]:
        return [None if name is None else self._nodes[name].type for name in names]

    def users(self, name: str) -> list[Node[Any]]:
        return [self._nodes[user] for user in self._uses.successors(name)]

    def use_count(self, name: str) -> int:
        """How many inputs of nodes and outputs of the graph are this value."""
        return sum(map(len, self._uses.succ[name].values())) + self.is_output(name)

    def is_output(self, name: str) -> bool:
        return name in self._outputs

    def is_constant(self, name: str) -> bool:
        """Whether the value depends on no input of the graph."""
        return name in self._constants

    def has_constant_weights(self, convolution: Node[Any]) -> bool:
        """Whether the filter and any bias are known now."""
        return all(self.is_constant(name) for name in convolution.inputs[1:3] if name)

    def constant(self, name: str) -> Tensor:
        """Compute a constant value. Nothing is kept, so weights take memory only while in use."""
        nodes = [self[n] for n in nx.dfs_postorder_nodes(self._uses.reverse(copy=False), name)]
        last_user = {operand: node for node in nodes for operand in node.operands}
        tensors: dict[str | None, Tensor] = {}
        for node in nodes:
            tensors[node.name] = node.op.evaluate([tensors.get(n) for n in node.inputs])
            for operand in node.operands:
                if last_user[operand] is node:
                    tensors.pop(operand, None)
        return tensors[name]

    def ancestry(self, names: Iterable[str]) -> set[str]:
        """These values, and all that they are computed from."""
        layers = nx.bfs_layers(self._uses.reverse(copy=False), list(names))
        return {name for layer in layers for name in layer}

    def pruned(self, outputs: Iterable[str] | None = None) -> Graph:
        """The inputs and what `outputs` need; by default, the graph's own outputs."""
        names = list(self._outputs if outputs is None else outputs)
        needed = self.ancestry(names).union(self.inputs)
        if outputs is None and len(needed) == len(self):
            return self
        return self.subgraph(needed, names)

    def subgraph(self, names: Container[str], outputs: Iterable[str]) -> Graph:
        """These nodes alone, which must include their own operands."""
        graph = Graph(self.name)
        for node in self:
            if node.name in names:
                graph.append(node)
        graph.set_outputs(outputs)
        return graph.with_facts_of(self)


def check_is_graph(given: object) -> None:
    if not isinstance(given, Graph):
        message = f"expected a graph, not {type(given).__name__}; irc.load reads one from a file"
        raise error("not-a-graph", message)
