"""Batch, instance, group and layer normalization, for inference only."""

import math
from collections.abc import Mapping

import numpy as np

from irc.ops.base import Op, attributes, constraint, operator
from irc.ops.common_constraints import AlongAxis, OnFloats, mixed_formats
from irc.ops.interval import Interval
from irc.ops.shapes import agree, along, channel_axis, dim_at, divides, stretches_to
from irc.ops.traits import Bounded, ChannelsFirst, Operand, Permutable, Types
from irc.tensor import Array, Shape, Tensor, TensorType

MaybeType = TensorType | None


@attributes
class Normalization(OnFloats):
    """`epsilon` is added to the variance. The channel axis is the C of x's format, or axis 1 if x
    has none.
    """

    epsilon: float = 1e-5

    @constraint("norm-epsilon", otherwise="it is {epsilon}")
    def epsilon_is_not_negative(self) -> bool:
        """epsilon must be 0 or more."""
        return self.epsilon >= 0


@attributes
class Standardization(Normalization, Bounded):
    """If `centred` is false the mean is not subtracted, which gives an RMS norm."""

    centred: bool = True

    def infer(self, x: TensorType, gamma: MaybeType = None, beta: MaybeType = None) -> TensorType:
        return x

    def standardized(self, x: Array, axes: Shape) -> Array:
        if self.centred:
            x = x - x.mean(axes, np.float64, keepdims=True).astype(x.dtype)
        variance = np.square(x).mean(axes, np.float64, keepdims=True)
        return x / np.sqrt(variance + self.epsilon).astype(x.dtype)

    def bounds(
        self, x: Operand, gamma: Operand | None = None, beta: Operand | None = None
    ) -> Interval:
        """Bound the result: n values with a mean square of 1 each lie within +-sqrt(n)."""
        peak = math.sqrt(x.type.size) if x.type.is_static else math.inf
        y = Interval(-peak, peak, nan=not (x.range.finite and self.epsilon))
        y = y * gamma.range if gamma else y
        return y + beta.range if beta else y


@operator
class BatchNorm(Normalization, Permutable):
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, channel by channel."""

    along_channels = True

    @constraint("norm-parameters")
    def parameters_fit(
        self,
        x: TensorType,
        scale: TensorType,
        offset: TensorType,
        mean: TensorType,
        variance: TensorType,
    ) -> str | None:
        """Each parameter must be a vector of floats, with one element for each channel of x."""
        return _not_per_channel(x, scale=scale, offset=offset, mean=mean, variance=variance)

    def named_axes(self, x: TensorType) -> Shape:
        return (channel_axis(x),)

    def renumbered(self, x: TensorType, axes: Mapping[int, int], rank: int) -> Op:
        return self

    def affine(
        self, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor
    ) -> tuple[Array, Array]:
        """Return the float64 vectors `a` and `b` for which the result is `a * x + b`."""
        factor = scale.values / np.sqrt(variance.values.astype(np.float64) + self.epsilon)
        return factor, offset.values - mean.values * factor

    def infer(
        self,
        x: TensorType,
        scale: TensorType,
        offset: TensorType,
        mean: TensorType,
        variance: TensorType,
    ) -> TensorType:
        return x

    def reference(self, x: Tensor, *parameters: Tensor) -> Array:
        factor, shift = self.affine(*parameters)
        shape = _channel_shape(x.type)
        return x.values * factor.reshape(shape) + shift.reshape(shape)


@attributes
class ChannelNorm(Standardization, ChannelsFirst):
    """Groups of channels are standardized, then each channel is scaled and shifted."""

    @constraint("x-rank", otherwise="x is {x}")
    def x_has_channels(self, x: TensorType) -> bool:
        """x must have a batch axis and a channel axis."""
        return not x.has_rank or x.rank >= 2

    @constraint("x-format", otherwise="x is {x}")
    def batch_is_first(self, x: TensorType) -> bool:
        """x must not have a filter's format."""
        return x.format.startswith("N")

    @constraint("norm-parameters", needs=["x-rank"])
    def parameters_fit(self, x: TensorType, gamma: MaybeType, beta: MaybeType) -> str | None:
        """Each parameter must be a vector of floats, with one element for each channel of x."""
        return _not_per_channel(x, gamma=gamma, beta=beta)

    def group_count(self, x: TensorType) -> int:
        """Return the number of groups. By default each channel is a group of its own."""
        return x.shape[channel_axis(x)]

    def reference(
        self, x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None
    ) -> Array:
        axis = channel_axis(x.type)
        planes = np.moveaxis(x.values, axis, 1)
        groups = planes.reshape(len(planes), self.group_count(x.type), -1)
        y = np.moveaxis(self.standardized(groups, (2,)).reshape(planes.shape), 1, axis)
        shape = _channel_shape(x.type)
        y = y * gamma.values.reshape(shape) if gamma else y
        return y + beta.values.reshape(shape) if beta else y


@operator
class InstanceNorm(ChannelNorm):
    """Normalizes each channel of each sample to mean 0 and variance 1, then multiplies by gamma and
    adds beta.
    """


@operator
class GroupNorm(ChannelNorm):
    """Splits the channels into `groups` and normalizes each group of each sample to mean 0 and
    variance 1, then multiplies by gamma and adds beta.
    """

    groups: int

    @constraint("norm-groups", needs=["x-rank"], otherwise="groups is {groups} and x is {x}")
    def groups_divide_channels(self, x: TensorType) -> bool:
        """groups must be positive and divide the channels."""
        return divides(self.groups, dim_at(x, channel_axis(x)))

    def group_count(self, x: TensorType) -> int:
        return self.groups


@operator
class LayerNorm(Standardization, AlongAxis):
    """Normalizes x over `axis` and all later axes to mean 0 and variance 1, then multiplies by
    gamma and adds beta.
    """

    @constraint("operand-formats")
    def formats_match(self, x: TensorType, gamma: MaybeType, beta: MaybeType) -> str | None:
        """A parameter of x's rank must not have another format."""
        return mixed_formats(x, *(p for p in (gamma, beta) if p and p.rank == x.rank))

    @constraint("norm-parameters")
    def parameters_fit(self, x: TensorType, gamma: MaybeType, beta: MaybeType) -> str | None:
        """gamma and beta must hold floats, and broadcast to x."""
        for name, given in (("gamma", gamma), ("beta", beta)):
            if given and not (given.dtype.is_float and stretches_to(given.shape, x.shape)):
                return f"x is {x} and {name} is {given}"
        return None

    def reference(
        self, x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None
    ) -> Array:
        axes = tuple(range(x.type.rank)[self.axis :])
        y = self.standardized(x.values, axes)
        y = y * gamma.values if gamma else y
        return y + beta.values if beta else y

    def result_axis(self, axis: int, position: int, types: Types) -> int | None:
        axis += types[0].rank - types[position].rank
        return axis if axis < self.axis % types[0].rank else None


def _channel_shape(x: TensorType) -> Shape:
    return along(channel_axis(x), -1, x.rank)


def _not_per_channel(x: TensorType, **parameters: MaybeType) -> str | None:
    if not x.rank:
        return f"x is {x}"
    channels = dim_at(x, channel_axis(x))
    for name, given in parameters.items():
        if given and not (
            given.dtype.is_float and given.rank == 1 and agree(*given.shape, channels)
        ):
            return f"x is {x} and {name} is {given}"
    return None
