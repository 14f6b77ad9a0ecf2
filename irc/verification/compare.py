"""Compares the results of a compiled program, or of a pass, with the numpy reference."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from irc.compiler import bound, compile_with, pass_context
from irc.data.arrays import relative_error
from irc.diagnostics import IrcError, error, printable
from irc.ir.copier import Copier
from irc.ir.evaluate import evaluate
from irc.ir.graph import Graph, Node
from irc.ir.record import Accuracy, PassRecord
from irc.ir.steps import Stepper, interface
from irc.ops import Quantize
from irc.ops.sources import Data
from irc.options import Options, Precision
from irc.passes.precision.baseline import CHANNEL_SLACK, worst_channel
from irc.passes.precision.input_kinds import expected_inputs
from irc.passes.resolve.accept_images import accept_images
from irc.passes.step.carry_states import carry_states
from irc.passes.step.make_step import make_step
from irc.runtime.session import Session
from irc.tensor import Array, DType
from irc.verification.near_ties import Decision

# The relative L2 error that is allowed in a float result, by the coarsest number format that went
# into it. docs/reference/commands.md has the measurements behind these.
TOLERANCES = {"float16": 0.01, "tf32": 0.01, "bfloat16": 0.05, "hifloat8": 0.05, "int8": 0.1}
_FLOAT32_TOLERANCE = 1e-4  # This applies while the graph still computes in float32.
# An exact pass gets this share of the tolerance, since reordering a sum changes its rounding.
_REORDERED_SHARE = 0.25


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one tensor with its reference.

    `error` is infinite if no relative error applies, as when the shapes or the NaNs differ.
    """

    name: str
    error: float
    tolerance: float
    detail: str = ""
    # For a discrete output such as ArgMax, the share of elements that are equal. `error` is then
    # the share that differ by more than a near tie explains.
    agreement: float | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        if self.agreement is not None:
            return printable(f"{self.name}: {self.agreement * 100:.6g}% agree; {self.detail}")
        allowed = f"{self.tolerance * 100:.3g}% allowed" if self.tolerance else "must be exact"
        found = f"relative L2 error {self.error * 100:.3g}%" if self.error else "exact"
        if math.isinf(self.error):
            return printable(f"{self.name}: {self.detail}")
        text = f"{self.name}: {found}" + (f" ({allowed})" if self.error else "")
        return printable(text + (f"; {self.detail}" if self.detail else ""))


def compare(name: str, got: Array, expected: Array, dtype: DType, tolerance: float) -> Comparison:
    """Compare by relative L2 error. NaNs and infinities must match exactly."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        kinds = [f"{array.dtype}{list(array.shape)}" for array in (got, expected)]
        return Comparison(name, math.inf, tolerance, "it is {}, not {}".format(*kinds))
    got, expected = dtype.widen(got), dtype.widen(expected)
    differs = ~((got == expected) | (np.isnan(got) & np.isnan(expected)))
    finite = np.isfinite(got) & np.isfinite(expected)
    if (lost := differs & ~finite).any():
        return Comparison(name, math.inf, tolerance, _differences(lost, got, expected))
    others = finite.size - np.count_nonzero(finite)
    detail = f"{others:,} of {finite.size:,} values are NaN or infinite in both" if others else ""
    if not differs.any():
        blank = expected.size > 1 and not expected.any()
        return Comparison(
            name, 0.0, tolerance, "all zeros, which proves little" if blank else detail
        )
    if not expected[finite].any():
        detail = f"the reference is all zeros, but {_differences(differs, got, expected)}"
        return Comparison(name, math.inf, tolerance, detail)
    ratio = relative_error(got, expected)
    if ratio > tolerance:
        detail = _differences(differs, got, expected)
    return Comparison(name, ratio, tolerance, detail)


def _by_channel(whole: Comparison, got: Array, expected: Array) -> Comparison:
    """Return the worst channel's comparison if that channel fails, and otherwise `whole`."""
    error, axis, index = worst_channel(got, expected)
    if error <= CHANNEL_SLACK * whole.tolerance:
        return whole
    detail = (
        f"that is channel {index} of axis {axis}, and the whole is off by only "
        f"{whole.error * 100:.3g}%"
    )
    return Comparison(whole.name, error, CHANNEL_SLACK * whole.tolerance, detail)


def _by_agreement(name: str, got: Array, expected: Array, near_ties: Array) -> Comparison:
    differs = got != expected
    wrong, count = differs & ~near_ties, np.count_nonzero(differs)
    detail = f"{count:,} of {differs.size:,} values differ, each at a near tie"
    if wrong.any():
        detail = f"beyond near ties, {_differences(wrong, got, expected)}"
    return Comparison(name, float(wrong.mean()), 0.0, detail, 1 - count / differs.size)


