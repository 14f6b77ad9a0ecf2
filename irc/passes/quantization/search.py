"""The search for an int8 program that meets the error budget on every sample.

It starts from the fastest choice of int8 nodes. If a sample misses, the remedies that take no time
come first: channels are equalized, and ranges are clipped where that helps. Then each node's
effect on the outputs is measured, and the cheapest set of nodes goes back to float16.
"""

import math
from collections.abc import Collection, Iterable, Mapping

from irc.diagnostics import listing, warn
from irc.ir.graph import Graph
from irc.ops import npu
from irc.options import RangeMethod
from irc.passes.analysis.edges import sources
from irc.passes.precision.baseline import LARGEST_EFFECT, Baseline, Model
from irc.passes.precision.search import ROOM, SAMPLE_SECONDS, Search
from irc.passes.quantization.calibrate import calibrate, integer_forms
from irc.passes.quantization.equalize import equalized
from irc.passes.quantization.forms import Linear, Selection
from irc.passes.quantization.marking import encodings_of, marked
from irc.passes.quantization.partition import Partition
from irc.passes.quantization.rounding import IntegerRounding
from irc.passes.quantization.weights import RoundedLayer, rounded_layer
from irc.passes.rewrite import PassContext
from irc.program.measurement import Remedy, RemedyKind

_CLEAR_GAIN = 0.9  # A remedy is kept only if it leaves no more than this share of an error.
_MOST_CLIPPED = 24  # Other range methods are tried for at most this many values.
# The nodes' rounding errors do not add up exactly, so the search aims a little below the budget.
_AIM = 0.95


class _Calibrated:
    """A graph with its statistics, from which a model is made for any choice of int8 nodes."""

    def __init__(self, graph: Graph, context: PassContext) -> None:
        self.graph, self._target, forms = graph, context.target, integer_forms(graph)
        self.statistics = calibrate(graph, forms, context.options)
        self.forms = {
            name: form
            for name, form in forms.items()
            if all(math.isfinite(self.statistics[x].span) for x in (name, *form.activations))
        }
        self._layers: dict[str, RoundedLayer] = {}

    def model(self, search: Search, chosen: Collection[str]) -> IntegerRounding:
        forms = {name: form for name, form in self.forms.items() if name in chosen}
        for name, form in forms.items():
            if isinstance(form, Linear) and not form.factors and name not in self._layers:
                means = self.statistics[form.activations[0]].channel_means
                self._layers[name] = rounded_layer(self.graph, self.graph[name], form, means)
        encodings = encodings_of(self.graph, forms, self.statistics, self._target)
        return IntegerRounding(search.floats, forms, encodings, self._layers)


