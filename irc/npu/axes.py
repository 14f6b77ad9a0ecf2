"""Cutting one axis of a convolution into pieces that the registers can express.

The outputs fall into segments, and each segment is a sum over runs of taps. This one mechanism
gives row and column tiles, depth windows, and the routes for strides, dilations, pads and
kernels that are past a register's range.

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
    """The most that one task takes along an axis. The defaults are those of the registers."""

    taps: int = 31
    inputs: int = 2047
    outputs: int = 2047
    stride: int = 7
    dilation: int = 32
    pad: int = 15
    deconvolution: bool = False  # the chip's own upsampling may be used
    unread_inputs: bool = True  # a run may end with inputs that the stride steps over


class Run(NamedTuple):
    """Some of the kernel's taps, applied to `size` inputs from `start`."""

    taps: Taps
    start: int
    size: int
    window: WindowSpec


class Segment(NamedTuple):
    """`size` outputs from `start`, `step` apart. With no runs they see only padding."""

    start: int
    size: int
    step: int
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Axis:
    """Tap `t` of output `o` lies at `o * stride + t * dilation - before`.

    The inputs stand `upsampling` apart, as in a transposed convolution, whose stride is 1.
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
        """Whether it is pointwise on every `stride`-th input."""
        strided = Axis(self.size, ceil_div(self.size, self.stride), stride=self.stride)
        return self.stride > 1 and self == strided

    @property
    def can_deconvolve(self) -> bool:
        return self.upsampling in DECONVOLUTION_FACTORS and self.dilation == 1

    @property
    def meetings(self) -> int:
        """How often a tap meets an input, and not padding."""
        reach, step = (self.outputs - 1) * self.stride, max(self.stride, self.upsampling)
        total = 0
        for tap in range(self.kernel):
            offset = tap * self.dilation - self.before
            low, high = max(0, offset), min((self.size - 1) * self.upsampling, offset + reach)
            origin = offset if self.upsampling == 1 else 0  # of the places that are `step` apart
            total += max(0, (high - origin) // step - ceil_div(low - origin, step) + 1)
        return total

    def phase(self, phase: int) -> tuple[Axis, range]:
        """Every `upsampling`-th output, from `phase`, as an ordinary convolution by some taps."""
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
        """The axis over blocks of that many inputs and outputs, if the blocks slide evenly.

        Beside it, for each output of a block, input of a block and new tap: the old tap, or
        `kernel` where there is none. 3 taps with a pad of 1 on blocks of 2 are 3 taps again, and
        output 0 takes old tap 0 from input 1 of the block before.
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
            return None  # a long dilation, whose gaps would all become taps
        taps = np.full((outputs, inputs, kernel), self.kernel)
        taps[output[live], input, block - first] = tap[live]
        return Axis(self.size // inputs, self.outputs // outputs, kernel, stride, 1, -first), taps

    def segments(self, limits: Limits) -> tuple[Segment, ...]:
        """Few segments, of about one size. `limits.inputs` must cover the span of `limits.taps`."""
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
        # A longer segment only needs more, so the sizes that fit come first.
        size = bisect_left(sizes, True, key=lambda n: _runs(axis, start, n, limits) is None)
        runs = _runs(axis, start, size, limits)
    assert size and runs is not None, f"{limits} cannot hold one output of {axis}"
    return Segment(start, size, 1, runs)


def _runs(axis: Axis, start: int, size: int, limits: Limits) -> tuple[Run, ...] | None:
    """The runs for these outputs, or None if the limits forbid. Dead taps cost nothing."""
    low = start * axis.stride - axis.before
    high = low + (size - 1) * axis.stride
    first_live = max(0, ceil_div(-high, axis.dilation))
    last_live = min(axis.kernel - 1, ((axis.size - 1) * axis.upsampling - low) // axis.dilation)
    if first_live > last_live:
        return ()
    runs = []
    # Runs lie on one grid and are trimmed only if they must be, so that segments share weights.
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
        inputs = axis.size  # taking what the stride leaves over keeps the rows dense
    dilation = axis.dilation if last > first else 1
    window = WindowSpec(last - first + 1, stride, dilation, before, axis.upsampling)
    return Run(Taps(first, window.taps), first_input, inputs, window)
