"""unflatten-products: a matrix product of a flattened feature map reads the map in place.

A product of [1, 32 * 7 * 7] becomes a 7x7 convolution of [1, 32, 7, 7]. The weights are reordered
once, at compile time, so that the activations need no copy at run time.
"""

import math

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.npu.layout import map_shape
from irc.ops import npu
from irc.ops.sources import Data
from irc.passes.analysis.moves import moved, traced
from irc.passes.layout.assign_layouts import assign_layouts
from irc.passes.lower.lower_convolutions import convolve
from irc.passes.lower.lower_matmul import lower_matmul
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Format, Shape


@lowering_rule(on=npu.Conv2D)
def over_the_map(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, filter, bias, residual = rw.input(node, 0), rw.input(node, 1), *rw.inputs(node)[2:]
    is_product = node.op.is_bare and node.op.groups == 1 and filter.type.shape[2:] == (1, 1)
    source, map = traced(rw.graph, x)
    shape, (kernels, depth) = source.type.shape, filter.type.shape[:2]
    if not is_product or residual or isinstance(source.op, Data) or not 3 <= len(shape) <= 5:
        return None
    rows = _as_rows(x.type.shape).through(map)
    halves = rows and rows.by_axis((x.type.size // depth, depth))
    if not halves or math.prod(shape[2:]) == 1 or map.offset:
        return None
    items, row = (IndexMap.of(loops) for loops in halves)
    order = row.inverse(source.type.size // shape[0])
    if not order or items != IndexMap.of([(shape[0], depth)]):
        return None
    shape, format = map_shape(shape), Format.channels_first(max(4, len(shape)))
    kernel_map = IndexMap.of([(kernels, depth), *order.loops])
    weights = moved(rw, filter, kernel_map, (kernels, *shape[1:]), format)
    y = convolve(rw, rw.reshape(source, shape, format), weights, bias)
    back = _as_rows(node.type.shape).inverse(node.type.size)
    return moved(rw, y, back, node.type.shape, node.type.format) if back else None


def _as_rows(shape: Shape) -> IndexMap:
    return IndexMap.transposing(shape, (0, 2, 3, 1))


unflatten_products = Pass(
    "unflatten-products",
    "Let a matrix product read a flattened feature map in place.",
    rewriting(over_the_map),
    requires=(lower_matmul, assign_layouts),
)
