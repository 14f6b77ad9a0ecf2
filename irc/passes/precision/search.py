"""The one loop that brings each output within the error budget, in every precision.

Each probe or sample runs in float32 and with a model of the chip's rounding. While an output
misses, the cheapest remedy that is left is applied. The remedies of floating point are in
meet_budget.py, and those of int8 in quantization/quantize.py. In both, the last remedy widens the
nodes with the largest effect for their cost.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from irc.ir.facts import Facts, Float32
from irc.ir.graph import Graph
from irc.ops.traits import Product
from irc.options import Precision
from irc.passes.precision.baseline import Baseline
from irc.passes.precision.evaluator import HEADROOM, Evaluator, Seen, Trial, finite_range
from irc.passes.precision.rounding import Model, float_losses
from irc.passes.rewrite import PassContext
from irc.program.measurement import RemedyKind
from irc.tensor import FLOAT16_MAX

ROOM = 0.8  # A trial may use this share of the budget. The rest is for inputs that were not seen.
AIM = 0.95 * ROOM  # A remedy aims a little lower, so that the next trial may need none.
# These are the approximate time limits for tracing an error to its nodes.
_SECONDS, _SECONDS_ON_A_PROBE = 150, 10
NOTABLE = 0.25  # On a probe, nodes that together have this share of the budget are not traced.


def promoted(graph: Graph, reasons: Mapping[str, Float32]) -> Graph:
    return graph.with_facts({name: Facts(float32=reason) for name, reason in reasons.items()})


class Search:
    """Holds the graph and the model of its rounding, with the remedies so far."""

    def __init__(self, graph: Graph, context: PassContext, budget: float) -> None:
        self.context, self.options, self.budget = context, context.options, budget
        self.use(graph)

    def remedy(self, baseline: Baseline, output: str, error: float) -> bool:
        """Apply the cheapest remedy for the worst output's error, and say whether there was one."""
        raise NotImplementedError

    def scale_down(self, values: set[str]) -> bool:
        """Rewrite the graph so that these values fit float16, and say whether that was possible."""
        return False

    def losses(self, graph: Graph) -> Model:
        return float_losses(graph, self.options.precision)

    def use(self, graph: Graph) -> None:
        """Go on with a rewritten graph, and forget what was measured on the last one."""
        self.graph, self.model = graph, self.losses(graph)
        self.seen: Seen = {}
        self._evaluators: dict[object, Evaluator] = {}

    def run(self, trials: Callable[[], Iterable[Trial]]) -> list[dict[str, float]]:
        """Meet the budget on each trial, and return the errors of each, by output.

        A remedy changes the earlier trials' errors too, so those are measured again.
        """
        errors: dict[int, dict[str, float]] = {}
        stale: int | None = None
        self._prevent_overflow("")  # Constants need no trial, and a huge graph may have none.
        while stale != 0:
            count, stale = stale, 0
            for index, trial in enumerate(islice(trials(), count)):
                before, errors[index] = self.model, self._meet(trial)
                stale = stale if self.model is before else index
                self.options.progress(index + 1, trial.total)
        return [found for found in errors.values() if found]

    def _meet(self, trial: Trial) -> dict[str, float]:
        """Remedy one trial's errors, and return what remains. An inconclusive probe returns {}."""
        shapes = tuple(x.shape for x in trial.steps[0].values())
        if shapes not in self._evaluators:
            self._evaluators[shapes] = Evaluator(self.graph, trial)
        baseline = Baseline(self._evaluators[shapes], trial, self.seen)
        errors = baseline.errors(self.model) if baseline.values and trial.slack < math.inf else {}
        limit = ROOM * self.budget * trial.slack
        if (
            max(errors.values(), default=0) > limit
            and trial.is_probe
            and not baseline.is_stable(limit)
        ):
            return {}
        while (error := max(errors.values(), default=0)) > limit:
            if not self.remedy(baseline, max(sorted(errors), key=errors.__getitem__), error):
                break
            if not self._evaluators:  # The graph was rewritten.
                return self._meet(trial)
            errors = baseline.errors(self.model)
        if self._prevent_overflow(trial.name):
            return self._meet(trial)
        return baseline.evaluator.by_output(errors) if baseline.values and trial.slack == 1 else {}

    def effects(self, baseline: Baseline, model: Model) -> dict[str, float]:
        """Measure the outputs' error for each node in `model`, when that node alone rounds."""
        least = NOTABLE * self.budget * baseline.trial.slack if baseline.trial.is_probe else 0
        seconds = _SECONDS_ON_A_PROBE if baseline.trial.is_probe else _SECONDS
        return baseline.effects(model, seconds, least, self.options.progress)

    def _prevent_overflow(self, inputs: str) -> bool:
        """Deal with constants and values that are too large for float16.

        The values are scaled down if they can be, and the result is then True. Otherwise the nodes
        that would hold them are promoted.
        """
        graph, seen, reasons, large = self.graph, self.seen, {}, set()
        for name, loss in self.model.items():
            for value in (*loss.reads, name) if loss.precision is Precision.FLOAT16 else ():
                if value not in seen and graph.is_constant(value):
                    seen[value] = finite_range(graph.constant(value).values)
                peak, origin = seen[value].peak if value in seen else 0, graph[value].origin
                if graph.is_constant(value) and peak > FLOAT16_MAX:
                    reasons[name] = Float32(f"{origin} holds {peak:.3g}, beyond float16")
                elif not graph.is_constant(value) and peak * HEADROOM > FLOAT16_MAX:
                    large.add(value)
                    reason = f"{origin} reaches {peak:.3g} on {inputs}, too much for float16"
                    reasons.setdefault(name, Float32(reason))
        if large and self.scale_down(large):
            return True
        self.promote(reasons)
        return False

    def promote(self, reasons: Mapping[str, Float32]) -> None:
        """Keep the named nodes in float32."""
        if reasons:
            self.graph = promoted(self.graph, reasons)
            self.model = self.losses(self.graph)
            self.record(RemedyKind.FLOAT32, reasons, self.host_cost_us(self.graph, reasons))

    def record(self, kind: RemedyKind, names: Iterable[str], microseconds: float = 0) -> None:
        self.context.measurement.add(kind, [self.graph[x].origin for x in names], microseconds)

    def host_cost_us(self, graph: Graph, names: Iterable[str]) -> float:
        """The microseconds that these nodes take on the host, with the transfers around them.

        A product stays on the NPU. If it must be exact, `sum-in-float32` accounts for that.
        """
        target = self.context.target
        nodes = [graph[name] for name in names if not graph.is_constant(name)]
        read = {x for node in nodes for x in node.operands if not graph.is_constant(x)}
        crossing = sorted(read.symmetric_difference(node.name for node in nodes))
        computed = (node for node in nodes if not isinstance(node.op, Product))
        return sum(target.host_us(graph, node) for node in computed) + sum(
            target.transfer_us(graph[name].type) for name in crossing
        )
