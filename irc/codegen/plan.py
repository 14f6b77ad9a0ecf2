"""Defines the plan, a program without addresses in which host steps and NPU phases alternate."""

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
    """A pack or unpack step, whose address is filled in from `ref` after allocation."""

    step: Pack | PackWeights | Unpack | Compute  # a Compute updates a cache in place
    ref: Ref


class LayerPhase(NamedTuple):
    layer: int
    chains: Phase
    every: int = 1  # In a sequence, the phase runs only in every n-th step.


@dataclass
class Section:
    """Some host steps, followed by the NPU phases that can run before the host is needed again."""

    host: list[Transfer | Compute] = field(default_factory=list)
    phases: list[LayerPhase] = field(default_factory=list)


@dataclass
class Plan:
    sections: list[Section] = field(default_factory=lambda: [Section(), Section()])
    layers: list[Layer] = field(default_factory=list)
    host_constants: dict[str, Array] = field(default_factory=dict)
    # keyed by the state's name.
    rings: dict[str, tuple[RingBuffer, Buffer]] = field(default_factory=dict)

    def section(self, index: int) -> Section:
        self.sections += [Section() for _ in range(len(self.sections), index + 1)]
        return self.sections[index]

    def drop_unread_values(self, outputs: Iterable[str]) -> None:
        """Remove the host steps and constants whose results nothing reads.

        They arise when a convolution reads only padding, and so ignores the input that was prepared
        for it.
        """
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
