"""Making a graph from another, node by node."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.ir.names import FreshNames
from irc.ops.base import Op


class Copier:
    """Gives the nodes of `source` in order, for the caller to keep, redefine or add to.

    This puts a Relu between `x` and its users:

        copier = Copier(source)
        for node in copier:
            copier.keep(node)
            if node.name == "x":
                copier.aliases["x"] = copier.add("x_relu", Relu(), "x").name
        graph = copier.finish()
    """

    def __init__(self, source: Graph) -> None:
        self.source = source
        self.graph = Graph(source.name)
        self.aliases: dict[str | None, str] = {}  # what later nodes read in place of a value
        self.names = FreshNames(node.name for node in source)
        self.current: AnyNode  # what is added takes this node's location and origin
        self.width: Facts | None = None  # and this, from a node that must stay in float32
        self._inherited: dict[str, Facts] = {}

    def __iter__(self) -> Iterator[AnyNode]:
        for node in self.source:
            if not self.aliases.keys().isdisjoint(node.inputs):
                node = replace(node, inputs=tuple(self.aliases.get(n, n) for n in node.inputs))
            self.current, self.width = node, None
            if self.source.is_wide(node.name):
                facts = self.source.facts[node.name]
                self.width = Facts(precision=facts.precision, exact=facts.exact)
            yield node

    def keep(self, node: AnyNode) -> AnyNode:
        """Copy a node whose inputs have the types that they had."""
        return self.graph.append(node)

    def define(self, name: str, op: Op, *inputs: str | None) -> AnyNode:
        node = self.graph.add(name, op, inputs, self.current.location, self.current.origin)
        if self.width and not self.graph.is_constant(name):
            self._inherited[name] = self.width
        return node

    def add(self, stem: str, op: Op, *inputs: str | None) -> AnyNode:
        """Define a value that the source does not have, under a free name like `stem`."""
        return self.define(self.names.take(stem), op, *inputs)

    def finish(self, pruned: bool = True, outputs: Iterable[str] | None = None) -> Graph:
        """The copy, by default with the source's outputs; if `pruned`, with only what they need."""
        self.graph.set_outputs(self.source.outputs if outputs is None else outputs)
        graph = self.graph.pruned() if pruned else self.graph
        return graph.with_facts(self._inherited).with_facts_of(self.source)