def _differences(differs: Array, got: Array, expected: Array) -> str:
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(differs, np.abs(got.astype(np.float64) - expected), -1)
    # np.argmax treats a NaN as the largest value.
    worst = np.unravel_index(np.argmax(gaps), gaps.shape)
    return (
        f"{np.count_nonzero(differs):,} of {differs.size:,} values differ, most at "
        f"{[int(index) for index in worst]}: {got[worst]!s} for {expected[worst]!s}"
    )


def default_tolerances(graph: Graph, precision: Precision | None) -> dict[str, float]:
    """Return each value's tolerance, which is set by the coarsest number format upstream of it."""
    behind: dict[str, set[str]] = {}
    for node in graph:
        kinds = {str(node.type.dtype)} if node.type.dtype.is_float else set()
        if isinstance(node.op, Quantize):
            kinds.add("int8")
        behind[node.name] = kinds.union(*(behind[name] for name in node.operands))
    return {
        node.name: _tolerance(behind[node.name], precision) if node.type.dtype.is_float else 0.0
        for node in graph
    }


def _tolerance(kinds: set[str], precision: Precision | None) -> float:
    """Return the tolerance of a value computed in the formats `kinds`, compiled at `precision`.

    If `precision` is None, float32 is assumed not to be narrowed.
    """
    if precision:
        applies = "float32" in kinds or precision is Precision.INT8
        kinds = kinds | {str(precision if applies else Precision.FLOAT16)}
    return max(TOLERANCES.get(kind, _FLOAT32_TOLERANCE) for kind in kinds)


class Reference:
    """Evaluates a source graph in numpy, to check programs compiled from it with `options`."""

    def __init__(self, graph: Graph, options: Options, tolerance: float | None = None) -> None:
        if tolerance is not None and not (
            isinstance(tolerance, Real) and 0 <= tolerance < math.inf
        ):
            raise error("option-value", f"a tolerance is a ratio of 0 or more, not {tolerance!r}")
        self.graph = accept_images.run(bound(graph, options), pass_context(options))
        self._options = replace(options, shapes={}, images={})
        self._allowed = default_tolerances(self.graph, options.precision)
        if tolerance is None and options.error_budget < math.inf:
            tolerance = options.max_error
        if tolerance is not None:
            self._allowed = dict.fromkeys(self._allowed, tolerance)

    def compare(self, inputs: Mapping[str, Any], outputs: Mapping[str, Array]) -> list[Comparison]:
        return self._compare(self.graph, inputs, outputs)

    def first_departure(self, output: str, inputs: Mapping[str, Any], device: str) -> str | None:
        """Find by bisection the first layer that goes wrong upstream of `output`, and describe it.

        Each trial compiles and runs the subgraph that ends at one layer. For int8 this returns
        None, because a subgraph would be calibrated, and so rounded, differently from the whole.
        """
        if self._options.precision is Precision.INT8:
            return None
        culprit = self.graph[output]
        suspects = self._computed(output)[:-1]
        while suspects:
            node = suspects[len(suspects) // 2]
            behind = {ancestor.name for ancestor in self._computed(node.name)}
            departs = self._departs(node.name, inputs, device)
            if departs:
                culprit = node
            if departs is not None:
                suspects = [other for other in suspects if (other.name in behind) == departs]
            suspects = [other for other in suspects if other is not node]
        place = f" at {culprit.location.without_folders()}" if culprit.location.line else ""
        layer = f"{culprit.name} ({culprit.op.name}{place})"
        return printable(f"the first layer that departs from the reference is {layer}")

    def _computed(self, name: str) -> list[Node[Any]]:
        return self.graph.pruned([name]).computed_nodes()

    def _departs(self, name: str, inputs: Mapping[str, Any], device: str) -> bool | None:
        """Whether the subgraph that ends at `name` gives a wrong result when compiled and run.

        Returns None if the subgraph does not compile, as when the node can only run fused.
        """
        part = self.graph.pruned([name])
        try:
            program = compile_with(part, self._options)
        except IrcError:
            return None
        with Session(program, device) as session:
            return not self._compare(part, inputs, session.run(inputs))[0].passed

    def _compare(
        self, graph: Graph, inputs: Mapping[str, Any], outputs: Mapping[str, Array]
    ) -> list[Comparison]:
        decisions = {
            name: found for name in graph.outputs if (found := Decision.behind(graph, name))
        }
        deciding = [name for found in decisions.values() for name in found.node.operands]
        values = evaluate(graph.pruned([*graph.outputs, *deciding]), inputs)
        return [
            self._compare_output(name, outputs[name], values, decisions.get(name))
            for name in graph.outputs
        ]

    def _compare_output(
        self, name: str, got: Array, values: Mapping[str, Array], decision: Decision | None
    ) -> Comparison:
        dtype = self.graph[name].type.dtype
        whole = compare(name, got, values[name], dtype, self._allowed[name])
        if not whole.error or (got.shape, got.dtype) != (values[name].shape, values[name].dtype):
            return whole
        got, expected = dtype.widen(got), dtype.widen(values[name])
        if decision and not whole.passed:
            names = decision.node.operands
            operands = [self.graph[x].type.dtype.widen(values[x]) for x in names]
            tolerance = max(self._allowed[x] for x in names)
            near_ties = decision.near_ties(self.graph, operands, got, expected, tolerance)
            return _by_agreement(name, got, expected, near_ties)
        has_channels = dtype.is_float and expected.ndim > 1 and not decision
        return _by_channel(whole, got, expected) if whole.passed and has_channels else whole


class SequenceReference(Reference):
    """Checks a feed's results against the source graph, evaluated on the whole sequence.

    That is impossible with sliding windows, with states, or if the graph fixes another length. The
    reference is then the one-step graph, run step by step in numpy without narrowing its dtypes.
    """

    def __init__(self, graph: Graph, options: Options, tolerance: float | None = None) -> None:
        super().__init__(graph, options, tolerance)
        context = pass_context(replace(self._options, precision=Precision.TF32))
        self.step = make_step.run(carry_states.run(self.graph, context), context)

    def compare(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Array], pushes: int = 1
    ) -> list[Comparison]:
        """Compare a feed's joined `outputs` with the reference for the sequence `inputs`.

        With no time axis, `outputs` must come from the last of `pushes` pushes of the same inputs.
        """
        if whole := self._whole(inputs, outputs):
            return self._compare(whole, inputs, outputs)
        stepper, note = Stepper(self.step), "compared with the step in numpy, not with a clip"
        results = [
            stepper.evaluate(inputs) for _ in range(1 if stepper.stepping.tracks else pushes)
        ]
        found = (
            compare(name, outputs[name], results[-1][name], type.dtype, self._allowed[name])
            for name, type in interface(self.step)[1].items()
        )
        return [replace(each, detail=each.detail or note) for each in found]

    def compare_states(
        self, pushes: Iterable[Mapping[str, Array]], states: Mapping[str, Array]
    ) -> list[Comparison]:
        """Compare a feed's `states` after `pushes` of one step each with the source graph's.

        The source graph is evaluated once for each push, with its state outputs fed back as inputs.
        """
        following = self._options.states
        graph = self.graph.pruned(list(dict.fromkeys(following.values())))
        types = {name: graph[name].type for name in following}
        held = {name: np.zeros(type.shape, type.dtype.numpy) for name, type in types.items()}
        inputs: dict[str, Array] = {}
        for push in pushes:
            if inputs:
                values = evaluate(graph, inputs)
                held = {name: values[output] for name, output in following.items()}
            inputs = {**push, **held}
        got = {output: states[name] for name, output in following.items()}
        return self._compare(graph, inputs, got) if inputs else []

    def _whole(self, inputs: Mapping[str, Any], outputs: Mapping[str, Array]) -> Graph | None:
        if not self.step.stepping or self.step.stepping.sliding or self.step.stepping.states:
            return None
        if all(type.shape == inputs[name].shape for name, type in self.graph.inputs.items()):
            return self.graph
        copier = Copier(self.graph)
        with suppress(IrcError):
            for node in copier:
                given = inputs.get(node.name)
                op = node.op if given is None else Data(type=node.type.with_shape(given.shape))
                copier.define(node.name, op, *node.inputs)
            whole = copier.finish()
            if all(type.shape == outputs[name].shape for name, type in whole.outputs.items()):
                return whole
        return None


