"""Maps a node's declared dtypes to the dtypes in which the NPU computes it."""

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
    """Return the operator as the NPU would run it, and the dtype to cast each input to.

    A dtype of None means that the input needs no cast. With `float32`, the node is not narrowed to
    float16, and a convolution multiplies in tf32.
    """

    def narrow(dtype: DType) -> DType:
        return DType.FLOAT16 if options.computes_in_float16(dtype) and not float32 else dtype

    if isinstance(op, npu.Conv) and (x := types[0]):
        operands = {
            DType.FLOAT32: DType.FLOAT32 if float32 else _MULTIPLIES_IN[options.precision],
            DType.HIFLOAT8: DType.FLOAT16,  # float16 holds every hifloat8 value exactly
        }.get(x.dtype, x.dtype)
        # The chip can only round a float result to float16. For any other float dtype, it writes
        # float32 and the host rounds that.
        result = narrow(op.dtype)
        result = DType.FLOAT32 if result.is_float and result is not DType.FLOAT16 else result
        return replace(op, dtype=result), [operands, operands, None, result][: len(types)]
    if isinstance(op, ops.Cast) and (x := types[0]) and narrow(x.dtype) is narrow(op.dtype):
        op = ops.Identity()
    if isinstance(op, ops.Dequantize):
        op = replace(op, dtype=narrow(op.dtype))
    return op, [narrow(type.dtype) if type else None for type in types]
