"""Max and average pooling over a sliding window."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from irc.data.limits import MAX_POOL_TAPS
from irc.ops import window
from irc.ops.base import OPERATORS, Ints, Op, attributes, constraint, operator
from irc.ops.common_constraints import OnNumbers
from irc.ops.shapes import along, spatial_axes
from irc.ops.traits import Averaging, Reach, Selecting, Types
from irc.ops.window import Window
from irc.ops.windowed import WINDOW_RULES, Windowed
from irc.tensor import Array, Tensor, TensorType


@attributes
class WindowPool(OnNumbers, Windowed):
    """With `ceil_mode`, a last window that extends past the padding still gives an output, unless
    it starts in the padding.

    An axis with only one such window gives an output in either mode, as in onnxruntime.
    """

    ksize: Ints
    ceil_mode: bool = False

    lists: ClassVar[dict[str, int]] = {"ksize": 1, "strides": 1, "dilations": 1}

    @constraint("input-covers-kernel", needs=WINDOW_RULES)
    def input_covers_kernel(self, x: TensorType) -> str | None:
        """On each axis the first window must overhang the padded input by less than a stride."""
        return "; ".join(
            f"{axis} is {given.padded} with its pads, but the window spans {given.span}"
            for axis, given, w in zip(
                self.axes, self.given_windows(x), self.windows(x), strict=True
            )
            if w.is_known and (w.padded < w.span or not w.size)
        )

    @constraint("pool-taps", needs=["input-covers-kernel"])
    def taps_are_not_too_many(self, x: TensorType) -> str | None:
        """On each axis at most 2^20 taps may lie between the first and the last that meet x."""
        counts = (w.trimmed().taps for w in self.windows(x) if w.is_known)
        return next((f"there are {count}" for count in counts if count > MAX_POOL_TAPS), None)

    def given_windows(self, x: TensorType) -> list[Window]:
        taps, strides, dilations = (self.spatial(getattr(self, name), x) for name in self.lists)
        sizes = window.spatial_dims(x)
        return window.windows(sizes, taps, strides, dilations, self.pads, self.padding)

    def overhangs(self, x: TensorType) -> bool:
        """Whether the last window on some axis may extend past the padded input."""
        given = self.given_windows(x)
        return self.ceil_mode or any(w.padded < w.span for w in given if w.is_known)

    def windows(self, x: TensorType) -> list[Window]:
        """Return each spatial axis's window, with `padding` and `ceil_mode` turned into pads."""
        given = self.given_windows(x)
        return [w.rounded_up() if self.ceil_mode or w.padded < w.span else w for w in given]

    def infer(self, x: TensorType) -> TensorType:
        sizes = [w.outputs for w in self.windows(x)]
        return x.with_shape(window.arranged(x.format, sizes, x.dim("N"), x.dim("C")))

    def _combined(self, x: TensorType, values: Array, combine: np.ufunc, start: float) -> Array:
        """Reduce each window of `values` with `combine`, one axis at a time, ignoring padding."""
        for axis, w in zip(spatial_axes(x), self.windows(x), strict=True):
            source = np.moveaxis(values, axis, 0)
            result = np.full_like(source, start, shape=(w.outputs, *source.shape[1:]))
            for outputs, inputs in _reaches(w):
                combine(result[outputs], source[inputs], out=result[outputs])
            values = np.moveaxis(result, 0, axis)
        return values

    def reach(self, axis: int, types: Types) -> Reach | None:
        if (index := window.spatial_index(axis, types[0].format)) is None:
            return None
        w = self.given_windows(types[0])[index]
        after = max(w.after, min(w.after + w.stride, w.span) - 1) if self.ceil_mode else w.after
        return w.reach._replace(after=after)

    def on_window(self, axis: int, types: Types, cut: Reach, frames: int) -> list[Op]:
        index = window.spatial_index(axis, types[0].format)
        pads = window.repadded(self.given_windows(types[0]), index, cut.before, cut.after)
        return [replace(self, pads=pads, padding=None)]

    def separated(self, axis: int, x: TensorType) -> "tuple[WindowPool, WindowPool]":
        """Split this pool into two that compose to it: over the other axes, and along `axis`."""
        index = window.spatial_index(axis, x.format)

        def part(along_axis: bool) -> WindowPool:
            given = enumerate(self.given_windows(x))
            ws = [w if (i == index) == along_axis else Window(w.size, 1) for i, w in given]
            ksize, strides, dilations = zip(
                *((w.taps, w.stride, w.dilation) for w in ws), strict=True
            )
            pads = window.pads_of(ws)
            return replace(
                self, ksize=ksize, strides=strides, dilations=dilations, pads=pads, padding=None
            )

        return part(False), part(True)


