"""The one convolution that the back end knows, with the epilogue that the DPU adds to it."""

import dataclasses
from dataclasses import replace
from typing import ClassVar, TypeVar

from irc.ops.activations import Clip, HardSigmoid, LeakyRelu, Relu, Sigmoid
from irc.ops.base import Floats, attributes, constraint, operator
from irc.ops.conv import BIAS_DTYPES
from irc.ops.correlate import correlate
from irc.ops.elementwise import Unary
from irc.ops.npu.geometry import Slides
from irc.tensor import Array, DType, Format, Tensor, TensorType

Self = TypeVar("Self", bound="Conv")

ACTIVATIONS: dict[str, type[Unary]] = {
    op.name: op for op in (Relu, Clip, LeakyRelu, Sigmoid, HardSigmoid)
}


@attributes
class Conv(Slides):
    """`activation(x * filter + bias) + residual`, rounded once, to `dtype`.

    With `residual_first` the activation comes last. `activation_args` are its attributes in order.
    """

    groups: int = 1
    dtype: DType
    activation: str = ""
    activation_args: Floats = ()
    residual_first: bool = False

    rank: ClassVar[int]

    @property
    def activation_op(self) -> Unary | None:
        if not self.activation:
            return None
        op = ACTIVATIONS[self.activation]
        names = (field.name for field in dataclasses.fields(op))
        return op(**dict(zip(names, self.activation_args, strict=False)))

    def with_activation(self: Self, op: Unary) -> Self:
        return replace(self, activation=op.name, activation_args=dataclasses.astuple(op))

    @constraint("conv-operands")
    def operands_fit(self, x: TensorType, filter: TensorType) -> str | None:
        """x and the filter must be static and not empty, and agree in dtype, rank and channels."""
        fits = (
            x.rank == filter.rank == self.rank
            and min(*x.shape, *filter.shape, self.groups) > 0
            and x.dtype is filter.dtype
            and x.dtype in BIAS_DTYPES
            and x.dtype.is_float == self.dtype.is_float
            and x.shape[1] == filter.shape[1] * self.groups
            and filter.shape[0] % self.groups == 0
        )
        return None if fits else f"x is {x}, the filter is {filter} and groups is {self.groups}"

    @constraint("conv-window", needs=["conv-operands"])
    def window_fits(self, x: TensorType, filter: TensorType) -> str | None:
        """The kernel must slide over x."""
        return self.misfit(x.shape[2:], filter.shape[2:])

    @constraint("conv-epilogue", needs=["conv-window"])
    def epilogue_fits(
        self,
        x: TensorType,
        filter: TensorType,
        bias: TensorType | None,
        residual: TensorType | None,
    ) -> str | None:
        """The bias must suit the kernels, the residual the result, and the activation the DPU."""
        y = self.infer(x, filter)
        if bias and (bias.shape, bias.dtype.is_float) != (y.shape[1:2], y.dtype.is_float):
            return f"the bias is {bias} and the result is {y}"
        if residual and (residual.shape, residual.dtype) != (y.shape, y.dtype):
            return f"the residual is {residual} and the result is {y}"
        return None if self.activation in ("", *ACTIVATIONS) else f"it is {self.activation}"

    def infer(
        self,
        x: TensorType,
        filter: TensorType,
        bias: TensorType | None = None,
        residual: TensorType | None = None,
    ) -> TensorType:
        sizes = (axis.outputs for axis in self.slidings(x.shape[2:], filter.shape[2:]))
        shape = (x.shape[0], filter.shape[0], *sizes)
        return TensorType(self.dtype, shape, Format.channels_first(self.rank))

    def reference(
        self, x: Tensor, filter: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Array:
        axes = self.slidings(x.type.shape[2:], filter.type.shape[2:])
        y = correlate(x.values, filter.values, bias.values if bias else None, axes, self.groups)
        if residual and self.residual_first:
            y = y + residual.values
        if activation := self.activation_op:
            y = activation.apply(y)
        return y + residual.values if residual and not self.residual_first else y


@operator
class Conv2D(Conv):
    """A convolution over H and W, with its epilogue."""

    rank = 4


@operator
class Conv3D(Conv):
    """A convolution over D, H and W, with its epilogue."""

    rank = 5
