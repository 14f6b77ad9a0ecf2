"""Searches for the tilings of a convolution that fit the registers and the CBUF.

The nested loops choose, from the outermost: the blocks of kernels, how much of the sum one task
computes, the split of the CBUF's banks, and the size of a tile.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, islice
from typing import NamedTuple

from irc.npu import cbuf
from irc.npu.axes import Axis, Limits, Segment
from irc.npu.layout import ATOM, channel_alignment, lanes
from irc.npu.tasks import MAX_CHANNELS, MAX_CUBE_BYTES, MAX_NOTCH, WindowSpec
from irc.npu.tiling import Block, ConvLayer, Tiling
from irc.npu.weights import GROUP_BYTES, depthwise_group, kernel_group
from irc.tensor import ceil_div, round_up

_REGISTERS = Limits()
# Only this many part sizes are tried for each tap count; smaller ones just add tasks.
_PARTS_TRIED = 3
# If a window spans more inputs than this, splitting its taps over several tasks may pay off.
_LONG_SPAN = 7


class _Part(NamedTuple):
    """The largest part of an output's sum that one task computes."""

    frames: int
    channels: int
    row_taps: int
    column_taps: int


@lru_cache(maxsize=1024)
def tilings(layer: ConvLayer) -> tuple[Tiling, ...]:
    """Return the promising tilings of a layer, the fastest first.

    The result is empty only if the width is upsampled by a factor that the chip cannot deconvolve.
    The output DMA can space out rows but not columns, so `split-phases` must handle that case.
    """
    if layer.width.upsampling > 1 and not layer.width.can_deconvolve:
        return ()
    found = [tiling for blocks in _blockings(layer) for tiling in _with_blocks(layer, blocks)]
    return tuple(sorted(found, key=lambda tiling: tiling.microseconds))


@lru_cache(maxsize=1024)
def least_tasks(layer: ConvLayer) -> int:
    """Return a quick lower bound on a layer's tasks, to refuse a huge layer before any search.

    Each tile needs a task, and so does each group of taps that cannot share a task with others.
    """
    frames = cbuf.MAX_KERNEL_BYTES // (layer.frame_channels * layer.dtype.itemsize)
    depth = _depth_limits(1 if layer.maximum else max(1, frames))
    plane = _limits(layer, 1 if layer.maximum else _REGISTERS.taps)
    width = layer.width
    # The output DMA cannot skip the rest of a very long row, so each task then writes one row.
    rows = plane._replace(outputs=1) if width.outputs - plane.outputs > MAX_NOTCH else plane
    tiles = parts = layer.batch
    for axis, limits in ((layer.depth, depth), (layer.height, rows), (width, plane)):
        outputs = 1 if axis.stride > limits.stride else min(limits.outputs, axis.outputs)
        taps = 1 if _spacing(axis) > limits.dilation else min(limits.taps, axis.kernel)
        phases = 1 if axis.can_deconvolve else min(axis.upsampling, axis.outputs)
        tiles *= max(phases, ceil_div(axis.outputs, limits.outputs))
        parts *= ceil_div(axis.meetings, outputs * taps)
    return max(tiles, parts)


def _blockings(layer: ConvLayer) -> list[tuple[Block, ...]]:
    alignment, total = channel_alignment(layer.dtype), layer.padded_kernels
    group_kernels, group_channels = layer.kernels // layer.groups, layer.channels // layer.groups
    dense = [] if layer.is_depthwise and total > 4 * alignment else [total]
    # Merge neighbouring groups block-diagonally to fill the channel alignment.
    if layer.groups > 1:
        merged = group_kernels * ceil_div(alignment, min(group_channels, group_kernels))
        dense += [merged, 2 * merged, 4 * merged, math.lcm(merged, alignment)]
    found = [
        _dense_blocks(layer, 0, round_up(min(step, MAX_CHANNELS), alignment)) for step in dense
    ]
    if layer.is_depthwise:
        group = depthwise_group(layer.dtype)
        steps = [*(ceil_div(total, count) for count in (1, 2, 4)), group]
        found += [
            _depthwise_blocks(layer, round_up(min(step, MAX_CHANNELS), group)) for step in steps
        ]
    return list(dict.fromkeys(found))


def _dense_blocks(layer: ConvLayer, start: int, step: int) -> tuple[Block, ...]:
    alignment, total = channel_alignment(layer.dtype), layer.padded_kernels
    group_kernels, group_channels = layer.kernels // layer.groups, layer.channels // layer.groups
    blocks = []
    for first in range(start, total, step):
        last_group = (min(first + step, layer.kernels) - 1) // group_kernels
        low = first // group_kernels * group_channels // alignment * alignment
        high = round_up((last_group + 1) * group_channels, alignment)
        blocks.append(Block(first, min(step, total - first), low, high - low))
    return tuple(blocks)


