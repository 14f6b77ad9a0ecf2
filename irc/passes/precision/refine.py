"""Trying a choice of precision on samples, and widening what still goes wrong.

The graph runs twice, once with the NPU's rounding. From each output that is off, the error is
followed back to the nodes where it first passes the budget, such as a difference of near values.
Those and what computes their operands are widened, if that halves the error or meets the budget.
"""

from collections.abc import Mapping, Sequence

from irc.diagnostics import warn
from irc.ir.facts import Float32
from irc.ir.graph import Graph
from irc.ir.steps import interface
from irc.ops.traits import Product
from irc.options import Precision
from irc.passes.precision.producers import computes_in_float32
from irc.passes.precision.rounding import Rounding
from irc.passes.precision.sizes import terms_of
from irc.tensor import Array

_TOLERANCE, _BFLOAT16_TOLERANCE = 0.01, 0.05  # those of --verify
_ROUNDS = 3
_HOST_PRODUCT = 1 << 22  # multiplications, which take the host about a millisecond


def refined(
    graph: Graph,
    wide: dict[str, Float32],
    samples: Sequence[Mapping[str, Array]],
    precision: Precision,
) -> dict[str, Float32]:
    tolerance = _BFLOAT16_TOLERANCE if precision is Precision.BFLOAT16 else _TOLERANCE
    budget = tolerance / 2
    errors = Rounding(graph, wide, precision).errors(samples)
    best, best_errors = wide, errors
    for _ in range(_ROUNDS):
        wider = dict(wide)
        for culprit in _culprits(graph, errors, budget):
            _widen(graph, culprit, errors[culprit], wider, precision)
        if wider == wide:
            break
        wide, errors = wider, Rounding(graph, wider, precision).errors(samples)
        off = (name for name in interface(graph)[1] if best_errors.get(name, 0) > budget)
        if any(errors[name] < max(best_errors[name] / 2, budget) for name in off):
            best, best_errors = wide, errors
    for culprit in _culprits(graph, best_errors, tolerance):
        warn(
            f"on the calibration samples {graph[culprit].origin} is off by "
            f"{best_errors[culprit]:.1%}, and so is an output: it magnifies the rounding of the "
            "layers before it, which keep 11 bits; end the graph before it (--cut), or rescale it"
        )
    return best


def _culprits(graph: Graph, errors: Mapping[str, float], budget: float) -> list[str]:
    off = {name for name, error in errors.items() if error > budget}
    followed, found = off & interface(graph)[1].keys(), []
    for node in reversed(list(graph)):
        if node.name in followed:
            followed |= (sources := off.intersection(node.operands))
            found += [] if sources else [node.name]
    return found


def _widen(
    graph: Graph, culprit: str, error: float, wide: dict[str, Float32], precision: Precision
) -> None:
    """Back to the inputs, or to products that are too large for the host, which get tf32."""
    amount = f"by {error:.1%}" if error < 1 else "altogether"
    why = f"in {precision}, {graph[culprit].origin} is off {amount} on the samples"
    reached = {culprit}
    for node in reversed(list(graph)):
        if node.name not in reached or graph.is_constant(node.name) or not node.operands:
            continue
        is_product = isinstance(node.op, Product)
        stays = is_product and node.type.size * terms_of(graph, node) > _HOST_PRODUCT
        if not stays:
            reached.update(node.operands)
        is_narrowed = is_product or precision is Precision.FLOAT16
        if is_narrowed and computes_in_float32(graph, node):
            known = wide.get(node.name, Float32(why))
            wide[node.name] = known._replace(exact=known.exact or (is_product and not stays))
