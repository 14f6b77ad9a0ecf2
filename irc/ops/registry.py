"""Finds operators by the names in `.ir` and `.npu` files, and converts them to and from JSON.

Stored files of earlier releases gave an epilogue by several attributes, and had an operator
`npu.Rectified` for a chain of two links. They are read as today's chains:

    activation="Clip", activation_args=[0, 6]     then="Clip(y, min=0.0, max=6.0)"
    activation="Relu", residual_first=true        then="Add(y, x1); Relu(y)"
    residual_operation="Mul"                      then="Mul(y, x1)"
    npu.Rectified(a, b, operation="Sub")          npu.Fused(a, b, then="Sub(y, x1); Relu(y)")
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from irc.diagnostics import error, suggestion
from irc.ops import npu
from irc.ops.base import OPERATORS, Op
from irc.ops.values import plain

RENAMED = {"npu.Rectified": npu.Fused.name}
_OF_EPILOGUES = ("activation", "activation_args", "residual_first", "residual_operation")


def current_attributes(operator: type[Op], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the attributes as they are written now. The operator reports any that are wrong."""
    if operator is npu.Fused and given.keys() == {"operation"}:
        return {"then": f"{given['operation']}(y, x1); Relu(y)"}
    if not issubclass(operator, npu.Epilogue) or "then" in given:
        return given
    name, arguments, is_first, operation = (given.get(key) for key in _OF_EPILOGUES)
    keys = OPERATORS[name].kinds() if isinstance(name, str) and name in OPERATORS else ()
    values = arguments if isinstance(arguments, list | tuple) else [arguments]
    named = (
        f", {key}={json.dumps(x)}" for key, x in zip(keys, values, strict=False) if x is not None
    )
    activation = [f"{name}(y{''.join(named)})"] if name else []
    joining = [f"{operation or 'Add'}(y, x1)"] if operation or (is_first and name) else []
    chain = "; ".join(joining + activation if is_first else activation + joining)
    kept = {key: value for key, value in given.items() if key not in _OF_EPILOGUES}
    return {**kept, "then": chain} if chain else kept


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
