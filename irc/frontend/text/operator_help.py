"""Describes an operator in Markdown, for the manual and for the editor's hover text."""

import dataclasses
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from irc.ir.printer import format_value
from irc.ops.base import Op
from irc.ops.sources import Const

_CONST = "A constant, from one of `value=`, `file=` (with `key=`), `seed=` and `base64=`."


def operator_help(
    operator: type[Op], spellings: Iterable[str] = (), notes: str = "", only: str = ""
) -> str:
    """Describe an operator's inputs, meaning, attributes and rules in Markdown.

    If `only` names an attribute, the tables are limited to that attribute.
    """
    if operator is Const:
        return _CONST
    signature = operator.signature
    inputs = [*signature.required, *(f"{name}?" for name in signature.optional)]
    inputs += [f"{signature.variadic}..."] if signature.variadic else []
    aliases = [f"`{name}`" for name in spellings if name != operator.name]
    call = f"`{operator.name}({', '.join(inputs)})`"
    kinds = operator.kinds()
    attributes = [
        (f"`{field.name}`", kinds[field.name].description, _default(operator, field))
        for field in dataclasses.fields(operator)
        if only in ("", field.name)
    ]
    rules = [
        (f"`{rule.rule}`", rule.sentence) for rule in operator.constraints if only in rule.sentence
    ]
    parts = [
        f"{call}, also spelled {' or '.join(aliases)}" if aliases else call,
        *(inspect.cleandoc(cls.__doc__ or "") for cls in _describing(operator)),
        notes,
        _table(("Attribute", "Value", "Default"), attributes),
        _table(("Rule", "What must hold"), rules),
    ]
    return "\n\n".join(filter(None, parts))


def _describing(operator: type[Op]) -> list[type]:
    """Return the classes that document `operator`: itself, and its bases with attributes."""
    families = operator.__mro__[1 : operator.__mro__.index(Op)]
    declared = (cls for cls in families if "__dataclass_fields__" in vars(cls))
    return [operator, *filter(inspect.get_annotations, declared)]


def _default(operator: type[Op], field: dataclasses.Field[Any]) -> str:
    if field.default is dataclasses.MISSING or any(
        rule.rule == f"{field.name}-required" for rule in operator.constraints
    ):
        return (
            "required, or `padding`" if field.name == "pads" and not field.default else "required"
        )
    return "unset" if field.default is None else f"`{format_value(field.default)}`"


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    if not rows:
        return ""
    lines = [
        "| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in [header, *rows]
    ]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
