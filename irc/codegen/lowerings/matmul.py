"""Lowers products of two run-time tensors. Tasks pack one as weights for a convolution."""

from dataclasses import replace
from functools import partial

import numpy as np

from irc.codegen.buffers import layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.copies.atoms import AtomCopier
from irc.codegen.evidence import forbids, refusal
from irc.codegen.lowerings.epilogues import with_epilogue
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.lowerings.sweeping import constant_table, swept
from irc.codegen.routes import Declined, Lowered, Route, alongside, followed_by
from irc.codegen.sweeps import Loop, Nest, Sweep
from irc.codegen.tiles import Epilogue, Operands
from irc.codegen.windows import pointwise_layer, window_routes
from irc.index_map import MapLoop
from irc.ir.graph import AnyNode
from irc.npu.cubes import Buffer, Ref, Volume
from irc.npu.layout import ATOM, Layout, lanes
from irc.npu.modes import WRITTEN_WEIGHTS
from irc.npu.pipeline import PER_CHANNEL, Pipeline, Stage
from irc.npu.tasks import Port
from irc.npu.weights import WeightBlock, channel_group, kernel_group
from irc.ops import npu
from irc.tensor import DType, round_up

# The chip reads weights in tiles of this many kernels by this many atoms of channels.
_TILE_KERNELS = kernel_group(DType.FLOAT16)
_TILE_ATOMS = channel_group(DType.FLOAT16) // lanes(DType.FLOAT16)


@lowers(npu.MatMul)
def matmul(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(node, DType.FLOAT16)
    if forbids(WRITTEN_WEIGHTS.name, ctx.options):
        raise Declined(refusal({WRITTEN_WEIGHTS.name}, ctx.options))
    target = _row_major(ctx, node) or ctx.result(node)
    routes = with_epilogue(ctx, node, target, partial(_products, ctx, node))
    return Lowered(target, routes, node.type.size * ctx.input(node, 1).type.shape[1])


def _row_major(ctx: Context, node: AnyNode) -> Volume | None:
    """Return row-major memory for the result, if its only user is a transpose that is then free."""
    frames, count, rows, _ = node.type.shape
    match ctx.graph.users(node.name):
        case [user] if (
            user.op == npu.MatMul.to_rows(node.type) and ctx.graph.use_count(node.name) == 1
        ):
            return scratch(node.name, Layout(DType.FLOAT16, (frames * rows, count))).frames_as_rows(
                frames
            )
    return None


def _products(ctx: Context, node: AnyNode, target: Volume, epilogue: Epilogue) -> list[Route]:
    source, kernels = ctx.volume(ctx.input(node, 0)), ctx.input(node, 1)
    if source.frames < target.frames:  # The whole batch shares x.
        source = Volume(source.first, target.frames, 0)
    elif source.frames > target.frames:
        source = source.frames_as_rows(target.frames)

    def filter(block: WeightBlock) -> Ref:
        start, _ = _weights(ctx, kernels, block.first_channel, block.channels)
        return start.plus(block.first_kernel * block.channels * block.dtype.itemsize)

    layer = pointwise_layer(source, target, ctx.options, weights_per_item=True)
    _, packing_us = _weights(ctx, kernels, 0, layer.channels)
    return [
        replace(
            route,
            name=f"weights packed by tasks; {route.name}",
            microseconds=packing_us + route.microseconds,
        )
        for route in window_routes(node.origin, layer, Operands(source, filter, target, epilogue))
    ]


def _weights(ctx: Context, kernels: AnyNode, first: int, channels: int) -> tuple[Ref, float]:
    """Return the buffer with some channels of `kernels` as weights, and its remaining cost."""
    source, layout = ctx.volume(kernels), layout_of(kernels.type)

    def packing(target: Ref) -> Route:
        copier = ctx.copier(kernels)
        if first + channels <= layout.channels:
            return _as_weights(copier, source.channels(first, channels), target)
        # The padding channels may be non-zero in both operands, so clear them before they enter the
        # sums.
        clean = scratch(f"{kernels.name} padded with zeros", layout)
        ones = {Port.BN_TABLE: constant_table(kernels, clean, np.ones(1), DType.FLOAT16)}
        sweep = Sweep(Pipeline(bn=Stage(multiply=PER_CHANNEL)), tables=ones)
        cleared = swept(ctx, kernels, "cleared", source, clean, [sweep])
        return followed_by(cleared, _as_weights(copier, clean.channels(first, channels), target))

    size = source.frames * round_up(layout.area, _TILE_KERNELS) * channels * layout.dtype.itemsize
    name = f"{kernels.name} as weights, channels {first} to {first + channels - 1}"
    return ctx.derived(name, size, packing)


def _as_weights(copier: AtomCopier, kernels: Volume, target: Ref) -> Route:
    """Return a route that packs each frame of `kernels`, whose pixels are the kernels, as weights.

    No single task can do that, so there are two copies. For M kernels of S atoms each:

        cube      [S/4][4][M]
        rows      [S/4][M][4]         the right tiles, in the wrong order
        weights   [M/16][S/4][16][4]

    If two atoms are left over, they form narrower tiles, each of which follows the full tiles of
    the same kernels. Padding kernels are filled with zeros.
    """
    grid, frames = kernels.grid, kernels.frames
    padded = round_up(grid.area, _TILE_KERNELS)

    def tiled(first: int, groups: int, width: int) -> Route:
        """Pack `groups` groups of `width` surfaces, from the surface `first`."""
        tile, group = _TILE_KERNELS * width, padded * width
        rows = Ref(Buffer(f"{copier.name} as rows", frames * groups * group * ATOM))
        source = kernels.first.ref.plus(first * grid.surface_pitch * ATOM)
        into_rows = [
            Loop(frames, (kernels.frame_pitch, groups * group)),
            Loop(groups, (width * grid.surface_pitch, group)),
            Loop(grid.area, (1, width)),
            Loop(width, (grid.surface_pitch, 1)),
        ]
        padding = [MapLoop(frames * groups, group), MapLoop((padded - grid.area) * width, 1)]
        routes = [copier.copy(Nest.of((source, rows), into_rows))]
        if padded > grid.area:
            routes.append(copier.fill(rows.plus(grid.area * width * ATOM), padding))
        tiles = [
            Loop(frames, (groups * group, padded * grid.surfaces)),
            Loop(groups, (group, tile)),
            Loop(padded // _TILE_KERNELS, (tile, _TILE_KERNELS * grid.surfaces)),
            Loop(tile, (1, 1)),
        ]
        in_order = Nest.of((rows, target.plus(first * _TILE_KERNELS * ATOM)), tiles)
        return followed_by(alongside(routes), copier.copy(in_order))

    groups, rest = divmod(grid.surfaces, _TILE_ATOMS)
    parts = (0, groups, _TILE_ATOMS), (grid.surfaces - rest, 1, rest)
    return alongside(tiled(first, count, width) for first, count, width in parts if count * width)
