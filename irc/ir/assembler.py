"""Builds a user's graph, and continues after an error so that independent errors are found too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from irc.diagnostics import Diagnostic, IrcError, Location
from irc.ir.graph import Graph, Node
from irc.ir.verify import type_flaw
from irc.ops.base import Attributes, Op, Unreadable
from irc.tensor import TensorType


def _unreadable(*_: object) -> NoReturn:
    raise Unreadable


class _PoisonType:
    """A placeholder type for a value that had an error. A constraint that reads it is skipped."""

    __getattr__ = __eq__ = __hash__ = __str__ = __repr__ = _unreadable


@dataclass(frozen=True)
class Incomplete:
    """An operator with some invalid attributes.

    Constraints that do not read them are still checked.
    """

    operator: type[Op]
    attributes: Attributes

    def violations(self, types: Sequence[TensorType | None]) -> list[Diagnostic]:
        refused = self.attributes.poisoned & self.operator.__dataclass_fields__.keys()
        members = dict.fromkeys(refused, property(_unreadable))
        op: Op = object.__new__(type(self.operator.__name__, (self.operator,), members))
        vars(op).update(self.attributes.values)
        return op.violations(types)


def warnings_of(graph: Graph, name: str) -> list[Diagnostic]:
    """Return the warnings for one node, with its location. A node that was rejected has none."""
    if name not in graph:
        return []
    node = graph[name]
    found = node.op.warnings(*graph.types(node.inputs))
    return [replace(warning, location=node.location) for warning in found]


class Assembler:
    """Builds a graph and collects its errors.

    `finish` raises them all together, in source order.
    """

    def __init__(self, name: str, add_node: Callable[..., Node[Any]] = Graph.add) -> None:
        self.graph = Graph(name)
        self._add_node = add_node
        self.diagnostics: list[Diagnostic] = []
        self._stand_ins: dict[str, TensorType] = {}  # the declared types of rejected values
        # A value whose type is malformed is reported here, unless a consumer reports a better
        # error.
        self._malformed: dict[str, Diagnostic] = {}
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
        """Add a node if it is valid. Otherwise return its errors, which the caller must report.

        After an error that has already been reported, `op` may be None or an input may be missing
        from the graph.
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
        """Hide a value's type from later checks, because that type may itself be the mistake."""
        self._poisoned.add(name)

    def type_of(self, name: str) -> TensorType | None:
        """Return the type of a value, or None if an earlier error makes it unreliable."""
        if name in self._poisoned:
            return None
        return self.graph[name].type if name in self.graph else self._stand_ins.get(name)

    def flaws(self, names: Iterable[str | None]) -> list[Diagnostic]:
        """Return the errors of those named values whose types are malformed."""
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
        """Check whichever constraints can be checked despite a bad input or attribute."""
        judges = (op if isinstance(op, Op) else op.operator).judges_malformed_types
        judged = {name for name in inputs if judges and name in self._malformed and name}

        def seen(name: str) -> Any:
            return self.graph[name].type if name in judged else self.type_of(name) or _PoisonType()

        types = [None if name is None else seen(name) for name in inputs]
        found = op.violations(types)
        if found:
            self._explained |= judged
        return found
