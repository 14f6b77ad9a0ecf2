"""Transposed convolutions, which upsample."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from irc.ops import window
from irc.ops.base import Ints, Op, attributes, constraint, operator
from irc.ops.common_constraints import mixed_dtypes, not_among
from irc.ops.conv import BIAS_DTYPES
from irc.ops.correlate import correlate
from irc.ops.shapes import agree, divides
from irc.ops.traits import Product, Reach, Types
from irc.ops.window import SAME, SAME_LOWER, Sliding, Window
from irc.ops.windowed import WINDOW_RULES, Windowed
from irc.tensor import UNKNOWN_DIM, Array, Format, Shape, Tensor, TensorType


@attributes
class TransposedConvolution(Windowed, Product):
    """The filter's shape is [input channels, output channels per group, taps...]. `output_padding`
    lengthens the far side of the output, and the pads are then cropped from it. "SAME" and
    "SAME_LOWER" crop the output to `output_size`, which defaults to `size * stride`. int8 inputs
    give an int32 result.
    """

    groups: int = 1
    output_padding: Ints = (0,)
    output_size: Ints | None = None

    lists: ClassVar[dict[str, int]] = {"strides": 1, "dilations": 1, "output_padding": 0}

    @constraint("filter-format", otherwise="it is {filter}")
    def filter_is_readable(self, filter: TensorType) -> bool:
        """The filter must have $rank dims and some taps on each of $axes. Without a format it is
        [input channels, output channels of a group, taps...]."""
        rank = len(self.axes) + 2
        fits = filter.rank == rank and (filter.format is Format.ND or len(filter.format) == rank)
        return fits and 0 not in self.filter_shape(filter)[2:]

    @constraint("filter-dtype")
    def dtypes_match(self, x: TensorType, filter: TensorType) -> str | None:
        """x and the filter must both be float16, bfloat16, float32, hifloat8 or int8."""
        return mixed_dtypes(x, filter) or (None if x.dtype in BIAS_DTYPES else f"x is {x}")

    @constraint(
        "channels-match",
        needs=["x-format", "filter-format"],
        otherwise="x is {x}, the filter is {filter} and groups is {groups}",
    )
    def channels_match(self, x: TensorType, filter: TensorType) -> bool:
        """The filter's N axis must match the channels of x, and groups must divide them."""
        channels = x.dim("C"), self.filter_shape(filter)[0]
        return agree(*channels) and divides(self.groups, max(channels))

    @constraint("bias-type", needs=["channels-match", "filter-dtype"])
    def bias_fits(self, x: TensorType, filter: TensorType, bias: TensorType | None) -> str | None:
        """The bias must have an element for each output channel, of the dtype that Conv3D takes."""
        wanted = TensorType(BIAS_DTYPES[x.dtype], (self._output_channels(filter),))
        if bias is None or (
            (bias.dtype, bias.rank) == (wanted.dtype, 1) and agree(*bias.shape, *wanted.shape)
        ):
            return None
        return f"it is {bias}, not {wanted}"

    @constraint("output-size-value")
    def output_size_fits(self) -> str | None:
        """output_size, if it is given, must be a positive size for each of $axes, and padding must
        be "SAME" or "SAME_LOWER"."""
        if self.output_size is None:
            return None
        if len(self.output_size) != len(self.axes) or min(self.output_size) < 1:
            return f"output_size is {list(self.output_size)}"
        return not_among(self.padding or "", (SAME, SAME_LOWER))

    @constraint("output-size", needs=[*WINDOW_RULES, "filter-format", "output-size-value"])
    def output_remains(self, x: TensorType, filter: TensorType) -> str | None:
        """The pads must leave some output on each axis."""
        return "; ".join(
            f"{axis} would have {w.transposed_outputs()} elements, from {w.size}"
            for axis, w in zip(self.axes, self.windows(x, filter), strict=True)
            if w.is_known and min(w.transposed_outputs(), w.size) < 1
        )

    def filter_perm(self, filter: TensorType) -> Shape:
        """Return the permutation that puts the filter in the order [inputs, outputs, taps...]."""
        first = self.formats()[0]
        return (first if filter.format is Format.ND else filter.format).permutation_to(first)

    def filter_shape(self, filter: TensorType) -> Shape:
        return tuple(filter.shape[axis] for axis in self.filter_perm(filter))

    def windows(self, x: TensorType, filter: TensorType) -> list[Window]:
        """Return each spatial axis's window, with `output_padding` subtracted from its end pad."""
        strides, dilations, extras = (self.spatial(getattr(self, name), x) for name in self.lists)
        sizes, taps = window.spatial_dims(x), self.filter_shape(filter)[2:]
        given = window.windows(sizes, taps, strides, dilations, None if self.padding else self.pads)
        found = [replace(w, after=w.after - extra) for w, extra in zip(given, extras, strict=True)]
        if self.padding not in (SAME, SAME_LOWER):
            return found
        wanted = self.output_size or [w.size * w.stride for w in found]
        lower = self.padding == SAME_LOWER
        return [w.cut_to(outputs, lower) for w, outputs in zip(found, wanted, strict=True)]

    def slidings(self, x: TensorType, filter: TensorType) -> list[Sliding]:
        """Return how the equivalent ordinary convolution slides over upsampled x, by axis."""
        return [
            Sliding(w.transposed_outputs(), 1, w.dilation, w.span - 1 - w.before, w.stride)
            for w in self.windows(x, filter)
        ]

    def reach(self, axis: int, types: Types) -> Reach | None:
        if (index := window.spatial_index(axis, types[0].format)) is None:
            return None
        w = self.windows(*types[:2])[index]
        return Reach(w.span, 1, w.span - 1 - w.before, w.span - 1 - w.after, w.stride)

    def on_window(self, axis: int, types: Types, cut: Reach, frames: int) -> list[Op]:
        index = window.spatial_index(axis, types[0].format)
        cuts = (cut.span - 1 - pad for pad in (cut.before, cut.after))
        pads = window.repadded(self.windows(*types[:2]), index, *cuts)
        op = replace(self, padding=None, output_size=None, pads=tuple(max(p, 0) for p in pads))
        return [replace(op, output_padding=tuple(max(-pad, 0) for pad in pads[1::2]))]

    def ordinary_filter(self, filter: Tensor) -> Array:
        """Return the equivalent ordinary convolution's filter: [outputs, group inputs, taps...]."""
        values = filter.values.transpose(self.filter_perm(filter.type))
        inputs, outputs, *taps = values.shape
        grouped = values.reshape(self.groups, inputs // self.groups, outputs, *taps).swapaxes(1, 2)
        kernels = grouped.reshape(self.groups * outputs, inputs // self.groups, *taps)
        return np.flip(kernels, tuple(range(2, kernels.ndim)))

    def _output_channels(self, filter: TensorType) -> int:
        return max(self.filter_shape(filter)[1] * self.groups, UNKNOWN_DIM)

    def infer(
        self, x: TensorType, filter: TensorType, bias: TensorType | None = None
    ) -> TensorType:
        sizes = self.output_size or [w.transposed_outputs() for w in self.windows(x, filter)]
        shape = window.arranged(x.format, sizes, x.dim("N"), self._output_channels(filter))
        return TensorType(x.dtype.of_products, shape, x.format)

    def reference(self, x: Tensor, filter: Tensor, bias: Tensor | None = None) -> Array:
        first, own = self.formats()[0], x.type.format
        maps = x.values.transpose(own.permutation_to(first))
        axes, offsets = self.slidings(x.type, filter.type), bias.values if bias else None
        y = correlate(maps, self.ordinary_filter(filter), offsets, axes, self.groups)
        return y.transpose(first.permutation_to(own))


@operator
class Conv2DTranspose(TransposedConvolution):
    """The transpose of Conv2D, defined like Conv3DTranspose without the depth axis."""

    axes = "HW"


@operator
class Conv3DTranspose(TransposedConvolution):
    """The transpose of Conv3D: each input element adds a copy of the kernel to the output."""

    axes = "DHW"
