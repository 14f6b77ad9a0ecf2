"""Measures a model of the chip's rounding against float32, and traces the error to its nodes."""

import heapq
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from irc.ir.graph import AnyNode
from irc.ops.npu.state import Stateful
from irc.passes.precision.evaluator import MOST_CACHED_BYTES, Evaluator, Seen, Trial, Values
from irc.passes.precision.rounding import Model, Operands
from irc.tensor import Array, Tensor

# A channel may be off by this many times the budget, as the worst of many is worse than their mean.
CHANNEL_SLACK = 3
_FEWEST_IN_A_CHANNEL = 8
# A channel's error is relative to its RMS, but to no less than this fraction of min(1, the whole
# tensor's RMS). On a probe, a channel that averages noise may be near zero by chance.
_FAINT, _FAINT_ON_A_PROBE = 0.01, 0.1
_FEW_ELEMENTS = 16  # An output with fewer elements may be near zero by chance.
_LARGEST_ERROR = 1e3  # This stands for an infinite error, so that effects can be summed.
_FEWEST_RUNS, _MOST_RUNS = 32, 400
_PARTS = 4


class ChannelError(NamedTuple):
    error: float
    axis: int
    channel: int


def _squares(got: Array, expected: Array) -> tuple[Array, Array]:
    """Return the squares of the errors and of `expected`, with 0 where that is not finite."""
    finite, gaps, sizes = np.isfinite(expected), np.zeros(got.shape), np.zeros(got.shape)
    np.subtract(got, expected, out=gaps, where=finite, dtype=float)
    return np.square(gaps, out=gaps), np.square(expected, out=sizes, where=finite, dtype=float)


def worst_channel(got: Array, expected: Array, faint: float = _FAINT) -> ChannelError:
    """Return the channel with the largest relative error.

    Large channels hide small ones in the overall error, as a detector's boxes hide its scores. Both
    axis 1 and the last axis are tried as the channels. A channel that is over three quarters zeros
    is skipped.
    """
    gaps, sizes = _squares(got, expected)
    least, worst = faint**2 * min(sizes.mean(), 1), ChannelError(0, 0, 0)
    for axis in sorted({1, got.ndim - 1}):
        others = tuple(other for other in range(got.ndim) if other != axis)
        errors = np.sqrt(gaps.mean(others) / np.maximum(sizes.mean(others), least))
        counts = np.count_nonzero(sizes, others)
        errors[(counts < _FEWEST_IN_A_CHANNEL) | (4 * counts * errors.size < got.size)] = 0
        worst = max(worst, ChannelError(float(errors.max()), axis, int(errors.argmax())))
    return worst


class Baseline:
    """The float32 results of one trial. They widen `seen`, the ranges on all trials so far."""

    def __init__(self, evaluator: Evaluator, trial: Trial, seen: Seen) -> None:
        self.evaluator, self.trial, self._seen = evaluator, trial, seen
        self.values = evaluator.observe(trial, seen)  # This is empty if the graph refuses a probe.

    def is_stable(self, budget: float) -> bool:
        """Whether float32's own results stay within the budget if the inputs move by one bit."""
        rng = np.random.default_rng(0)

        def nudged(x: Array) -> Array:
            if x.dtype != np.float32:
                return x
            towards = x * rng.choice(np.array([0, 2], x.dtype), x.shape)
            return np.where(x % 1, np.nextafter(x, towards), x)

        steps = [{name: nudged(x) for name, x in inputs.items()} for inputs in self.trial.steps]
        return self.distance(self.evaluator.observe(self.trial._replace(steps=steps), {})) < budget

    def distance(self, values: Values) -> float:
        """Return the largest error of these results, or an infinity if there are none."""
        return max(self._errors_of(values).values(), default=0.0) if values else math.inf

    @np.errstate(all="ignore")
    def errors(self, model: Model) -> dict[str, float]:
        """Return each judged value's error, which is the least budget that it meets."""
        changed = {node.name for node in self.evaluator.nodes if isinstance(node.op, Stateful)}

        def compute(step: int, node: AnyNode, operands: Operands) -> Tensor:
            if node.name in self.evaluator.decisions:
                return self.values[step, node.name]
            if node.name not in model and changed.isdisjoint(node.operands):
                return self.values.get((step, node.name)) or node.op.evaluate(operands)
            changed.add(node.name)
            loss = model.get(node.name)
            return loss.evaluate(node, operands, model) if loss else node.op.evaluate(operands)

        run, judged = self.evaluator.run(self.trial, compute), self.evaluator.judged
        return self._errors_of({(step, n.name): x for step, n, x in run if n.name in judged})

    def error(self, model: Model, names: Collection[str]) -> float:
        """Return the largest of `errors` if only the named nodes round."""
        return max(self.errors({name: model[name] for name in names}).values(), default=0.0)

    def _errors_of(self, values: Mapping[tuple[int, str], Tensor]) -> dict[str, float]:
        def joined(name: str, values: Mapping[tuple[int, str], Tensor]) -> Array:
            steps = range(len(self.trial.steps))
            return np.concatenate([np.atleast_1d(values[step, name].values) for step in steps])

        judged = self.evaluator.judged
        return {x: self._error_of(x, joined(x, values), joined(x, self.values)) for x in judged}

    @np.errstate(all="ignore")
    def _error_of(self, name: str, got: Array, expected: Array) -> float:
        gaps, sizes = (squares.sum() for squares in _squares(got, expected))
        if sizes and got.size < _FEW_ELEMENTS:
            typical = max(min(-self._seen[name].low, self._seen[name].high), 0) / 2
            sizes = max(sizes, got.size * typical**2)
        error = float(np.fmin(np.sqrt(gaps / sizes), _LARGEST_ERROR)) if sizes else 0.0
        has_channels = name in self.evaluator.outputs and got.ndim > 1
        if not (has_channels and self.trial.slack == 1 and 0 < error < 1):
            return error
        faint = _FAINT_ON_A_PROBE if self.trial.is_probe else _FAINT
        return max(error, worst_channel(got, expected, faint).error / CHANNEL_SLACK)

    def effects(
        self,
        model: Model,
        seconds: float,
        least: float = 0,
        progress: Callable[[int, int | None], None] = lambda done, total: None,
    ) -> dict[str, float]:
        """Return the effect of each node in `model`: the outputs' error when it alone rounds.

        Each measurement takes a run of the graph. So neighbours are first tried together, and the
        group with the largest effect is split, until the effects are below `least` or time is up.
        Errors add in quadrature, so each of four nodes left in a group gets half the group's
        effect.
        """
        evaluator, steps = self.evaluator, len(self.trial.steps)
        if steps * sum(node.type.nbytes for node in evaluator.nodes) < 2 * MOST_CACHED_BYTES:
            # With every value at hand, a run recomputes only what follows a rounding node.
            self.values = {(step, node.name): x for step, node, x in evaluator.run(self.trial)}
        runs, most = (
            0,
            min(max(round(seconds / evaluator.seconds / steps), _FEWEST_RUNS), _MOST_RUNS),
        )
        found: dict[str, float] = {}
        groups = [(-math.inf, list(model))] if model else []
        while groups:
            negated, group = heapq.heappop(groups)
            if runs and (len(group) == 1 or -negated < least or runs >= most):
                found |= dict.fromkeys(group, -negated / math.sqrt(len(group)))
                continue
            count = min(len(group), _PARTS if least or runs else most)
            for index in range(count):
                part = group[index * len(group) // count : (index + 1) * len(group) // count]
                heapq.heappush(groups, (-self.error(model, part), part))
                progress(runs := runs + 1, None if least else max(runs, count))
        return found
