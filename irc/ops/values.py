"""Converts attribute values from what users write to their annotated types, and to JSON."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import reprlib
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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


def field_kinds(cls: Any) -> dict[str, Kind]:
    """Return the `Kind` of each field of the dataclass `cls`, by name."""
    return _field_kinds(cls)


@functools.cache
def _field_kinds(cls: Any) -> dict[str, Kind]:
    hints = typing.get_type_hints(cls)
    return {
        field.name: kind_of(hints[field.name]) for field in dataclasses.fields(cls) if field.init
    }


def kind_of(annotation: Any) -> Kind:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if origin in (types.UnionType, typing.Union):
        return _any_of([kind_of(part) for part in sorted(parts, key=lambda part: part is float)])
    if origin is typing.Literal:
        return _choice({part: part for part in parts}.get, parts)
    if origin is tuple:
        return (
            _list_of(kind_of(parts[0])) if parts[-1] is ... else _record(list(map(kind_of, parts)))
        )
    cls = origin or annotation
    # Unwrap an alias made by a `type` statement, as numpy's NDArray is from 2.5 on.
    if hasattr(cls, "__value__"):
        return kind_of(cls.__value__)
    if issubclass(cls, Textual):
        return Kind(f"a {cls.__name__.lower()}, as a string", cls.of)
    return _choice(cls.named, list(cls)) if issubclass(cls, NamedEnum) else _instance(cls)


def plain(value: Any) -> Any:
    """Convert an attribute value to JSON types. A dataclass becomes a tuple of its fields."""
    if type(value) in (int, str) or (type(value) is tuple and set(map(type, value)) == {int}):
        return value
    if isinstance(value, NamedEnum):
        return value.value
    if isinstance(value, Textual):
        return str(value)
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if dataclasses.is_dataclass(value):
        return tuple(plain(getattr(value, name)) for name in field_kinds(type(value)))
    return value


def shown(value: Any) -> str:
    """Format a value for an error message, abbreviating a long one."""
    return reprlib.repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


def _integer(value: Any) -> int:
    if type(value) is not int:
        value = _scalar(value)
        _require(isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not -INT64_MAX - 1 <= value <= INT64_MAX:
        raise OverflowError
    return int(value)


def _number(value: Any) -> float:
    value = _scalar(value)
    _require(value in _NOT_FINITE if isinstance(value, str) else isinstance(value, numbers.Real))
    _require(not isinstance(value, bool))
    if isinstance(value, int) and abs(value) <= INT64_MAX and float(value) != value:
        return value  # An int64 is kept as it is if a float would round it.
    return float(value)


def _boolean(value: Any) -> bool:
    value = _scalar(value)
    _require(isinstance(value, int) and value in (0, 1))
    return bool(value)


def _string(value: Any) -> str:
    _require(isinstance(value, str))
    return str(value)


def _items(value: Any) -> Sequence[Any]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    _require(isinstance(items, list | tuple | range))
    return typing.cast("Sequence[Any]", items)


_NONE = Kind("none", lambda value: _require(value is None))
_SCALARS: dict[Any, Kind] = {
    int: Kind("an integer", _integer),
    float: Kind("a number", _number),
    bool: Kind("true or false", _boolean),
    str: Kind("a string", _string),
    type(None): _NONE,
}


def _any_of(kinds: list[Kind]) -> Kind:
    def convert(value: Any) -> Any:
        for kind in kinds:
            try:
                return kind.convert(value)
            except ValueError:
                continue
        raise ValueError

    description = listing(kind.description for kind in kinds if kind is not _NONE)
    return Kind(description, convert, sum((kind.spellings for kind in kinds), ()))


def _choice(find: Callable[[Any], Any], choices: Sequence[Any]) -> Kind:
    def convert(value: Any) -> Any:
        found = find(tuple(value) if isinstance(value, list) else value)
        _require(found is not None)
        return found

    return Kind(listing(choices), convert, tuple(map(str, choices)))


def _list_of(item: Kind) -> Kind:
    plural = {"an integer": "integers", "a number": "numbers"}.get(item.description)
    description = f"a list of {plural}" if plural else f"a list, each entry {item.description}"

    def convert(value: Any) -> tuple[Any, ...]:
        # A single number stands for a list of one: `pads=1` is `pads=[1]`.
        lone = isinstance(value, numbers.Real)
        return tuple(map(item.convert, [value] if lone else _items(value)))

    return Kind(description, convert)


def _record(kinds: list[Kind]) -> Kind:
    def convert(value: Any) -> tuple[Any, ...]:
        return tuple(kind.convert(item) for kind, item in zip(kinds, _items(value), strict=True))

    return Kind(f"[{'; '.join(kind.description for kind in kinds)}]", convert)


def _instance(cls: type[Any]) -> Kind:
    fields = field_kinds(cls) if dataclasses.is_dataclass(cls) else {}
    record = _record(list(fields.values()))

    def convert(value: Any) -> Any:
        if isinstance(value, cls):
            return value
        _require(fields)
        return cls(**dict(zip(fields, record.convert(value), strict=True)))

    return Kind(f"[{', '.join(fields)}]" if fields else f"a {cls.__name__}", convert)
