"""Lowers products of two run-time tensors. Tasks pack one as weights for a convolution."""

from dataclasses import replace
from functools import partial

import numpy as np

from irc.codegen.buffers import layout_of, require_room_for, scratch
from irc.codegen.context import Context
from irc.codegen.copies.weights import frame_atoms, to_weights
from irc.codegen.evidence import forbids, refusal
from irc.codegen.layers import conv_layer
from irc.codegen.lowerings.epilogues import with_epilogue
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.lowerings.sweeping import constant_table, swept
from irc.codegen.routes import Declined, Lowered, Phase, Route, alongside, followed_by
from irc.codegen.sweeps import Sweep
from irc.codegen.tiles import Epilogue, Operands
from irc.codegen.windows import window_routes
from irc.ir.graph import AnyNode
from irc.npu.axes import Axis
from irc.npu.cubes import Ref, Volume
from irc.npu.layout import ATOM
from irc.npu.modes import WRITTEN_WEIGHTS
from irc.npu.pipeline import PER_CHANNEL, Pipeline, Stage
from irc.npu.tasks import Port
from irc.npu.weights import WeightBlock
from irc.ops import npu
from irc.tensor import DType


def _weights(ctx: Context, kernels: AnyNode, first: int, channels: int) -> tuple[Ref, float]:
    """Return the buffer with some channels of `kernels` packed as weights, and its
    remaining cost.
    """
    source, layout = ctx.volume(kernels), layout_of(kernels.type)

    def packing(target: Ref) -> Route:
        copier = ctx.copier(kernels)
        if first + channels <= layout.channels:
            return to_weights(copier, source.channels(first, channels), target)
        # The padding channels may be non-zero in both operands, so clear them before they enter the
        # sums.
        clean = scratch(f"{kernels.name} padded with zeros", layout)
        ones = {Port.BN_TABLE: constant_table(kernels, clean, np.ones(1), DType.FLOAT16)}
        sweep = Sweep(Pipeline(bn=Stage(multiply=PER_CHANNEL)), tables=ones)
        cleared = swept(ctx, kernels, "cleared", source, clean, [sweep])
        return followed_by(cleared, to_weights(copier, clean.channels(first, channels), target))

    size = source.frames * frame_atoms(source.channels(first, channels)) * ATOM
    if forbids(WRITTEN_WEIGHTS.name, ctx.options):
        raise Declined(refusal({WRITTEN_WEIGHTS.name}, ctx.options))
    name = f"{kernels.name} as weights, channels {first} to {first + channels - 1}"
    return ctx.derived(name, size, packing)


def _block(ctx: Context, kernels: AnyNode, frame: int, block: WeightBlock) -> Ref:
    start, _ = _weights(ctx, kernels, block.first_channel, block.channels)
    frame_bytes = start.buffer.size // kernels.type.shape[0]
    kernel_bytes = block.channels * block.dtype.itemsize
    return start.plus(frame * frame_bytes + block.first_kernel * kernel_bytes)


def _frame(volume: Volume, index: int) -> Volume:
    return volume._replace(first=volume.frame(index % volume.frames), frames=1)


@lowers(npu.MatMul)
def matmul(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(node, DType.FLOAT16)
    target = ctx.result(node)
    routes = with_epilogue(ctx, node, target, partial(_frame_by_frame, ctx, node))
    return Lowered(target, routes, node.type.size * ctx.input(node).type.shape[1])


def _frame_by_frame(ctx: Context, node: AnyNode, target: Volume, epilogue: Epilogue) -> list[Route]:
    x, kernels = ctx.input(node, 0), ctx.input(node, 1)
    (frames, count, rows, _), depth = node.type.shape, x.type.shape[1]
    require_room_for(frames, node.origin)
    source, residual = ctx.volume(x), epilogue.residual
    axes = [Axis(size, size) for size in (1, rows, 1)]
    layer = conv_layer(x.type.with_shape((1, depth)), DType.FLOAT16, count, 1, axes, ctx.options)

    def routes(frame: int) -> list[Route]:
        finish = epilogue._replace(residual=residual and _frame(residual, frame))
        filter = partial(_block, ctx, kernels, frame)
        operands = Operands(_frame(source, frame), filter, _frame(target, frame), finish)
        return list(window_routes(node.origin, layer, operands))

    def build(choice: int) -> list[Phase]:
        return alongside(routes(frame)[choice] for frame in range(frames)).build()

    _, packing_us = _weights(ctx, kernels, 0, layer.frame_channels)
    return [
        replace(
            route,
            name=f"weights packed by tasks; {route.name}",
            microseconds=packing_us + frames * route.microseconds,
            build=partial(build, choice),
        )
        for choice, route in enumerate(routes(0))
    ]
