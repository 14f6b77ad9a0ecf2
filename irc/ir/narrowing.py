"""The dtypes in which the NPU computes a node that is declared in others."""

from collections.abc import Sequence
from dataclasses import replace

from irc import ops
from irc.ops import npu
from irc.ops.base import Op
from irc.options import Options, Precision
from irc.tensor import DType, TensorType

_MULTIPLIES_IN = {
    Precision.BFLOAT16: DType.BFLOAT16,
    Precision.TF32: DType.FLOAT32,
    Precision.FLOAT16: DType.FLOAT16,
    Precision.INT8: DType.FLOAT16,
}


def narrowed(
    op: Op, types: Sequence[TensorType | None], options: Options, float32: bool = False
) -> tuple[Op, list[DType | None]]:
    """The operator, and a dtype for each input. None takes that input as it comes.

    A node that must stay in `float32` is not narrowed, and multiplies in tf32 if it is a layer.
    """

    def narrow(dtype: DType) -> DType:
        return DType.FLOAT16 if options.computes_in_float16(dtype) and not float32 else dtype

    if isinstance(op, npu.Conv) and (x := types[0]):
        operands = {
            DType.FLOAT32: DType.FLOAT32 if float32 else _MULTIPLIES_IN[options.precision],
            DType.HIFLOAT8: DType.FLOAT16,  # which holds every hifloat8 value exactly
        }.get(x.dtype, x.dtype)
        # The chip rounds to float16 itself. Other floats leave as float32, for the host to round.
        result = narrow(op.dtype)
        result = DType.FLOAT32 if result.is_float and result is not DType.FLOAT16 else result
        return replace(op, dtype=result), [operands, operands, None, result][: len(types)]
    if isinstance(op, ops.Cast) and (x := types[0]) and narrow(x.dtype) is narrow(op.dtype):
        op = ops.Identity()
    if isinstance(op, ops.Dequantize):
        op = replace(op, dtype=narrow(op.dtype))
    return op, [narrow(type.dtype) if type else None for type in types]
