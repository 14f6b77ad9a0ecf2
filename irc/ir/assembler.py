"""Putting a user's graph together, going on past each error to find the independent ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from irc.diagnostics import Diagnostic, IrcError, Location
from irc.ir.graph import Graph, Node
from irc.ir.verify import type_flaw
from irc.ops.arguments import Attributes
from irc.ops.base import Op, Unreadable
from irc.tensor import TensorType


def _unreadable(*_: object) -> NoReturn:
    raise Unreadable


class _PoisonType:
    """Stands for the type of a value that was refused. A rule that looks at it is skipped."""

    __getattr__ = __eq__ = __hash__ = __str__ = __repr__ = _unreadable


@dataclass(frozen=True)
class Incomplete:
    """An operator with some attributes refused. The rules that do not read those still run."""

    operator: type[Op]
    attributes: Attributes

    def violations(self, types: Sequence[TensorType | None]) -> list[Diagnostic]:
        refused = self.attributes.poisoned & self.operator.__dataclass_fields__.keys()
        members = dict.fromkeys(refused, property(_unreadable))
        op: Op = object.__new__(type(self.operator.__name__, (self.operator,), members))
        vars(op).update(self.attributes.values)
        return op.violations(types)


def warnings_of(graph: Graph, name: str) -> list[Diagnostic]:
    """The warnings about one node, at its location. A node that was refused has none."""
    if name not in graph:
        return []
    node = graph[name]
    found = node.op.warnings(*graph.types(node.inputs))
    return [replace(warning, location=node.location) for warning in found]


class Assembler:
    """Collects diagnostics instead of raising them; `finish` raises them all, in source order."""

    def __init__(self, name: str, add_node: Callable[..., Node[Any]] = Graph.add) -> None:
        self.graph = Graph(name)
        self._add_node = add_node
        self.diagnostics: list[Diagnostic] = []
        self._stand_ins: dict[str, TensorType] = {}  # what refused values were declared to be
        self._malformed: dict[str, Diagnostic] = {}  # reported unless an operator says it better
        self._explained: set[str] = set()
        self._poisoned: set[str] = set()

    def add(
        self,
        name: str,
        op: Op | Incomplete | None,
        inputs: Sequence[str | None],
        location: Location,
        origin: str | None = None,
        declared: TensorType | None = None,
    ) -> list[Diagnostic]:
        """Add a node if it is sound, and return what is wrong with it for the caller to report.

        `op` is None, and an input is not in the graph, after an error that is already reported.
        """
        operands = [operand for operand in inputs if operand is not None]
        sound = all(n in self.graph and n not in self._poisoned for n in operands)
        if sound and isinstance(op, Op):
            try:
                type = self._add_node(self.graph, name, op, inputs, location, origin).type
            except IrcError as refusal:
                found = refusal.diagnostics
            else:
                if flaw := type_flaw(name, type):
                    self._malformed[name] = replace(flaw, location=location)
                    self.poison(name)
                return []
        else:
            found = self._violations_despite_errors(op, inputs) if op else []
        if declared and not type_flaw(name, declared):
            self._stand_ins[name] = declared
        return IrcError(*found).at(location).diagnostics

    def poison(self, name: str) -> None:
        """Keep later rules from reading the type of a value, which may be the mistake."""
        self._poisoned.add(name)

    def type_of(self, name: str) -> TensorType | None:
        """The type of a value, unless an error has left it in doubt."""
        if name in self._poisoned:
            return None
        return self.graph[name].type if name in self.graph else self._stand_ins.get(name)

    def flaws(self, names: Iterable[str | None]) -> list[Diagnostic]:
        """What is malformed in the types of these values."""
        return [self._malformed[name] for name in names if name in self._malformed]

    def finish(self, outputs: Iterable[str]) -> Graph:
        unexplained = self.flaws(name for name in self._malformed if name not in self._explained)
        if found := self.diagnostics + unexplained:
            raise IrcError(
                *sorted(dict.fromkeys(found), key=lambda d: (d.line or 0, d.column or 0))
            )
        self.graph.set_outputs(outputs)
        return self.graph

    def _violations_despite_errors(
        self, op: Op | Incomplete, inputs: Sequence[str | None]
    ) -> list[Diagnostic]:
        judges = (op if isinstance(op, Op) else op.operator).judges_malformed_types
        judged = {name for name in inputs if judges and name in self._malformed and name}

        def seen(name: str) -> Any:
            return self.graph[name].type if name in judged else self.type_of(name) or _PoisonType()

        types = [None if name is None else seen(name) for name in inputs]
        found = op.violations(types)
        if found:
            self._explained |= judged
        return found
