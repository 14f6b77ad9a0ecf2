"""meet-budget: measures the outputs' error in floating point, and brings it within the budget."""

import math
from collections.abc import Iterator
from itertools import islice

from irc import ops
from irc.diagnostics import warn
from irc.ir.facts import Facts
from irc.ir.graph import Graph
from irc.ir.record import Accuracy
from irc.ops.norms import Standardization
from irc.options import Precision
from irc.passes.precision.evaluator import Trial
from irc.passes.precision.probes import flat_probes, probes, shrunk
from irc.passes.precision.producers import unrounded
from irc.passes.precision.proofs import require_float32
from irc.passes.precision.samples import sample_trials
from irc.passes.precision.search import Search
from irc.passes.rewrite import Pass, PassContext

_CANCELLING = (ops.Add, ops.Sub, Standardization)
_SHARE_UNDER_INT8 = 0.2  # Under int8, most of the budget is left for the integers.
# Under int8, a few samples show overflow and gross errors here. `quantize` measures them all.
_SAMPLES_UNDER_INT8, _SLACK_UNDER_INT8 = 2, 3


def _with_exact_head(graph: Graph, context: PassContext, budget: float) -> Graph:
    """Keep nodes before the first layers in float32 if they would spoil an input far from zero."""
    head = unrounded(graph)
    if not any(isinstance(graph[x].op, _CANCELLING) and not graph.is_constant(x) for x in head):
        return graph
    ends = [
        node.name
        for node in graph.computed_nodes()
        if node.name in head
        if graph.is_output(node.name) or any(x.name not in head for x in graph.users(node.name))
    ]
    search = Search(graph.pruned(ends), context, budget)
    trials = flat_probes(shrunk(search.graph))
    search.run(lambda: trials)
    return graph.with_facts({node.name: node.facts for node in search.graph})


def _run(graph: Graph, context: PassContext) -> Graph:
    options, measurement = context.options, context.measurement
    is_int8 = options.precision is Precision.INT8
    budget = options.error_budget * (_SHARE_UNDER_INT8 if is_int8 else 1)
    graph = _with_exact_head(graph, context, budget) if budget < math.inf else graph
    search = Search(graph, context, budget)
    if not (search.floats.lossy or any(node.facts.float32 for node in graph)):
        return graph  # Nothing is declared as float32, so the graph is computed as written.
    made = list(islice(probes(shrunk(graph)), None if budget < math.inf else 1))
    on_probes = search.run(lambda: made)

    def samples() -> Iterator[Trial]:
        trials = sample_trials(graph, options)
        if not is_int8:
            return trials
        return (x._replace(slack=_SLACK_UNDER_INT8) for x in islice(trials, _SAMPLES_UNDER_INT8))

    on_samples = search.run(samples)
    measurement.record(on_samples or on_probes)
    measurement.probes, measurement.samples = len(on_probes), len(on_samples)
    for name, error in measurement.errors.items():
        if error > options.error_budget and not is_int8:
            warn(
                f"{name} is off by {error:.1%} on a probe, from many small roundings; to hold it "
                "to the budget, give samples (--calibration PATH, or calibration=) or --max-error"
            )
    is_exact = any(node.facts.float32 and node.facts.float32.exact for node in search.graph)
    computed = (name for name in search.seen if not graph.is_constant(name))
    ranges = {name: Facts(seen=search.seen[name]) for name in computed if on_samples or is_exact}
    return search.graph.with_facts(ranges)


meet_budget = Pass(
    "meet-budget",
    "Measure the outputs' error on probes and samples, and remedy it until it is within budget.",
    _run,
    Accuracy.ROUNDING,
    requires=(require_float32,),
)
