"""Converts the attribute values given to an operator, with a diagnostic for each bad one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from irc.diagnostics import Diagnostic, listing, nearest, suggestion
from irc.ops.values import Kind, field_kinds, shown


class Inputs(Protocol):
    @property
    def names(self) -> tuple[str, ...]: ...


class Declared(Protocol):
    """The parts of an operator class that converting its attributes needs."""

    name: str
    __dataclass_fields__: dict[str, dataclasses.Field[Any]]

    @property
    def signature(self) -> Inputs: ...


@dataclass
class Attributes:
    """The attributes given to an operator, split into converted values and errors."""

    values: dict[str, Any]
    errors: dict[str, Diagnostic]  # The key is the attribute's name as the user wrote it.
    poisoned: set[str]  # The attributes that have no usable value because of those errors.


def sort_attributes(cls: Declared, given: Mapping[str, Any]) -> Attributes:
    kinds = field_kinds(cls)
    found = Attributes({}, {}, set())
    for name, value in given.items():
        if name not in kinds:
            found.errors[name] = _unknown_attribute(cls, name)
            found.poisoned.add(
                nearest(name, [n for n in (*kinds, *cls.signature.names) if n not in given]) or name
            )
            continue
        is_default = value is cls.__dataclass_fields__[name].default
        try:
            found.values[name] = value if is_default else kinds[name].convert(value)
        except (ValueError, OverflowError) as failure:
            found.errors[name] = _wrong_value(name, value, kinds[name], failure)
            found.poisoned.add(name)
    for name, kind in kinds.items():
        field = cls.__dataclass_fields__[name]
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and name not in given and name not in found.poisoned:
            message = f"{cls.name} needs the attribute {name}: {kind.description}"
            found.errors[name] = Diagnostic("missing-attribute", message)
            found.poisoned.add(name)
    return found


def _unknown_attribute(cls: Declared, name: str) -> Diagnostic:
    known = field_kinds(cls)
    hint = suggestion(name, [*known, *cls.signature.names]) or f"; it has {listing(known, 'and')}"
    if name in cls.signature.names:
        hint = f"; {name} is an input, which takes a tensor"
    return Diagnostic("unknown-attribute", f"{cls.name} has no attribute named {name}{hint}")


def _wrong_value(name: str, value: Any, kind: Kind, failure: Exception) -> Diagnostic:
    if isinstance(failure, OverflowError):
        return Diagnostic("int64-overflow", f"{name} holds a number that does not fit in 64 bits")
    hint = suggestion(value, kind.spellings) if isinstance(value, str) else ""
    message = f"{name} must be {kind.description}, not {shown(value)}{hint}"
    return Diagnostic("attribute-type", message)
