"""Defines passes and stages, and the rewriter that builds a pass out of small rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeAlias, TypeVar, cast

from irc.ir.copier import Copier
from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ir.target import Target
from irc.ops.base import Op
from irc.ops.moves import Identity
from irc.ops.sources import Const
from irc.ops.traits import is_move
from irc.options import Options
from irc.passes.analysis.ranges import Ranges
from irc.program.measurement import Measurement
from irc.tensor import Array, DType

OpClasses: TypeAlias = type[Op] | tuple[type[Op], ...]
RuleFunction: TypeAlias = Callable[["Rewriter", AnyNode], AnyNode | None]
Condition: TypeAlias = Callable[["Rewriter", AnyNode], bool]
Result = TypeVar("Result")


@dataclass(frozen=True)
class PassContext:
    """The user's options, and the target that answers a pass's questions about the chip."""

    options: Options
    target: Target
    measurement: Measurement = field(default_factory=Measurement)  # The passes add to this.


@dataclass(frozen=True)
class Pass:
    """A named graph rewrite. `run` must return the same graph object if it changes nothing."""

    name: str
    summary: str
    run: Callable[[Graph, PassContext], Graph]
    accuracy: Accuracy = Accuracy.EXACT
    requires: tuple[Pass, ...] = ()  # These run first when the pass is asked for by name.
    after: tuple[str, ...] = ()  # The pass does not need these, but must not run before them.


@dataclass(frozen=True)
class Stage:
    """A list of passes that run in order if `applies` holds, and are otherwise all skipped."""

    name: str
    applies: Callable[[Graph, Options], bool]
    passes: Sequence[Pass]


@dataclass(frozen=True)
class Rule:
    """A rewrite for nodes of the operators in `on`. `apply` returns the replacement, or None."""

    on: OpClasses
    apply: RuleFunction


def _always(rw: Rewriter, node: AnyNode) -> bool:
    return True


def rule(on: OpClasses = Op) -> Callable[[RuleFunction], Rule]:
    return lambda apply: Rule(on, apply)


def lowering_rule(on: OpClasses, when: Condition = _always) -> Callable[[RuleFunction], Rule]:
    """Like `rule`, but only for nodes that compute at run time, on known and non-empty shapes.

    The node must also satisfy `when`.
    """

    def guarded(apply: RuleFunction, rw: Rewriter, node: AnyNode) -> AnyNode | None:
        types = [node.type, *(rw.graph[name].type for name in node.operands)]
        sized = all(dim > 0 for type in types for dim in type.shape)
        runs = not all(map(rw.graph.is_constant, node.operands))
        return apply(rw, node) if sized and runs and when(rw, node) else None

    return lambda apply: Rule(on, partial(guarded, apply))


def in_float16(rw: Rewriter, node: AnyNode) -> bool:
    """Whether the node reads its first operand as float16. Rules use this as their `when`."""
    return rw.computes_in_float16(rw.input(node).type.dtype)


def rewriting(*rules: Rule, repeat: bool = False) -> Callable[[Graph, PassContext], Graph]:
    """Build a pass's `run` from rules. The first rule that matches a node replaces it.

    With `repeat`, the graph is rewritten again and again until no rule matches.
    """

    def run(graph: Graph, context: PassContext) -> Graph:
        rewritten = Rewriter(graph, context).walk(rules)
        while repeat and rewritten is not graph:
            graph, rewritten = rewritten, Rewriter(rewritten, context).walk(rules)
        return rewritten

    return run


class Rewriter(Copier):
    """Copies a graph in order, and lets rules replace nodes on the way.

    A rule sees a node whose inputs are already rewritten, and may look back through them. The
    replacement takes the node's name. Nodes that are left without a use are dropped at the end.
    Until a rule adds or replaces a node, `graph` is the source itself and nothing is copied.
    """

    def __init__(self, source: Graph, context: PassContext) -> None:
        super().__init__(source)
        self.graph = source
        self.options, self.target = context.options, context.target
        self.ranges = Ranges(source)
        self._uses_gained: Counter[str] = Counter()
        self._visited = 0
        self._analyses: dict[Callable[[Graph], Any], Any] = {}

    def analysis(self, analyse: Callable[[Graph], Result]) -> Result:
        """Return `analyse(source)`, which is computed once, when a rule first asks for it."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self.source)
        return cast(Result, self._analyses[analyse])

    def computes_in_float16(self, dtype: DType) -> bool:
        """Whether the current node would compute values of this declared dtype in float16."""
        narrows = self.options.computes_in_float16(dtype) and not self.inherited.float32
        return narrows or dtype is DType.FLOAT16

    def input(self, node: AnyNode, position: int = 0) -> AnyNode:
        """Return the producer of the input at `position`, which must not be an omitted one."""
        return self.graph[node.inputs[position] or ""]

    def inputs(self, node: AnyNode) -> list[AnyNode | None]:
        """The producers of all inputs, with None for each optional one that is left out."""
        absent = [None] * (len(node.op.signature.names) - len(node.inputs))
        return [None if name is None else self.graph[name] for name in (*node.inputs, *absent)]

    def operands(self, node: AnyNode) -> list[AnyNode]:
        """The producers of the inputs that are given."""
        return [self.graph[name] for name in node.operands]

    def rewritten(self, name: str) -> AnyNode:
        """Return the node that has replaced an earlier node of the source, or that node's copy."""
        return self.graph[self.aliases.get(name, name)]

    def used_once(self, node: AnyNode) -> bool:
        """Whether `node` has a single use, so that the current node can absorb it.

        It is also False if just one of the two must stay in float32, since those must not be fused.
        """
        computes = node.name in self.source and not (is_move(node.op) or self.is_constant(node))
        if computes and bool(node.facts.float32) != bool(self.inherited.float32):
            return False
        known = self.source.use_count(node.name) if node.name in self.source else 1
        return known + self._uses_gained[node.name] == 1

    def is_constant(self, node: AnyNode) -> bool:
        return self.graph.is_constant(node.name)

    def values(self, node: AnyNode) -> Array:
        """Return a constant node's elements as an array that numpy can compute with."""
        return self.graph.constant(node.name).values

    def is_all(self, node: AnyNode, number: float) -> bool:
        return self.is_constant(node) and bool((self.values(node) == number).all())

    def absorb_back_to(self, x: AnyNode) -> None:
        """Record that the replacement absorbs all the nodes between x and the current one.

        If the user asked to keep any of those in float16 or float32, that applies to the
        replacement.
        """
        for name in self.graph.ancestry(self.current.operands, stop=[x.name]):
            self.inherited = self.inherited.over(Facts(kept_in=self.graph[name].facts.kept_in))

    def define(self, name: str, op: Op, *inputs: str | None) -> AnyNode:
        self._start_copying()
        return super().define(name, op, *inputs)

    def _start_copying(self) -> None:
        if self.graph is self.source:
            self.graph = self.ranges.graph = Graph(self.source.name)
            for node in islice(self.source, self._visited):
                self.keep(node)

    def walk(self, rules: Sequence[Rule]) -> Graph:
        """Apply the rules once to each node. Return the source itself if nothing changed."""
        operators = {type(node.op) for node in self.source}
        rules_for = {op: [rule for rule in rules if issubclass(op, rule.on)] for op in operators}
        changed = False
        for position, node in enumerate(self.source):
            self._visited = position
            for candidate in rules_for[type(node.op)]:
                if replacement := candidate.apply(self, current := self.visit(node)):
                    changed |= self._substitute(current, replacement)
                    break
            else:
                if self.graph is not self.source:
                    self.keep(self.visit(node))
        return self.finish() if changed else self.source

    def _substitute(self, node: AnyNode, replacement: AnyNode) -> bool:
        """Replace `node` with `replacement`, and return whether that changed the graph."""
        self._start_copying()
        wanted, got = node.type, replacement.type
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{got} replaces {wanted}"
        if got.format is not wanted.format:
            keep_order = tuple(range(wanted.rank))  # A transpose works with unknown dims too.
            retag = self.reshape if wanted.is_static else self.transpose
            shape = wanted.shape if wanted.is_static else keep_order
            replacement = retag(replacement, shape, wanted.format)
        if replacement is not self.newest:
            if not self.source.is_output(node.name):
                self.aliases[node.name] = replacement.name
                self._uses_gained[replacement.name] += self.source.use_count(node.name) - 1
                return True
            self.add(Identity(), replacement)
        return self.rename_newest(node.name) != node or isinstance(node.op, Const)
