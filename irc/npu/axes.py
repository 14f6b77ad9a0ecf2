"""Splits one axis of a convolution into pieces that the NPU's registers can express.

The outputs are divided into *segments*, and each segment is computed as a sum over *runs* of kernel
taps. This one mechanism gives row tiles, column tiles and depth windows. It also handles strides,
dilations, pads and kernels that exceed a register's range.

Take ten outputs, kernel 3 and pad 1, on a unit that cannot pad. Output 0 uses taps 1-2, outputs
1-8 taps 0-2, and output 9 taps 0-1. Those are three segments. If a task takes only two taps, the
middle segment is a sum of two runs: taps 0-1, and tap 2.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from irc.npu.tasks import WindowSpec
from irc.npu.weights import Taps
from irc.tensor import Array, ceil_div

DECONVOLUTION_FACTORS = (2, 4, 8)
_DECONVOLUTION_PAD = 11


class Limits(NamedTuple):
    """The largest sizes that one task accepts along an axis. The defaults are the registers'."""

    taps: int = 31
    inputs: int = 2047
    outputs: int = 2047
    stride: int = 7
    dilation: int = 32
    pad: int = 15
    deconvolution: bool = False  # whether the chip's own upsampling may be used
    unread_inputs: bool = True  # whether a run may include trailing inputs that no output reads


class Run(NamedTuple):
    """A range of the kernel's taps, applied by one task to the `size` inputs from `start`."""

    taps: Taps
    start: int
    size: int
    window: WindowSpec


