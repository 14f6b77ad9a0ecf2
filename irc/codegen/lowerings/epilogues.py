"""Lowers the element-wise chain after a float convolution or matrix product.

As much of the chain as the DPU's stages hold runs in the product's own tasks.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import TypeAlias

import numpy as np

from irc.codegen.buffers import layout_of
from irc.codegen.context import Context
from irc.codegen.lowerings.elementwise import constant_operand, from_memory, recipe, scheduler
from irc.codegen.lowerings.sweeping import constant_table
from irc.codegen.routes import Declined, Phase, Route, followed_by
from irc.codegen.stages import Leg, Operand
from irc.codegen.tiles import Epilogue
from irc.ir.graph import AnyNode
from irc.npu.cubes import Volume
from irc.ops.npu.links import applied

# A `Multiplying` returns the routes of the product itself, given its target and an epilogue without
# the bias.
Multiplying: TypeAlias = Callable[[Volume, Epilogue], list[Route]]


def residual_of(ctx: Context, node: AnyNode) -> Volume | None:
    name = node.op.signature.bind(node.inputs)["residual"]
    return ctx.volume(ctx.graph[name]) if name else None


def with_epilogue(
    ctx: Context, node: AnyNode, target: Volume, multiply: Multiplying
) -> list[Route]:
    """Return the routes for a product and its epilogue.

    If the epilogue needs the sums twice, as SiLU does, they are either stored or computed again.
    """
    name, layout = node.op.signature.bind(node.inputs)["residual"], layout_of(node.type)
    if name and ctx.graph.is_constant(name):
        residual: Operand | None = constant_operand(ctx, node, name, partial(ctx.values, name))
    else:
        residual = residual_of(ctx, node)
    links = node.op.links(residual is not None)
    steps = recipe(ctx, links, [residual if link.operand else link.number for link in links])
    if layout.channels != layout.padded_channels and not node.op.is_plain:
        with np.errstate(all="ignore"):
            beside = applied(links, np.zeros(1), [np.zeros(1)])
        if not abs(beside) <= 1:
            raise Declined("the channels that only pad would get values that may overflow later")

    def ways(leg: Leg, is_alone: bool) -> list[Route]:
        if leg.source:
            return [from_memory(ctx, node, [leg])]
        pipeline, tensor, _ = leg.sweep(partial(constant_table, node, leg.target))
        found = multiply(leg.target, Epilogue(None, pipeline, tensor))
        if is_alone or not leg.placed:
            return found
        return [replace(route, name=f"{route.name} ({leg})") for route in found]

    def routes(legs: list[Leg]) -> list[Route]:
        return [reduce(_then, way) for way in product(*(ways(leg, len(legs) == 1) for leg in legs))]

    stored = scheduler(node, target).legs(None, steps, target)
    once = routes(stored)
    if len(stored) == 1:
        return once
    again = scheduler(node, target, recompute=True).legs(None, steps, target)
    to_beat = min((route.microseconds for route in once), default=0)
    twice = routes(again) if len(again) < len(stored) else []
    return once + [route for route in twice if route.microseconds < to_beat]


def _then(first: Route, second: Route) -> Route:
    """Join two routes in sequence.

    If both compute the same product, interleave them tile by tile, so that the second reuses the
    CBUF's features.
    """
    both, tiling = followed_by(first, second), first.tiling
    if not tiling or tiling != second.tiling or tiling.most_parts > 1:
        return both

    def build() -> list[Phase]:
        return [[once + again for once, again in zip(*both.build(), strict=True)]]

    saved = tiling.layer.timing.loading(tiling.input_bytes)
    return Route(both.name, both.microseconds - saved, build)