@attributes
class MaxPooling(WindowPool, Selecting):
    """Padding is ignored. A dilated window that covers only padding gives the dtype's
    lowest value.
    """

    @constraint("pool-pads", needs=WINDOW_RULES)
    def pads_are_within_reach(self, x: TensorType) -> str | None:
        """Each pad must be shorter than the window's span, or a window would hold nothing."""
        return "; ".join(
            f"{axis} has the pads {w.before} and {w.after}, and a span of {w.span}"
            for axis, w in zip(self.axes, self.given_windows(x), strict=True)
            if max(w.before, w.after) >= w.span
        )

    def reference(self, x: Tensor) -> Array:
        return self._combined(x.type, x.values, np.maximum, x.type.dtype.bounds[0])

    def reach(self, axis: int, types: Types) -> Reach | None:
        """Describe the border as "edge": repeating an edge element cannot change a maximum."""
        index, found = window.spatial_index(axis, types[0].format), super().reach(axis, types)
        spacing = self.spatial(self.dilations, types[0])[index or 0]
        return found and found._replace(border="edge", spacing=spacing)


@attributes
class AveragePooling(WindowPool, Averaging):
    """With `count_include_pad`, padding counts as zeros in the mean. Integers are averaged in
    float64 and rounded to nearest, with ties to even.
    """

    count_include_pad: bool = False

    def divisors(self, x: TensorType) -> list[Array]:
        """Return, for each spatial axis, the number of taps that are averaged for each output.

        An output's divisor is the product over the axes. Taps beyond the padding are never counted.
        """
        found = []
        for given, w in zip(self.given_windows(x), self.windows(x), strict=True):
            if self.count_include_pad:
                w = replace(w, size=given.padded, before=0, after=w.after - given.after)
            found.append(np.maximum(w.live_taps(), 1))
        return found

    def reference(self, x: Tensor) -> Array:
        divisor: Array = np.ones((), np.float64)
        for axis, counts in zip(spatial_axes(x.type), self.divisors(x.type), strict=True):
            divisor = divisor * counts.reshape(along(axis, -1, x.type.rank))
        terms = x.values if x.type.dtype.is_float else x.values.astype(np.float64)
        means = self._combined(x.type, terms, np.add, 0) / divisor
        return means if x.type.dtype.is_float else np.rint(means)


@operator
class MaxPool(MaxPooling):
    """The greatest element in each 2-D window of `ksize`."""

    axes = "HW"


@operator
class MaxPool3D(MaxPooling):
    """The greatest element in each 3-D window of `ksize`."""

    axes = "DHW"


@operator
class AvgPool(AveragePooling):
    """The mean of each 2-D window of `ksize`."""

    axes = "HW"


@operator
class AvgPool3D(AveragePooling):
    """The mean of each 3-D window of `ksize`."""

    axes = "DHW"


MaxPool2D = OPERATORS["MaxPool2D"] = MaxPool
AvgPool2D = OPERATORS["AvgPool2D"] = AvgPool


def _reaches(w: Window) -> Sequence[tuple[slice, slice]]:
    """Return an (output slice, input slice) pair for each tap that overlaps the input."""
    w = w.trimmed()
    sliding = w.sliding
    return [reach for tap in range(w.taps) if (reach := sliding.reach(tap, w.size))]
