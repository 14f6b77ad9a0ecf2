"""Formats the parts of a graph as `.ir` text, which parses back to the same graph."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from irc.diagnostics import printable
from irc.ir.facts import Facts
from irc.ir.node import Node
from irc.ops.sources import Const, Seeded
from irc.ops.values import Textual
from irc.tensor import Array, DType, TensorType

MAX_LISTED_ELEMENTS = 256  # Nobody would read a longer list of numbers.
_KEYWORDS = ("graph", "op", "return")


def is_short(const: Const) -> bool:
    """Whether a constant is printed inline: it is small, or all its elements are equal."""
    return const.type.size <= MAX_LISTED_ELEMENTS or const.fill is not None


def format_constant(const: Const) -> str:
    """Format the arguments of a `Const`, so that it parses back from any working directory."""
    source = const.source
    if isinstance(source, Seeded):
        return f"seed={source.seed}"
    if source.file:
        return format_file(str(source.file), source.key)
    array = const.stored if const.fill is None else const.fill
    if (
        array.size <= MAX_LISTED_ELEMENTS
        and (numbers := _decimals(array, const.type.dtype)) is not None
    ):
        return f"value={format_value(numbers)}"
    return f'base64="{base64.b64encode(const.stored.tobytes()).decode()}"'


def format_graph(
    name: str, inputs: Mapping[str, TensorType], body: Iterable[str], outputs: Iterable[str]
) -> str:
    parameters = ", ".join(f"{format_name(name)}: {type}" for name, type in inputs.items())
    lines = [*body, f"return {', '.join(map(format_name, outputs))}"]
    return "\n  ".join([f"graph {format_name(name)}({parameters}) {{", *lines]) + "\n}\n"


def format_node(node: Node[Any], constants: Callable[[Const], str] = format_constant) -> str:
    arguments = constants(node.op) if isinstance(node.op, Const) else _arguments(node)
    return f"{format_name(node.name)} = {node.op.name}({arguments}) : {node.type}"


def format_facts(facts: Facts) -> str:
    """Format facts as a trailing comment. They need not parse, as the passes recompute them."""
    return f"  // {printable(str(facts))}" if str(facts) else ""


def format_name(name: str) -> str:
    bare = name.isidentifier() and name.isprintable() and name not in _KEYWORDS
    return name if bare else _quoted(name, "`")


def format_file(path: str, key: str | None) -> str:
    return f"file={format_value(path)}" + ("" if key is None else f", key={format_value(key)}")


def format_value(value: object) -> str:
    if isinstance(value, str | Textual):
        return _quoted(str(value), '"')
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(format_value, value))}]"
    return repr(value).lower()


def _arguments(node: Node[Any]) -> str:
    """Format a node's inputs, then its attributes.

    Inputs after an omitted one are given by name.
    """
    gap = node.inputs.index(None) if None in node.inputs else len(node.inputs)
    named = zip(node.op.signature.names[gap:], node.inputs[gap:], strict=False)
    return ", ".join(
        [
            *map(format_name, node.operands[:gap]),
            *(f"{role}={format_name(name)}" for role, name in named if name is not None),
            *(f"{name}={format_value(value)}" for name, value in node.op.attributes().items()),
        ]
    )


def _quoted(text: str, quote: str) -> str:
    return quote + printable(text.replace("\\", "\\\\").replace(quote, f"\\{quote}")) + quote


def _decimals(array: Array, dtype: DType) -> Any:
    """Return the elements as short decimals, or None if those would not parse back bit for bit."""
    if not dtype.is_float:
        return array.tolist()
    values = array if dtype is DType.FLOAT16 else dtype.widen(array)
    # Integers are printed in full, because the shortest form of the float16 65504 is a misleading
    # 65500.
    short = [
        float(v if abs(float(v)) < 1e5 and float(v).is_integer() else str(v)) for v in values.flat
    ]
    numbers = np.reshape(short, array.shape)
    return numbers.tolist() if dtype.narrow(numbers).tobytes() == array.tobytes() else None
