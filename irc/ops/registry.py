"""Finding an operator by the name that `.ir` and `.npu` files give it."""

from collections.abc import Iterable, Mapping
from typing import Any

import irc.ops.npu  # noqa: F401 (importing an operator registers it)
from irc.diagnostics import error, suggestion
from irc.ops.base import OPERATORS, Op
from irc.ops.values import plain


def operator_named(name: str, others: Iterable[str] = ()) -> type[Op]:
    """The operator of this name. The error offers the nearest, which may be among `others`."""
    if name not in OPERATORS or name == "Data":
        public = [known for known in OPERATORS if known != "Data" and "." not in known]
        hint = suggestion(name, [*(OPERATORS if "." in name else public), *others])
        raise error("unknown-operator", f"there is no operator named {name}{hint}")
    return OPERATORS[name]


def encode_op(op: Op) -> tuple[str, dict[str, Any]]:
    """An operator's name and its attributes, ready for JSON. Constants have no such form."""
    return op.name, {name: plain(value) for name, value in op.attributes().items()}


def decode_op(name: str, attributes: Mapping[str, Any]) -> Op:
    """The inverse of `encode_op`."""
    return operator_named(name)(**attributes)
