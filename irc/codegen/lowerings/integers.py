"""Lowers fixed-point arithmetic to the DPU, either after a convolution or by itself."""

from dataclasses import replace

import numpy as np

from irc.codegen.buffers import constant, layout_of
from irc.codegen.context import Context
from irc.codegen.layers import conv_layer
from irc.codegen.lowerings.elementwise import OPERATIONS
from irc.codegen.lowerings.registry import lowers
from irc.codegen.lowerings.sweeping import run_time_table, swept
from irc.codegen.quantized_weights import for_kernels
from irc.codegen.routes import Declined, Lowered, Route
from irc.codegen.sweeps import Sweep
from irc.codegen.tiles import Bias, Epilogue, Operands
from irc.codegen.windows import constant_filter, window_routes
from irc.ir.graph import AnyNode
from irc.npu.axes import Axis
from irc.npu.cubes import Volume
from irc.npu.layout import Layout
from irc.npu.pipeline import (
    PER_CHANNEL,
    Combine,
    Lookup,
    Pipeline,
    Rescale,
    Stage,
    requantization_table,
)
from irc.npu.tasks import Port
from irc.ops import npu
from irc.ops.npu.epilogue import ceiling_of
from irc.tensor import DType, TensorType


def after_scaling(op: npu.Epilogue, has_residual: bool) -> Pipeline:
    """Return an int8 epilogue's stages after BS. The caller fills in the EW stage's operand."""
    clamp = Stage(ceiling=ceiling_of(None if op.needs_table else op.clamp))
    pipeline = Pipeline(bn=clamp, output=Rescale(1, op.output_shift, op.zero_point))
    if op.needs_table:
        return pipeline._replace(ew=Combine(lookup=Lookup.of(op.table)))
    if not has_residual:
        return pipeline
    rescale = Rescale(op.residual_multiplier, op.residual_shift, -op.residual_zero_point)
    combine = Combine(OPERATIONS[op.residual_op.name], rescale=rescale)
    if op.clamps_last:
        return pipeline._replace(bn=Stage(), ew=combine._replace(ceiling=pipeline.bn.ceiling))
    return pipeline._replace(ew=combine)


@lowers(npu.Requantize)
def requantize(ctx: Context, node: AnyNode) -> Lowered:
    op, x = node.op, ctx.input(node)
    if x.type.dtype is not DType.INT8:
        raise Declined("the NPU has no known way to requantize int32 sums that lie in memory")
    source, target = ctx.volume(x), ctx.result(node)
    residual = ctx.volume(ctx.input(node, 1)) if node.input_name(1) else None
    pipeline = after_scaling(op, residual is not None)
    stage = Stage(-op.x_zero_point, op.multipliers[0], shift=op.shift)
    if residual and ctx.input(node, 1).type.shape != x.type.shape:
        by_channel = _by_channel(node, pipeline._replace(bs=stage), residual)
        name = "one sweep, with a run-time value for each channel"
        return Lowered(target, [swept(ctx, node, name, source, target, [by_channel])])
    epilogue = Epilogue(_scaling(node, target.grid.channels), pipeline, residual)
    routes = _by_convolution(ctx, node, source, target, epilogue)
    # Boards have run per-channel multipliers only after a convolution.
    if len(set(op.multipliers)) == 1:
        sweep = Sweep(pipeline._replace(bs=stage), residual)
        from_memory = swept(ctx, node, "one sweep", source, target, [sweep])
        # Boards have run the add as a sweep, but not as a tensor operand after a depthwise
        # convolution.
        routes = [from_memory, *(replace(route, fallback=bool(residual)) for route in routes)]
    return Lowered(target, routes)


def _by_channel(node: AnyNode, pipeline: Pipeline, rows: Volume) -> Sweep:
    if len(set(node.op.multipliers)) > 1:
        raise Declined(
            "only a convolution has a multiplier for each channel, and it reads no vector"
        )
    table = run_time_table(rows, layout_of(node.type).volume[2])
    combine = pipeline.ew._replace(operand=PER_CHANNEL)
    return Sweep(pipeline._replace(ew=combine), tables={Port.OPERAND: table})


def _scaling(node: AnyNode, padded_channels: int) -> Bias:
    op, channels = node.op, layout_of(node.type).channels
    multipliers = for_kernels(op.multipliers, channels, 0, padded_channels)
    addends = np.full_like(multipliers, -op.x_zero_point)
    table = requantization_table(addends, 0 * addends, multipliers)
    ref = constant(f"{node.name} table", Layout(DType.UINT8, table.shape), table.view)
    return Bias.of(ref, Stage(PER_CHANNEL, PER_CHANNEL, shift=op.shift))


def _by_convolution(
    ctx: Context, node: AnyNode, source: Volume, target: Volume, epilogue: Epilogue
) -> list[Route]:
    """Return routes that apply `epilogue` after an identity depthwise convolution."""
    batch, channels, depth, height, width = layout_of(node.type).volume
    ones = constant_filter(node.name, lambda: np.ones(channels, np.int8))

    def routes(*plane: int) -> list[Route]:
        x = TensorType(DType.INT8, (batch, channels, depth, *plane))
        axes = [Axis(size, size) for size in x.shape[2:]]
        layer = conv_layer(x, DType.INT8, channels, channels, axes, ctx.options)
        residual = epilogue.residual and epilogue.residual.with_plane(*plane)
        finish = epilogue._replace(residual=residual)
        operands = Operands(source.with_plane(*plane), ones, target.with_plane(*plane), finish)
        return list(window_routes(node.origin, layer, operands))

    # A residual's tiles must have dense rows. If the rows are too wide, view the frame as one row,
    # whose tiles are always dense.
    return routes(height, width) or routes(1, height * width)
