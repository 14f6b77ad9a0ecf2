"""Emits the tasks of a tiled convolution: for each output tile, a chain that sums its parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple, TypeAlias

from irc.codegen.buffers import zeros
from irc.codegen.reuse import reusing
from irc.codegen.routes import Phase
from irc.npu import cbuf
from irc.npu.axes import Segment
from irc.npu.cost import planned_work
from irc.npu.cubes import Buffer, Cube, Grid, Ref, Volume
from irc.npu.layout import ATOM, channel_alignment, lanes
from irc.npu.pipeline import PER_CHANNEL, Combine, Operation, Pipeline, Stage
from irc.npu.tasks import (
    MIN_OPERAND_PIXELS,
    Chain,
    ConvSpec,
    Port,
    TaskDescription,
    WindowSpec,
    elementwise_task,
    in_order,
)
from irc.npu.tiling import Block, Tiling
from irc.npu.weights import Taps, WeightBlock

# A Filter returns the address of one packed block of the weights.
Filter: TypeAlias = Callable[[WeightBlock], Ref]

_ADD_TABLE = Stage(add=PER_CHANNEL)
# A tile that reads only padding convolves zeros. Giving the weights this many banks limits those to
# 128 KiB.
_BLANK_WEIGHT_BANKS = 8


class Bias(NamedTuple):
    """The BS stage of a convolution's tasks, which adds the bias and may requantize.

    `table(block, is_first)` returns the per-channel table for the task with those weights, or None
    if the task needs none. `is_first` says whether the task is the first of its tile. For a tile
    that reads only padding, the block has no channels.
    """

    stage: Stage
    table: Callable[[WeightBlock, bool], Ref | None]

    @staticmethod
    def of(table: Ref) -> Bias:
        """Make a bias from a table of 32-bit addends, which only each tile's first task applies."""

        def entries(block: WeightBlock, is_first: bool) -> Ref | None:
            return table.plus(block.first_kernel * _ADD_TABLE.table_bytes) if is_first else None

        return Bias(_ADD_TABLE, entries)


class Epilogue(NamedTuple):
    """The operations that follow a convolution's sum: a bias, an activation and a residual.

    The bias uses the BS stage, so `activation` must not. The activation's EW stage says how the
    residual is combined, and its operand is filled in for each tile.
    """

    bias: Bias | None = None
    activation: Pipeline = Pipeline()
    residual: Volume | None = None

    @property
    def requantizes(self) -> bool:
        """Whether the BS stage scales the sums, in which case a task cannot compute a
        partial sum.
        """
        return self.bias is not None and self.bias.stage.multiply is not None

    @property
    def clamps_last(self) -> bool:
        """Whether the activation is at most a final clamp, after adding any residual.

        The EW stage can then apply it in the same task that adds the partial sums.
        """
        if self.residual:
            return self.activation == Pipeline(ew=Combine(Operation.ADD, None, self.ceiling))
        return self.activation == Pipeline(bn=Stage(ceiling=self.ceiling))

    @property
    def ceiling(self) -> float | None:
        return self.activation.ew.ceiling if self.residual else self.activation.bn.ceiling

    def fits(self, tiling: Tiling) -> bool:
        if self.residual and not tiling.has_dense_tiles(self.residual.grid.has_dense_rows):
            return False
        if self.residual and self.requantizes and tiling.has_one_pixel_tile:
            return False
        return tiling.most_parts <= 1 or (self.clamps_last and not self.requantizes)


class Operands(NamedTuple):
    source: Volume
    filter: Filter
    target: Volume
    epilogue: Epilogue = Epilogue()
    pad_value: int = 0

    @property
    def volumes(self) -> list[Volume]:
        return [self.source, self.target, *filter(None, [self.epilogue.residual])]

    def viewed(self, view: Callable[[Volume], Volume]) -> Operands:
        residual = self.epilogue.residual
        epilogue = self.epilogue._replace(residual=residual and view(residual))
        return self._replace(source=view(self.source), target=view(self.target), epilogue=epilogue)


class _Part(NamedTuple):
    """The operands and geometry of one task, which computes part of a tile's sum."""

    source: Cube
    weights: Ref
    block: WeightBlock
    rows: WindowSpec
    columns: WindowSpec
    weight_banks: int


