"""The search for the remedies that bring each output within the error budget.

Each probe or sample runs in float32 and with the chip's rounding. Where an output misses, the
remedies are tried in the order of their cost: first an offset is subtracted, and then the nodes
with the largest effect for their cost are promoted to float32. A promoted product runs in tf32,
and if that is too coarse it is made exact. With every node promoted the error is zero, so the
search always ends. A value that would overflow is scaled down, or else promoted.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from irc.ir.facts import Facts, Float32
from irc.ir.graph import Graph
from irc.ops.interval import Interval
from irc.ops.traits import Product
from irc.options import Precision
from irc.passes.precision.baseline import Baseline, Model, finite_range
from irc.passes.precision.centre import centre_before_norms, centre_in_biases
from irc.passes.precision.evaluator import Evaluator, Trial
from irc.passes.precision.rescale import scaled_down
from irc.passes.precision.rounding import Rounding
from irc.passes.rewrite import PassContext
from irc.program.measurement import Remedy, RemedyKind
from irc.tensor import FLOAT16_MAX

ROOM = 0.8  # A trial may use this share of the budget. The rest is for inputs that were not seen.
# A value must fit float16 even if it is this many times larger than any that was seen.
HEADROOM = 1.5
# On a probe, a node is promoted only if its own effect is at least this share of the budget.
_NOTABLE = 0.25
# An error above this many times the budget is remedied even if no single node causes it.
_GROSS = 3
# These are the approximate time limits for tracing an error to its nodes.
_PROBE_SECONDS, SAMPLE_SECONDS = 10, 150
_UNSEEN = Interval(0, 0)


class Search:
    """The remedies found so far. `graph` holds them, as rewrites and as `float32` facts."""

    can_scale = True

    def __init__(self, graph: Graph, context: PassContext, budget: float) -> None:
        self.context, self._options, self._budget = context, context.options, budget
        is_int8 = self._options.precision is Precision.INT8
        self._precision = Precision.FLOAT16 if is_int8 else self._options.precision
        self.floats, self.seen = Rounding(graph, self._precision), dict[str, Interval]()
        self._rewrites = [centre_before_norms, centre_in_biases]
        self._evaluators: dict[object, Evaluator] = {}

    @property
    def graph(self) -> Graph:
        return self.floats.graph

    @property
    def model(self) -> Model:
        """How the chip would compute the graph, with the remedies so far."""
        return self.floats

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
                self._options.progress(index + 1, trial.total)
        return [found for found in errors.values() if found]

    def _evaluator(self, trial: Trial) -> Evaluator:
        shapes = tuple((name, x.shape) for name, x in trial.steps[0].items())
        if shapes not in self._evaluators:
            self._evaluators[shapes] = Evaluator.for_trial(self.graph, trial)
        return self._evaluators[shapes]

    def _meet(self, trial: Trial) -> dict[str, float]:
        """Remedy one trial's errors, and return what remains. An inconclusive probe returns {}."""
        baseline = Baseline(self._evaluator(trial), trial, self.seen, self._options)
        errors = baseline.errors(self.model) if baseline and trial.slack < math.inf else {}
        limit = ROOM * self._budget * trial.slack
        misses = max(errors.values(), default=0) > limit
        if misses and trial.is_probe and not baseline.is_stable(limit):
            return {}
        while misses and self._remedy(baseline, errors):
            if baseline.evaluator is not self._evaluator(trial):
                baseline = Baseline(self._evaluator(trial), trial, self.seen, self._options)
            errors = baseline.errors(self.model)
            misses = max(errors.values()) > limit
        if self._prevent_overflow(trial.name):
            return self._meet(trial)
        return baseline.evaluator.by_output(errors) if baseline and trial.slack == 1 else {}

    def _remedy(self, baseline: Baseline, errors: Mapping[str, float]) -> bool:
        """Apply the cheapest remedy that is left, and say whether there was one."""
        is_centred = self._centre(baseline, max(errors.values()))
        return is_centred or self._promote_causes(baseline, errors)

    def _in_float16(self) -> Iterable[str]:
        return (name for name, kind in self.floats.lossy.items() if kind is Precision.FLOAT16)

    def _prevent_overflow(self, inputs: str) -> bool:
        """Deal with constants and values that are too large for float16.

        The values are scaled down if they can be, and the result is then True. Otherwise the nodes
        that would hold them are promoted.
        """
        graph, reasons, large = self.graph, {}, set()
        for name in self._in_float16():
            for value in (*self.floats.narrowed_operands(graph[name]), name):
                if value not in self.seen and graph.is_constant(value):
                    self.seen[value] = finite_range(graph.constant(value).values)
                peak, origin = self.seen.get(value, _UNSEEN).peak, graph[value].origin
                if graph.is_constant(value) and peak > FLOAT16_MAX:
                    reasons[name] = f"{origin} holds {peak:.3g}, beyond float16"
                elif not graph.is_constant(value) and peak * HEADROOM > FLOAT16_MAX:
                    large.add(value)
                    reason = f"{origin} reaches {peak:.3g} on {inputs}, too much for float16"
                    reasons.setdefault(name, reason)
        if large and self.can_scale and (scaled := scaled_down(graph, large, self.seen)).layers:
            self._replace_graph(scaled.graph, Remedy(RemedyKind.SCALE, tuple(scaled.layers)))
            return True
        self._promote({name: Float32(reason) for name, reason in reasons.items()})
        return False

    def _replace_graph(self, graph: Graph, remedy: Remedy) -> None:
        self.floats, self._evaluators = Rounding(graph, self._precision), {}
        self.seen.clear()
        self.context.measurement.add(remedy)

    def _centre(self, baseline: Baseline, error: float) -> bool:
        """Keep the first centring rewrite that is equivalent and clearly lowers the error."""
        for rewrite in self._rewrites:
            graph, layers = rewrite(self.graph, baseline)
            if not layers:
                continue
            rewritten = baseline.of(graph)
            is_same = baseline.distance(rewritten) < min(error, self._budget) / 10
            if is_same and rewritten.error(Rounding(graph, self._precision)) < ROOM * error:
                added = [x.name for x in graph if x.facts.float32 and x.name not in self.graph]
                cost = self._host_cost_us(graph, added)
                self._replace_graph(graph, Remedy(RemedyKind.CENTRE, tuple(layers), cost))
                self._rewrites.remove(rewrite)
                return True
        return False

    def _promote_causes(self, baseline: Baseline, errors: Mapping[str, float]) -> bool:
        """Promote nodes until the rest should fit the budget, and return whether any was promoted.

        An error on a probe does not prove one on real inputs. So unless the user set the budget, a
        mild error that is spread thinly over many nodes does not move them all to the host.
        """
        worst, error = max(sorted(errors.items()), key=lambda item: item[1])
        budget, is_probe = self._budget * baseline.trial.slack, baseline.trial.is_probe
        is_lenient = is_probe and self._options.max_error is None
        least = _NOTABLE * budget if is_lenient else 0
        names, seconds = list(self.floats.lossy), _PROBE_SECONDS if is_probe else SAMPLE_SECONDS
        effects = baseline.effects(self.floats, names, seconds, least)
        if max(effects.values(), default=0) < least and error > _GROSS * budget:
            is_lenient, least = False, 0
        ranked = sorted(
            effects, key=lambda name: -(effects[name] ** 2) / self._host_cost_us(self.graph, [name])
        )
        left = sum(effect**2 for effect in effects.values())
        allowed = min(left / min(error, 1) ** 2, 1) * (budget / 2) ** 2
        amount = f"by {error:.1%}" if error < 1 else "altogether"
        reason = f"{self.graph[worst].origin} would be off {amount} on {baseline.trial.name}"
        chosen = {}
        for name in ranked:
            if effects[name] >= least and (is_lenient or left > allowed or not left):
                left -= effects[name] ** 2
                chosen[name] = Float32(reason, exact=self._needs_mantissa(baseline, name))
        self._promote(chosen)
        return bool(chosen)

    def _needs_mantissa(self, baseline: Baseline, name: str) -> bool:
        """Whether the node is a product for which tf32 would be no remedy."""
        if not isinstance(self.graph[name].op, Product):
            return False
        if self.floats.lossy[name] is Precision.TF32:
            return True
        in_tf32 = self.graph.with_facts({name: Facts(float32=Float32(""))})
        return baseline.error(Rounding(in_tf32, self._precision), [name]) > _NOTABLE * self._budget

    def _promote(self, chosen: Mapping[str, Float32]) -> None:
        if chosen:
            graph = self.graph.with_facts({name: Facts(float32=x) for name, x in chosen.items()})
            self.floats = Rounding(graph, self._precision)
            layers = tuple(dict.fromkeys(graph[name].origin for name in chosen))
            self.context.measurement.add(
                Remedy(RemedyKind.FLOAT32, layers, self._host_cost_us(graph, chosen))
            )

    def _host_cost_us(self, graph: Graph, names: Iterable[str]) -> float:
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
