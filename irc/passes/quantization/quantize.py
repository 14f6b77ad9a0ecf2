"""quantize: under the precision int8, chooses the nodes that compute in it, and their ranges.

The search starts from the fastest choice. If a sample misses, the remedies that take no time come
first: channels are equalized, and ranges are clipped where that helps. Then the cheapest set of
nodes goes back to float16. If the budget is missed even with none left, `compile_with` compiles the
graph in float16, which has remedies of its own.
"""

from irc.diagnostics import listing, warn
from irc.ir.graph import Graph
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.options import Precision, RangeMethod
from irc.passes.analysis.edges import sources
from irc.passes.precision.baseline import Baseline
from irc.passes.precision.evaluator import Evaluator
from irc.passes.precision.rounding import Model
from irc.passes.precision.samples import sample_trials
from irc.passes.precision.search import AIM, Search
from irc.passes.quantization.calibrate import Calibrated, integer_forms
from irc.passes.quantization.choice import Choice
from irc.passes.quantization.encoding import has_quantized_values
from irc.passes.quantization.equalize import equalized
from irc.passes.quantization.forms import Selection
from irc.passes.quantization.fuse import fuse_integer_epilogues
from irc.passes.rewrite import Pass, PassContext
from irc.passes.simplify.fold_scales import fold_scales
from irc.program.measurement import RemedyKind

_CLEAR_GAIN = 0.9  # A range is clipped only if that leaves no more than this share of an error.
_MOST_CLIPPED = 24  # Other range methods are tried for at most this many values.


