"""Evaluates a statement's attributes and declared type, which may name enclosing attributes.

In `op Leak(x, slope=0.5) { y = LeakyRelu(x, negative_slope=slope) return y }` the statement names
`slope`, so its `Call` is bound again at each use of Leak. Any other statement is bound only once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TypeAlias

from irc.diagnostics import Diagnostic, IrcError, Location
from irc.frontend.text.constants import load_constant, read_constant
from irc.frontend.text.source import Source
from irc.frontend.text.tree import Items, TypeSyntax, Value, Word, as_literal, words_in
from irc.frontend.types import tensor_type
from irc.ir.assembler import Incomplete
from irc.ops.base import Op, sort_attributes
from irc.ops.registry import current_attributes
from irc.ops.sources import Const
from irc.tensor import TensorType


@dataclass(frozen=True, slots=True)
class Given:
    """An attribute's value, and the location at which the user wrote it."""

    value: object
    location: Location


# None marks an attribute whose value is not known.
Attributes: TypeAlias = Mapping[str, Given | None]


@dataclass(slots=True)
class Call:
    """A statement's operator, attributes and declared type, before they are evaluated."""

    operator: type[Op] | None  # This is None for a user-defined operator, and after an error.
    attributes: dict[str, tuple[Word, Value]]
    type: TypeSyntax | None
    location: Location


@dataclass(slots=True)
class Bound:
    op: Op | Incomplete | None = None
    attributes: dict[str, Given | None] = field(default_factory=dict)
    declared: TensorType | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def placed(self, found: Diagnostic) -> Diagnostic:
        """Move a diagnostic to the attribute that it is about, if the user wrote that attribute."""
        written = filter(None, map(self.attributes.get, found.subjects))
        return next((replace(found, location=given.location) for given in written), found)


class Binder:
    def __init__(self, source: Source) -> None:
        self._source = source
        # An array that several statements name is read only once.
        self._load = cache(partial(load_constant, source.folder))

    def bind(self, call: Call, outer: Attributes) -> Bound:
        """Evaluate `call`, given the attributes `outer` of the enclosing user-defined operator.

        Anything that depends on an unknown attribute of `outer` is left unknown, with no error.
        """
        bound = Bound()
        for key, (word, value) in call.attributes.items():
            bound.attributes[key] = self.given(value, word, outer, bound.diagnostics)
        bound.declared = self.type_of(call.type, outer, bound.diagnostics)
        known = {key: given.value for key, given in bound.attributes.items() if given}
        try:
            if call.operator is Const:
                if all(bound.attributes.values()) and (bound.declared or not call.type):
                    bound.op = read_constant(known, bound.declared, self._load)
            elif call.operator:
                bound.op = self._operator(call.operator, call, known, bound)
        except IrcError as refusal:
            bound.diagnostics += map(bound.placed, refusal.at(call.location).diagnostics)
        return bound

    def given(
        self, value: Value, place: Value, outer: Attributes, found: list[Diagnostic]
    ) -> Given | None:
        """Evaluate `value`, substituting each attribute of `outer` that it names.

        Returns None if such an attribute is unknown or invalid. Errors are appended to `found`.
        """
        if isinstance(value, Word) and value.text in outer:
            return outer[value.text]
        entries = {}
        for word in words_in(value) if outer and isinstance(value, Items) else ():
            if word.text not in outer:
                continue
            if (entry := outer[word.text]) is None:
                return None
            # Lists may not nest, or each level of user-defined operators could double a list's
            # size.
            if isinstance(entry.value, list):
                message = f"{word.text} is an entry of a list on line {word.line}, so it must be "
                found.append(Diagnostic("attribute-type", f"{message}one value", entry.location))
                return None
            entries[word.text] = entry.value
        return Given(as_literal(value, entries), self._source.of(place))

    def type_of(
        self, syntax: TypeSyntax | None, outer: Attributes, found: list[Diagnostic]
    ) -> TensorType | None:
        if syntax is None:
            return None
        parts = []
        for part in syntax.parts:
            if isinstance(part, Word) and part.text not in outer:
                parts.append(Given(part.text, self._source.of(part)))
            elif given := self.given(part, part, outer, found):
                parts.append(given)
            else:
                return None
        dtype, dims, format, *_ = *(part.value for part in parts), "ND"
        try:
            return tensor_type(dtype, dims, format, lambda index: parts[index].location)
        except IrcError as refusal:
            found += refusal.diagnostics
            return None

    def _operator(
        self, operator: type[Op], call: Call, known: dict[str, object], bound: Bound
    ) -> Op | Incomplete:
        unknown = bound.attributes.keys() - known.keys()
        if not unknown:
            try:
                return operator(**current_attributes(operator, known))
            except IrcError:
                if not sort_attributes(operator, known).errors:
                    raise
        attributes = sort_attributes(operator, dict.fromkeys(bound.attributes) | known)
        attributes.poisoned |= unknown
        for key, found in attributes.errors.items():
            if key not in call.attributes:
                bound.diagnostics.append(replace(found, location=call.location))
            elif key not in operator.kinds():
                bound.diagnostics.append(
                    replace(found, location=self._source.of(call.attributes[key][0]))
                )
            elif given := bound.attributes[key]:
                bound.diagnostics.append(replace(found, location=given.location))
        return Incomplete(operator, attributes)
