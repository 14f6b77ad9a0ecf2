"""Measures a model of the chip's rounding against float32, and traces the error to its nodes."""

import heapq
import math
from collections.abc import Collection, Container, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from irc.diagnostics import IrcError
from irc.ir.graph import AnyNode, Graph
from irc.ops.interval import Interval
from irc.ops.npu.state import Stateful
from irc.options import Options
from irc.passes.precision.errors import FAINT, output_error
from irc.passes.precision.evaluator import MOST_CACHED_BYTES, Evaluator, Trial
from irc.tensor import Array, Tensor

_FEW_ELEMENTS = 16  # An output with fewer elements may be near zero by chance.
# This replaces `FAINT` on a probe, where a channel that averages noise may be near zero by chance.
_FAINT_ON_A_PROBE = 0.1
LARGEST_EFFECT = 1e3  # This stands for an infinite error, so that effects can be summed.
_FEWEST_RUNS, _MOST_RUNS = 32, 400
_PARTS = 4


class Model(Protocol):
    """A model of how the chip computes the nodes in `lossy`."""

    @property
    def lossy(self) -> Collection[str]: ...

    def evaluate(
        self, node: AnyNode, operands: Sequence[Tensor | None], active: Container[str]
    ) -> Tensor: ...


def finite_range(values: Array) -> Interval:
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    is_finite = math.isfinite(low) and math.isfinite(high)
    return Interval(low, high) if is_finite else finite_range(values[np.isfinite(values)])


def observe(
    evaluator: Evaluator, trial: Trial, seen: dict[str, Interval]
) -> dict[tuple[int, str], Tensor]:
    """Run a trial in float32, and widen each float value's range in `seen` to cover the results.

    Return the judged values and the decisions, by step and name. The result is empty for a probe
    that the graph refuses, for example because it puts an index out of range.
    """
    values = {}
    with suppress(*[IrcError] * trial.is_probe):
        for step, node, value in evaluator.reference(trial):
            if node.type.dtype.is_float:
                found = finite_range(value.values)
                seen[node.name] = found | seen[node.name] if node.name in seen else found
            if node.name in evaluator.judged or node.name in evaluator.decisions:
                values[step, node.name] = value
        return values
    return {}


class Baseline:
    """The float32 results of one trial. `seen` holds the ranges on all trials so far."""

    def __init__(
        self, evaluator: Evaluator, trial: Trial, seen: dict[str, Interval], options: Options
    ) -> None:
        self.evaluator, self.trial = evaluator, trial
        self._seen, self._options = seen, options
        self._values = observe(evaluator, trial, seen)
        self._keeps_all = False

    def __bool__(self) -> bool:
        """Whether there is any result to compare with."""
        return bool(self._values)

    def is_stable(self, budget: float) -> bool:
        """Whether float32's own results stay within the budget if the inputs move by one bit."""
        rng = np.random.default_rng(0)

        def nudged(x: Array) -> Array:
            if x.dtype != np.float32:
                return x
            return np.where(
                x % 1, np.nextafter(x, x * rng.choice(np.array([0, 2], x.dtype), x.shape)), x
            )

        steps = [{name: nudged(x) for name, x in inputs.items()} for inputs in self.trial.steps]
        moved = Baseline(self.evaluator, self.trial._replace(steps=steps), {}, self._options)
        return self.distance(moved) < budget

    def of(self, graph: Graph) -> "Baseline":
        """Return the baseline of the same trial on a rewritten graph."""
        evaluator = Evaluator.for_trial(graph, self.trial)
        return Baseline(evaluator, self.trial, dict(self._seen), self._options)

    def distance(self, other: "Baseline") -> float:
        """Return the largest error of `other`'s float32 results, relative to this baseline's."""
        return max(self._errors_of(other._values).values(), default=0.0) if other else math.inf

    def errors(self, model: Model, active: Collection[str] | None = None) -> dict[str, float]:
        """Return each judged value's error if only the nodes in `active` round (default: all)."""
        rounds, evaluator = set(model.lossy if active is None else active), self.evaluator
        changed = {node.name for node in evaluator.nodes if isinstance(node.op, Stateful)}

        def compute(step: int, node: AnyNode, operands: list[Tensor | None]) -> Tensor:
            if node.name in evaluator.decisions:
                return self._values[step, node.name]
            if node.name in rounds:
                changed.add(node.name)
                return model.evaluate(node, operands, rounds)
            if not changed.isdisjoint(node.operands):
                changed.add(node.name)
            known = None if node.name in changed else self._values.get((step, node.name))
            return known or node.op.evaluate(operands)

        with np.errstate(all="ignore"):
            run = evaluator.run(self.trial, compute)
            values = {(step, n.name): x for step, n, x in run if n.name in evaluator.judged}
        return self._errors_of(values)

    def _errors_of(self, values: Mapping[tuple[int, str], Tensor]) -> dict[str, float]:
        errors, steps = {}, range(len(self.trial.steps))
        faint = _FAINT_ON_A_PROBE if self.trial.is_probe else FAINT
        for name in self.evaluator.judged:
            got, expected = (
                np.concatenate([np.atleast_1d(x[step, name].values) for step in steps])
                for x in (values, self._values)
            )
            seen = self._seen[name]
            least = max(min(-seen.low, seen.high), 0) / 2 if got.size < _FEW_ELEMENTS else 0
            by_channel = name in self.evaluator.outputs and self.trial.slack == 1
            errors[name] = output_error(got, expected, faint if by_channel else None, least)
        return errors

    def error(self, model: Model, active: Collection[str] | None = None) -> float:
        """The largest of `errors`."""
        return min(max(self.errors(model, active).values(), default=0.0), LARGEST_EFFECT)

    def effects(
        self, model: Model, names: Sequence[str], seconds: float, least: float = 0
    ) -> dict[str, float]:
        """Return each named node's effect: the outputs' error when that node alone rounds.

        Each measurement takes a run of the graph. So neighbours are first tried together, and the
        group with the largest effect is split, until the effects are below `least` or time is up.
        Errors add in quadrature, so each of four nodes left in a group gets half the group's
        effect.
        """
        self._keep_all_values()
        affordable = round(seconds / self.evaluator.seconds / len(self.trial.steps))
        runs, most = 0, min(max(affordable, _FEWEST_RUNS), _MOST_RUNS)
        found: dict[str, float] = {}
        groups = [(-math.inf, list(names))] if names else []
        while groups:
            negated, group = heapq.heappop(groups)
            if runs and (len(group) == 1 or -negated < least or runs >= most):
                found |= dict.fromkeys(group, -negated / math.sqrt(len(group)))
                continue
            count = min(len(group), _PARTS if least or runs else most)
            for index in range(count):
                part = group[index * len(group) // count : (index + 1) * len(group) // count]
                heapq.heappush(groups, (-self.error(model, part), part))
                self._options.progress(runs := runs + 1, None if least else max(runs, count))
        return found

    def _keep_all_values(self) -> None:
        """Cache every float32 value, so that a run recomputes only what follows a rounding node."""
        size = len(self.trial.steps) * sum(node.type.nbytes for node in self.evaluator.nodes)
        if not self._keeps_all and size < 2 * MOST_CACHED_BYTES:
            values = self.evaluator.reference(self.trial)
            self._values = {(step, node.name): value for step, node, value in values}
            self._keeps_all = True
