"""canonicalize-norms: turns each layer norm into a single-axis norm or a one-group GroupNorm.

Those are the two forms that lower-norms expands. assign-layouts then makes that axis the channels.
"""

import math

from irc import ops
from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.ops.shapes import padded
from irc.passes.rewrite import Pass, Rewriter, in_float16, lowering_rule, rewriting
from irc.tensor import Format


@lowering_rule(on=ops.LayerNorm, when=in_float16)
def layer_norm(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, (_, *parameters) = rw.input(node), rw.inputs(node)
    shape, rank, first = x.type.shape, x.type.rank, node.op.axis % x.type.rank
    axis, *others = [a for a in range(first, rank) if shape[a] > 1] or [first]
    by_place = [padded(p.type.shape, rank) for p in parameters if p]
    are_vectors = all(math.prod(own) == own[axis] == shape[axis] for own in by_place)
    vectors = [p and rw.reshape(p, (shape[axis],)) for p in parameters] if are_vectors else []
    attributes = {"epsilon": node.op.epsilon, "centred": node.op.centred}
    y: AnyNode
    if others:
        planes = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 : -1]), shape[-1])
        y = rw.add(
            ops.GroupNorm(groups=1, **attributes), rw.reshape(x, planes, Format.NCHW), *vectors
        )
        y = rw.reshape(y, shape, x.type.format)
    else:
        y = rw.add(npu.AxisNorm(axis=axis, **attributes), x, *vectors)
    for op, parameter in zip((ops.Mul(), ops.Add()), parameters, strict=True):
        if parameter and not are_vectors:
            y = rw.add(op, y, rw.cast(parameter, x.type.dtype))
    return y


canonicalize_norms = Pass(
    "canonicalize-norms",
    "Make each layer norm a norm along one axis, or a norm of one group of channels.",
    rewriting(layer_norm),
    after=("recognize-norms",),
)
