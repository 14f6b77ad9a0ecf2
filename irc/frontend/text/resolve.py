"""Resolves the names in every definition of a .ir file, even those that the graph never calls."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from irc.diagnostics import Diagnostic, IrcError, Location, error, listing, suggestion
from irc.frontend.text.calls import Binder, Bound, Call, Given
from irc.frontend.text.source import Source
from irc.frontend.text.tree import Definition, Statement, Value, Word, as_literal, words_in
from irc.ir.assembler import Incomplete
from irc.ops.base import Signature
from irc.ops.registry import operator_named
from irc.ops.sources import Const, Data
from irc.ops.values import shown

UNDEFINED = ""  # A name that no value has. It replaces an input whose error is already reported.
# These limit "did you mean" hints, because finding the nearest name is slow.
_MAX_SUGGESTIONS, _MAX_CANDIDATES = 50, 1000


@dataclass(slots=True)
class Step:
    """A statement whose operator and input names have been resolved."""

    targets: list[str]
    inputs: list[str | None]
    location: Location
    bound: Bound
    callee: Body | None = None  # The user-defined operator that is called, if it is one.
    # This is set if the statement names attributes of the enclosing operator, and so must be bound
    # again at each call.
    call: Call | None = None


@dataclass(eq=False)
class Body:
    """A resolved user-defined operator, or the graph. The graph's inputs are its first steps."""

    name: str
    location: Location
    inputs: list[str]
    results: list[str]
    defaults: dict[str, tuple[Word, Value]]  # The default value of each attribute.
    steps: list[Step] = field(default_factory=list)


@dataclass
class Module:
    graph: Body
    operators: list[Body]
    binder: Binder
    diagnostics: list[Diagnostic]
    warnings: list[Diagnostic] = field(default_factory=list)  # `inline` adds these.


def resolve(definitions: list[Definition], source: Source) -> Module:
    return _Resolver(source).module(definitions)