class Segment(NamedTuple):
    """A tile of `size` outputs along one axis, which begin at `start` and are `step` apart.

    The outputs are the sum of the `runs`. A segment with no runs reads only padding.
    """

    start: int
    size: int
    step: int
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Axis:
    """The geometry of a convolution along one axis, from `size` inputs to `outputs` outputs.

    Tap `t` of output `o` reads position `o * stride + t * dilation - before`.

    In a transposed convolution, the inputs are spaced `upsampling` positions apart and the stride
    is 1.
    """

    size: int
    outputs: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    upsampling: int = 1

    @property
    def is_pointwise(self) -> bool:
        return self == Axis(self.size, self.size)

    @property
    def only_skips(self) -> bool:
        """Whether the axis only subsamples: one tap, no padding, and a stride above 1."""
        strided = Axis(self.size, ceil_div(self.size, self.stride), stride=self.stride)
        return self.stride > 1 and self == strided

    @property
    def can_deconvolve(self) -> bool:
        return self.upsampling in DECONVOLUTION_FACTORS and self.dilation == 1

    @property
    def meetings(self) -> int:
        """The number of (output, tap) pairs that read a real input rather than padding."""
        reach, step = (self.outputs - 1) * self.stride, max(self.stride, self.upsampling)
        total = 0
        for tap in range(self.kernel):
            offset = tap * self.dilation - self.before
            low, high = max(0, offset), min((self.size - 1) * self.upsampling, offset + reach)
            # The positions that count are `origin` plus a multiple of `step`.
            origin = offset if self.upsampling == 1 else 0
            total += max(0, (high - origin) // step - ceil_div(low - origin, step) + 1)
        return total

    def phase(self, phase: int) -> tuple[Axis, range]:
        """Express one phase of a transposed convolution as an ordinary convolution.

        The phase is every `upsampling`-th output, starting at output `phase`. Return the ordinary
        convolution's axis, and the taps of the original kernel that it uses.
        """
        factor, offset = self.upsampling, phase - self.before
        common = math.gcd(self.dilation, factor)
        step = factor // common
        first = -offset // common * pow(self.dilation // common, -1, step) % step
        taps = range(first, 0 if offset % common else self.kernel, step)
        ordinary = Axis(
            size=self.size,
            outputs=ceil_div(self.outputs - phase, factor),
            kernel=len(taps),
            dilation=self.dilation // common,
            before=-((offset + first * self.dilation) // factor),
        )
        return ordinary, taps

    def folded(self, inputs: int, outputs: int) -> tuple[Axis, Array] | None:
        """Rewrite the axis for blocks of `inputs` input pixels and `outputs` output pixels.

        This is needed when neighbouring pixels are folded into the channels. Return None if the
        output blocks do not advance by a whole number of input blocks.

        Otherwise return the new axis and a table `taps[output in block, input in block, new
        tap]`, which holds the original tap, or `kernel` where the weight is zero. For example, 3
        taps with a pad of 1 on blocks of 2 give 3 taps again, and output 0 applies original tap 0
        to input 1 of the previous block.
        """
        stride, uneven = divmod(outputs * self.stride, inputs * self.upsampling)
        output, tap = np.indices((outputs, self.kernel)).reshape(2, -1)
        place = output * self.stride + tap * self.dilation - self.before
        live = place % self.upsampling == 0
        if uneven or self.size % inputs or self.outputs % outputs or not live.any():
            return None
        block, input = np.divmod(place[live] // self.upsampling, inputs)
        first, kernel = int(block.min()), int(np.ptp(block)) + 1
        if kernel > 2 * (self.kernel + outputs * self.stride):
            return None  # A long dilation would turn all its gaps into taps with zero weights.
        taps = np.full((outputs, inputs, kernel), self.kernel)
        taps[output[live], input, block - first] = tap[live]
        return Axis(self.size // inputs, self.outputs // outputs, kernel, stride, 1, -first), taps

    def segments(self, limits: Limits) -> tuple[Segment, ...]:
        """Split the axis into as few segments as `limits` allow, all of about the same size.

        `limits.inputs` must be at least the span of `limits.taps` taps.
        """
        return _segments(self, limits)


@lru_cache(maxsize=1024)
def _segments(axis: Axis, limits: Limits) -> tuple[Segment, ...]:
    if axis.upsampling == 1:
        return _even_segments(axis, limits)
    if limits.deconvolution and axis.can_deconvolve:
        return _even_segments(axis, limits._replace(pad=min(limits.pad, _DECONVOLUTION_PAD)))
    phases = range(min(axis.upsampling, axis.outputs))
    return tuple(segment for phase in phases for segment in _phase_segments(axis, phase, limits))


def _phase_segments(axis: Axis, phase: int, limits: Limits) -> Iterator[Segment]:
    ordinary, taps = axis.phase(phase)
    for segment in ordinary.segments(limits):
        runs = tuple(
            run._replace(taps=Taps(taps[run.taps.first], run.taps.length, taps.step))
            for run in segment.runs
        )
        yield Segment(phase + segment.start * axis.upsampling, segment.size, axis.upsampling, runs)


def _even_segments(axis: Axis, limits: Limits) -> tuple[Segment, ...]:
    if axis.dilation > limits.dilation:
        limits = limits._replace(taps=1)
    greedy = tuple(_longest_segments(axis, limits))
    even_size = ceil_div(axis.outputs, len(greedy))
    if max(segment.size for segment in greedy) == even_size:
        return greedy
    even = tuple(_longest_segments(axis, limits._replace(outputs=even_size)))
    return even if len(even) == len(greedy) else greedy


def _longest_segments(axis: Axis, limits: Limits) -> Iterator[Segment]:
    start = 0
    while start < axis.outputs:
        segment = _longest_segment(axis, start, limits)
        yield segment
        start += segment.size


def _longest_segment(axis: Axis, start: int, limits: Limits) -> Segment:
    sizes = range(1, min(limits.outputs, axis.outputs - start) + 1)
    size = sizes[-1]
    if (runs := _runs(axis, start, size, limits)) is None:
        # If a size breaks the limits then so does every larger one, so a binary search finds the
        # longest segment.
        size = bisect_left(sizes, True, key=lambda n: _runs(axis, start, n, limits) is None)
        runs = _runs(axis, start, size, limits)
    assert size and runs is not None, f"{limits} cannot hold one output of {axis}"
    return Segment(start, size, 1, runs)


def _runs(axis: Axis, start: int, size: int, limits: Limits) -> tuple[Run, ...] | None:
    """Return the runs that compute `size` outputs from `start`, or None if `limits` forbid it.

    Taps that would read only padding get no run.
    """
    low = start * axis.stride - axis.before
    high = low + (size - 1) * axis.stride
    first_live = max(0, ceil_div(-high, axis.dilation))
    last_live = min(axis.kernel - 1, ((axis.size - 1) * axis.upsampling - low) // axis.dilation)
    if first_live > last_live:
        return ()
    runs = []
    # Runs start at multiples of `limits.taps` and are trimmed only when necessary, so that
    # different segments can share the same packed weights.
    for first in range(first_live - first_live % limits.taps, last_live + 1, limits.taps):
        last = min(first + limits.taps, axis.kernel) - 1
        run = _run(axis, low, size, first, last, limits) or _run(
            axis, low, size, max(first, first_live), min(last, last_live), limits
        )
        if run is None:
            return None
        if run.size > 0:
            runs.append(run)
    return tuple(runs)


def _run(axis: Axis, low: int, size: int, first: int, last: int, limits: Limits) -> Run | None:
    stride = axis.stride if size > 1 else 1
    begin = low + first * axis.dilation
    end = low + (size - 1) * stride + last * axis.dilation
    first_input = max(0, ceil_div(begin, axis.upsampling))
    last_input = min(axis.size - 1, end // axis.upsampling)
    before, after = first_input * axis.upsampling - begin, end - last_input * axis.upsampling
    inputs = last_input - first_input + 1
    if max(before, after) > limits.pad or inputs > limits.inputs or stride > limits.stride:
        return None
    nearly_all = first_input == 0 and axis.size - inputs < stride
    if nearly_all and limits.unread_inputs and axis.size <= limits.inputs:
        inputs = axis.size  # Including the unread last inputs keeps the rows contiguous.
    dilation = axis.dilation if last > first else 1
    window = WindowSpec(last - first + 1, stride, dilation, before, axis.upsampling)
    return Run(Taps(first, window.taps), first_input, inputs, window)
