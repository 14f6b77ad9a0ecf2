"""meet-budget: measures the outputs' error in floating point, and brings it within the budget.

First an offset is subtracted, and then the nodes with the largest effect for their cost are
promoted to float32. A promoted product runs in tf32, and if that is too coarse it is made exact.
With every node promoted the error is zero, so the search always ends.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from irc import ops
from irc.ir.facts import Facts, Float32
from irc.ir.graph import Graph
from irc.ir.record import Accuracy
from irc.ops.norms import Standardization
from irc.ops.traits import Product
from irc.options import Precision
from irc.passes.analysis.flow import downstream
from irc.passes.precision.baseline import Baseline
from irc.passes.precision.centre import centre_before_norms, centre_in_biases
from irc.passes.precision.evaluator import Evaluator, Trial
from irc.passes.precision.probes import flat_probes, probes, shrunk
from irc.passes.precision.producers import folded_into_layers, unrounded
from irc.passes.precision.proofs import require_float32
from irc.passes.precision.rescale import scaled_down
from irc.passes.precision.samples import sample_trials
from irc.passes.precision.search import AIM, NOTABLE, ROOM, Search, promoted
from irc.passes.rewrite import Pass, PassContext
from irc.program.measurement import RemedyKind

_CANCELLING = (ops.Add, ops.Sub, Standardization)
_SHARE_UNDER_INT8 = 0.2  # Under int8, most of the budget is left for the integers.
# Under int8, a few samples show overflow and gross errors here. `quantize` measures them all.
_SAMPLES_UNDER_INT8, _SLACK_UNDER_INT8 = 2, 3


class _Promotion(NamedTuple):
    name: str
    is_exact: bool
    effect: float  # the error that it removes
    microseconds: float


class _FloatSearch(Search):
    def __init__(self, graph: Graph, context: PassContext, budget: float) -> None:
        super().__init__(graph, context, budget)
        self._rewrites = [centre_before_norms, centre_in_biases]

    def remedy(self, baseline: Baseline, output: str, error: float) -> bool:
        amount = f"by {error:.1%}" if error < 1 else "altogether"
        reason = f"{self.graph[output].origin} would be off {amount} on {baseline.trial.name}"
        return self._centre(baseline, error) or self._promote_causes(baseline, reason)

    def scale_down(self, values: set[str]) -> bool:
        graph, changed = scaled_down(self.graph, values, self.seen)
        if changed:
            self.record(RemedyKind.SCALE, changed)
            self.use(graph)
        return bool(changed)

    def _centre(self, baseline: Baseline, error: float) -> bool:
        """Keep the first centring rewrite that is equivalent and clearly lowers the error."""
        for rewrite in self._rewrites:
            graph, changed = rewrite(self.graph, baseline)
            if not changed:
                continue
            rewritten = Baseline(Evaluator(graph, baseline.trial), baseline.trial, dict(self.seen))
            is_same = baseline.distance(rewritten.values) < min(error, self.budget) / 10
            if is_same and max(rewritten.errors(self.losses(graph)).values()) < ROOM * error:
                added = [x.name for x in graph if x.facts.float32 and x.name not in self.graph]
                self.record(RemedyKind.CENTRE, changed, self.host_cost_us(graph, added))
                self.use(graph)
                self._rewrites.remove(rewrite)
                return True
        return False

    def _promote_causes(self, baseline: Baseline, reason: str) -> bool:
        """Promote the nodes with the most effect for their cost: as few as meet the budget.

        Bisection finds how many that is. A probe only resembles real inputs, so there every node
        with a notable effect is promoted too.
        """
        budget, folded = self.budget * baseline.trial.slack, folded_into_layers(self.graph)
        steps = sorted(self._promotions(baseline), key=lambda x: -(x.effect**2) / x.microseconds)
        notable = [x for x in steps if baseline.trial.is_probe and x.effect >= NOTABLE * budget]

        def first(count: int) -> dict[str, Float32]:
            taken = [*notable, *steps[:count]]
            # What folds into a layer goes with it, or it would be computed apart and rounded.
            names = downstream(self.graph, (x.name for x in taken), lambda x: x.name in folded)
            exact = {step.name for step in taken if step.is_exact}
            return {name: Float32(reason, name in exact) for name in names}

        def suffices(count: int) -> bool:
            model = self.losses(promoted(self.graph, first(count)))
            return baseline.error(model, model) <= AIM * budget

        self.promote(
            first(0 if suffices(0) else bisect_left(range(len(steps)), True, key=suffices))
        )
        return bool(steps)

    def _promotions(self, baseline: Baseline) -> Iterator[_Promotion]:
        """Yield a step to float32 for each node that rounds, and for a product another to exact."""
        for name, effect in sorted(self.effects(baseline, self.model).items()):
            node, cost = self.graph[name], self.host_cost_us(self.graph, [name])
            if self.model[name].precision is not Precision.TF32:
                yield _Promotion(name, False, effect, cost)
            if isinstance(node.op, Product):
                if effect > NOTABLE * self.budget:  # tf32's range may be all that it needs.
                    in_tf32 = self.losses(promoted(self.graph, {name: Float32("")}))
                    effect = baseline.error(in_tf32, [name])
                on_host = self.context.target.host_us(self.graph, node)
                yield _Promotion(name, True, effect, cost + on_host)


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
    search = _FloatSearch(graph.pruned(ends), context, budget)
    trials = flat_probes(shrunk(search.graph))
    search.run(lambda: trials)
    return graph.with_facts({node.name: node.facts for node in search.graph})


def _run(graph: Graph, context: PassContext) -> Graph:
    options = context.options
    is_int8 = options.precision is Precision.INT8
    budget = options.error_budget * (_SHARE_UNDER_INT8 if is_int8 else 1)
    graph = _with_exact_head(graph, context, budget) if budget < math.inf else graph
    search = _FloatSearch(graph, context, budget)
    if not (search.model or any(node.facts.float32 for node in graph)):
        return graph  # Nothing is declared as float32, so the graph is computed as written.

    def samples() -> Iterator[Trial]:
        trials = sample_trials(graph, options)
        if not is_int8:
            return trials
        return (x._replace(slack=_SLACK_UNDER_INT8) for x in islice(trials, _SAMPLES_UNDER_INT8))

    made = list(islice(probes(shrunk(graph)), None if budget < math.inf else 1))
    on_probes, on_samples = search.run(lambda: made), search.run(samples)
    context.measurement.probes = len(on_probes)
    context.measurement.record(on_samples or on_probes, samples=len(on_samples))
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
