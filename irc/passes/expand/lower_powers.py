"""lower-powers: expands reciprocals, roots and divisions of run-time values into table lookups.

A table cannot return an infinity or a NaN, so the operand's proven range must avoid the pole. The
narrower that range is, the fewer rungs the `Ladder` needs.
"""

import math

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops.shapes import padded
from irc.passes.expand.expansion import expansion
from irc.passes.expand.parts import WIDEST_SPAN, Ladder, as_maps
from irc.passes.layout.canonicalize_formats import canonicalize_formats
from irc.passes.rewrite import Pass, Rewriter, rewriting
from irc.tensor import FLOAT16_MAX

_EXPONENTS = {ops.Reciprocal: -1, ops.Div: -1, ops.Rsqrt: -0.5, ops.Sqrt: 0.5}


def _exponent(rw: Rewriter, node: AnyNode) -> float | None:
    if not isinstance(node.op, ops.Pow):
        return _EXPONENTS[type(node.op)]
    return next((each for each in (-1, -0.5, 0.5) if rw.is_all(rw.input(node, 1), each)), None)


@expansion(on=(*_EXPONENTS, ops.Pow))
def power(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    divides, whole = isinstance(node.op, ops.Div), padded(node.type.shape, max(node.type.rank, 2))
    base, exponent = rw.input(node, int(divides)), _exponent(rw, node)
    if not (exponent and len(whole) < 6):
        return None
    proven = rw.ranges[base.name]
    if rw.is_constant(base) or not proven.finite or (proven.low < 0 and exponent != -1):
        return None
    from_zero = proven.least < WIDEST_SPAN[0]
    if from_zero and exponent < 0:
        return None
    if isinstance(base.op, ops.BroadcastTo):
        base = rw.input(base)
    shape = padded(base.type.shape, len(whole))
    x = as_maps(rw, base if base.type.shape == shape else rw.reshape(base, shape))
    sizes = rw.add(ops.Neg(), x) if proven.low < 0 else x
    least = 2.0 ** math.floor(math.log2(max(proven.least, WIDEST_SPAN[0])))
    span = (least, max(least, min(proven.peak, FLOAT16_MAX)))
    # sqrt(x) is computed as x * rsqrt(x), which is exactly 0 at 0. A ladder for sqrt would not be.
    ladder = Ladder.of(rw, sizes, -0.5 if from_zero else exponent, span, groups=shape[1])
    channels = shape[1] if from_zero else whole[1]
    y = ladder.broadcast(rw, np.full(channels, -1.0 if proven.low < 0 else 1.0))
    y = rw.add(ops.Mul(), y, x) if from_zero else y
    y = rw.reshape(y, (shape[0], channels, *shape[2:]), node.type.format)
    numerator = rw.input(node)
    takes_a_table = divides and numerator.type.shape == whole and not rw.is_constant(numerator)
    if y.type.shape != whole and not (
        takes_a_table and y.type.size == math.prod(whole[:2]) and shape[0] == whole[0]
    ):
        y = rw.add(ops.BroadcastTo(shape=whole), y)
    y = y if node.type.rank > 1 else rw.reshape(y, node.type.shape)
    return rw.add(ops.Mul(), y, numerator) if divides else y


lower_powers = Pass(
    "lower-powers",
    "Express reciprocals, roots and quotients of run-time values as look-ups.",
    rewriting(power),
    Accuracy.ROUNDING,
    requires=(canonicalize_formats,),
    # These come first so that no part of the expansion is rounded to int8.
    after=("lower-elementwise", "lower-quantized"),
)
