"""Lowered element-wise operators, which run on the DPU (the NPU's post-processing unit)."""

import numpy as np

from irc.ops.arithmetic import Add, Maximum, Minimum, Mul, Sub
from irc.ops.base import constraint, operator
from irc.ops.common_constraints import listed, mixed_dtypes
from irc.ops.elementwise import Binary, Elementwise, FloatUnary, Monotonic, broadcast_type
from irc.ops.interval import Interval
from irc.ops.npu import links
from irc.ops.npu.links import Chain
from irc.ops.shapes import broadcast
from irc.ops.traits import Bounded, Operand
from irc.tensor import Array, Tensor, TensorType

OPERATIONS: dict[str, Binary] = {op.name: op() for op in (Add, Sub, Mul, Maximum, Minimum)}


@operator
class Fused(Elementwise, Bounded):
    """Applies a chain of element-wise operators to x, and rounds only once at the end.

    In `then="Sub(y, x1); Mul(y, 0.5); Relu(y)"`, y is the running value, which starts as x, and x1
    is the first of the other operands.
    """

    then: Chain

    @constraint("fused-operands")
    def operands_fit(self, x: tuple[TensorType, ...]) -> str | None:
        """The operands must be floats of one dtype, and must broadcast together."""
        fit = x[0].dtype.is_float and broadcast([each.shape for each in x]) is not None
        return mixed_dtypes(*x) if fit else listed(x)

    @constraint("fused-chain", needs=["fused-operands"])
    def chain_fits(self, x: tuple[TensorType, ...]) -> str | None:
        """then must be a chain of element-wise operators that takes every further operand."""
        return links.misfit(self.then, x[0], len(x) - 1)

    def infer(self, *x: TensorType) -> TensorType:
        return broadcast_type(x[0].dtype, *x)

    def reference(self, *x: Tensor) -> Array:
        return links.applied(self.then, x[0].values, [each.values for each in x[1:]])

    def bounds(self, *x: Operand) -> Interval:
        return links.bounded(self.then, x[0], x[1:])


@operator
class Step(FloatUnary, Monotonic):
    """1 where x is above 0, and 0 elsewhere. This is the only comparison that the chip has."""

    def apply(self, x: Array) -> Array:
        return np.asarray(x > 0, x.dtype)
