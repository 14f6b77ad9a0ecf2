"""Lists the steps of one run, leaving out the conversions of native inputs and outputs.

A native buffer holds a tensor in the NPU's own layout, `[N, D, C1, H, W, C2]`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from irc.diagnostics import error, suggestion
from irc.npu.layout import lanes
from irc.program.fixed import fixed_steps
from irc.program.program import Place, Program
from irc.program.steps import Compute, Pack, Step, Unpack, operands
from irc.runtime import kernels
from irc.runtime.transfers import Transfer
from irc.tensor import Array, TensorType


@dataclass(frozen=True)
class Edge:
    """The host steps that bring an input into the NPU's memory, or bring an output out of it."""

    conversions: tuple[Compute, ...]  # the casts and moves, in execution order
    transfer: Pack | Unpack

    @property
    def type(self) -> TensorType:
        layout = self.transfer.layout
        batch, _, depth, height, width = layout.volume
        shape = (batch, depth, layout.surfaces, height, width, lanes(layout.dtype))
        return TensorType(layout.dtype, shape)

    def to_native(self, values: dict[str, Array]) -> Array:
        """Return the native buffer of an input, which `values` holds with the host's constants."""
        buffer = np.empty(self.type.shape, self.type.dtype.numpy)
        array = self._converted(values)[self.transfer.value]
        Transfer(self.transfer).pack(array, buffer.ravel().view(np.uint8))
        return buffer

    def from_native(self, buffer: Array, constants: dict[str, Array]) -> dict[str, Array]:
        """Return the host's values on the way from an output's native buffer, with that output."""
        array = Transfer(self.transfer).unpack(buffer.ravel().view(np.uint8))
        return self._converted(constants | {self.transfer.value: array})

    def _converted(self, values: dict[str, Array]) -> dict[str, Array]:
        for step in self.conversions:
            values[step.value] = kernels.run(step, values)
        return values


class Edges:
    """Finds the inputs and outputs that can be native, which are those that the host only
    converts.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._readers: dict[str, list[Step]] = defaultdict(list)
        for step in program.steps:
            for name in operands(step):
                self._readers[name].append(step)
        self._writers = {s.value: s for s in program.steps if isinstance(s, Compute | Unpack)}

    @cached_property
    def found(self) -> dict[str, Edge]:
        edges = {name: self._way_in(name) for name in self._program.inputs}
        edges |= {name: self._way_out(name) for name in self._program.outputs}
        return {name: edge for name, edge in edges.items() if edge}

    def __getitem__(self, name: str) -> Edge:
        if name not in self.found:
            message = (
                f"{name} has no native form, which only an input or output that passes straight "
                f"to or from the NPU has; here those are: {', '.join(self.found) or 'none'}"
            )
            raise error("native-buffer", message + suggestion(str(name), self.found))
        return self.found[name]

    def _way_in(self, name: str) -> Edge | None:
        conversions: list[Compute] = []
        while self._uses(name) == 1 and self._readers[name]:
            step = self._readers[name][0]
            if isinstance(step, Pack):
                return Edge(tuple(conversions), step)
            if not isinstance(step, Compute) or self._converted(step) != name:
                break
            conversions.append(step)
            name = step.value
        return None

    def _way_out(self, name: str) -> Edge | None:
        conversions: list[Compute] = []
        while self._uses(name) == 1 and (step := self._writers.get(name)):
            if isinstance(step, Unpack):
                return Edge(tuple(reversed(conversions)), step)
            if (source := self._converted(step)) is None:
                break
            conversions.append(step)
            name = source
        return None

    def _uses(self, name: str) -> int:
        return len(self._readers[name]) + (name in self._program.outputs)

    def _converted(self, step: Compute) -> str | None:
        """Return the name of the step's source array if the step is only a conversion, or else
        None.
        """
        sources = [name for name in operands(step) if name not in self._program.host_constants]
        at_edge = self._program.layers[step.layer].place is Place.EDGE
        return sources[0] if at_edge and len(sources) == 1 else None


@dataclass(frozen=True)
class Line:
    step: Step
    position: int  # the step's index in `Program.steps`
    native: bool  # whether the step is a native transfer, which only copies bytes
    frees: tuple[str, ...]  # the arrays that can be freed after this step


class Script:
    def __init__(self, program: Program, edges: Edges, native: Collection[str]) -> None:
        self.program = program
        chosen = {name: edges[name] for name in native}
        self.inputs, self.outputs = (
            {name: chosen[name].type if name in chosen else type for name, type in types.items()}
            for types in (program.inputs, program.outputs)
        )
        skipped = {id(step) for edge in chosen.values() for step in edge.conversions}
        copies = {id(e.transfer): replace(e.transfer, value=name) for name, e in chosen.items()}
        self.lines = _with_frees(
            (
                Line(copies.get(id(step), step), position, id(step) in copies, ())
                for position, step in enumerate(program.steps)
                if id(step) not in skipped
            ),
            program.outputs,
        )

    def split(self, fixed: Collection[str]) -> tuple["Script", "Script"]:
        """Split into a script that runs once on the `fixed` inputs, and one that runs every time.

        The first script's outputs are the arrays that the second still needs from it.
        """
        positions, once, each = fixed_steps(self.program, fixed), copy(self), copy(self)
        early = [line for line in self.lines if line.position in positions]
        each.lines = _with_frees(
            (x for x in self.lines if x.position not in positions), self.outputs
        )
        once.inputs = {name: self.inputs[name] for name in fixed}
        each.inputs = {name: type for name, type in self.inputs.items() if name not in fixed}
        made = once.inputs | {
            x.step.value: x.step.result for x in early if isinstance(x.step, Compute)
        }
        needed = {*self.outputs, *(name for line in each.lines for name in operands(line.step))}
        once.outputs = {name: type for name, type in made.items() if name in needed}
        once.lines = _with_frees(early, once.outputs)
        return once, each


def _with_frees(lines: Iterable[Line], outputs: Iterable[str]) -> list[Line]:
    needed, freed = set(outputs), []
    for line in reversed(list(lines)):
        step = line.step
        names = {*operands(step), *([step.value] if isinstance(step, Compute | Unpack) else [])}
        freed.append(replace(line, frees=tuple(names - needed)))
        needed |= names
    return freed[::-1]
