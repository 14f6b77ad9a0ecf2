"""lower-recurrent: a recurrent layer becomes one product for all its steps, and a recurrence.

    y = GRU(x, w, r)        gates = MatMul(x, w)       one layer, however long the sequence is
                            y = GRU(gates, r=r)        the host's kernel, or unrolled for the NPU

An unrolled step is a convolution of the state, for all the gates at once, and a few sweeps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial, partialmethod
from itertools import islice

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops.base import Op
from irc.ops.elementwise import Unary
from irc.ops.recurrent import Cell, Recurrent, padded_operands
from irc.passes.lower.lower_convolutions import convolve
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Format

MOST_UNROLLED_STEPS = 256  # Each step adds 10 to 20 tasks, which take time to compile.


@dataclass(frozen=True)
class _Value:
    """Gives a node Python's arithmetic operators, so that a layer's equations add graph nodes."""

    rw: Rewriter
    node: AnyNode

    def through(self, op: Op, *others: _Value) -> _Value:
        return _Value(self.rw, self.rw.add(op, self.node, *(other.node for other in others)))

    __add__ = partialmethod(through, ops.Add())
    __sub__ = partialmethod(through, ops.Sub())
    __mul__ = partialmethod(through, ops.Mul())


@lowering_rule(on=Recurrent)
def recurrent(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Split off the product with the inputs, and then unroll the recurrence or keep it whole."""
    op = node.op
    x, w, r, w_bias, r_bias, lengths, *states = padded_operands(rw.inputs(node))
    if not w:
        return None
    w = rw.reshape(w, (w.type.size // x.type.shape[2], x.type.shape[2]))
    w_bias = w_bias and rw.reshape(w_bias, (w_bias.type.size,))
    gates = rw.add(ops.MatMul(transpose_x2=True), x, w, w_bias)
    on_host = rw.add(op, gates, None, r, None, r_bias, lengths, *states)
    has_operators = all(isinstance(f, Unary) for functions in op.functions for f in functions)
    is_short = node.type.shape[0] * node.type.shape[1] <= MOST_UNROLLED_STEPS
    has_weights = all(rw.is_constant(weights) for weights in (r, r_bias) if weights)
    if lengths or not (has_operators and is_short and has_weights and _npu_is_faster(rw, on_host)):
        # This is added again because the layer's name goes to the newest node.
        return rw.add(op, *rw.inputs(on_host))
    directions = []
    for d, backward in enumerate(op.runs_backward):
        steps = list(_unrolled(rw, on_host, d))[:: -1 if backward else 1]
        parts = [rw.concat([states[i] for states in steps], 0) for i in range(op.shown_states)]
        directions.append(rw.reshape(rw.concat(parts, 1), (len(steps), 1, *node.type.shape[2:])))
    return rw.concat(directions, 1)


def _npu_is_faster(rw: Rewriter, layer: AnyNode) -> bool:
    """Whether unrolled steps on the NPU beat the host's kernel plus the transfers around it."""
    if not rw.computes_in_float16(layer.type.dtype):
        return False
    graph, target, steps = rw.graph, rw.target, _unrolled(rw, layer, 0)
    if layer.type.shape[0] > 1:  # Step 0 is untypical, because its state may be a constant.
        next(steps)
    known = len(graph)
    next(steps)
    parts = (part for part in islice(graph, known, None) if not rw.is_constant(part))
    on_npu = sum(target.assess(graph, part, narrowed=True).microseconds for part in parts)
    transfers = target.transfer_us(rw.input(layer).type) + target.transfer_us(layer.type)
    return on_npu * math.prod(layer.type.shape[:2]) <= target.host_us(graph, layer) + transfers


def _unrolled(rw: Rewriter, layer: AnyNode, d: int) -> Iterator[tuple[AnyNode, ...]]:
    """Add the steps of direction number `d` one by one, and yield h and c after each.

    Every value is [batch, size, 1, 1], which is the form that lower-matmul gives a matrix.
    """
    op = layer.op
    gates, _, r, _, bias, _, *first_states, peepholes = padded_operands(rw.inputs(layer))
    (steps, batch, _), (_, width, size) = gates.type.shape, r.type.shape

    def of_direction(x: AnyNode, *shape: int) -> AnyNode:
        return rw.reshape(rw.part(x, 0, d, 1), shape, Format.NCHW if shape[1:] else Format.ND)

    def columns(x: _Value, first: int, count: int) -> _Value:
        return _Value(rw, rw.part(x.node, 1, first * size, count * size))

    @cache
    def weights(first: int, count: int) -> tuple[AnyNode, AnyNode | None]:
        filter = rw.part(of_direction(r, width, size, 1, 1), 0, first * size, count * size)
        return filter, bias and rw.part(of_direction(bias, width), 0, first * size, count * size)

    def first(state: AnyNode | None) -> _Value:
        state = rw.part(state, 0, d, 1) if state else rw.const(np.zeros(size), r.type.dtype)
        state = rw.broadcast(state, (1, batch, size))
        return _Value(rw, rw.reshape(state, (batch, size, 1, 1), Format.NCHW))

    functions = [partial(_Value.through, op=f) for f in op.functions[d]]
    cell = Cell(
        columns,
        lambda h, *which: _Value(rw, convolve(rw, h.node, *weights(*which))),
        op.clipped(functions, lambda x, bound: x.through(ops.Clip(min=-bound, max=bound))),
        peepholes and _Value(rw, of_direction(peepholes, 1, 3 * size, 1, 1)),
    )
    rows = rw.reshape(gates, (steps * batch, gates.type.shape[2], 1, 1), Format.NCHW)
    rows = rw.part(rows, 1, d * width, width)
    h, c = map(first, first_states)
    for t in range(steps)[:: -1 if op.runs_backward[d] else 1]:
        h, c = op.advance(cell, _Value(rw, rw.part(rows, 0, t * batch, batch)), h, c)
        yield h.node, c.node


lower_recurrent = Pass(
    "lower-recurrent",
    "Multiply a recurrent layer's inputs all at once, and unroll its steps if the NPU is faster.",
    rewriting(recurrent),
    Accuracy.ROUNDING,
)
