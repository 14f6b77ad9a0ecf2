"""Lowers operators that only move data: to views where the strides allow, and else to copies.

A Concat costs nothing if its operands' producers can write into it directly.
"""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from irc import ops
from irc.codegen.buffers import layout_of
from irc.codegen.context import Context
from irc.codegen.copies import moves
from irc.codegen.copies.slab import Slab
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.routes import Declined, Lowered, Route, alongside, followed_by
from irc.codegen.tiles import Operands
from irc.codegen.windows import constant_filter, pointwise_layer, window_routes
from irc.index_map import IndexMap, row_major_steps
from irc.ir.graph import AnyNode
from irc.npu.axes import DECONVOLUTION_FACTORS, Axis
from irc.npu.layout import CHANNELS, Layout, lanes
from irc.ops import npu
from irc.ops.traits import Move
from irc.tensor import Array, DType, TensorType

_DTYPES = (DType.FLOAT16, DType.INT8)
# Non-adjacent frames can cost their readers a task each, so such a view is used only for few or
# large frames.
_FEW_FRAMES, _LARGE_FRAME_BYTES = 64, 64 << 10


@lowers(Move)
def move(ctx: Context, node: AnyNode) -> Lowered:
    if not (map := node.op.index_map(ctx.input(node).type)):
        if isinstance(node.op, npu.DepthWindow):
            # The convolutions that use a depth window read its input directly.
            return Lowered(None)
        raise Declined(f"irc has no route on the NPU for {node.op.name} with these attributes")
    source, layout = ctx.slab(ctx.input(node)), layout_of(node.type)
    if (view := moves.view(map, source, layout)) and (
        view.has_adjacent_frames
        or node.name in ctx.interleaved
        # The input was already written to the place where the result belongs.
        or ctx.result_slab(node).is_at(Slab.of(view, layout))
        or view.frames <= _FEW_FRAMES
        or layout.frame_bytes >= _LARGE_FRAME_BYTES
    ):
        return Lowered(view)
    if frames := _in_ring(node.op, ctx.input(node).type, source):
        return Lowered(frames)
    require_dtype(node, *_DTYPES)
    target = ctx.result_slab(node)
    routes = _upsamplings(ctx, node, map, source, target)
    try:
        routes.append(moves.move(ctx.copier(node), source, target, map))
    except Declined:
        if not routes:
            raise
    return Lowered(target, routes)


def _in_ring(op: Move, x: TensorType, window: Slab) -> Slab | None:
    """Return a Slice of a ring's window as a view, even if it has gaps, or else None."""
    if not (window.ref.buffer.is_state and isinstance(op, ops.Slice)):
        return None
    for axis, places in enumerate(op.places(x)):
        if places != range(x.shape[axis]):
            if places.step != 1 or (along := volume_axis(axis, x.rank)) == CHANNELS:
                return None
            window = window.part(along, places.start, len(places))
    return window


def _upsamplings(
    ctx: Context, node: AnyNode, map: IndexMap, source: Slab, target: Slab
) -> list[Route]:
    """Return routes for a move that repeats each pixel, as a transposed convolution by ones.

    Unlike a copy, the convolution reads its input only once.
    """
    factors = [y // x for x, y in zip(source.shape[2:], target.shape[2:], strict=True)]
    loops = zip(source.shape, row_major_steps(source.shape), (1, 1, *factors), strict=True)
    repeats = IndexMap.of(loop for size, step, n in loops for loop in ((size, step), (n, 0)))
    fits = map == repeats and source.shape[:2] == target.shape[:2] and ctx.is_finite(node)
    x, y = source.volume(), target.volume()
    if not (x and y and fits and factors[2] in DECONVOLUTION_FACTORS):
        return []
    depth, height, width = (
        Axis(size, size * factor, kernel=factor, before=factor - 1, upsampling=factor)
        for size, factor in zip(source.shape[2:], factors, strict=True)
    )
    batch, count = source.shape[:2]
    layer = pointwise_layer(x, y, ctx.options, channels=count, kernels=count, groups=count)
    layer = replace(layer, batch=batch, depth=depth, height=height, width=width)
    ones = constant_filter(node.name, np.ones((count, *factors), source.dtype.numpy).view)
    return window_routes(node.origin, layer, Operands(x, ones, y))


@lowers(ops.Gather)
def gather(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(node, *_DTYPES)
    x, indices = ctx.input(node, 0), ctx.input(node, 1)
    if not ctx.graph.is_constant(indices.name) or indices.type.rank != 1:
        raise Declined("its indices are not a constant vector")
    axis = node.op.axis % x.type.rank
    size, picks = x.type.shape[axis], ctx.values(indices.name)
    if not ((-size <= picks) & (picks < size)).all():
        raise Declined("an index is out of range")
    source, target = ctx.slab(x), ctx.result_slab(node)
    along = volume_axis(axis, x.type.rank)
    return Lowered(target, [moves.gather(ctx.copier(node), along, picks % size, source, target)])


def concat_slots(ctx: Context, node: AnyNode) -> tuple[Slab, list[Slab], Array | None]:
    """Return the memory in which a Concat collects its operands, and each operand's slot in it.

    If the slots have gaps between them, also return the indices of the real channels.
    """
    axis = volume_axis(node.op.axis % node.type.rank, node.type.rank)
    parts = [layout_of(ctx.graph[name].type) for name in node.operands]
    sizes = [part.volume[axis] for part in parts]
    if axis != CHANNELS or not any(size % lanes(node.type.dtype) for size in sizes[:-1]):
        whole = ctx.result_slab(node)
        starts = accumulate(sizes, initial=0)
        return whole, [whole.part(axis, *s) for s in zip(starts, sizes, strict=False)], None
    # The operands do not end on atoms. Store each one at an aligned channel, and close the gaps
    # afterwards with a selection matrix.
    *firsts, total = accumulate((part.padded_channels for part in parts), initial=0)
    batch, _, *extent = parts[0].volume
    layout = Layout(node.type.dtype, (batch, total, *extent))
    whole = Slab.of(ctx.scratch(f"{node.name} gathered", layout), layout)
    placed = list(zip(firsts, parts, strict=True))
    slots = [whole.part(axis, n, p.padded_channels)._replace(shape=p.volume) for n, p in placed]
    return whole, slots, np.concatenate([n + np.arange(p.channels) for n, p in placed])


@lowers(ops.Concat)
def concat(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(node, *_DTYPES)
    whole, slots, picks = concat_slots(ctx, node)
    copier = ctx.copier(node)
    copies = [
        moves.move(copier, ctx.slab(x), slot)
        for name, slot in zip(node.operands, slots, strict=True)
        if not ctx.slab(x := ctx.graph[name]).is_at(slot)
    ]
    route = alongside(copies, "copied together" if copies else "written in place")
    if picks is None:
        return Lowered(whole, [route])
    target = ctx.result_slab(node)
    closing = moves.gather(copier, CHANNELS, picks, whole, target)
    return Lowered(target, [followed_by(route, closing)])


def volume_axis(axis: int, rank: int) -> int:
    """Map an axis of a tensor of this rank to its position in N, C, D, H, W."""
    if rank > 5:
        raise Declined("it has more than five axes")
    return 1 if rank == 1 else axis if axis < 2 else axis + 5 - rank
