"""One way to cut a convolution into tasks, and its estimated time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from irc.npu import cbuf
from irc.npu.axes import Axis, Segment
from irc.npu.cost import TIMINGS, Timing, Work, dpu_cycles, mac_cycles
from irc.npu.layout import channel_alignment
from irc.options import ADDRESS_WINDOW, Driver
from irc.tensor import DType, ceil_div, round_up


@dataclass(frozen=True)
class ConvLayer:
    """A convolution over volumes, as far as its tiling depends on it."""

    dtype: DType
    result: DType
    batch: int
    channels: int
    kernels: int
    groups: int
    depth: Axis
    height: Axis
    width: Axis
    adjacent_frames: bool = True  # of the input, so that a depth window is one cube
    row_pitch: int = 0  # of the output, in atoms, if its rows are not dense
    item_frames: int = 0  # from one item of the input to the next, if it is a window with gaps
    maximum: bool = False  # taps combine by maximum: one a task, and never on padding
    timing: Timing = TIMINGS[Driver.RKNPU]
    address_window: int = ADDRESS_WINDOW

    @property
    def frame_channels(self) -> int:
        return round_up(self.channels, channel_alignment(self.dtype))

    @property
    def padded_kernels(self) -> int:
        return round_up(self.kernels, channel_alignment(self.dtype))

    @property
    def sums_in_task(self) -> bool:
        """Whether a task can take in a partial result. 32-bit ones need a task of their own."""
        return self.result.itemsize < 4

    @property
    def is_depthwise(self) -> bool:
        """Whether the chip's depthwise mode applies."""
        one_to_one = self.groups == self.channels == self.kernels
        return one_to_one and self.sums_in_task and not self.width.can_deconvolve

    @property
    def is_temporal(self) -> bool:
        """Whether each output pixel sees just that pixel of the frames under it."""
        return self.height.is_pointwise and self.width.is_pointwise

    def with_frames_as_rows(self, frame_pitch: int) -> ConvLayer | None:
        """If the kernel is one pixel, many frames can be the rows of one, with depth as height."""
        frames, area = self.batch * self.depth.size, self.height.size * self.width.size
        if not self.is_temporal or frames == 1 or self.item_frames:
            return None
        flat = replace(self, depth=Axis(1, 1), width=Axis(area, area), row_pitch=frame_pitch)
        if self.depth.is_pointwise:
            return replace(flat, batch=1, height=Axis(frames, frames))
        return replace(flat, height=self.depth)


class Block(NamedTuple):
    """Kernels that are computed together, and the channels of a frame that they read."""

    first_kernel: int
    kernels: int
    first_channel: int
    channels: int
    depthwise: bool = False


