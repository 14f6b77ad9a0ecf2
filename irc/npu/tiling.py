"""Describes one way to split a convolution into tasks, and estimates its time."""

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
    """The properties of a 3-D convolution that its tiling depends on."""

    dtype: DType
    result: DType
    batch: int
    channels: int
    kernels: int
    groups: int
    depth: Axis
    height: Axis
    width: Axis
    # Whether the input frames are contiguous, so that a depth window is one cube.
    adjacent_frames: bool = True
    row_pitch: int = 0  # the output's row pitch in atoms, or 0 if its rows are dense
    # The frames between the starts of the input's batch items, or 0 if the items are contiguous.
    item_frames: int = 0
    # Whether each batch item has a filter of its own. Each packed block then has a part for each.
    weights_per_item: bool = False
    # Whether this is a max pool, in which each task takes one tap and never reads padding.
    maximum: bool = False
    looks_up: bool = False  # whether the last task of each sum passes it through the LUT
    timing: Timing = TIMINGS[Driver.RKNPU]
    address_window: int = ADDRESS_WINDOW

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth, self.height, self.width

    @property
    def frame_channels(self) -> int:
        return round_up(self.channels, channel_alignment(self.dtype))

    @property
    def padded_kernels(self) -> int:
        return round_up(self.kernels, channel_alignment(self.dtype))

    @property
    def sums_in_task(self) -> bool:
        """Whether a task can add the previous partial sum. 32-bit sums need a separate task."""
        return self.result.itemsize < 4

    @property
    def is_depthwise(self) -> bool:
        """Whether the layer can use the chip's depthwise mode."""
        one_to_one = self.groups == self.channels == self.kernels
        return one_to_one and self.sums_in_task and not self.width.can_deconvolve

    @property
    def is_temporal(self) -> bool:
        """Whether the convolution is pointwise in height and width, so that it mixes only
        frames.
        """
        return self.height.is_pointwise and self.width.is_pointwise

    def with_frames_as_rows(self, frame_pitch: int) -> ConvLayer | None:
        """Return the equivalent layer in which each frame is one row, so that depth becomes height.

        One task then covers many frames. Return None unless the kernel is 1x1 in space.
        """
        frames, area = self.batch * self.depth.size, self.height.size * self.width.size
        if not self.is_temporal or frames == 1 or self.item_frames or self.weights_per_item:
            return None
        flat = replace(self, depth=Axis(1, 1), width=Axis(area, area), row_pitch=frame_pitch)
        if self.depth.is_pointwise:
            return replace(flat, batch=1, height=Axis(frames, frames))
        return replace(flat, height=self.depth)


class Block(NamedTuple):
    """A range of kernels that are computed together, and the input channels that they read."""

    first_kernel: int
    kernels: int
    first_channel: int
    channels: int
    depthwise: bool = False


@dataclass(frozen=True)
class Tiling:
    """A division of a convolution into tasks.

    Each combination of a block, an output frame, a row segment and a column segment is one tile of
    the output.

    A tile is a sum of parts, and each part is a task. There is a part for each combination of a
    depth run, a piece of the block's channels, a row run and a column run.
    """

    layer: ConvLayer
    blocks: tuple[Block, ...]
    part_channels: int
    depth: tuple[Segment, ...]
    rows: tuple[Segment, ...]
    columns: tuple[Segment, ...]
    weight_banks: int

    def pieces(self, channels: int) -> list[tuple[int, int]]:
        """Split a block's channels into pieces for partial sums, and return each (start, size)."""
        step = self.part_channels
        return [(start, min(step, channels - start)) for start in range(0, channels, step)]

    @cached_property
    def most_parts(self) -> int:
        runs = (max(len(s.runs) for s in axis) for axis in (self.depth, self.rows, self.columns))
        return math.prod(runs) * ceil_div(max(b.channels for b in self.blocks), self.part_channels)

    @cached_property
    def tasks_per_fetch(self) -> float:
        """How many consecutive tasks use one fetch of an input tile, on average.

        If each part of a sum is one frame, the tasks can run in the order of their input frames.
        With three taps in depth, frame 5 is fetched once and then finishes output frame 4, adds to
        frame 5 and starts frame 6.
        """
        layer, runs = self.layer, [run for segment in self.depth for run in segment.runs]
        is_plain = layer.depth.dilation == layer.depth.upsampling == 1 and layer.sums_in_task
        # A tile that is one pixel high or wide may be too small to add a partial sum in its task.
        is_whole = all(len(s.runs) == 1 and s.size > 1 for s in (*self.rows, *self.columns))
        by_frames = {run.size for run in runs} == {1} and all(s.runs for s in self.depth)
        one_piece = all(b.channels <= self.part_channels and not b.depthwise for b in self.blocks)
        if not (is_plain and is_whole and by_frames and one_piece):
            return 1
        return len(runs) / len({run.start for run in runs})

    @property
    def writes_dense_rows(self) -> bool:
        return self.has_dense_tiles(self.layer.row_pitch in (0, self.layer.width.outputs))

    def has_dense_tiles(self, in_dense_rows: bool = True) -> bool:
        """Whether every output tile has contiguous rows, which a residual operand requires."""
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
        """The estimated time of all the tasks on one core."""
        return self._totals[1]

    @property
    def input_bytes(self) -> int:
        """The bytes of features that all the tasks fetch together."""
        axes = (self.depth, self.rows, self.columns)
        pixels = math.prod(sum(run.size for s in axis for run in s.runs) for axis in axes)
        channels = sum(block.channels for block in self.blocks)
        fetched = self.layer.batch * pixels * channels * self.layer.dtype.itemsize
        return round(fetched / self.tasks_per_fetch)

    @cached_property
    def _totals(self) -> tuple[int, float]:
        """The number of tasks and their microseconds. Tiles of the same shape are costed once."""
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
        """Yield the work of each distinct task in one tile, and how many such tasks the
        tile has.
        """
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
                # The weights stay in the CBUF, so all the tiles share one fetch.
                weights //= repeats // (layer.batch if layer.weights_per_item else 1)
            cycles = mac_cycles(layer.dtype, pixels, taps, channels, block.kernels, block.depthwise)
            features = round(
                down.inputs * across.inputs * channels * itemsize / self.tasks_per_fetch
            )
            work = Work(cycles, features, weights, operand, written, dpu)
            ends = layer.looks_up and (frames, piece, down, across) == kinds[-1]
            yield work, count - ends
            if ends:
                yield work._replace(dpu_cycles=dpu_cycles(pixels * block.kernels, True)), 1


class _RunShape(NamedTuple):
    taps: int
    inputs: int
    copies: int


class _Shape(NamedTuple):
    """The properties of a segment that determine its cost, and how many segments have them."""

    outputs: int
    runs: list[_RunShape]
    copies: int


def _run_shapes(runs: Iterable[tuple[int, int]]) -> list[_RunShape]:
    return [_RunShape(*run, copies) for run, copies in Counter(runs).items()]


def _shapes(segments: tuple[Segment, ...]) -> list[_Shape]:
    alike = Counter((s.size, tuple((r.taps.length, r.size) for r in s.runs)) for s in segments)
    return [_Shape(outputs, _run_shapes(runs), copies) for (outputs, runs), copies in alike.items()]
