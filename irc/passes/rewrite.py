"""What a pass is, and the walk that makes one out of small rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from irc.ir.copier import Copier
from irc.ir.graph import AnyNode, Graph, Node
from irc.ir.record import Accuracy
from irc.ir.target import Target
from irc.ops.base import Op
from irc.ops.moves import Cast, Identity, Reshape, Transpose
from irc.ops.sources import Const
from irc.ops.traits import is_move
from irc.options import Options
from irc.passes.analysis.ranges import Ranges
from irc.tensor import Array, DType, Format

OpT = TypeVar("OpT", bound=Op)
OpClasses: TypeAlias = type[Op] | tuple[type[Op], ...]
RuleFunction: TypeAlias = Callable[["Rewriter", AnyNode], AnyNode | None]


@dataclass(frozen=True)
class PassContext:
    """What the user has asked for, and the chip to ask in turn."""

    options: Options
    target: Target


@dataclass(frozen=True)
class Pass:
    """`run` returns the graph that it was given if it has nothing to change."""

    name: str
    summary: str
    run: Callable[[Graph, PassContext], Graph]
    accuracy: Accuracy = Accuracy.EXACT
    requires: tuple[Pass, ...] = ()  # run first when the pass is asked for by name
    after: tuple[str, ...] = ()  # it works without these passes, but they cannot follow it


@dataclass(frozen=True)
class Rule:
    """Given a node of the operators `on`, `apply` returns what replaces it, or None."""

    on: OpClasses
    apply: RuleFunction


def rule(on: OpClasses = Op) -> Callable[[RuleFunction], Rule]:
    return lambda apply: Rule(on, apply)


def lowering_rule(on: OpClasses) -> Callable[[RuleFunction], Rule]:
    """A rule for work that is left to run: not constant, with shapes known and none empty."""

    def declare(apply: RuleFunction) -> Rule:
        def guarded(rw: Rewriter, node: AnyNode) -> AnyNode | None:
            types = [node.type, *(rw.graph[name].type for name in node.operands)]
            sized = all(dim > 0 for type in types for dim in type.shape)
            runs = not all(map(rw.graph.is_constant, node.operands))
            return apply(rw, node) if sized and runs else None

        return Rule(on, guarded)

    return declare


def rewriting(*rules: Rule, repeat: bool = False) -> Callable[[Graph, PassContext], Graph]:
    """A pass's `run`: offer each node to the rules, and with `repeat` go on until none applies."""

    def run(graph: Graph, context: PassContext) -> Graph:
        rewritten = Rewriter(graph, context).walk(rules)
        while repeat and rewritten is not graph:
            graph, rewritten = rewritten, Rewriter(rewritten, context).walk(rules)
        return rewritten

    return run


class Rewriter:
    """Copies a graph in order, letting rules replace nodes on the way.

    A rule sees a node whose inputs are already rewritten, and may look back through them. What
    it adds takes that node's location and origin, and the replacement takes its name. Nodes that
    are left without a use are dropped at the end.
    """

    def __init__(self, source: Graph, context: PassContext) -> None:
        self._copier = Copier(source)
        self.source, self.graph = source, self._copier.graph
        self._options, self.target = context.options, context.target
        self._uses_gained: Counter[str] = Counter()
        self._newest: AnyNode | None = None
        self.ranges = Ranges(self.graph, source.facts)

    @property
    def is_wide(self) -> bool:
        """Whether the node at hand must stay in float32."""
        return self._copier.width is not None

    @property
    def options(self) -> Options:
        """The user's; but for a node that must stay in float32, with the precision tf32."""
        return self._options.widened if self.is_wide else self._options

    def input(self, node: AnyNode, position: int = 0) -> AnyNode:
        """The producer of an input that is there."""
        return self.graph[node.inputs[position] or ""]

    def inputs(self, node: AnyNode) -> list[AnyNode | None]:
        """The producers of all inputs, with None for each optional one that is left out."""
        absent = [None] * (len(node.op.signature.names) - len(node.inputs))
        return [None if name is None else self.graph[name] for name in (*node.inputs, *absent)]

    def rewritten(self, name: str) -> AnyNode:
        """What stands for an earlier node of the source."""
        return self.graph[self._copier.aliases.get(name, name)]

    def used_once(self, node: AnyNode) -> bool:
        """Whether absorbing `node` into its user would leave nobody else needing it.

        A node that must stay in float32 and one that need not are never joined.
        """
        computes = node.name in self.source and not (is_move(node.op) or self.is_constant(node))
        if computes and self.source.is_wide(node.name) != self.is_wide:
            return False
        known = self.source.use_count(node.name) if node.name in self.source else 1
        return known + self._uses_gained[node.name] == 1

    def is_constant(self, node: AnyNode) -> bool:
        return self.graph.is_constant(node.name)

    def values(self, node: AnyNode) -> Array:
        """A constant's elements, as numbers to compute with."""
        return self.graph.constant(node.name).values

    def is_all(self, node: AnyNode, number: float) -> bool:
        return self.is_constant(node) and bool((self.values(node) == number).all())

    def credit(self, node: AnyNode) -> None:
        """Give what is added next the location and origin of `node`, which absorbs its user."""
        self._copier.current = node

    def add(self, op: OpT, *inputs: AnyNode | None) -> Node[OpT]:
        stem = f"{self._copier.current.origin}_{type(op).__name__.lower()}"
        self._newest = self._copier.add(stem, op, *(x.name if x else None for x in inputs))
        return self._newest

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

    def walk(self, rules: Sequence[Rule]) -> Graph:
        if not any(isinstance(node.op, rule.on) for node in self.source for rule in rules):
            return self.source
        changed = False
        for node in self._copier:
            self._newest = None
            offers = (rule.apply(self, node) for rule in rules if isinstance(node.op, rule.on))
            if replacement := next(filter(None, offers), None):
                changed |= self._substitute(node, replacement)
            else:
                self._copier.keep(node)
        return self._copier.finish() if changed else self.source

    def _substitute(self, node: AnyNode, replacement: AnyNode) -> bool:
        """Let `replacement` stand for `node`, and say whether that differs from what was there."""
        wanted, got = node.type, replacement.type
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{got} replaces {wanted}"
        if got.format is not wanted.format:
            keep_order = tuple(range(wanted.rank))  # unlike a reshape, this suits unknown dims too
            retag = self.reshape if wanted.is_static else self.transpose
            shape = wanted.shape if wanted.is_static else keep_order
            replacement = retag(replacement, shape, wanted.format)
        if replacement is not self._newest:
            if not self.source.is_output(node.name):
                self._copier.aliases[node.name] = replacement.name
                self._uses_gained[replacement.name] += self.source.use_count(node.name) - 1
                return True
            self.add(Identity(), replacement)
        renamed = self.graph.rename_last(node.name)
        return isinstance(node.op, Const) or renamed != node
