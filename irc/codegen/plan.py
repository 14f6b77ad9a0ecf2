"""A program before it has addresses: host steps and phases of tasks, taking turns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from irc.codegen.routes import Phase
from irc.npu.cubes import Buffer, Ref
from irc.program.program import Layer
from irc.program.rings import RingBuffer
from irc.program.steps import Address, Compute, Pack, PackWeights, Unpack
from irc.tensor import Array

UNPLACED = Address(-1, 0)


class Transfer(NamedTuple):
    """A step between an array and the NPU's memory, whose address `ref` will give."""

    step: Pack | PackWeights | Unpack | Compute  # a Compute updates a cache in place
    ref: Ref


class LayerPhase(NamedTuple):
    layer: int
    chains: Phase
    every: int = 1  # it runs in one step of so many


@dataclass
class Section:
    """What the host does, and then what the NPU does until it needs the host again."""

    host: list[Transfer | Compute] = field(default_factory=list)
    phases: list[LayerPhase] = field(default_factory=list)


@dataclass
class Plan:
    sections: list[Section] = field(default_factory=lambda: [Section(), Section()])
    layers: list[Layer] = field(default_factory=list)
    host_constants: dict[str, Array] = field(default_factory=dict)
    rings: dict[str, tuple[RingBuffer, Buffer]] = field(default_factory=dict)  # by state

    def section(self, index: int) -> Section:
        self.sections += [Section() for _ in range(len(self.sections), index + 1)]
        return self.sections[index]

    def drop_unread_values(self, outputs: Iterable[str]) -> None:
        """A convolution that sees only padding reads none of what the host prepared for it."""
        needed: set[str | None] = set(outputs)
        for section in reversed(self.sections):
            kept = []
            for entry in reversed(section.host):
                step = entry.step if isinstance(entry, Transfer) else entry
                writes = isinstance(entry, Transfer) and not isinstance(step, Unpack)
                if writes or step.value in needed:
                    needed.update(step.inputs if isinstance(step, Compute) else [step.value])
                    kept.append(entry)
            section.host = kept[::-1]
        self.host_constants = {k: v for k, v in self.host_constants.items() if k in needed}
