"""Parses, prints and evaluates the chains of element-wise operators in a `then` attribute.

    then="Sub(y, x1); Mul(y, 0.125); LeakyRelu(y, negative_slope=0.1)"

Each link of a chain takes the running value `y`. A binary link also takes a number, or one of the
node's other operands, which are named `x1`, `x2` and so on.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from irc.diagnostics import IrcError
from irc.ops.activations import PRelu
from irc.ops.base import OPERATORS
from irc.ops.elementwise import Binary, Unary
from irc.ops.interval import Interval
from irc.ops.traits import Bounded, Operand
from irc.tensor import Array, TensorType

Value = TypeVar("Value")
LINKABLE = (Unary, Binary, PRelu)

_CALL = re.compile(r"([\w.]+)\((.*)\)")
_OPERAND = re.compile(r"x[1-9]\d{0,3}")


class Link(NamedTuple):
    op: Unary | Binary | PRelu
    operand: int | None = None  # The number of the tensor operand, if there is one: 1 for x1.
    number: float | None = None
    swapped: bool = False  # Whether y is the operator's second argument instead of its first.

    def __str__(self) -> str:
        other = f"x{self.operand}" if self.operand else json.dumps(self.number)
        named = (f"{name}={json.dumps(value)}" for name, value in self.op.attributes().items())
        return f"{self.op.name}({', '.join([*self.arguments('y', other), *named])})"

    def arguments(self, y: Value, other: Value) -> list[Value]:
        return [y] if isinstance(self.op, Unary) else [other, y] if self.swapped else [y, other]


def spelled(links: Iterable[Link]) -> str:
    return "; ".join(map(str, links))


@lru_cache(maxsize=1024)
def parsed(text: str) -> tuple[Link, ...]:
    """Parse the text of a chain into its links. Raises ValueError if it is malformed."""
    return tuple(_link(call) for call in text.split("; ")) if text else ()


def _link(text: str) -> Link:
    call = _CALL.fullmatch(text)
    if not call or not issubclass(OPERATORS.get(call[1], object), LINKABLE):
        raise ValueError(text)
    words = call[2].split(", ")
    named = (word.split("=") for word in words if "=" in word)
    op = OPERATORS[call[1]](**{name: json.loads(value) for name, value in named})
    assert isinstance(op, LINKABLE)
    match [word for word in words if "=" not in word]:
        case ["y"] if isinstance(op, Unary):
            return Link(op)
        case ["y", other] | [other, "y"] if not isinstance(op, Unary):
            if _OPERAND.fullmatch(other):
                return Link(op, int(other[1:]), swapped=words[0] != "y")
            return Link(op, number=float(other), swapped=words[0] != "y")
    raise ValueError(text)


def misfit(text: str, y: TensorType, operands: int) -> str | None:
    """Return why `text` is not a valid chain on `y` that uses all `operands` others, or None."""
    try:
        links = parsed(text)
        for link in links:
            if link.op.result_type(link.arguments(y, y)).dtype is not y.dtype:
                return f"{link} gives no {y.dtype}"
    except (ValueError, RecursionError, IrcError):
        return f"it is {text!r}"
    if {link.operand for link in links if link.operand} != set(range(1, operands + 1)):
        return f"it is {text!r}, and there are {operands} further operands"
    return None


def applied(links: Iterable[Link], y: Array, operands: Sequence[Array]) -> Array:
    for link in links:
        other = operands[link.operand - 1] if link.operand else np.array(link.number or 0, y.dtype)
        y = np.asarray(link.op.apply(*link.arguments(y, other)))
    return y


def bounded(links: Iterable[Link], y: Operand, operands: Sequence[Operand]) -> Interval:
    for link in links:
        number = Operand(y.type, Interval.of([link.number or 0]))
        given = link.arguments(y, operands[link.operand - 1] if link.operand else number)
        if isinstance(link.op, Bounded):
            y = Operand(y.type, link.op.bounds(*given))
        else:
            y = Operand(y.type, Interval.of_dtype(y.type.dtype) | given[0].range | given[-1].range)
    return y.range
