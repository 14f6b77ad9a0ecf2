"""Implements `irc run --verify`, and formats its result as text and as JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rich.text import Text

from irc.cli.compiling import ModelFile
from irc.cli.feeding import PUSHES, pushes
from irc.cli.terminal import progress
from irc.diagnostics import Location, error
from irc.ir.record import PassRecord
from irc.ir.steps import interface
from irc.passes.quantization.layer_errors import layer_errors
from irc.program import Program
from irc.report.text import Cell, plain
from irc.tensor import Array
from irc.verification.compare import Comparison, Reference, SequenceReference


@dataclass(frozen=True)
class Verdict:
    outputs: list[Comparison]
    departure: str | None
    # The error of each layer. It is empty unless the graph is quantized.
    accuracy: list[dict[str, Any]]

    @property
    def passed(self) -> bool:
        return all(found.passed for found in self.outputs)

    def lines(self) -> list[Cell]:
        marks = {True: ("ok", "bold green"), False: ("FAILED", "bold red")}
        lines = [Text.assemble(marks[found.passed], " ", plain(found)) for found in self.outputs]
        return [*lines, *filter(None, [self.departure])]

    def row(self) -> dict[str, Any]:
        outputs = {
            found.name: {
                "passed": found.passed,
                "error": _for_json(found.error),
                "tolerance": found.tolerance,
                "detail": found.detail,
                "agreement": found.agreement,
            }
            for found in self.outputs
        }
        accuracy = [{key: _for_json(cell) for key, cell in row.items()} for row in self.accuracy]
        found = {"outputs": outputs, "departure": self.departure, "accuracy": accuracy}
        return {"passed": self.passed, **found}


def _for_json(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Judge:
    """Compares a program's results with the reference results of its source model.

    The constructor checks that the model matches the program, so a wrong model fails before the
    run.
    """

    def __init__(self, source: ModelFile, program: Program, tolerance: float | None) -> None:
        shapes = {
            name: type.shape
            for name, type in program.inputs.items()
            if name in source.graph.inputs and name not in source.options.images
            if source.graph[name].type.admits(type.shape) and not source.options.step
        }
        self._program = program
        self._options = replace(source.options, shapes={**shapes, **source.options.shapes})
        kind = SequenceReference if program.stepping else Reference
        reference = self._reference = kind(source.graph, self._options, tolerance)
        graph = reference.step if isinstance(reference, SequenceReference) else reference.graph
        for ours, theirs in zip(interface(graph), (program.inputs, program.outputs), strict=True):
            for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
                message = (
                    f"{name} is {ours.get(name, 'absent')} here and {theirs.get(name, 'absent')} "
                    "in the program; give the model, and any --image, that it was compiled from"
                )
                raise error("wrong-source", message, Location(str(source.file)))

    def verdict(
        self,
        inputs: Mapping[str, Array],
        outputs: Mapping[str, Array],
        states: Mapping[str, Array],
        device: str,
        records: Sequence[PassRecord],
    ) -> Verdict:
        with progress("computing the reference"):
            if isinstance(self._reference, SequenceReference):
                compared = self._reference.compare(inputs, outputs, PUSHES)
                if states:
                    compared += self._reference.compare_states(self._whole_steps(inputs), states)
                if not compared:
                    message = "nothing was verified: the run gave no output and changed no state"
                    raise error("nothing-to-verify", message)
                return Verdict(compared, None, [])
            compared = self._reference.compare(inputs, outputs)
            accuracy = [asdict(row) for row in layer_errors(records, inputs)]
        departure = None
        if wrong := next((found for found in compared if not found.passed), None):
            with progress("looking for the first layer that departs"):
                departure = self._reference.first_departure(wrong.name, inputs, device)
        return Verdict(compared, departure, accuracy)

    def _whole_steps(self, inputs: Mapping[str, Array]) -> list[dict[str, Array]]:
        """Return the pushes that changed the states. A final partial step has not run yet."""
        types = self._program.inputs.items()
        steps = pushes(self._program, dict(inputs))
        return [step for step in steps if all(step[n].shape == type.shape for n, type in types)]