class _IntegerSearch(Search):
    def __init__(self, graph: Graph, context: PassContext) -> None:
        self._calibrated = Calibrated(graph, context)
        self._chosen = self._calibrated.fastest
        self._effects: dict[str, float] = {}
        self._traced: set[str] = set()  # the samples on which effects were measured
        self._may_equalize = True
        super().__init__(graph, context, context.options.error_budget)

    def losses(self, graph: Graph) -> Model:
        return super().losses(graph) | self._integer_losses()

    def _integer_losses(self) -> Model:
        return Choice(self._calibrated, self._chosen).losses()

    def remedy(self, baseline: Baseline, output: str, error: float) -> bool:
        if not self._chosen:
            return False
        if self._may_equalize and self._equalize(baseline):
            return True
        is_first = not self._effects
        if baseline.trial.name not in self._traced:
            # Other nodes may cause this sample's error, so keep each node's largest effect so far.
            self._traced.add(baseline.trial.name)
            for name, effect in self.effects(baseline, self._integer_losses()).items():
                self._effects[name] = max(effect, self._effects.get(name, 0))
        if not (is_first and self.options.ranges is None and self._clip(baseline)):
            squares = {name: self._effects.get(name, 1) ** 2 for name in self._calibrated.forms}
            # Two neighbours both count the value between them, so the sum may be twice too large.
            excess = min(sum(squares[name] for name in sorted(self._chosen)) / error**2, 2)
            allowance = excess * (AIM * self.budget) ** 2
            self._chosen = self._calibrated.partition.fastest_within(squares, allowance)
        self.model = self.losses(self.graph)
        return True

    def _equalize(self, baseline: Baseline) -> bool:
        """Keep the equalized graph if it lowers the error of the layers whose weights changed."""
        self._may_equalize = False
        graph, divided = equalized(self.graph, self._calibrated.statistics)
        if not divided:
            return False
        calibrated = Calibrated(graph, self.context)
        layers = (graph[name] for name in self._chosen & calibrated.fastest)
        changed = [x.name for x in layers if x.inputs[1:2] != self.graph[x.name].inputs[1:2]]
        rewritten = Baseline(Evaluator(graph, baseline.trial), baseline.trial, dict(self.seen))
        model = Choice(calibrated, calibrated.fastest).losses()
        if rewritten.error(model, changed) >= baseline.error(self.model, changed):
            return False
        self._calibrated, self._chosen = calibrated, calibrated.fastest
        self.record(RemedyKind.EQUALIZE, divided)
        self.use(graph)
        return True

    def _clip(self, baseline: Baseline) -> bool:
        """Try tighter ranges for the values around the nodes that may go back to float16."""
        graph, effects, saving = self.graph, self._effects, self._calibrated.partition.saving
        values = {x: (*y.activations, x) for x, y in self._calibrated.forms.items() if x in effects}
        worst = sorted(
            values, key=lambda x: (-min(effects[x], self.budget) * saving(x), -effects[x])
        )
        # Users read an output's peaks, which its L2 error hardly shows, so it keeps its range.
        shown = {x.name for y in graph.outputs for x in sources(graph, graph[y])}
        candidates = dict.fromkeys(x for name in worst for x in values[name] if x not in shown)
        clipped = []
        for value in list(candidates)[:_MOST_CLIPPED]:
            around = [name for name in values if value in values[name]]
            if (share := self._clip_one(baseline, value, around)) < 1:
                clipped.append(value)
                effects |= {name: effects[name] * share for name in around}
        self.record(RemedyKind.CLIP, clipped)
        return bool(clipped)

    def _clip_one(self, baseline: Baseline, value: str, around: list[str]) -> float:
        """Give a value its best range method. Return the share of its nodes' error that is left."""
        seen = self._calibrated.statistics[value]
        before, best = baseline.error(self._integer_losses(), around), (seen.method, 1.0)
        for seen.method in (RangeMethod.MSE, RangeMethod.PERCENTILE):
            low, high = seen.range()
            if high - low < _CLEAR_GAIN * seen.span:
                share = baseline.error(self._integer_losses(), around) / (before or 1)
                best = (seen.method, share) if share < _CLEAR_GAIN * best[1] else best
        seen.method, share = best
        return share

    def finish(self) -> Graph:
        """Report the layers that stay in float16, and return the graph with its marks."""
        forms, fastest = self._calibrated.forms, self._calibrated.fastest
        demoted = (x for x in forms if x in fastest and x not in self._chosen)
        time = self._calibrated.partition.microseconds
        layers = (name for name in demoted if not isinstance(forms[name], Selection))
        self.record(RemedyKind.FLOAT16, layers, time(self._chosen) - time(fastest))
        _warn_of_slow_layers(self.graph, forms.keys() - fastest)
        return Choice(self._calibrated, self._chosen).marked(self.graph)


def _warn_of_slow_layers(graph: Graph, left: set[str]) -> None:
    layers = [node for node in graph if isinstance(node.op, npu.Conv)]
    if names := [node.origin for node in layers if node.name in left and not node.facts.kept_in]:
        warn(
            f"float16 is estimated faster for {len(names)} of {len(layers)} layers with weights, "
            f"conversions counted, so they stay in it: {listing(names, 'and', most=5)}"
        )


def _run(graph: Graph, context: PassContext) -> Graph:
    options, is_quantized = context.options, has_quantized_values(graph)
    if is_quantized and options.calibration is not None:
        warn("the calibration data is not used, since the graph is quantized")
    if is_quantized or options.precision is not Precision.INT8:
        return graph
    only_moves = all(isinstance(form, Selection) for form in integer_forms(graph).values())
    if only_moves and options.calibration is None:
        return graph
    search = _IntegerSearch(graph, context)
    errors = search.run(lambda: sample_trials(graph, options))
    context.measurement.record(errors, samples=len(errors))
    marked = search.finish()
    # Equalization may have put a Mul after a layer that then stayed in float16. Fold it back.
    return graph if marked == graph else fold_scales.run(marked, context)


quantize = Pass(
    "quantize",
    "Under the precision int8, round weights and values as far as the error budget allows.",
    _run,
    Accuracy.LOSSY,
    requires=(fuse_integer_epilogues,),
)
