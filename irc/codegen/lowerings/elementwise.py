"""Element-wise operators on float16, alone or in a chain: their recipes, in sweeps of the DPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, takewhile

import numpy as np

from irc import ops
from irc.codegen.broadcasts import as_table, periodic
from irc.codegen.buffers import constant, layout_of, scratch
from irc.codegen.context import Context
from irc.codegen.evidence import forbids
from irc.codegen.lowerings.activations import recipe_of
from irc.codegen.lowerings.registry import lowers, require_dtype
from irc.codegen.lowerings.sweeping import constant_table, run_time_table, sweeping, widened_table
from irc.codegen.routes import Declined, Lowered, Route, followed_by
from irc.codegen.stages import ADD, MULTIPLY, SLOPE, Instruction, Leg, Operand, Recipe, Scheduler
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
@lowers(npu.Fused, npu.Rectified)
def elementwise(ctx: Context, node: AnyNode) -> Lowered:
    if isinstance(node.op, Unary):
        recipe_of(node.op)  # having none is a plainer reason than the dtype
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
        # A number could overflow in the channels that only pad, where a table holds 0.
        operands = [np.array([each]) if isinstance(each, float) else each for each in operands]
    routes = {}
    for widening, own_links, own_operands in _table_forms(ctx, node, target, links, operands):
        steps = recipe(ctx, own_links, own_operands)
        for style in ({}, {"recompute": True}, {"plainly": True}):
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
    """The chain as it is, and with its first run of run-time addends as one table in float32.

    The second comes after the route to that table. Only EW adds a float16 table, and it ends a
    sweep, so `Abs(x - mean)` would take two.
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
    """Given what each link takes beside the value so far."""
    steps: Recipe = []
    for link, operand in zip(links, operands, strict=True):
        if isinstance(link.op, Unary):
            steps += recipe_of(link.op, not forbids("lut-moved", ctx.options))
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
        return [Instruction(ADD, -operand)]  # which BS and BN can do too
    return [Instruction(operation, operand)]


def _operand(ctx: Context, node: AnyNode, target: Volume, link: Link, other: AnyNode) -> Operand:
    """A number, a value for each channel, or a whole tensor."""
    whole, shape = node.type.shape, padded(other.type.shape, node.type.rank)
    if isinstance(link.op, ops.PRelu):
        shape = ops.PRelu.slope_shape(node.type, other.type)
    if ctx.graph.is_constant(other.name):
        bounds = isinstance(link.op, ops.Maximum | ops.Minimum)  # for which infinity will do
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


@lowers(ops.Softmax, ops.Exp)
def left_whole(ctx: Context, node: AnyNode) -> Lowered:
    """lower-softmax has spelled those that are for the NPU in other operators."""
    raise Declined("the NPU does it only in float16 parts, and only where those are faster")
