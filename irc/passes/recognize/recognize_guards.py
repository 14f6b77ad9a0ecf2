"""recognize-guards: rewrites PyTorch's guard that zeroes the fully masked rows of a softmax.

The guard finds those rows by their NaNs, which the NPU does not produce. The rewrite finds them
from the mask instead:

    p = Softmax(scores + mask)              seen = ReduceMax(mask) > -inf
    y = Select(p != p, 0, p) @ v            y = (Softmax(scores + Select(seen, mask, 0)) @ v) * seen

The softmax then feeds its product directly, and fold-constants removes the guard of a constant
mask.
"""

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting


@lowering_rule(on=ops.Select)
def nan_guard(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    is_nan, zero, softmax = (rw.input(node, position) for position in range(3))
    tests_it = isinstance(is_nan.op, ops.NotEqual) and set(is_nan.operands) == {softmax.name}
    is_guard = tests_it and rw.is_all(zero, 0) and softmax.type.shape == node.type.shape
    if not (is_guard and isinstance(softmax.op, ops.Softmax)):
        return None
    masked = rw.input(softmax)
    if not rw.ranges.may_be_masked(masked):
        return softmax
    # negative, as broadcasts align the last axes
    axis = softmax.op.axis % masked.type.rank - masked.type.rank
    scores, mask = _scores_and_mask(rw, masked, axis)
    peak = rw.add(ops.ReduceMax(axes=(axis,), keep_dims=True), mask)
    seen = rw.add(ops.Greater(), peak, rw.const(np.array(-np.inf), mask.type.dtype))
    safe = rw.add(ops.Select(), seen, mask, rw.const(np.array(0), mask.type.dtype))
    rw.credit(softmax)
    weights = rw.add(softmax.op, rw.add(ops.Add(), scores, safe) if scores else safe)
    return rw.add(ops.Mul(), weights, rw.cast(seen, node.type.dtype))


def _scores_and_mask(rw: Rewriter, x: AnyNode, axis: int) -> tuple[AnyNode | None, AnyNode]:
    """Split the sum x into the scores and the mask. If that fails, all of x counts as the mask."""
    if isinstance(x.op, ops.Add):
        for position in (0, 1):
            scores, mask = rw.input(x, position), rw.input(x, 1 - position)
            if mask.type.rank >= -axis and not rw.ranges.may_be_masked(scores):
                return scores, mask
    return None, x


@lowering_rule(on=ops.MatMul)
def zero_rows_of_the_product(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Rewrite `(softmax * seen) @ v` as `(softmax @ v) * seen`, so attention can be matched."""
    scaled, values = rw.input(node, 0), rw.input(node, 1)
    is_plain = node.op == ops.MatMul() and len(node.operands) == 2 and values.type.rank > 1
    if not (is_plain and isinstance(scaled.op, ops.Mul) and rw.used_once(scaled)):
        return None
    weights, seen = rw.input(scaled, 0), rw.input(scaled, 1)
    by_row = seen.type.shape[-1:] == (1,) and weights.type.shape == scaled.type.shape
    if not (by_row and isinstance(weights.op, ops.Softmax) and isinstance(seen.op, ops.Cast)):
        return None
    return rw.add(ops.Mul(), rw.add(node.op, weights, values), seen)


recognize_guards = Pass(
    "recognize-guards",
    "Detect a softmax's fully masked rows from the mask instead of from their NaNs.",
    rewriting(nan_guard, zero_rows_of_the_product),
)
