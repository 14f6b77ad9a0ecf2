"""The closed list of host kernels and their costs. docs/reference/format.md defines them."""

import math
from collections.abc import Sequence

from irc import ops
from irc.npu.cost import host_us
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.elementwise import Elementwise
from irc.ops.indexing import AtPoints
from irc.ops.norms import Normalization
from irc.ops.npu.host import NormStatistic, ResizePixels
from irc.ops.npu.windows import Windows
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
    PYTHON = "python"  # an operator defined outside irc, which runs its own `reference` method


# An operator uses the first kernel in this table that lists one of its base classes.
_FUNCTIONS: dict[Kernel, tuple[type[Op], ...]] = {
    Kernel.STATE: (npu.Clocked,),
    Kernel.SAMPLE: (ops.Resize, ResizePixels, ops.GridSample, ops.RoiAlign),
    Kernel.MAP: (Elementwise, Conversion, npu.Requantize, ops.BatchNorm),
    Kernel.REDUCE: (Reduction, ArgReduction, GlobalPool, ops.CumSum),
    Kernel.NORMALIZE: (ops.Softmax, ops.LogSoftmax, Normalization, NormStatistic),
    Kernel.INDEX: (ops.Gather, AtPoints, ops.ArgTopK, npu.Places),
    Kernel.WINDOW: (npu.Pool, WindowPool, Windows),
    Kernel.PRODUCT: (Product,),
    Kernel.RECURRENT: (Recurrent,),
    Kernel.COPY: (Move,),
}

# Each kernel's cost for one element, in float32 additions. `benchmarks/host.py` checks these.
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
_OPERATIONS_A_TAP = 5
# A matrix product works in registers, so this many MACs cost as much as one addition in memory.
_MACS_AN_OPERATION = 4
_OPERATIONS_A_GATE = 13_000  # the fixed cost of numpy's calls for one gate of one recurrent step


def kernel_of(op: type[Op]) -> Kernel:
    fitting = (kernel for kernel, kinds in _FUNCTIONS.items() if issubclass(op, kinds))
    return next(fitting, Kernel.PYTHON) if op.__module__.startswith("irc.") else Kernel.PYTHON


def kernel_us(op: Op, inputs: Sequence[TensorType | None], result: TensorType) -> float:
    """Estimate the microseconds that an operator takes on the host."""
    types = [*filter(None, inputs), result]
    shrinks = isinstance(op, ops.Resize) and result.size < types[0].size
    if shrinks and isinstance(op, ops.Resize) and not op.only_moves:
        op = ResizePixels(**op.attributes(), dtype=result.dtype)
    if isinstance(op, ResizePixels):
        return host_us(result.nbytes, _resizing_operations(op, types[0], result))
    # These read only the elements that they pick, however large their first operand is.
    picks = shrinks or isinstance(op, ops.Gather | ops.Index | ops.Slice | npu.Strided)
    touched = types[1:] if picks else types
    elements = max(type.size for type in touched)
    each = _OPERATIONS[kernel_of(type(op))] + _OPERATIONS_OF_EXP * (type(op) in _TRANSCENDENTAL)
    operations = elements * each + _repeated_operations(op, types)
    return host_us(max(type.nbytes for type in touched), operations)


def _resizing_operations(op: ResizePixels, x: TensorType, result: TensorType) -> float:
    """Each tap of each axis gathers, multiplies and adds a map that is already shrunk along it."""
    size, operations = float(x.size), 0.0
    for axis, taps in op.taps(x).items():
        size *= result.shape[axis] / x.shape[axis]
        operations += size * (len(taps) * _OPERATIONS_A_TAP if len(taps) > 1 else 1)
    return operations


def _repeated_operations(op: Op, types: Sequence[TensorType]) -> float:
    """Return the operations that are not linear in the tensors' sizes, such as a product's MACs."""
    x, result = types[0], types[-1]
    if not (x.size and result.size):
        return 0
    match op:
        case ops.MatMul():
            return result.size * op.matrix_shapes(x, types[1])[0][-1] / _MACS_AN_OPERATION
        case npu.MatMul():
            return result.size * x.shape[1] / _MACS_AN_OPERATION
        # A convolution applies its filter at each position of the smaller feature map.
        case Product():
            positions = min(map.size // map.shape[channel_axis(map)] for map in (x, result))
            return positions * types[1].size / _MACS_AN_OPERATION
        # The first input holds the gates' input products, and the second is the recurrent weight
        # matrix.
        case Recurrent():
            gates = math.prod(result.shape[:2]) * op.gates
            return gates * _OPERATIONS_A_GATE + x.size * types[1].shape[2] / _MACS_AN_OPERATION
        case npu.Pool():  # This pool is separable, so it reduces one axis at a time.
            return result.size * sum(op.taps)
        case WindowPool():
            return result.size * sum(op.ksize)
        case ops.ArgTopK():
            return x.size * _OPERATIONS_OF_EXP * math.log2(x.shape[op.axis])
    return 0
