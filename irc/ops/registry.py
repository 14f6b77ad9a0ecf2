"""Looks up operators by the names used in `.ir` and `.npu` files, and converts them to JSON."""

from collections.abc import Iterable, Mapping
from typing import Any

from irc.diagnostics import error, suggestion
from irc.ops.base import OPERATORS, Op
from irc.ops.migration import RENAMED, current_attributes
from irc.ops.values import plain


def operator_named(name: str, others: Iterable[str] = ()) -> type[Op]:
    """Return the operator class called `name`, or raise `unknown-operator`.

    The error suggests the nearest name among the operators and `others`.
    """
    name = RENAMED.get(name, name)
    if name not in OPERATORS or name == "Data":
        public = [known for known in OPERATORS if known != "Data" and "." not in known]
        hint = suggestion(name, [*(OPERATORS if "." in name else public), *others])
        raise error("unknown-operator", f"there is no operator named {name}{hint}")
    return OPERATORS[name]


def encode_op(op: Op) -> tuple[str, dict[str, Any]]:
    """Return an operator's name and its attributes as JSON values. `Const` is not supported."""
    return op.name, {name: plain(value) for name, value in op.attributes().items()}


def decode_op(name: str, attributes: Mapping[str, Any]) -> Op:
    """Rebuild an operator from the name and attributes that `encode_op` returned."""
    operator = operator_named(name)
    return operator(**current_attributes(operator, attributes))
