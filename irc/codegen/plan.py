"""Defines the plan, a program without addresses in which the host and the NPU take turns."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from irc.npu.cubes import Buffer, Ref
from irc.npu.tasks import Chain, TaskDescription, in_order
from irc.program.program import Layer
from irc.program.rings import RingBuffer
from irc.program.steps import Address, Compute, Pack, PackWeights, Unpack, operands
from irc.tensor import Array

UNPLACED = Address(-1, 0)
FIRST_NPU_TURN = 1


class HostWork(NamedTuple):
    """A host step. If it touches NPU memory, its address is filled in from `ref` after allocation.

    Its operands and its result are values on the host, given by name, or buffers.
    """

    step: Pack | PackWeights | Unpack | Compute
    ref: Ref | None = None

    @property
    def operands(self) -> Iterable[str | Buffer]:
        unpacked = self.ref if isinstance(self.step, Unpack) else None
        return [unpacked.buffer] if unpacked else operands(self.step)

    @property
    def result(self) -> str | Buffer:
        written = None if isinstance(self.step, Unpack) else self.ref
        return written.buffer if written else self.step.value


class LayerPhase(NamedTuple):
    layer: int
    chains: list[Chain]
    every: int = 1  # In a sequence, the phase runs only in every n-th step.

    @property
    def tasks(self) -> list[TaskDescription]:
        return in_order(self.chains)

    @property
    def buffers(self) -> list[Buffer]:
        return list({ref.buffer: None for task in self.tasks for ref in task.refs.values()})


@dataclass
class Plan:
    # The host works in the even turns and the NPU in the odd ones.
    turns: dict[int, list[HostWork | LayerPhase]] = field(default_factory=lambda: defaultdict(list))
    layers: list[Layer] = field(default_factory=list)
    host_constants: dict[str, Array] = field(default_factory=dict)
    rings: dict[str, tuple[RingBuffer, Buffer]] = field(default_factory=dict)  # by state name

    @property
    def work(self) -> list[HostWork | LayerPhase]:
        """All the host steps and phases, in the order in which they run."""
        return [work for turn in sorted(self.turns) for work in self.turns[turn]]

    def drop_unread_values(self, outputs: Iterable[str]) -> None:
        """Remove the host steps and constants whose results nothing reads.

        They arise when a route that was not chosen asked for a packed value, or when a convolution
        reads only padding and so ignores its input.
        """
        needed: set[str | Buffer] = set(outputs)
        for turn in sorted(self.turns, reverse=True):
            kept: list[HostWork | LayerPhase] = []
            for work in reversed(self.turns[turn]):
                if isinstance(work, LayerPhase):
                    needed.update(work.buffers)
                elif work.result in needed or (isinstance(work.step, Compute) and work.ref):
                    needed.update(work.operands)
                else:
                    continue
                kept.append(work)
            self.turns[turn] = kept[::-1]
        self.host_constants = {k: v for k, v in self.host_constants.items() if k in needed}