@dataclass(frozen=True)
class Tiling:
    """Each block, frame, row segment and column segment is one tile of the output.

    A tile is a sum of parts, each a task: one for each depth run, piece of the block's channels,
    row run and column run.
    """

    layer: ConvLayer
    blocks: tuple[Block, ...]
    part_channels: int
    depth: tuple[Segment, ...]
    rows: tuple[Segment, ...]
    columns: tuple[Segment, ...]
    weight_banks: int

    def pieces(self, channels: int) -> list[tuple[int, int]]:
        """The start and size of each piece of a block's channels."""
        step = self.part_channels
        return [(start, min(step, channels - start)) for start in range(0, channels, step)]

    @cached_property
    def most_parts(self) -> int:
        runs = (max(len(s.runs) for s in axis) for axis in (self.depth, self.rows, self.columns))
        return math.prod(runs) * ceil_div(max(b.channels for b in self.blocks), self.part_channels)

    @property
    def writes_dense_rows(self) -> bool:
        return self.has_dense_tiles(self.layer.row_pitch in (0, self.layer.width.outputs))

    def has_dense_tiles(self, in_dense_rows: bool = True) -> bool:
        """Whether no tile has gaps between its rows, as a residual's must not."""
        whole_rows = len(self.columns) == 1 and in_dense_rows
        return all(rows.size == 1 or (whole_rows and rows.step == 1) for rows in self.rows)

    @property
    def has_one_pixel_tile(self) -> bool:
        """Whether some task writes a single pixel, and so cannot take a tensor operand."""
        return all(any(segment.size == 1 for segment in axis) for axis in (self.rows, self.columns))

    @property
    def deconvolves(self) -> bool:
        segments = (*self.rows, *self.columns)
        return any(run.window.upsampling > 1 for segment in segments for run in segment.runs)

    @property
    def tasks(self) -> int:
        return self._totals[0]

    @property
    def microseconds(self) -> float:
        """On one core."""
        return self._totals[1]

    @property
    def input_bytes(self) -> int:
        """What all of its tasks fetch."""
        axes = (self.depth, self.rows, self.columns)
        pixels = math.prod(sum(run.size for s in axis for run in s.runs) for axis in axes)
        channels = sum(block.channels for block in self.blocks)
        return self.layer.batch * pixels * channels * self.layer.dtype.itemsize

    @cached_property
    def _totals(self) -> tuple[int, float]:
        """Tasks and microseconds. Like tiles are costed once."""
        blocks = Counter(Block(0, b.kernels, 0, b.channels, b.depthwise) for b in self.blocks)
        axes = [_shapes(axis) for axis in (self.depth, self.rows, self.columns)]
        tasks, busy = 0, 0.0
        for (block, like_blocks), shapes in product(blocks.items(), product(*axes)):
            repeats = self.layer.batch * math.prod(shape.copies for shape in shapes)
            for work, like_parts in self._tile_work(block, shapes, repeats):
                count = like_blocks * repeats * like_parts
                tasks += count
                busy += count * self.layer.timing.task(work)
        return tasks, busy

    def _tile_work(
        self, block: Block, shapes: tuple[_Shape, ...], repeats: int
    ) -> Iterator[tuple[Work, int]]:
        """Each kind of task in one tile, with how many there are of it."""
        layer, (depth, rows, columns) = self.layer, shapes
        itemsize, pixels = layer.dtype.itemsize, rows.outputs * columns.outputs
        written = pixels * block.kernels * layer.result.itemsize
        dpu = dpu_cycles(pixels * block.kernels)
        pieces = _run_shapes((1, size) for _, size in self.pieces(block.channels))
        kinds = list(product(depth.runs, pieces, rows.runs, columns.runs))
        counts = [math.prod(run.copies for run in kind) for kind in kinds]
        parts = sum(counts)
        if not parts:
            yield Work(output_bytes=written), 1
        if parts > 1 and not layer.sums_in_task:
            yield Work(0, written, 0, written, written), parts - 1
        operand = written * (parts - 1) // parts if parts and layer.sums_in_task else 0
        for (frames, piece, down, across), count in zip(kinds, counts, strict=True):
            channels, taps = frames.inputs * piece.inputs, down.taps * across.taps
            weights = taps * channels * (1 if block.depthwise else block.kernels) * itemsize
            if parts == 1 and cbuf.resident_banks(weights) <= self.weight_banks:
                weights //= repeats  # they stay in the CBUF
            cycles = mac_cycles(layer.dtype, pixels, taps, channels, block.kernels, block.depthwise)
            features = down.inputs * across.inputs * channels * itemsize
            yield Work(cycles, features, weights, operand, written, dpu), count


class _RunShape(NamedTuple):
    taps: int
    inputs: int
    copies: int


class _Shape(NamedTuple):
    """What the cost of a segment depends on."""

    outputs: int
    runs: list[_RunShape]
    copies: int


def _run_shapes(runs: Iterable[tuple[int, int]]) -> list[_RunShape]:
    return [_RunShape(*run, copies) for run, copies in Counter(runs).items()]


def _shapes(segments: tuple[Segment, ...]) -> list[_Shape]:
    alike = Counter((s.size, tuple((r.taps.length, r.size) for r in s.runs)) for s in segments)
    return [_Shape(outputs, _run_shapes(runs), copies) for (outputs, runs), copies in alike.items()]
