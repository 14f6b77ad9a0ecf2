"""Reading operators as stored `.ir` and `.npu` files of earlier releases wrote them.

An epilogue was given by several attributes, and `npu.Rectified` was a chain of two links:

    activation="Clip", activation_args=[0, 6]     then="Clip(y, min=0.0, max=6.0)"
    activation="Relu", residual_first=true        then="Add(y, x1); Relu(y)"
    residual_operation="Mul"                      then="Mul(y, x1)"
    npu.Rectified(a, b, operation="Sub")          npu.Fused(a, b, then="Sub(y, x1); Relu(y)")
"""

import json
from collections.abc import Mapping
from typing import Any

from irc.ops import npu
from irc.ops.base import OPERATORS, Op
from irc.ops.values import field_kinds

RENAMED = {"npu.Rectified": npu.Fused.name}
_OF_EPILOGUES = ("activation", "activation_args", "residual_first", "residual_operation")


def current_attributes(operator: type[Op], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The attributes as they are written now. The operator itself reports any that are wrong."""
    if operator is npu.Fused and given.keys() == {"operation"}:
        return {"then": f"{given['operation']}(y, x1); Relu(y)"}
    if not issubclass(operator, npu.Epilogue) or "then" in given:
        return given
    name, arguments, is_first, operation = (given.get(key) for key in _OF_EPILOGUES)
    keys = field_kinds(OPERATORS[name]) if isinstance(name, str) and name in OPERATORS else ()
    values = arguments if isinstance(arguments, list | tuple) else [arguments]
    named = (
        f", {key}={json.dumps(x)}" for key, x in zip(keys, values, strict=False) if x is not None
    )
    activation = [f"{name}(y{''.join(named)})"] if name else []
    joining = [f"{operation or 'Add'}(y, x1)"] if operation or (is_first and name) else []
    chain = "; ".join(joining + activation if is_first else activation + joining)
    kept = {key: value for key, value in given.items() if key not in _OF_EPILOGUES}
    return {**kept, "then": chain} if chain else kept