class PassChecker:
    """Evaluates the graph after each pass, and raises if one is less accurate than declared."""

    _outputs: dict[str, Array]

    def __init__(self, graph: Graph, options: Options, seed: int = 0) -> None:
        self._precision, self._seed = options.precision, seed
        self._start_from(graph)

    def check(self, record: PassRecord) -> None:
        # The pass changed the inputs, as accept-images does, so the earlier results no longer
        # apply.
        if record.after.inputs != record.before.inputs:
            self._start_from(record.after)
        elif record.changed:
            before, allowed = self._outputs, self._allowed(record)
            self._outputs = evaluate(record.after, self._inputs)
            for name, type in interface(record.before)[1].items():
                found = compare(name, self._outputs[name], before[name], type.dtype, allowed[name])
                if not found.passed:
                    message = f'the pass {record.name} is declared "{record.accuracy}", but moved'
                    raise error("pass-accuracy", f"{message} {found}")

    def _start_from(self, graph: Graph) -> None:
        self._inputs = expected_inputs(graph, graph.inputs, self._seed)
        self._outputs = evaluate(graph, self._inputs)

    def _allowed(self, record: PassRecord) -> dict[str, float]:
        precision = self._precision if record.accuracy is Accuracy.LOSSY else None
        share = _REORDERED_SHARE if record.accuracy is Accuracy.EXACT else 1
        allowed = default_tolerances(record.before, precision)
        return {name: allowed[name] * share for name in record.before.output_names}
