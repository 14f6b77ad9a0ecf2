"""lower-elementwise: rewrites element-wise operators in terms of the operations that the DPU has.

The DPU adds, multiplies and clamps, with a tensor, a per-channel vector or a scalar. It has no
division, comparison or select.
"""

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.npu.layout import channel_count
from irc.ops import npu
from irc.ops.shapes import padded
from irc.passes.expand.parts import with_number
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.rewrite import (
    Pass,
    Rewriter,
    in_float16,
    lowering_rule,
    rewriting,
)
from irc.tensor import DType

_FLOAT16 = np.finfo(np.float16)
# Broadcasting a run-time vector over a matrix takes a task for each row. For more rows than this,
# the vector is expanded to the matrix's shape instead.
_MOST_ROWS = 64


def _is_past_float16(rw: Rewriter, x: AnyNode) -> bool:
    return rw.is_constant(x) and not (np.abs(rw.values(x)) <= _FLOAT16.max).all()


@lowering_rule(on=ops.Div, when=in_float16)
def divide_by_constant(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, divisor = rw.operands(node)
    if not rw.is_constant(divisor):
        return None
    sizes = np.abs(rw.values(divisor))
    if not ((sizes >= 1 / _FLOAT16.max) & (sizes <= 1 / _FLOAT16.tiny)).all():
        return None
    return rw.add(ops.Mul(), x, rw.add(ops.Reciprocal(), divisor))


@lowering_rule(on=ops.Pow, when=in_float16)
def square(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    squares = x.type.shape == node.type.shape and rw.is_all(rw.input(node, 1), 2)
    return rw.add(ops.Square(), x) if squares else None


@lowering_rule(on=ops.PRelu, when=in_float16)
def prelu(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, slope = rw.operands(node)
    shape = ops.PRelu.slope_shape(x.type, slope.type)
    if rw.is_constant(slope):
        slopes = rw.values(slope)
        if (slopes == slopes.flat[0]).all():
            return rw.add(ops.LeakyRelu(negative_slope=float(slopes.flat[0])), x)
        if slopes.size == channel_count(shape):
            return None
    negative = rw.add(ops.Mul(), with_number(rw, ops.Minimum(), x, 0), rw.reshape(slope, shape))
    return rw.add(ops.Add(), rw.add(ops.Relu(), x), negative)


@lowering_rule(on=(ops.Greater, ops.Less), when=in_float16)
def compare(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    larger, smaller = rw.operands(node)
    if isinstance(node.op, ops.Less):
        larger, smaller = smaller, larger
    if any(_is_past_float16(rw, x) for x in (larger, smaller)):
        return None
    if not (rw.is_all(smaller, 0) and larger.type.shape == node.type.shape):
        larger = rw.add(ops.Relu(), rw.add(ops.Sub(), larger, smaller))
    return rw.cast(rw.add(npu.Step(), larger), DType.BOOL)


@lowering_rule(on=ops.Select, when=lambda rw, node: rw.computes_in_float16(node.type.dtype))
def select(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Lower Select to `a * mask + b * (1 - mask)`, which is right only if a and b are finite."""
    condition, chosen, other = rw.operands(node)
    if any(not rw.ranges[x.name].finite or _is_past_float16(rw, x) for x in (chosen, other)):
        return None
    if isinstance(condition.op, ops.Cast) and isinstance(rw.input(condition).op, npu.Step):
        condition = rw.input(condition)
    mask = rw.cast(condition, node.type.dtype)
    rest = rw.add(ops.Sub(), rw.const(np.array(1), node.type.dtype), mask)
    return rw.add(ops.Add(), rw.add(ops.Mul(), chosen, mask), rw.add(ops.Mul(), other, rest))


@lowering_rule(on=(ops.Add, ops.Sub, ops.Mul, ops.Maximum, ops.Minimum), when=in_float16)
def expand_broadcasts(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Insert explicit broadcasts until the DPU can read both operands.

    One run-time operand must have the result's shape. The other must have it too, or be
    per-channel.
    """
    operands, whole = rw.operands(node), node.type.shape
    expanded = list(operands)
    for index, x in enumerate(operands):
        other, shape = expanded[1 - index], padded(x.type.shape, len(whole))
        if rw.is_constant(x) or x.type.shape == whole:
            continue
        other_is_whole = other.type.size == node.type.size and not rw.is_constant(other)
        per_channel = len(whole) > 1 and max(shape[2:], default=1) == 1 and other_is_whole
        per_channel &= whole[0] <= _MOST_ROWS or max(whole[2:], default=1) > 1
        wanted = (shape[0], whole[1], *shape[2:]) if per_channel else whole
        expanded[index] = rw.broadcast(x if x.type.shape == shape else rw.reshape(x, shape), wanted)
    return None if expanded == operands else rw.add(node.op, *expanded)


lower_elementwise = Pass(
    "lower-elementwise",
    "Express divisions, comparisons, selects and broadcasts in the DPU's operations.",
    rewriting(divide_by_constant, square, prelu, compare, select, expand_broadcasts, repeat=True),
    Accuracy.ROUNDING,
    requires=(canonicalize_formats,),
)