def tile_chains(name: str, tiling: Tiling, operands: Operands) -> Phase:
    """Return a chain of tasks for each tile.

    The chains are ordered by position or grouped by weights, whichever lets tasks reuse more of the
    CBUF.
    """
    by_place = list(_Emitter(name, tiling, operands).chains())
    if tiling.tasks_per_fetch > 1:
        return by_place
    alike: dict[Ref, Phase] = defaultdict(list)
    for chain in by_place:
        alike[chain[0].refs[Port.WEIGHTS]].append(chain)
    by_weights = [chain for chains in alike.values() for chain in chains]
    return by_place if by_weights == by_place else min(by_place, by_weights, key=_fetched_bytes)


def _fetched_bytes(phase: Phase) -> int:
    works = map(planned_work, reusing(in_order(phase)))
    return sum(work.input_bytes + work.weight_bytes for work in works)


class _Emitter:
    def __init__(self, name: str, tiling: Tiling, operands: Operands) -> None:
        self.tiling, self.layer = tiling, tiling.layer
        self.source, self.filter, self.target, self.epilogue, self.pad_value = operands
        pixels = max(s.size for s in tiling.rows) * max(s.size for s in tiling.columns)
        size = pixels * max(b.kernels for b in tiling.blocks) * self.layer.result.itemsize
        # Output frames whose sums are under way at the same time each need their own buffers.
        at_once = self.layer.depth.kernel if tiling.tasks_per_fetch > 1 else 1
        self.partials = [
            [Ref(Buffer(f"{name} partial sum", size, per_core=True)) for _ in range(3)]
            for _ in range(at_once)
        ]

    def chains(self) -> Iterator[Chain]:
        tiling = self.tiling
        places = product(
            tiling.blocks, range(self.layer.batch), tiling.depth, tiling.rows, tiling.columns
        )
        through_depth: dict[object, Phase] = defaultdict(list)
        for block, item, depth, rows, columns in places:
            frame = item * self.layer.depth.outputs + depth.start
            if not (parts := list(self._parts(block, item, depth, rows, columns))):
                for band, part in self._blank(block, rows, columns):
                    yield self._sum([part], block, frame, band, columns)
            elif tiling.tasks_per_fetch == 1:
                yield self._sum(parts, block, frame, rows, columns)
            else:
                chain = self._sum(parts, block, frame, rows, columns)
                through_depth[block, item, rows, columns].append(chain)
        # The ranks put the tasks of each place in the order of their input frames. Each sum reads
        # its frames in that order too, and the sort by rank is stable, so no sum is reordered.
        for place, chains in enumerate(through_depth.values()):
            first = place * self.source.first.ref.buffer.size
            for chain in chains:
                yield [task._replace(rank=first + task.refs[Port.INPUT].offset) for task in chain]

    def _parts(
        self, block: Block, item: int, depth: Segment, rows: Segment, columns: Segment
    ) -> Iterator[_Part]:
        layer, pieces = self.layer, self.tiling.pieces(block.channels)
        first = item * (layer.item_frames or layer.depth.size)
        for frames, (start, size), down, across in product(
            depth.runs, pieces, rows.runs, columns.runs
        ):
            channels = (block.first_channel + start, frames.size * size)
            window = self.source.frame(first + frames.start).channels(*channels)
            weights = self._weights(block, (frames.taps, down.taps, across.taps), *channels)
            source = window.tile(down.start, down.size, across.start, across.size)
            packed, banks = self.filter(weights), self.tiling.weight_banks
            if layer.weights_per_item:
                packed = packed.plus(item * packed.buffer.size // layer.batch)
            yield _Part(source, packed, weights, down.window, across.window, banks)

    def _weights(
        self, block: Block, taps: tuple[Taps, Taps, Taps], first_channel: int, channels: int
    ) -> WeightBlock:
        layer = self.layer
        kernel = (layer.depth.kernel, layer.height.kernel, layer.width.kernel)
        return WeightBlock(
            dtype=layer.dtype,
            filter_shape=(layer.kernels, layer.channels // layer.groups, *kernel),
            groups=layer.groups,
            taps=taps,
            first_kernel=block.first_kernel,
            kernels=block.kernels,
            first_channel=first_channel,
            channels=channels,
            depthwise=block.depthwise and channels > 0,
        )

    def _blank(
        self, block: Block, rows: Segment, columns: Segment
    ) -> Iterator[tuple[Segment, _Part]]:
        """Cut a tile that reads only padding into bands of rows, and yield each with its one part.

        That part convolves zeros, so that the bias and the activation are still applied.
        """
        dtype = self.layer.dtype
        surfaces = channel_alignment(dtype) // lanes(dtype)
        step = cbuf.rows_that_fit(columns.size, surfaces, _BLANK_WEIGHT_BANKS)
        weights = zeros(block.kernels * surfaces * ATOM)
        nothing, point = self._weights(block, (Taps(0, 1),) * 3, 0, 0), WindowSpec()
        for top in range(0, rows.size, step):
            grid = Grid.dense(dtype, surfaces, min(step, rows.size - top), columns.size)
            source = Cube(grid, zeros(grid.nbytes))
            band = rows._replace(start=rows.start + top * rows.step, size=grid.height)
            yield band, _Part(source, weights, nothing, point, point, _BLANK_WEIGHT_BANKS)

    def _sum(
        self, parts: list[_Part], block: Block, frame: int, rows: Segment, columns: Segment
    ) -> Chain:
        """Return the chain that sums a tile's parts.

        The first task adds the bias and the last applies the activation. The partial sums alternate
        between two buffers.
        """

        def cut(volume: Volume) -> Cube:
            kernels = volume.frame(frame).channels(block.first_kernel, block.kernels)
            return kernels.tile(rows.start, rows.size, columns.start, columns.size, rows.step)

        tile, so_far = cut(self.target), self.epilogue.residual and cut(self.epilogue.residual)
        dense = Grid.dense(*tile.grid[:4])
        spare = [Cube(dense, ref) for ref in self.partials[frame % len(self.partials)]]
        # A sum that is being requantized cannot be stored before its residual is added, so it
        # cannot use a second task.
        is_tiny = dense.area < MIN_OPERAND_PIXELS and not self.epilogue.requantizes
        chain = []
        for index, part in enumerate(parts):
            last = index == len(parts) - 1
            target = tile if last else spare[index % 2]
            pipeline = self._combining(so_far, last)
            refs = {Port.OPERAND: so_far.ref} if so_far else {}
            if so_far and (is_tiny or not self.layer.sums_in_task):
                chain.append(self._convolution(part, spare[2], Pipeline(), {}, is_first=not index))
                chain.append(elementwise_task(spare[2], target, pipeline, refs))
            else:
                chain.append(self._convolution(part, target, pipeline, refs, is_first=not index))
            so_far = target
        return chain

    def _combining(self, operand: Cube | None, last: bool) -> Pipeline:
        """Return the stages of a task that takes `operand`: a residual or a partial sum."""
        pipeline = self.epilogue.activation if last else Pipeline()
        if operand is None:
            return pipeline
        if self.epilogue.requantizes or not self.epilogue.clamps_last:
            return pipeline._replace(ew=pipeline.ew._replace(operand=operand.grid))
        operation = Operation.MAXIMUM if self.layer.maximum else Operation.ADD
        return Pipeline(
            ew=Combine(operation, operand.grid, self.epilogue.ceiling if last else None)
        )

    def _convolution(
        self, part: _Part, target: Cube, pipeline: Pipeline, refs: dict[Port, Ref], is_first: bool
    ) -> TaskDescription:
        refs = {
            Port.INPUT: part.source.ref,
            Port.WEIGHTS: part.weights,
            Port.OUTPUT: target.ref,
            **refs,
        }
        bias = self.epilogue.bias
        if bias and (table := bias.table(part.block, is_first)):
            pipeline, refs[Port.BS_TABLE] = pipeline._replace(bs=bias.stage), table
        spec = ConvSpec(
            input=part.source.grid,
            output=target.grid,
            rows=part.rows,
            columns=part.columns,
            weight_banks=part.weight_banks,
            pipeline=pipeline,
            depthwise=part.block.depthwise,
            pad_value=self.pad_value,
        )
        return TaskDescription(spec, refs)