def _depthwise_blocks(layer: ConvLayer, step: int) -> tuple[Block, ...]:
    """Split a depthwise layer into blocks of `step` channels.

    An incomplete depthwise group hangs the core, so the leftover channels run as a direct
    convolution.
    """
    group = depthwise_group(layer.dtype)
    whole = layer.padded_kernels // group * group
    ranges = ((first, min(step, whole - first)) for first in range(0, whole, step))
    blocks = tuple(Block(first, size, first, size, depthwise=True) for first, size in ranges)
    return blocks + _dense_blocks(layer, whole, group)


def _with_blocks(layer: ConvLayer, blocks: tuple[Block, ...]) -> Iterator[Tiling]:
    long_span = any(
        (axis.kernel - 1) * axis.dilation >= _LONG_SPAN for axis in (layer.height, layer.width)
    )
    for row_taps, column_taps in _tap_counts(layer):
        parts = _parts(layer, blocks, row_taps, column_taps)
        fitting = filter(None, (list(_with_part(layer, blocks, part)) for part in parts))
        found = False
        for candidates in islice(fitting, _PARTS_TRIED):
            found = True
            yield from candidates
            # Once a task takes one whole frame, smaller parts cannot help.
            fits_whole = any(len(t.rows) == len(t.columns) == 1 for t in candidates)
            by_frames = all(run.size == 1 for s in candidates[0].depth for run in s.runs)
            if fits_whole and by_frames:
                return
        if found and not long_span:
            return


def _tap_counts(layer: ConvLayer) -> list[tuple[int, int]]:
    """Return the (row taps, column taps) to try for one task, from the most down to one."""
    if layer.maximum:
        return [(1, 1)]
    rows, columns = (
        _piece_sizes(axis.kernel, _REGISTERS.taps) for axis in (layer.height, layer.width)
    )
    return [(taps, columns[0]) for taps in rows] + [(1, taps) for taps in columns[1:]]


def _piece_sizes(total: int, most: int) -> list[int]:
    """Return decreasing piece sizes that split `total` nearly evenly, none larger than `most`."""
    fewest = ceil_div(total, most)
    counts = [fewest, 2 * fewest, *(fewest * 3 << power for power in range(most.bit_length()))]
    return list(dict.fromkeys(ceil_div(total, count) for count in counts))


def _parts(
    layer: ConvLayer, blocks: tuple[Block, ...], row_taps: int, column_taps: int
) -> Iterator[_Part]:
    """Yield ever smaller parts: the whole depth window, fewer frames, then channels of one
    frame.
    """
    channels, alignment = max(b.channels for b in blocks), channel_alignment(layer.dtype)
    depthwise = any(block.depthwise for block in blocks)
    whole_frames = all(block.channels == layer.frame_channels for block in blocks)
    if whole_frames and layer.adjacent_frames and not (depthwise or layer.maximum):
        for frames in _piece_sizes(layer.depth.kernel, layer.depth.kernel)[:-1]:
            yield _Part(frames, channels, row_taps, column_taps)
    units = channels // alignment
    for size in [units] if depthwise or layer.maximum else _piece_sizes(units, units):
        yield _Part(1, size * alignment, row_taps, column_taps)


def _with_part(layer: ConvLayer, blocks: tuple[Block, ...], part: _Part) -> Iterator[Tiling]:
    depth = layer.depth.segments(_depth_limits(part.frames))
    channels = part.channels * max((run.size for s in depth for run in s.runs), default=1)
    surfaces = channels // lanes(layer.dtype)
    for banks in _bank_choices(layer, blocks, channels, part.row_taps * part.column_taps):
        narrowest = _span(layer.width, part.column_taps)
        if cbuf.rows_that_fit(narrowest, surfaces, banks) < _span(layer.height, part.row_taps):
            continue
        untiled = Tiling(layer, blocks, part.channels, depth, (), (), banks)
        yield from _with_tiles(untiled, part, surfaces)


