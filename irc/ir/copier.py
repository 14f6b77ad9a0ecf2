"""Builds a new graph from an existing one, node by node."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from irc.ir.facts import NO_FACTS, Facts
from irc.ir.graph import AnyNode, Graph, Node
from irc.ir.names import FreshNames
from irc.ops.base import Op
from irc.ops.expanding import BroadcastTo
from irc.ops.indexing import Concat, Gather, Slice
from irc.ops.moves import Cast, Reshape, Transpose
from irc.ops.sources import Const
from irc.tensor import Array, DType, Format

OpT = TypeVar("OpT", bound=Op)


class Copier:
    """Yields the nodes of `source` in order, for the caller to keep, redefine or add to.

    A new node takes the location, the origin and the inherited facts of the node that was
    yielded last. This puts a Relu between `x` and its users:

        copier = Copier(source)
        for node in copier:
            copier.keep(node)
            if node.name == "x":
                copier.aliases["x"] = copier.add(Relu(), node).name
        graph = copier.finish()
    """

    def __init__(self, source: Graph) -> None:
        self.source = source
        self.graph = Graph(source.name)
        self.aliases: dict[str | None, str] = {}  # maps a replaced value to its replacement
        self.names = FreshNames(source.names)
        self.current: AnyNode
        self.inherited = NO_FACTS
        self.newest: AnyNode | None = None  # the last node that `add` made

    def __iter__(self) -> Iterator[AnyNode]:
        for node in self.source:
            yield self.visit(node)

    def visit(self, node: AnyNode) -> AnyNode:
        """Make a node of the source the current one, and return it with its inputs renamed."""
        if not self.aliases.keys().isdisjoint(node.inputs):
            node = replace(node, inputs=tuple(self.aliases.get(n, n) for n in node.inputs))
        self.current, self.inherited, self.newest = node, node.facts.inherited(), None
        return node

    def credit(self, node: AnyNode) -> None:
        """Give the nodes that are added next the source location, origin and facts of `node`.

        A rule calls this when it folds the current node into `node`, such as a scale into a
        convolution.
        """
        self.current, self.inherited = node, node.facts.inherited().over(self.inherited)

    def keep(self, node: AnyNode) -> AnyNode:
        """Copy a node without checking it again. The types of its inputs must not have changed."""
        return self.graph.append(node)

    def define(self, name: str, op: Op, *inputs: str | None) -> AnyNode:
        """Add a node named `name`. If the source has a node of that name, its facts are kept."""
        is_constant = all(self.graph.is_constant(x) for x in inputs if x)
        facts = (NO_FACTS if is_constant else self.inherited).over(self._facts_of(name))
        return self.graph.add(name, op, inputs, self.current.location, self.current.origin, facts)

    def rename_newest(self, name: str) -> AnyNode:
        """Give the node that `add` just made the name and the facts of a node of the source."""
        assert self.newest
        return self.graph.rename_last(name, self.newest.facts.over(self._facts_of(name)))

    def annotate_newest(self, facts: Facts) -> AnyNode:
        """Add facts to the node that `add` just made."""
        assert self.newest
        self.newest = self.graph.rename_last(self.newest.name, facts.over(self.newest.facts))
        return self.newest

    def _facts_of(self, name: str) -> Facts:
        return self.source[name].facts if name in self.source else NO_FACTS

    def add_named(self, stem: str, op: Op, *inputs: str | None) -> AnyNode:
        """Add a node that the source does not have, under a free name that starts with `stem`."""
        return self.define(self.names.take(stem), op, *inputs)

    def add(self, op: OpT, *inputs: AnyNode | None) -> Node[OpT]:
        stem = f"{self.current.origin}_{type(op).__name__.lower()}"
        self.newest = self.add_named(stem, op, *(x.name if x else None for x in inputs))
        return self.newest

    def const(self, values: Array, dtype: DType, format: Format = Format.ND) -> AnyNode:
        return self.add(Const.of(dtype.narrow(values), format, dtype))

    def cast(self, x: AnyNode, dtype: DType) -> AnyNode:
        return x if x.type.dtype is dtype else self.add(Cast(dtype=dtype), x)

    def reshape(self, x: AnyNode, shape: Sequence[int], format: Format = Format.ND) -> AnyNode:
        if (x.type.shape, x.type.format) == (tuple(shape), format):
            return x
        return self.add(Reshape(shape=tuple(shape), format=format), x)

    def transpose(self, x: AnyNode, perm: Sequence[int], format: Format = Format.ND) -> AnyNode:
        if list(perm) == sorted(perm) and x.type.format is format:
            return x
        return self.add(Transpose(perm=tuple(perm), format=format), x)

    def part(self, x: AnyNode, axis: int, first: int, count: int) -> AnyNode:
        """Return a slice of x along `axis`: `count` entries, starting at index `first`."""
        if count == x.type.shape[axis]:
            return x
        return self.add(Slice(starts=(first,), ends=(first + count,), axes=(axis,)), x)

    def broadcast(self, x: AnyNode, shape: Sequence[int]) -> AnyNode:
        return x if x.type.shape == tuple(shape) else self.add(BroadcastTo(shape=tuple(shape)), x)

    def gather(self, x: AnyNode, axis: int, indices: Array) -> AnyNode:
        return self.add(Gather(axis=axis), x, self.const(indices, DType.INT64))

    def concat(self, parts: Sequence[AnyNode], axis: int) -> AnyNode:
        return self.add(Concat(axis=axis), *parts) if len(parts) > 1 else parts[0]

    def finish(self, pruned: bool = True, outputs: Iterable[str] | None = None) -> Graph:
        """Return the new graph.

        Its outputs default to the source's, and `pruned` drops dead nodes.
        """
        self.graph.set_outputs(self.source.outputs if outputs is None else outputs)
        self.graph.stepping = self.source.stepping
        return self.graph.pruned() if pruned else self.graph
