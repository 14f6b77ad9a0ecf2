"""The tasks of a tiled convolution: for each tile of the output, a chain that sums its parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple, TypeAlias

from irc.codegen.routes import Phase
from irc.npu import cbuf
from irc.npu.axes import Segment
from irc.npu.cubes import Buffer, Cube, Grid, Ref, Volume
from irc.npu.layout import channel_alignment, lanes
from irc.npu.pipeline import PER_CHANNEL, Combine, Operation, Pipeline, Stage
from irc.npu.tasks import Chain, ConvSpec, Port, TaskDescription, Window, elementwise_task
from irc.npu.tiling import Block, Tiling
from irc.npu.weights import WeightBlock

Filter: TypeAlias = Callable[[WeightBlock], Ref]  # where a block of the filter lies packed

_BIAS_BYTES = 4
_BLANK_WEIGHT_BANKS = 8  # a tile of padding reads zeros, which this keeps to 128 KB


class Epilogue(NamedTuple):
    """What follows the sum. The activation leaves the BS stage to the bias."""

    bias: Ref | None = None
    activation: Pipeline = Pipeline()
    residual: Volume | None = None
    residual_first: bool = False

    @property
    def clamps_last(self) -> bool:
        """Whether the EW stage, which adds partial sums and residuals, can do the rest too."""
        only_clamps = self.activation == Pipeline(bn=Stage(ceiling=self.activation.bn.ceiling))
        before_residual = self.residual and not self.residual_first
        return self.activation == Pipeline() or (only_clamps and not before_residual)

    def fits(self, tiling: Tiling) -> bool:
        readable = not self.residual or tiling.writes_dense_rows
        return readable and (self.clamps_last or tiling.most_parts <= 1)


class Operands(NamedTuple):
    source: Volume
    filter: Filter
    target: Volume
    epilogue: Epilogue = Epilogue()

    def frames_as_rows(self, frames: int) -> Operands:
        residual = self.epilogue.residual
        return self._replace(
            source=self.source.frames_as_rows(frames),
            target=self.target.frames_as_rows(frames),
            epilogue=self.epilogue._replace(residual=residual and residual.frames_as_rows(frames)),
        )


class _Part(NamedTuple):
    """One task's share of a tile's sum."""

    source: Cube
    weights: Ref
    rows: Window
    columns: Window
    depthwise: bool
    weight_banks: int


class _Tile(NamedTuple):
    target: Cube
    residual: Cube | None
    bias: Ref | None

    def rows(self, top: int, height: int) -> _Tile:
        box = (top, height, 0, self.target.grid.width)
        return _Tile(self.target.tile(*box), self.residual and self.residual.tile(*box), self.bias)


def tile_chains(name: str, tiling: Tiling, operands: Operands) -> Phase:
    return list(_Emitter(name, tiling, operands).chains())


class _Emitter:
    def __init__(self, name: str, tiling: Tiling, operands: Operands) -> None:
        self.tiling, self.layer = tiling, tiling.layer
        self.source, self.filter, self.target, self.epilogue = operands
        pixels = max(s.size for s in tiling.rows) * max(s.size for s in tiling.columns)
        size = pixels * max(b.kernels for b in tiling.blocks) * self.layer.result.itemsize
        self.partials = [Ref(Buffer(f"{name} partial sum", size, per_core=True)) for _ in range(3)]
        self.zeros: dict[int, Ref] = {}

    def chains(self) -> Iterator[Chain]:
        """Blocks of kernels go outermost, so that their weights can stay in the CBUF."""
        tiling = self.tiling
        places = product(
            tiling.blocks, range(self.layer.batch), tiling.depth, tiling.rows, tiling.columns
        )
        for block, item, depth, rows, columns in places:
            tile = self._tile(block, item * self.layer.depth.outputs + depth.start, rows, columns)
            if parts := list(self._parts(block, item, depth, rows, columns)):
                yield self._sum(parts, tile)
            else:
                yield from self._blank(tile)

    def _tile(self, block: Block, frame: int, rows: Segment, columns: Segment) -> _Tile:
        def cut(volume: Volume) -> Cube:
            kernels = volume.frame(frame).channels(block.first_kernel, block.kernels)
            return kernels.tile(rows.start, rows.size, columns.start, columns.size, rows.step)

        bias, residual = self.epilogue.bias, self.epilogue.residual
        bias = bias and bias.plus(block.first_kernel * _BIAS_BYTES)
        return _Tile(cut(self.target), residual and cut(residual), bias)

    def _parts(
        self, block: Block, item: int, depth: Segment, rows: Segment, columns: Segment
    ) -> Iterator[_Part]:
        layer, pieces = self.layer, self.tiling.pieces(block.channels)
        taps = (layer.depth.kernel, layer.height.kernel, layer.width.kernel)
        shape = (layer.kernels, layer.channels // layer.groups, *taps)
        for frames, (start, size), down, across in product(
            depth.runs, pieces, rows.runs, columns.runs
        ):
            channels = (block.first_channel + start, frames.size * size)
            window = self.source.frame(item * layer.depth.size + frames.start).channels(*channels)
            weights = WeightBlock(
                dtype=layer.dtype,
                filter_shape=shape,
                groups=layer.groups,
                taps=(frames.taps, down.taps, across.taps),
                first_kernel=block.first_kernel,
                kernels=block.kernels,
                first_channel=channels[0],
                channels=channels[1],
                depthwise=block.depthwise,
            )
            source = window.tile(down.start, down.size, across.start, across.size)
            packed, banks = self.filter(weights), self.tiling.weight_banks
            yield _Part(source, packed, down.window, across.window, block.depthwise, banks)

    def _blank(self, tile: _Tile) -> Iterator[Chain]:
        """Outputs that see only padding still get their epilogue, from a convolution of zeros."""
        dtype, grid = self.layer.dtype, tile.target.grid
        surfaces = channel_alignment(dtype) // lanes(dtype)
        step = cbuf.rows_that_fit(grid.width, surfaces, _BLANK_WEIGHT_BANKS)
        weights = self._zeros(grid.channels * channel_alignment(dtype) * dtype.itemsize)
        for top in range(0, grid.height, step):
            zeros = Grid.dense(dtype, surfaces, min(step, grid.height - top), grid.width)
            source = Cube(zeros, self._zeros(zeros.nbytes))
            part = _Part(source, weights, Window(), Window(), False, _BLANK_WEIGHT_BANKS)
            yield self._sum([part], tile.rows(top, zeros.height))

    def _zeros(self, size: int) -> Ref:
        return self.zeros.setdefault(size, Ref(Buffer("zeros", size, lambda memory: None)))

    def _sum(self, parts: list[_Part], tile: _Tile) -> Chain:
        """The bias joins the first part and the activation the last. Sums alternate buffers."""
        grid = tile.target.grid
        dense = Grid.dense(grid.dtype, grid.surfaces, grid.height, grid.width)
        spare = [Cube(dense, ref) for ref in self.partials]
        chain, so_far = [], tile.residual
        for index, part in enumerate(parts):
            last = index == len(parts) - 1
            target = tile.target if last else spare[index % 2]
            pipeline, refs = self._combining(so_far, last)
            bias = None if index else tile.bias
            if so_far and not self.layer.sums_in_task:
                chain.append(self._convolution(part, spare[2], Pipeline(), {}, None))
                chain.append(elementwise_task(spare[2], target, pipeline, refs))
            else:
                chain.append(self._convolution(part, target, pipeline, refs, bias))
            so_far = target
        return chain

    def _combining(self, operand: Cube | None, last: bool) -> tuple[Pipeline, dict[Port, Ref]]:
        pipeline = self.epilogue.activation if last else Pipeline()
        if operand is None:
            return pipeline, {}
        combine = Combine(Operation.MAXIMUM if self.layer.maximum else Operation.ADD, operand.grid)
        if self.epilogue.clamps_last:
            pipeline, combine = Pipeline(), combine._replace(ceiling=pipeline.bn.ceiling)
        return pipeline._replace(ew=combine), {Port.OPERAND: operand.ref}

    def _convolution(
        self, part: _Part, target: Cube, pipeline: Pipeline, refs: dict[Port, Ref], bias: Ref | None
    ) -> TaskDescription:
        refs = {
            Port.INPUT: part.source.ref,
            Port.WEIGHTS: part.weights,
            Port.OUTPUT: target.ref,
            **refs,
        }
        if bias:
            pipeline, refs[Port.BS_TABLE] = pipeline._replace(bs=Stage(add=PER_CHANNEL)), bias
        spec = ConvSpec(
            *(part.source.grid, target.grid, part.rows, part.columns),
            *(part.weight_banks, pipeline, part.depthwise),
        )
        return TaskDescription(spec, refs)
