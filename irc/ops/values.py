"""Converts attribute values from what users write to their annotated types, and to JSON."""

from __future__ import annotations

import math
import numbers
import reprlib
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from irc.diagnostics import listing
from irc.tensor import INT64_MAX, NamedEnum

# These are written as strings, since JSON has no such numbers.
_NOT_FINITE = ("inf", "-inf", "nan")


@dataclass(frozen=True)
class Kind:
    """An attribute's type: its description for errors, and the function that converts to it.

    `convert` raises ValueError for a wrong value, and OverflowError for one beyond 64 bits.
    """

    description: str
    convert: Callable[[Any], Any]
    spellings: tuple[str, ...] = ()


class Textual:
    """A structured attribute value that files hold as a string, which `str` gives."""

    @classmethod
    def of(cls, value: Any) -> Textual:
        """Convert the string, or a value in memory. Raises ValueError if neither fits."""
        raise NotImplementedError


def kind_of(annotation: Any) -> Kind:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if origin in (types.UnionType, typing.Union):
        return _any_of(list(map(kind_of, parts)))
    if origin is tuple:
        return _list_of(kind_of(parts[0]))
    if issubclass(annotation, Textual):
        return Kind(f"a {annotation.__name__.lower()}, as a string", annotation.of)
    if issubclass(annotation, NamedEnum):
        spellings = tuple(map(str, annotation))
        return Kind(listing(spellings), partial(_member, annotation), spellings)
    return Kind(f"a {annotation.__name__}", partial(_instance, annotation))


def plain(value: Any) -> Any:
    """Convert an attribute value to JSON types."""
    if type(value) in (int, str) or (type(value) is tuple and set(map(type, value)) == {int}):
        return value
    if isinstance(value, NamedEnum | Textual):
        return str(value)
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def shown(value: Any) -> str:
    """Format a value for an error message, abbreviating a long one."""
    return reprlib.repr(_unwrapped(value))


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _unwrapped(value: Any) -> Any:
    """Return a numpy scalar or array as a Python number or list."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _integer(value: Any) -> int:
    if type(value) is not int:
        value = _unwrapped(value)
        _require(isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not -INT64_MAX - 1 <= value <= INT64_MAX:
        raise OverflowError
    return int(value)


def _number(value: Any) -> float:
    value = _unwrapped(value)
    _require(value in _NOT_FINITE if isinstance(value, str) else isinstance(value, numbers.Real))
    _require(not isinstance(value, bool))
    if isinstance(value, int) and abs(value) <= INT64_MAX and float(value) != value:
        return value  # An int64 is kept as it is if a float would round it.
    return float(value)


def _boolean(value: Any) -> bool:
    value = _unwrapped(value)
    _require(isinstance(value, int) and value in (0, 1))
    return bool(value)


def _instance(cls: type[Any], value: Any) -> Any:
    _require(isinstance(value, cls))
    return value


def _member(enumeration: type[NamedEnum], value: Any) -> Any:
    return _instance(enumeration, enumeration.named(value))


_SCALARS: dict[Any, Kind] = {
    int: Kind("an integer", _integer),
    float: Kind("a number", _number),
    bool: Kind("true or false", _boolean),
    str: Kind("a string", lambda value: str(_instance(str, value))),
    type(None): Kind("none", partial(_instance, type(None))),
}


def _any_of(kinds: list[Kind]) -> Kind:
    def convert(value: Any) -> Any:
        for kind in kinds:
            with suppress(ValueError):
                return kind.convert(value)
        raise ValueError

    description = listing(kind.description for kind in kinds if kind.description != "none")
    return Kind(description, convert, sum((kind.spellings for kind in kinds), ()))


def _list_of(item: Kind) -> Kind:
    plural = {"an integer": "integers", "a number": "numbers"}.get(item.description)
    description = f"a list of {plural}" if plural else f"a list, each entry {item.description}"

    def convert(value: Any) -> tuple[Any, ...]:
        # A single number stands for a list of one: `pads=1` is `pads=[1]`.
        items = [value] if isinstance(value, numbers.Real) else _unwrapped(value)
        _require(isinstance(items, list | tuple | range))
        return tuple(map(item.convert, items))

    return Kind(description, convert)
