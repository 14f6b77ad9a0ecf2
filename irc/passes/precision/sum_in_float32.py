"""sum-in-float32: convolutions that multiply in float16, and keep their float32 sums.

The NPU multiplies with 11 bits, but a float32 is nearly the sum of two float16 halves. So a product
that must be exact takes three of them, where that is faster than the host:

    x * w = x_high * w_high + (x_low * w_high + x_high * w_low) / 2048

The low halves are stored 2048 times as large, which keeps them clear of float16's subnormals.
"""

import numpy as np

from irc import ops
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.reductions import ArgReduction
from irc.ops.traits import View
from irc.passes.analysis.edges import sources
from irc.passes.analysis.flow import readers
from irc.passes.expand.parts import with_number
from irc.passes.lower.estimates import eventual_us
from irc.passes.precision.evaluator import LEAST_PEAK
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting
from irc.program.measurement import RemedyKind
from irc.tensor import DType

_LOW_SCALE = 2048
_GREATEST_PEAK = 2.0**14  # From `LEAST_PEAK` to this, two halves keep 22 bits.


def _is_plain(rw: Rewriter, node: AnyNode) -> bool:
    x = rw.input(node)
    is_float32 = x.type.dtype is DType.FLOAT32 and not isinstance(x.op, ops.Dequantize)
    return is_float32 and not node.op.links(bool(node.input_name(3)))


def _halves(rw: Rewriter, x: AnyNode) -> tuple[AnyNode, AnyNode]:
    high = rw.cast(x, DType.FLOAT16)
    rest = rw.add(ops.Sub(), x, rw.cast(high, DType.FLOAT32))
    return high, rw.cast(with_number(rw, ops.Mul(), rest, _LOW_SCALE), DType.FLOAT16)


def _peak(rw: Rewriter, x: AnyNode) -> float:
    """Return the largest magnitude of a constant, or the largest seen in a value, or else 0."""
    if rw.is_constant(x):
        return float(np.abs(rw.values(x)).max())
    return next((y.facts.seen.peak for y in sources(rw.graph, x) if y.facts.seen), 0)


def _in_halves(rw: Rewriter, node: AnyNode) -> tuple[AnyNode, float]:
    """Add the three products of halves and their sum. Return the sum and the estimated time."""
    x, filter, bias = rw.inputs(node)[:3]
    assert x and filter and node.facts.float32
    rw.inherited = Facts(float32=Float32(node.facts.float32.reason))
    (x_high, x_low), (w_high, w_low) = _halves(rw, x), _halves(rw, filter)
    products = [
        rw.add(node.op, *operands)
        for operands in ((x_high, w_high, bias), (x_low, w_high), (x_high, w_low))
    ]
    small = with_number(rw, ops.Mul(), rw.add(ops.Add(), *products[1:]), 1 / _LOW_SCALE)
    y = rw.add(ops.Add(), products[0], small)
    parts = (rw.graph[name] for name in sorted(rw.graph.ancestry([y.name], stop=node.operands)))
    on_host = (part for part in parts if not (part in products or rw.is_constant(part)))
    return y, (
        sum(eventual_us(rw, product) for product in products)
        + sum(rw.target.host_us(rw.graph, part) for part in on_host)
        + sum(rw.target.transfer_us(value.type) for value in (x_high, x_low, *products))
    )


@lowering_rule(on=npu.Conv)
def ranked_scores(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Keep float32 sums for an ArgMax, because rounding to float16 would create ties."""
    ends = readers(rw.source, node.name, lambda x: isinstance(x.op, View | npu.Strided))
    is_ranked = ends and all(isinstance(x.op, ArgReduction | ops.ArgTopK) for x in ends)
    if not (is_ranked and _is_plain(rw, node) and rw.computes_in_float16(DType.FLOAT32)):
        return None
    factors = [rw.cast(rw.input(node, position), DType.FLOAT16) for position in (0, 1)]
    rw.inherited = Facts(float32=Float32("its sums are ranked, and rounding them would make ties"))
    y = rw.add(node.op, *factors, rw.inputs(node)[2])
    return y if eventual_us(rw, y) < np.inf else None


def _run(graph: Graph, context: PassContext) -> Graph:
    @lowering_rule(on=npu.Conv)
    def exact_product(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        if not (node.facts.float32 and node.facts.float32.exact):
            return None
        peaks = (_peak(rw, rw.input(node, position)) for position in (0, 1))
        fits = _is_plain(rw, node) and all(LEAST_PEAK < x < _GREATEST_PEAK for x in peaks)
        y, time = _in_halves(rw, node) if fits else (None, np.inf)
        on_host = rw.target.host_us(rw.graph, node)
        kind = RemedyKind.HALVES if time < on_host else RemedyKind.FLOAT32
        context.measurement.add(kind, [node.origin], min(time, on_host))
        return y if time < on_host else None

    return rewriting(exact_product, ranked_scores)(graph, context)


sum_in_float32 = Pass(
    "sum-in-float32",
    "Compute exact convolutions from float16 halves, and give an ArgMax float32 sums.",
    _run,
    Accuracy.LOSSY,
    after=("lower-convolutions", "lower-quantized"),
)
