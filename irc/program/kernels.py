"""The closed list of host kernels and their costs. docs/reference/format.md defines them."""

import math
from collections.abc import Sequence

from irc import ops
from irc.npu.cost import host_us
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.elementwise import Elementwise
from irc.ops.norms import Normalization
from irc.ops.npu.host import NormStatistic
from irc.ops.npu.windows import Windows
from irc.ops.points import AtPoints
from irc.ops.pools import WindowPool
from irc.ops.recurrent import Recurrent
from irc.ops.reductions import ArgReduction, GlobalPool, Reduction
from irc.ops.shapes import channel_axis
from irc.ops.traits import Conversion, Move, Product
from irc.tensor import NamedEnum, TensorType


class Kernel(NamedEnum):
    COPY = "copy"
    MAP = "map"
    REDUCE = "reduce"
    NORMALIZE = "normalize"
    INDEX = "index"
    SAMPLE = "sample"
    WINDOW = "window"
    PRODUCT = "product"
    RECURRENT = "recurrent"
    STATE = "state"
    PYTHON = "python"  # an operator from outside irc, which only its own reference can run


# The first row that fits an operator is its kernel.
_FUNCTIONS: dict[Kernel, tuple[type[Op], ...]] = {
    Kernel.STATE: (npu.Clocked,),
    Kernel.MAP: (Elementwise, Conversion, npu.Requantize, ops.BatchNorm),
    Kernel.REDUCE: (Reduction, ArgReduction, GlobalPool, ops.CumSum),
    Kernel.NORMALIZE: (ops.Softmax, ops.LogSoftmax, Normalization, NormStatistic),
    Kernel.INDEX: (ops.Gather, AtPoints, ops.ArgTopK, npu.Places),
    Kernel.SAMPLE: (ops.Resize, ops.GridSample, ops.RoiAlign),
    Kernel.WINDOW: (npu.Pool, WindowPool, Windows),
    Kernel.PRODUCT: (Product,),
    Kernel.RECURRENT: (Recurrent,),
    Kernel.COPY: (Move,),
}

# Operations for each element, in units of one float32 addition. `benchmarks/host.py` checks them.
_OPERATIONS = {
    Kernel.COPY: 0,
    Kernel.MAP: 1,
    Kernel.REDUCE: 2,
    Kernel.NORMALIZE: 5,
    Kernel.INDEX: 4,
    Kernel.SAMPLE: 32,
    Kernel.WINDOW: 2,
    Kernel.PRODUCT: 0,
    Kernel.RECURRENT: 10,
    Kernel.STATE: 1,
    Kernel.PYTHON: 1,
}
_TRANSCENDENTAL = {
    *(ops.Exp, ops.Log, ops.Pow, ops.Sin, ops.Cos, ops.Tan, ops.Asin, ops.Acos, ops.Atan, ops.Erf),
    *(ops.Sigmoid, ops.Tanh, ops.SiLU, ops.Gelu, ops.Elu, ops.Selu, ops.Softplus, ops.Mish),
    *(ops.Softmax, ops.LogSoftmax),
}
_OPERATIONS_OF_EXP = 8
_MACS_AN_OPERATION = 4  # a matrix product stays in registers
_OPERATIONS_A_GATE = 20_000  # the fixed cost of numpy's calls for one gate of one recurrent step


def kernel_of(op: type[Op]) -> Kernel:
    fitting = (kernel for kernel, kinds in _FUNCTIONS.items() if issubclass(op, kinds))
    return next(fitting, Kernel.PYTHON) if op.__module__.startswith("irc.") else Kernel.PYTHON


def kernel_us(op: Op, inputs: Sequence[TensorType | None], result: TensorType) -> float:
    """Estimated microseconds for an operator on the host."""
    types = [*filter(None, inputs), result]
    # A gather reads only the elements that it picks, however large its table is.
    touched = types[1:] if isinstance(op, ops.Gather | ops.Index) else types
    elements = max(type.size for type in touched)
    each = _OPERATIONS[kernel_of(type(op))] + _OPERATIONS_OF_EXP * (type(op) in _TRANSCENDENTAL)
    operations = elements * each + _repeated_operations(op, types)
    return host_us(max(type.nbytes for type in touched), operations)


def _repeated_operations(op: Op, types: Sequence[TensorType]) -> float:
    """The arithmetic that grows faster than the operands do."""
    x, result = types[0], types[-1]
    if not (x.size and result.size):
        return 0
    match op:
        case ops.MatMul():
            return result.size * op.matrix_shapes(x, types[1])[0][-1] / _MACS_AN_OPERATION
        case npu.MatMul():
            return result.size * x.shape[1] / _MACS_AN_OPERATION
        case Product():  # a convolution: its filter meets each position of the smaller map
            positions = min(map.size // map.shape[channel_axis(map)] for map in (x, result))
            return positions * types[1].size / _MACS_AN_OPERATION
        case Recurrent():  # its input holds the gates' products, and r is the next operand
            gates = math.prod(result.shape[:2]) * op.gates
            return gates * _OPERATIONS_A_GATE + x.size * types[1].shape[2] / _MACS_AN_OPERATION
        case npu.Pool():  # one axis at a time
            return result.size * sum(op.taps)
        case WindowPool():
            return result.size * sum(op.ksize)
        case ops.ArgTopK():
            return x.size * _OPERATIONS_OF_EXP * math.log2(x.shape[op.axis])
    return 0