def _with_tiles(untiled: Tiling, part: _Part, surfaces: int) -> Iterator[Tiling]:
    """Yield tilings with whole rows, and then with narrower tiles as long as the time improves."""
    layer, best = untiled.layer, math.inf
    limits = _limits(layer, part.column_taps)._replace(
        inputs=cbuf.widest_row(surfaces), deconvolution=True
    )
    widths = _piece_sizes(layer.width.outputs, _REGISTERS.outputs)
    # The rows are frames here. Also try the widest tile that holds all of them, so that each is
    # read only once.
    if layer.row_pitch:
        entries = (cbuf.BANKS - untiled.weight_banks) * cbuf.BANK_ENTRIES // layer.height.size
        whole = min(widths[0], max(1, entries * cbuf.ENTRY_ATOMS // surfaces))
        widths = sorted({*widths, whole}, reverse=True)
    # When the input limit decides the tiles, several widths give the same columns. `groupby` drops
    # the repeats.
    for columns, _ in groupby(layer.width.segments(limits._replace(outputs=n)) for n in widths):
        width = max((run.size for segment in columns for run in segment.runs), default=1)
        capacity = cbuf.rows_that_fit(width, surfaces, untiled.weight_banks)
        if capacity < _span(layer.height, part.row_taps):
            continue
        found = replace(untiled, rows=_rows(untiled, part, columns, capacity), columns=columns)
        if found.deconvolves and not _tile_fits_address_window(found, width * surfaces):
            continue
        yield found
        yield from _deconvolving_rows(found, part, capacity, width * surfaces)
        if found.microseconds >= best or capacity >= layer.height.size:
            return
        best = found.microseconds


def _deconvolving_rows(
    by_phases: Tiling, part: _Part, capacity: int, row_atoms: int
) -> Iterator[Tiling]:
    """Yield the variant of `by_phases` in which the chip deconvolves the rows too, if a frame fits.

    It multiplies more zeros, but it is the form that sources have run on boards.
    """
    layer, columns = by_phases.layer, by_phases.columns
    fits = len(columns) == 1 and layer.height.size <= capacity and not layer.row_pitch
    if fits and layer.height.can_deconvolve and all(w.stride == 1 for w in _windows(columns)):
        whole = replace(by_phases, rows=_rows(by_phases, part, columns, capacity, deconvolves=True))
        if len(whole.rows) == 1 and _tile_fits_address_window(whole, row_atoms):
            yield whole


def _tile_fits_address_window(tiling: Tiling, row_atoms: int) -> bool:
    """Whether one tile's input and output fit the address window.

    A deconvolution must satisfy this, because its tasks cannot be split by rows or columns later.
    """
    layer, height = tiling.layer, max(segment.size for segment in tiling.rows)
    pixels = height * max(segment.size for segment in tiling.columns)
    written = pixels * kernel_group(layer.dtype) * layer.result.itemsize
    read = max((run.size for s in tiling.rows for run in s.runs), default=1) * row_atoms * ATOM
    return read + 2 * written <= layer.address_window // 2


def _bank_choices(
    layer: ConvLayer, blocks: tuple[Block, ...], channels: int, taps: int
) -> list[int]:
    """Return the weight bank counts to try: the fewest that are safe, and enough for residency."""
    fewest, resident = 0, 0
    for kernels, depthwise in {(block.kernels, block.depthwise) for block in blocks}:
        if not depthwise and blocks[0].depthwise:
            kernel_bytes = taps * kernels * layer.dtype.itemsize
        else:
            kernel_bytes = taps * channels * layer.dtype.itemsize
        # Paging cannot split a task below one group of kernels, which must fit the address window
        # beside its features.
        group_bytes = taps * GROUP_BYTES if depthwise else kernel_bytes * kernel_group(layer.dtype)
        if kernel_bytes > cbuf.MAX_KERNEL_BYTES or group_bytes > layer.address_window // 2:
            return []
        holding = cbuf.resident_banks(kernel_bytes * (1 if depthwise else kernels))
        streaming = holding if depthwise else cbuf.streaming_banks(layer.dtype, kernel_bytes)
        fewest, resident = max(fewest, min(holding, streaming)), max(resident, holding)
    return [banks for banks in sorted({fewest, resident}) if banks < cbuf.BANKS]


def _limits(layer: ConvLayer, taps: int) -> Limits:
    return Limits(taps=taps, pad=0 if layer.maximum else _REGISTERS.pad)


def _depth_limits(frames: int) -> Limits:
    """Return the limits along depth, where a task reads up to `frames` frames and writes one."""
    return Limits(taps=frames, inputs=frames, outputs=1, dilation=1, pad=0)


def _spacing(axis: Axis) -> int:
    """Return the distance between the real inputs that consecutive useful taps read."""
    return axis.dilation // math.gcd(axis.dilation, axis.upsampling)


def _span(axis: Axis, taps: int) -> int:
    """Return the most inputs that one output can need from a run of `taps` taps."""
    window = WindowSpec(taps, dilation=_spacing(axis))
    return 1 if window.dilation > _REGISTERS.dilation else min(axis.size, window.span)


def _rows(
    untiled: Tiling,
    part: _Part,
    columns: tuple[Segment, ...],
    capacity: int,
    deconvolves: bool = False,
) -> tuple[Segment, ...]:
    """Split the height into the fewest tiles that have at most `capacity` input rows each."""
    layer, axis = untiled.layer, untiled.layer.height
    row = max(s.size for s in columns) * max(block.kernels for block in untiled.blocks)
    most = min(cbuf.MAX_ROWS, ceil_div(MAX_CUBE_BYTES, row * layer.result.itemsize))
    pitch = (layer.row_pitch or layer.width.outputs) * axis.upsampling
    skippable = pitch - min(segment.size for segment in columns) <= MAX_NOTCH
    limits = _limits(layer, part.row_taps)._replace(
        inputs=min(capacity, axis.size),
        outputs=most if skippable else 1,
        deconvolution=deconvolves,
    )
    if any(window.upsampling > 1 for window in _windows(columns)):
        limits = limits._replace(stride=1)  # A deconvolution must have stride 1 on both axes.
    return axis.segments(limits)


def _windows(segments: tuple[Segment, ...]) -> Iterator[WindowSpec]:
    return (run.window for segment in segments for run in segment.runs)