class _Resolver:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._binder = Binder(source)
        self._operators: dict[str, Body] = {}
        self._diagnostics: list[Diagnostic] = []
        self._defined: dict[str, Word] = {}  # The names defined so far in the current definition.
        self._defined_anywhere: dict[str, Word] = {}
        # The current definition's attributes. All map to None, since values come only with a call.
        self._attributes: dict[str, Given | None] = {}

    def module(self, definitions: list[Definition]) -> Module:
        bodies = [self._declare(definition) for definition in definitions]
        for definition, body in zip(definitions, bodies, strict=True):
            self._fill(body, definition)
        graphs = [body for body, d in zip(bodies, definitions, strict=True) if d.is_graph]
        for extra in graphs[1:]:
            message = f"a file holds one graph, and {graphs[0].name} came first"
            self._diagnostics.append(Diagnostic("graph-count", message, extra.location))
        if not graphs:
            message = "there is no graph here; write graph NAME(x: float16[1, 8]) { ... return y }"
            missing = Diagnostic("graph-count", message, self._source.at(1, 1))
            raise IrcError(missing, *self._diagnostics)
        return Module(graphs[0], list(self._operators.values()), self._binder, self._diagnostics)

    def _declare(self, definition: Definition) -> Body:
        name = definition.name
        inputs = [word.text for word, _ in definition.inputs]
        results = [word.text for word in definition.results]
        defaults = {word.text: (word, value) for word, value in definition.attributes}
        body = Body(name.text, self._source.of(name), inputs, results, defaults)
        if not definition.is_graph:
            first = self._operators.setdefault(name.text, body)
            if first is not body:
                message = f"{name.text} is already defined, on line {first.location.line}"
                self._report("duplicate-name", message, name)
        return body

    def _fill(self, body: Body, definition: Definition) -> None:
        self._defined = {}
        self._defined_anywhere = {w.text: w for s in definition.statements for w in s.targets}
        for word, syntax in definition.inputs:
            type = self._binder.type_of(syntax, {}, self._diagnostics)
            if self._define(word) and syntax:
                data = Data(type=type) if type else None
                body.steps.append(Step([word.text], [], self._source.of(word), Bound(data)))
        self._define_attributes(definition)
        for statement in definition.statements:
            step = self._step(statement)
            are_new = [self._define(word) for word in statement.targets]
            if all(are_new):
                body.steps.append(step)
        returned = set()
        for word in definition.results:
            if self._use(word) != UNDEFINED and definition.is_graph and word.text in returned:
                self._report("duplicate-name", f"{word.text} is returned twice", word)
            returned.add(word.text)

    def _define_attributes(self, definition: Definition) -> None:
        self._attributes = {w.text: None for w, _ in definition.attributes if self._define(w)}
        if definition.attributes and definition.inputs:
            (first, _), (last, _) = definition.attributes[0], definition.inputs[-1]
            if (first.line, first.column) < (last.line, last.column):
                message = f"inputs come before attributes; move {last.text}, or give it a default"
                self._report("argument-order", message, last)

    def _step(self, statement: Statement) -> Step:
        location = self._source.of(statement.callee)
        step = Step([word.text for word in statement.targets], [], location, Bound())
        call = Call(None, {}, statement.type, location)
        try:
            self._call(statement, step, call)
        except IrcError as refusal:
            self._diagnostics += refusal.at(location).diagnostics
        step.bound = self._binder.bind(call, self._attributes)
        self._diagnostics += step.bound.diagnostics
        if self._attributes and not step.bound.diagnostics:
            words = (word for value in statement.values for word in words_in(value))
            step.call = call if any(word.text in self._attributes for word in words) else None
        # An unknown attribute may be a misspelt input, which must not also be reported as missing.
        if isinstance(op := step.bound.op, Incomplete):
            for position, role in enumerate(op.operator.signature.names):
                is_misspelt = role in op.attributes.poisoned and step.bound.diagnostics
                if is_misspelt and step.inputs[position] is None:
                    step.inputs[position] = UNDEFINED
        return step

    def _call(self, statement: Statement, step: Step, call: Call) -> None:
        positional, named = self._arguments(statement)
        name = statement.callee.text
        others = self._operators if self._can_suggest else ()
        callee = self._operators.get(name) or operator_named(name, others)
        results = len(callee.results) if isinstance(callee, Body) else 1
        if len(step.targets) != results:
            gives = "1 result" if results == 1 else f"{results} results"
            raise error("result-count", f"{name} gives {gives}, not {len(step.targets)}")
        if statement.type and results > 1:
            call.type = None
            raise error(
                "result-count", f"{name} gives {results} results, which one type cannot fit"
            )
        if isinstance(callee, Body):
            signature = Signature(tuple(callee.inputs), (), None)
            if callee.defaults and UNDEFINED in positional[len(callee.inputs) :]:
                # An attribute was given by position, as in Leak(x, 0.1). That error is already
                # reported.
                return
            step.inputs = self._inputs(signature, positional, named)
            self._check_attribute_names(callee, named)
            if mismatch := signature.mismatch(step.inputs):
                raise error("input-count", f"{name} {mismatch}")
            step.callee = callee
        elif callee is Const:
            if positional:
                raise error("input-count", "Const has no inputs; write value=, file= or seed=")
            call.operator = Const
        else:
            step.inputs = self._inputs(callee.signature, positional, named, callee.kinds())
            call.operator = callee
        call.attributes = named

    def _check_attribute_names(self, callee: Body, named: dict[str, tuple[Word, Value]]) -> None:
        known = [*callee.inputs, *callee.defaults]
        found = []
        for key, (word, _) in named.items():
            if key not in callee.defaults:
                hint = suggestion(key, known) or f"; it takes {listing(known, 'and')}"
                message = f"{callee.name} has no input or attribute named {key}{hint}"
                found.append(Diagnostic("unknown-attribute", message, self._source.of(word)))
        if found:
            raise IrcError(*found)

    def _arguments(self, statement: Statement) -> tuple[list[str], dict[str, tuple[Word, Value]]]:
        positional = []
        named: dict[str, tuple[Word, Value]] = {}
        for argument in statement.arguments:
            if argument.name is None:
                if named:
                    message = "inputs by position come before everything that is given by name"
                    raise error("argument-order", message, self._source.of(argument.value))
                positional.append(self._use(argument.value))
            elif argument.name.text in named:
                message = f"{argument.name.text} is given twice"
                self._report("duplicate-argument", message, argument.name)
            else:
                named[argument.name.text] = argument.name, argument.value
        return positional, named

    def _inputs(
        self,
        signature: Signature,
        positional: Sequence[str],
        named: dict[str, tuple[Word, Value]],
        attributes: Container[str] = (),
    ) -> list[str | None]:
        """Return the call's inputs in order, removing those given by name from `named`."""
        inputs: list[str | None] = [*positional, *[None] * (len(signature.names) - len(positional))]
        for position, role in enumerate(signature.names):
            if role in named and (role not in attributes or self._is_tensor(named[role][1])):
                word, value = named.pop(role)
                if inputs[position] is not None:
                    message = f"{role} is given twice: by position, and here by name"
                    self._report("duplicate-argument", message, word)
                inputs[position] = self._use(value)
        return inputs

    def _is_tensor(self, value: Value) -> bool:
        return isinstance(value, Word) and value.text not in self._attributes

    def _define(self, word: Word) -> bool:
        first = self._defined.setdefault(word.text, word)
        if first is not word:
            message = f"{word.text} is already defined, on line {first.line}; choose a new name"
            self._report("duplicate-name", message, word)
        return first is word

    def _use(self, value: Value) -> str:
        if not isinstance(value, Word):
            fix = "name a Const(value=...) first, or give an attribute by its name"
            message = f"an input is the name of a value, not {shown(as_literal(value))}; {fix}"
            self._report("input-type", message, value)
        elif value.text in self._attributes:
            fix = f"make a value of it with Const(value={value.text})"
            self._report("input-type", f"{value.text} is an attribute, not a tensor; {fix}", value)
        elif value.text in self._defined:
            return value.text
        elif later := self._defined_anywhere.get(value.text):
            message = f"{value.text} is used before its definition, on line {later.line}"
            self._report("undefined-name", message, value)
        else:
            recent = itertools.islice(reversed(self._defined), _MAX_CANDIDATES)
            hint = suggestion(value.text, recent) if self._can_suggest else ""
            self._report("undefined-name", f"{value.text} is not defined{hint}", value)
        return UNDEFINED

    @property
    def _can_suggest(self) -> bool:
        return len(self._diagnostics) < _MAX_SUGGESTIONS

    def _report(self, rule: str, message: str, value: Value) -> None:
        self._diagnostics.append(Diagnostic(rule, message, self._source.of(value)))
