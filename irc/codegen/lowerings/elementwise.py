"""Lowers float16 element-wise operators, alone or in fused chains, to sweeps of the DPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, takewhile

import numpy as np

from irc import ops
from irc.codegen.broadcasts import as_table, periodic
from irc.codegen.buffers import constant, layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.lowerings.activations import recipe_of
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.lowerings.sweeping import constant_table, run_time_table, sweeping, widened_table
from irc.codegen.routes import Declined, Lowered, Route, followed_by
from irc.codegen.stages import (
    ADD,
    MULTIPLY,
    SLOPE,
    Fork,
    Instruction,
    Leg,
    Operand,
    Recipe,
    Scheduler,
)
from irc.codegen.sweeps import ChannelTable
from irc.ir.chains import chains_of
from irc.ir.graph import AnyNode
from irc.npu.cubes import Volume
from irc.npu.layout import channel_count
from irc.npu.pipeline import Operation
from irc.ops import npu
from irc.ops.elementwise import Unary
from irc.ops.npu.links import Link
from irc.ops.shapes import padded
from irc.tensor import Array, DType

OPERATIONS = {
    ops.Add.name: Operation.ADD,
    ops.Sub.name: Operation.SUBTRACT,
    ops.Mul.name: Operation.MULTIPLY,
    ops.Maximum.name: Operation.MAXIMUM,
    ops.Minimum.name: Operation.MINIMUM,
}


@lowers(Unary, ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum, ops.PRelu)
@lowers(npu.Fused)
def elementwise(ctx: Context, node: AnyNode) -> Lowered:
    if isinstance(node.op, Unary):
        # Decline an unsupported operator first, since that reason is clearer than a wrong dtype.
        recipe_of(node.op, ctx.options)
    require_dtype(node, DType.FLOAT16)
    if not (chains := chains_of(ctx.graph, node)):
        raise Declined("neither operand has the shape of the result")
    (x, links, others), target = chains[0], ctx.result(node)
    operands = [
        _operand(ctx, node, target, link, others[link.operand - 1]) if link.operand else link.number
        for link in links
    ]
    layout = layout_of(node.type)
    if layout.channels != layout.padded_channels:
        # A scalar would also apply to the padding channels and could overflow there. A table holds
        # 0 for them.
        operands = [np.array([each]) if isinstance(each, float) else each for each in operands]
    routes = {}
    for widening, own_links, own_operands in _table_forms(ctx, node, target, links, operands):
        steps = recipe(ctx, own_links, own_operands)
        forks = any(isinstance(step, Fork) for step in steps)
        for style in ({}, *[{"recompute": True}] * forks, {"plainly": True}):
            legs = scheduler(node, target, **style).legs(ctx.volume(x), steps, target)
            if (key := (bool(widening), described(legs))) not in routes:
                route = from_memory(ctx, node, legs)
                routes[key] = followed_by(widening, route) if widening else route
    return Lowered(target, list(routes.values()))


def _table_forms(
    ctx: Context,
    node: AnyNode,
    target: Volume,
    links: Sequence[Link],
    operands: Sequence["Operand | None"],
) -> Iterator[tuple[Route | None, Sequence[Link], Sequence["Operand | None"]]]:
    """Yield forms of a chain, each as (route to run first, links, operands).

    The first form is the chain unchanged. The second sums the first run of per-channel run-time
    addends into one float32 table, which BS or BN can add. Only EW can add a float16 table, and EW
    is the last stage, so `Abs(x - mean)` would otherwise take two sweeps.
    """
    yield None, links, operands
    tables = {
        index: table
        for index, (link, table) in enumerate(zip(links, operands, strict=True))
        if isinstance(link.op, ops.Add | ops.Sub) and not link.swapped
        if isinstance(table, ChannelTable) and not table.ref.buffer.fill
    }
    first = min(tables, default=len(links))
    if first >= len(links) - 1 or not ctx.is_finite(node):
        return
    run = list(takewhile(tables.__contains__, count(first)))
    signs = [-1 if links[index].op == ops.Sub() else 1 for index in run]
    with suppress(Declined):
        total, widening = widened_table(ctx, node, target, [tables[i] for i in run], signs)
        yield (
            widening,
            [*links[:first], links[first]._replace(op=ops.Add()), *links[run[-1] + 1 :]],
            [*operands[:first], total, *operands[run[-1] + 1 :]],
        )


def scheduler(node: AnyNode, target: Volume, **style: bool) -> Scheduler:
    def between() -> Volume:
        volume = scratch(f"{node.name} step", layout_of(node.type))
        return volume.interleaved() if target.is_interleaved else volume

    return Scheduler(between, **style)


def described(legs: Sequence[Leg]) -> str:
    return "; then ".join(f"a sweep ({leg})" for leg in legs)


def from_memory(ctx: Context, node: AnyNode, legs: Sequence[Leg]) -> Route:
    sweeps = [
        (leg.source, leg.target, leg.sweep(partial(constant_table, node, leg.target)))
        for leg in legs
        if leg.source
    ]
    return sweeping(ctx, node, described(legs), sweeps)


def recipe(ctx: Context, links: Iterable[Link], operands: Iterable["Operand | None"]) -> Recipe:
    """Return the DPU instructions of a chain, given the second operand of each link."""
    steps: Recipe = []
    for link, operand in zip(links, operands, strict=True):
        if isinstance(link.op, Unary):
            steps += recipe_of(link.op, ctx.options)
        else:
            assert operand is not None
            steps += [(instruction,) for instruction in _arithmetic(link, operand)]
    return steps


def _arithmetic(link: Link, operand: Operand) -> list[Instruction]:
    is_constant = isinstance(operand, float | np.ndarray)
    if isinstance(link.op, ops.PRelu):
        if link.swapped or not is_constant:
            raise Declined("its slopes are not constants along the channels")
        return [Instruction(SLOPE, operand)]
    if link.op.name not in OPERATIONS:
        raise Declined(f"irc has no route on the NPU for {link.op.name}")
    operation = OPERATIONS[link.op.name]
    if operation is Operation.SUBTRACT and link.swapped:
        return [Instruction(MULTIPLY, -1.0), Instruction(ADD, operand)]
    if operation is Operation.SUBTRACT and isinstance(operand, float | np.ndarray):
        return [Instruction(ADD, -operand)]  # BS and BN can add too, but only EW can subtract.
    return [Instruction(operation, operand)]


def _operand(ctx: Context, node: AnyNode, target: Volume, link: Link, other: AnyNode) -> Operand:
    """Return `other` as a DPU operand: a scalar, a per-channel vector or a whole tensor."""
    whole, shape = node.type.shape, padded(other.type.shape, node.type.rank)
    if isinstance(link.op, ops.PRelu):
        shape = ops.PRelu.slope_shape(node.type, other.type)
    if ctx.graph.is_constant(other.name):
        # A bound may be infinite, so it skips the overflow check.
        bounds = isinstance(link.op, ops.Maximum | ops.Minimum)
        values = ctx.graph.constant(other.name).array if bounds else ctx.values(other.name)
        if values.size == 1:
            return float(values.item())
        if values.size == channel_count(shape):
            return values.astype(np.float64).ravel()
        return constant_operand(ctx, node, other.name, lambda: np.broadcast_to(values, whole))
    if other.type.shape == whole:
        return ctx.volume(other)
    if other.type.rank != len(whole) or shape[1:] != (*whole[1:2], *[1] * (len(whole) - 2)):
        raise Declined("the DPU broadcasts only a number, or a value for each channel")
    return run_time_table(ctx.volume(other), target.frames // shape[0])


def constant_operand(
    ctx: Context, node: AnyNode, name: str, read: Callable[[], Array]
) -> Volume | ChannelTable:
    """A constant of the node's own shape, stored without its repeats if it is large."""
    layout = layout_of(node.type)
    if not ctx.is_large_constant(name, layout):
        return Volume.of(layout, constant(name, layout, read))
    return as_table(name, layout, read) or Volume.of(layout, periodic(name, layout, read))


@lowers(ops.Softmax)
def left_whole(ctx: Context, node: AnyNode) -> Lowered:
    """Decline a softmax. `lower-softmax` has decomposed those that should run on the NPU."""
    raise Declined("the NPU runs it only decomposed, in float16, and only if that is faster")
