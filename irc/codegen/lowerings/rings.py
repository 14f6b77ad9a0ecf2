"""Lowers ring buffers and carried state.

The tasks address the first step's frames, and the runtime offsets them for later steps.
"""

from dataclasses import replace

from irc.codegen.buffers import layout_of
from irc.codegen.context import Context
from irc.codegen.copies import moves
from irc.codegen.copies.slab import Slab
from irc.codegen.lowerings.moves import volume_axis
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.plan import FIRST_NPU_TURN, LayerPhase
from irc.codegen.routes import Declined, Lowered, Route, alongside, followed_by
from irc.ir.graph import AnyNode
from irc.npu.cubes import Buffer, Ref, Volume
from irc.npu.layout import BATCH, CHANNELS
from irc.ops import npu
from irc.program.rings import RingBuffer, period_of
from irc.program.steps import ON_DEMAND
from irc.tensor import DType, TensorType


def _ring_of(ctx: Context, node: AnyNode) -> tuple[RingBuffer, Slab]:
    """Return the ring buffer of a node's state, and a slab of all its frames.

    A carried value is stored as a ring that keeps one step.
    """
    op, frames = node.op, layout_of(node.type).volume
    if isinstance(op, npu.Ring):
        frames = layout_of(ctx.input(node).type).volume
        op = replace(op, axis=volume_axis(op.axis, node.type.rank))
        if op.axis == CHANNELS:
            raise Declined("its frames lie along the channels")
    else:
        op = npu.Ring(
            state=op.state, holds=op.holds, scale=op.scale, axis=BATCH, keep=frames[BATCH]
        )
    ring = RingBuffer(op, TensorType(node.type.dtype, frames), period_of(op.keep, frames[op.axis]))
    buffer = Buffer(op.state, ring.nbytes, is_state=True)
    ring, buffer = ctx.plan.rings.setdefault(op.state, (ring, buffer))
    layout = ring.layout(ring.length)
    return ring, Slab.of(Volume.of(layout, Ref(buffer)), layout)


def new_frames(ctx: Context, node: AnyNode) -> Slab:
    """Return the part of the node's ring to which a step writes its new frames."""
    ring, whole = _ring_of(ctx, node)
    return whole.part(ring.op.axis, ring.op.keep, ring.rate)


@lowers(npu.Ring, npu.Carry)
def keep_frames(ctx: Context, node: AnyNode) -> Lowered:
    (ring, whole), x, slot = _ring_of(ctx, node), ctx.slab(ctx.input(node)), new_frames(ctx, node)
    copies = [] if x.is_at(slot) else [moves.move(ctx.copier(node), x, slot)]
    name = f"{'copied' if copies else 'written in place'}, rewound every {ring.period} steps"
    route = alongside(copies, name if ring.op.keep else name.partition(",")[0])
    # Build the ring's copies now, so that the node is declined if they are impossible.
    _upkeep(ctx, node)
    if isinstance(node.op, npu.Carry):
        return Lowered(slot, [route])
    return Lowered(whole.part(ring.op.axis, 0, ring.op.keep + ring.rate), [route])


@lowers(npu.Recall)
def recall(ctx: Context, node: AnyNode) -> Lowered:
    ring, whole = _ring_of(ctx, node)
    return Lowered(whole.part(BATCH, 0, ring.op.keep))


@lowers(npu.Cache)
def cache(ctx: Context, node: AnyNode) -> Lowered:
    """Lower a cache to a state region of its own, which the host updates and tasks only read.

    The tasks' addresses therefore do not depend on the position that is being updated.
    """
    require_dtype(node, DType.FLOAT16)
    volume_axis(0, node.type.rank)  # This declines a tensor with too many axes.
    layout = layout_of(node.type)
    volume = Volume.of(layout, Ref(Buffer(node.op.state, layout.nbytes, is_state=True)))
    return Lowered(volume, [alongside([], "updated in place")], host_inputs=(0, 1, 2))


def _upkeep(ctx: Context, node: AnyNode) -> dict[int, Route]:
    """Return the routes that copy frames within a ring, keyed by their batch's `every`.

    A rewind copies the kept frames back to the start, in pieces that do not overlap their targets.
    A ring that is padded with its own frames also has a copy of frame 0 to frame 1.
    """
    ring, whole = _ring_of(ctx, node)
    axis, keep, distance = ring.op.axis, ring.op.keep, ring.period * ring.rate

    def copy(source: int, target: int, count: int) -> Route:
        return moves.move(
            ctx.copier(node), whole.part(axis, source, count), whole.part(axis, target, count)
        )

    runs = (copy(at + distance, at, min(distance, keep - at)) for at in range(0, keep, distance))
    rewind = {ring.period: followed_by(*runs)}
    return rewind | ({ON_DEMAND: copy(0, 1, 1)} if ring.repeats_frames else {})


def add_upkeep(ctx: Context) -> None:
    """Insert every ring's rewind and border copies before all other tasks, grouped by period."""
    phases = []
    for index, layer in enumerate(ctx.plan.layers):
        node = ctx.graph[layer.name]
        if isinstance(node.op, npu.Ring | npu.Carry) and ctx.is_on_npu(node.name):
            for every, route in _upkeep(ctx, node).items():
                phases += [LayerPhase(index, phase, every) for phase in route.build() if phase]
    ctx.plan.turns[FIRST_NPU_TURN][:0] = sorted(phases, key=lambda phase: phase.every)