class IntegerSearch(Search):
    can_scale = False  # The layers have epilogues by now, and a factor may not pass through those.

    def __init__(self, graph: Graph, context: PassContext) -> None:
        super().__init__(graph, context, context.options.error_budget)
        self._calibrated = _Calibrated(graph, context)
        self._partition = Partition(graph, self._calibrated.forms, context.target)
        self._fastest = self._partition.fastest()
        self._integers = self._calibrated.model(self, self._fastest)
        self._effects: dict[str, float] = {}
        self._tried_equalizing = False

    @property
    def model(self) -> Model:
        if self._integers.floats is not self.floats:
            self._choose(self._integers.forms)
        return self._integers

    def finish(self) -> Graph:
        """The graph with Quantize and Dequantize around the nodes that were chosen."""
        chosen, time = self._integers, self._partition.microseconds
        demoted = self._fastest - chosen.forms.keys()
        if left := [name for name in self._calibrated.forms if name in demoted]:
            layers = self._origins(x for x in left if not self._only_moves(x))
            cost = time(chosen.forms) - time(self._fastest)
            self.context.measurement.add(Remedy(RemedyKind.FLOAT16, layers, cost))
        _warn_of_slow_layers(self.graph, self._calibrated.forms.keys() - self._fastest)
        layers_by_name = {x: layer for x, layer in chosen.layers.items() if x in chosen.forms}
        return marked(self.graph, chosen.forms, chosen.encodings, layers_by_name)

    def _only_moves(self, name: str) -> bool:
        return isinstance(self._calibrated.forms[name], Selection)

    def _origins(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.graph[name].origin for name in names)

    def _choose(self, chosen: Collection[str]) -> None:
        self._integers = self._calibrated.model(self, chosen)

    def _in_float16(self) -> Iterable[str]:
        return (name for name in super()._in_float16() if name not in self._integers.forms)

    def _remedy(self, baseline: Baseline, errors: Mapping[str, float]) -> bool:
        error, chosen = min(max(errors.values()), LARGEST_EFFECT), self._integers.forms
        if not chosen:
            return super()._remedy(baseline, errors)
        if not self._tried_equalizing:
            self._tried_equalizing = True
            if self._equalize(baseline):
                return True
        if not self._effects:
            self._effects = baseline.effects(self._integers, list(chosen), SAMPLE_SECONDS)
            if self.context.options.ranges is None and self._clip(baseline):
                return True
        squares = {name: effect**2 for name, effect in self._effects.items()}
        aim = _AIM * ROOM * self._budget
        # Two neighbours both count the value between them, so the sum may be up to twice too large.
        allowance = min(sum(squares[name] for name in chosen) / error**2, 2) * aim**2
        shares = {name: squares.get(name, 1) / (allowance or 1) for name in self._calibrated.forms}
        self._choose(self._partition.fastest_within(shares) if allowance else ())
        return True

    def _equalize(self, baseline: Baseline) -> bool:
        """Keep the equalized graph if it lowers the error of the layers whose weights changed."""
        graph, layers = equalized(self.graph, self._calibrated.statistics)
        if not layers:
            return False
        calibrated = _Calibrated(graph, self.context)
        partition = Partition(graph, calibrated.forms, self.context.target)
        model = calibrated.model(self, partition.fastest())
        layers_before = (x for x in self._integers.forms if isinstance(graph[x].op, npu.Conv))
        changed = [
            x
            for x in layers_before
            if x in model.forms and graph[x].inputs[1] != self.graph[x].inputs[1]
        ]
        if baseline.of(graph).error(model, changed) >= baseline.error(self._integers, changed):
            return False
        self._replace_graph(graph, Remedy(RemedyKind.EQUALIZE, tuple(layers)))
        self._calibrated, self._partition, self._fastest = calibrated, partition, set(model.forms)
        self._choose(self._fastest)
        return True

    def _clip(self, baseline: Baseline) -> bool:
        """Try tighter ranges for the values around the nodes that may go back to float16."""
        statistics, forms, clipped = self._calibrated.statistics, self._integers.forms, []
        at_stake = {
            x: min(self._effects[x], self._budget) * self._partition.saving(x) for x in forms
        }
        worst = sorted(forms, key=lambda name: (-at_stake[name], -self._effects[name]))
        values = dict.fromkeys(x for name in worst for x in (*forms[name].activations, name))
        # Users read an output's peaks, which its L2 error hardly shows, so it keeps its range.
        shown = {x.name for y in self.graph.outputs for x in sources(self.graph, self.graph[y])}
        for value in [x for x in values if x not in shown][:_MOST_CLIPPED]:
            around = [x for x, form in forms.items() if value in (x, *form.activations)]
            seen, least = statistics[value], baseline.error(self._integers, around)
            best = (self._integers, seen.method, 1.0)
            for seen.method in (RangeMethod.MSE, RangeMethod.PERCENTILE):
                low, high = seen.range()
                if high - low < _CLEAR_GAIN * seen.span:
                    model = self._calibrated.model(self, forms)
                    share = baseline.error(model, around) / (least or 1)
                    best = (model, seen.method, share) if share < _CLEAR_GAIN * best[2] else best
            self._integers, seen.method, share = best
            if share < 1:
                clipped.append(value)
                self._effects |= {name: self._effects[name] * share for name in around}
        if clipped:
            self.context.measurement.add(Remedy(RemedyKind.CLIP, self._origins(clipped)))
        return bool(clipped)


def _warn_of_slow_layers(graph: Graph, left: Collection[str]) -> None:
    layers = [node for node in graph if isinstance(node.op, npu.Conv)]
    if names := [node.origin for node in layers if node.name in left and not node.facts.kept_in]:
        warn(
            f"float16 is estimated faster for {len(names)} of {len(layers)} layers with weights, "
            f"conversions counted, so they stay in it: {listing(names, 'and', most=5)}"
        )
