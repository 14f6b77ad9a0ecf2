"""What the parser makes of the text, before any name is looked up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(slots=True)
class Word:
    """A name, or a bare word such as `true` or `SAME`: its place in a call decides which."""

    text: str
    line: int
    column: int


@dataclass(slots=True)
class Literal:
    """A number, a string, or a list of these and of bare words."""

    value: object
    line: int
    column: int


Value: TypeAlias = Word | Literal

_WORD_VALUES = {
    "true": True,
    "false": False,
    "none": None,
    "inf": float("inf"),
    "nan": float("nan"),
}


def as_literal(value: Value) -> object:
    if isinstance(value, Literal):
        return value.value
    return _WORD_VALUES.get(value.text.lower(), value.text)


@dataclass(slots=True)
class TypeSyntax:
    dtype: Word
    dims: Literal
    format: Word | None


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


@dataclass(slots=True)
class Definition:
    """The graph, whose inputs have types, or a user's operator, whose inputs have none."""

    is_graph: bool
    name: Word
    inputs: list[tuple[Word, TypeSyntax | None]]
    statements: list[Statement]
    results: list[Word]
