"""The window arithmetic that convolutions, transposed convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from irc.ops.traits import Reach
from irc.tensor import UNKNOWN_DIM, Array, Format, Shape, TensorType, ceil_div

SAME, SAME_LOWER, VALID = "SAME", "SAME_LOWER", "VALID"
_SPATIAL_AXES = "DHW"


@dataclass(frozen=True)
class Sliding:
    """How a kernel slides along one axis.

    Tap `t` of output `o` reads position `o * stride + t * dilation - before`. The input elements
    are `upsampling` positions apart, with padding between them.
    """

    outputs: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    upsampling: int = 1

    def reach(self, tap: int, size: int) -> tuple[slice, slice] | None:
        """Return the outputs for which `tap` reads a real input, and the inputs that it reads.

        The axis has `size` inputs. Returns None if the tap only ever reads padding.
        """
        offset = tap * self.dilation - self.before
        first = max(0, ceil_div(-offset, self.stride))
        last = min(self.outputs - 1, ((size - 1) * self.upsampling - offset) // self.stride)
        # One output in every `step` reads an input, and the others read the padding between two.
        step = self.upsampling // math.gcd(self.stride, self.upsampling)
        for output in range(first, min(first + step, last + 1)):
            start, remainder = divmod(output * self.stride + offset, self.upsampling)
            if not remainder:
                stop = (last * self.stride + offset) // self.upsampling + 1
                input_step = step * self.stride // self.upsampling
                return slice(output, last + 1, step), slice(start, stop, input_step)
        return None


@dataclass(frozen=True)
class Window:
    """A kernel of `taps` taps that slides over `size` elements. Either may be -1 (unknown)."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def is_known(self) -> bool:
        return UNKNOWN_DIM not in (self.size, self.taps)

    @property
    def span(self) -> int:
        """The number of input elements from the first tap to the last, inclusive."""
        return self.dilation * (self.taps - 1) + 1

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def positions(self) -> int:
        """The raw output-size formula, with division truncating toward zero. It may be negative."""
        slack = self.padded - self.span
        return (slack // self.stride if slack >= 0 else ceil_div(slack, self.stride)) + 1

    @property
    def outputs(self) -> int:
        """The size of the output axis, or -1 if it is unknown or the formula is negative."""
        return max(self.positions, UNKNOWN_DIM) if self.is_known else UNKNOWN_DIM

    @property
    def sliding(self) -> Sliding:
        return Sliding(self.outputs, self.stride, self.dilation, self.before)

    def same(self, lower: bool = False) -> Window:
        """Return this window with SAME padding, which gives `ceil(size / stride)` outputs.

        If the total padding is odd, the extra element goes at the end, or at the start with
        `lower`.
        """
        if not self.is_known:
            return replace(self, before=UNKNOWN_DIM, after=UNKNOWN_DIM)
        last_start = (ceil_div(self.size, self.stride) - 1) * self.stride
        total = max(last_start + self.span - self.size, 0)
        before = (total + lower) // 2
        return replace(self, before=before, after=total - before)

    def rounded_up(self) -> Window:
        """Return this window with the end pad that a pool's ceil mode implies.

        A last, partial window gives an output unless it would start in the padding.
        """
        if not self.is_known:
            return self
        last_start = ceil_div(self.padded - self.span, self.stride) * self.stride
        if last_start >= self.before + self.size:
            last_start -= self.stride
        return replace(self, after=last_start + self.span - self.before - self.size)

    def live_taps(self) -> Array:
        """Return, for each output, the number of its taps that read the input and not padding."""
        starts = np.arange(self.outputs) * self.stride - self.before
        first = np.maximum(-(starts // self.dilation), 0)
        last = np.minimum((self.size - 1 - starts) // self.dilation, self.taps - 1)
        return np.maximum(last - first + 1, 0)

    def trimmed(self) -> Window:
        """Drop the outer taps that read only padding for every output. At least one tap remains."""
        last_start = (self.outputs - 1) * self.stride - self.before
        end = min(self.taps, (self.before + self.size - 1) // self.dilation + 1)
        first = min(max(0, -last_start) // self.dilation, end - 1)
        return replace(
            self,
            taps=end - first,
            before=self.before - first * self.dilation,
            after=self.after - (self.taps - end) * self.dilation,
        )

    def transposed_outputs(self) -> int:
        """Return the output size of a transposed convolution, whose pads crop the output."""
        if not self.is_known:
            return UNKNOWN_DIM
        return (self.size - 1) * self.stride + self.span - self.before - self.after

    def cut_to(self, outputs: int, lower: bool) -> Window:
        """Adjust the pads so that a transposed convolution gives `outputs` elements.

        An excess is cropped from both ends. A shortfall is added at the far end only.
        """
        if not self.is_known:
            return self
        excess = self.transposed_outputs() - outputs
        before = (max(excess, 0) + lower) // 2
        return replace(self, before=self.before + before, after=self.after + excess - before)

    @property
    def reach(self) -> Reach:
        return Reach(self.span, self.stride, self.before, self.after)


def spatial(entries: Sequence[int], format: str) -> Shape:
    """Return the D, H and W entries of a shape or attribute that is in the order of `format`."""
    return tuple(entries[format.index(axis)] for axis in _SPATIAL_AXES if axis in format)


def spatial_dims(type: TensorType) -> Shape:
    """Return the D, H and W sizes of a feature map or filter. All are -1 for an unknown rank."""
    return tuple(type.dim(axis) for axis in _SPATIAL_AXES if axis in type.format)


def arranged(format: str, entries: Iterable[int], batch: int = 1, channels: int = 1) -> Shape:
    """Combine spatial `entries`, `batch` and `channels` into one tuple in `format`'s order."""
    axes = [axis for axis in _SPATIAL_AXES if axis in format]
    by_axis = dict(zip(axes, entries, strict=True), N=batch, C=channels)
    return tuple(by_axis[axis] for axis in str(format))


def channels_last(rank: int) -> Format:
    return {4: Format.NHWC, 5: Format.NDHWC}[rank]


def pad_lengths(axes: int) -> Shape:
    """Return the allowed lengths of `pads`: one entry in all, one for each axis, or two."""
    return 1, axes, 2 * axes


def expand_pads(pads: Sequence[int], axes: int) -> Shape:
    """Expand `pads` of any allowed length to a before and an after for each axis."""
    return tuple(pad for pad in pads for _ in range(2 * axes // len(pads)))


def windows(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int] | None = None,
    padding: str | None = None,
) -> list[Window]:
    """Return a `Window` for each spatial axis. If `padding` is set, `pads` is ignored."""
    sides = expand_pads((0,) if padding or pads is None else pads, len(sizes))
    axes = zip(sizes, taps, strides, dilations, sides[::2], sides[1::2], strict=True)
    found = [Window(*axis) for axis in axes]
    if padding in (SAME, SAME_LOWER):
        return [window.same(lower=padding == SAME_LOWER) for window in found]
    return found


def pads_of(axes: Iterable[Window]) -> Shape:
    """Return the windows' pads as a flat `pads` attribute: before and after for each axis."""
    return tuple(pad for window in axes for pad in (window.before, window.after))


def spatial_index(axis: int, format: Format) -> int | None:
    """Return the position of `axis` among the spatial axes of `format`, or None for N and C."""
    axes = spatial(range(len(format)), format)
    return axes.index(axis) if axis in axes else None


def repadded(axes: Sequence[Window], index: int | None, before: int, after: int) -> Shape:
    """Return the windows' pads as a flat tuple, with those of window `index` replaced."""
    return pads_of(
        replace(w, before=before, after=after) if i == index else w for i, w in enumerate(axes)
    )
