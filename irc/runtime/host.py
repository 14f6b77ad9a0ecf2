"""Operators that run on the CPU."""

from collections.abc import Mapping

import numpy as np

from irc.diagnostics import error
from irc.ops.moves import Cast
from irc.program.steps import Compute
from irc.tensor import FLOAT16_MAX, Array, DType, Tensor


def all_finite(array: Array) -> bool:
    if array.dtype == np.float16:  # numpy's float16 loops are many times slower
        return int((array.view(np.uint16) & 0x7FFF).max(initial=0)) < 0x7C00
    return bool(np.isfinite(array).all())


def compute(step: Compute, values: Mapping[str, Array], origin: str) -> Array:
    """The step's result. A finite value that float16 cannot hold is an error, never infinity."""
    operands = [
        None if name is None or type is None else Tensor(type, values[name].reshape(type.shape))
        for name, type in zip(step.inputs, step.input_types, strict=True)
    ]
    result = step.op.evaluate(operands)
    if result.type.dtype is DType.FLOAT16 and not all_finite(result.array):
        unrounded = _unrounded(step, operands)
        lost = unrounded[np.isfinite(unrounded) & np.isinf(result.array)]
        if lost.size:
            message = (
                f"{origin} has the value {float(lost[0]):g}, and float16 ends at {FLOAT16_MAX}; "
                "scale the values down, or compile a float32 graph with precision tf32 or bfloat16"
            )
            raise error("float16-overflow", message)
    return result.array


def _unrounded(step: Compute, operands: list[Tensor | None]) -> Array:
    if isinstance(step.op, Cast) and operands[0]:  # the one reference that rounds by itself
        return operands[0].values
    with np.errstate(all="ignore"):
        return np.asarray(step.op.reference(*operands))
