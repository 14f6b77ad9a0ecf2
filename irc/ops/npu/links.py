"""Parses, prints and evaluates the chains of element-wise operators in a `then` attribute.

    then="Sub(y, x1); Mul(y, 0.125); LeakyRelu(y, negative_slope=0.1)"

Each link of a chain takes the running value `y`. A binary link also takes a number, or one of the
node's other operands, which are named `x1`, `x2` and so on.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from irc.diagnostics import IrcError
from irc.ops.activations import PRelu
from irc.ops.base import OPERATORS
from irc.ops.elementwise import Binary, Unary
from irc.ops.interval import Interval
from irc.ops.traits import Bounded, Operand
from irc.ops.values import Textual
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


class Chain(Textual, tuple[Link, ...]):
    """Links in the order in which they apply. Only files and dumps hold a chain as text."""

    def __str__(self) -> str:
        return "; ".join(map(str, self))

    @classmethod
    def of(cls, value: Any) -> Chain:
        try:
            chain = cls(
                map(_link, value.split("; ")) if value and isinstance(value, str) else value
            )
        except (TypeError, RecursionError, IrcError):
            raise ValueError(value) from None
        if not all(isinstance(link, Link) for link in chain):
            raise ValueError(value)
        return chain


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


def misfit(chain: Sequence[Link], y: TensorType, operands: int) -> str | None:
    """Return why the chain cannot be applied with this many further operands, or None if it can."""
    for link in chain:
        types = link.arguments(y, y)
        if link.op.violations(types) or link.op.result_type(types).dtype is not y.dtype:
            return f"{link} gives no {y.dtype}"
    if {link.operand for link in chain if link.operand} != set(range(1, operands + 1)):
        return f"it is {str(Chain(chain))!r}, and there are {operands} further operands"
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
