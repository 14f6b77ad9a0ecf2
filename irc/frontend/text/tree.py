"""The syntax tree of a .ir file, before any name is resolved."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(slots=True)
class Word:
    """An identifier. Its position decides whether it names a value or is a literal like `SAME`."""

    text: str
    line: int
    column: int


@dataclass(slots=True)
class Literal:
    """A number, a string, or a flat list of numbers."""

    value: object
    line: int
    column: int


@dataclass(slots=True)
class Items:
    """A list that is not a flat list of numbers, such as a nested list or one of names."""

    items: list[Value]
    line: int
    column: int


Value: TypeAlias = Word | Literal | Items

_WORD_VALUES = {
    "true": True,
    "false": False,
    "none": None,
    "inf": float("inf"),
    "nan": float("nan"),
}


def as_literal(value: Value, named: Mapping[str, object] = {}) -> object:
    """Convert a syntax value to a Python value, replacing each word that is in `named`."""
    if isinstance(value, Literal):
        return value.value
    if isinstance(value, Items):
        return [as_literal(item, named) for item in value.items]
    if value.text in named:
        return named[value.text]
    return _WORD_VALUES.get(value.text.lower(), value.text)


def words_in(value: Value) -> Iterator[Word]:
    if isinstance(value, Word):
        yield value
    elif isinstance(value, Items):
        for item in value.items:
            yield from words_in(item)


@dataclass(slots=True)
class TypeSyntax:
    dtype: Word
    dims: Literal | Items
    format: Word | None

    @property
    def parts(self) -> list[Value]:
        return [self.dtype, self.dims, *filter(None, [self.format])]


@dataclass(slots=True)
class Argument:
    name: Word | None
    value: Value


@dataclass(slots=True)
class Statement:
    targets: list[Word]
    callee: Word
    arguments: list[Argument]
    type: TypeSyntax | None

    @property
    def values(self) -> list[Value]:
        """The values of the statement's arguments, followed by the parts of its declared type."""
        return [argument.value for argument in self.arguments] + (
            self.type.parts if self.type else []
        )


@dataclass(slots=True)
class Definition:
    """A `graph` definition, whose inputs have types, or an `op` definition, whose inputs do not."""

    is_graph: bool
    name: Word
    inputs: list[tuple[Word, TypeSyntax | None]]
    # The attributes of an `op` definition, each with its default.
    attributes: list[tuple[Word, Value]]
    statements: list[Statement] = field(default_factory=list)
    results: list[Word] = field(default_factory=list)
