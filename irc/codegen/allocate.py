"""Assigns addresses to buffers.

Equal constants are stored once, and other buffers share memory when their live ranges do not
overlap.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from irc.codegen.plan import LayerPhase, Plan
from irc.npu.cubes import Buffer, Ref
from irc.npu.tasks import extents
from irc.program.program import Allocation
from irc.program.steps import Address, Region, RegionKind, Unpack
from irc.tensor import Array, round_up

ALIGNMENT = 64
_STEPS_HELD, _LARGEST_HELD = 4, 4 << 20


@dataclass
class _LiveRange:
    """A buffer's live range: its first and last use, both as plan steps and as layers."""

    buffer: Buffer
    first: int
    last: int
    first_layer: int
    last_layer: int
    size: int = 0
    offset: int = 0
    needs: set[RegionKind] = field(default_factory=set)  # the kinds of region that its users need

    @property
    def kind(self) -> RegionKind:
        if self.buffer.fill or self.buffer.is_state:
            return RegionKind.STATE if self.buffer.is_state else RegionKind.CONSTANTS
        kind, *others = self.needs - {RegionKind.SCRATCH} or self.needs
        return RegionKind.EXCHANGE if others else kind


@dataclass(frozen=True)
class Memory:
    regions: tuple[Region, ...]
    constants: Array
    allocations: tuple[Allocation, ...]
    starts: dict[Buffer, Address]

    def address(self, ref: Ref, core: int = 0) -> Address:
        region, offset = self.starts[ref.buffer]
        own_copy = core * round_up(ref.buffer.size, ALIGNMENT) if ref.buffer.per_core else 0
        return Address(region, offset + own_copy + ref.stored_offset)


def allocate(plan: Plan, cores: int) -> Memory:
    # There is a region for each kind, and then one for each state.
    members: dict[RegionKind | Buffer, list[_LiveRange]] = {kind: [] for kind in RegionKind}
    for life in _live_ranges(plan, cores):
        members.setdefault(life.buffer if life.buffer.is_state else life.kind, []).append(life)
    constants = _store_constants(members[RegionKind.CONSTANTS])
    regions, allocations, starts = [], [], {}
    for index, lives in enumerate(filter(None, members.values())):
        if lives[0].kind is not RegionKind.CONSTANTS:
            _assign_offsets(lives, cores)
            allocations += [
                Allocation(m.buffer.name, index, m.offset, m.size, m.first_layer, m.last_layer)
                for m in lives
            ]
        starts.update({life.buffer: Address(index, life.offset) for life in lives})
        regions.append(Region(lives[0].kind, max(life.offset + life.size for life in lives)))
    return Memory(tuple(regions), constants, tuple(allocations), starts)


def _uses(plan: Plan) -> Iterator[tuple[int, RegionKind, dict[Buffer, int]]]:
    """Yield each step's layer, the kind of region that it needs, and the bytes of its buffers.

    Of a periodic constant, only as many bytes are needed as a task reads.
    """
    work = [each for each in plan.work if isinstance(each, LayerPhase) or each.ref]
    phases = [index for index, each in enumerate(work) if isinstance(each, LayerPhase)]
    for index, each in enumerate(work):
        if isinstance(each, LayerPhase):
            sizes = {buffer: 0 if buffer.period else buffer.size for buffer in each.buffers}
            for task in each.tasks:
                for port, ref in task.refs.items():
                    if ref.buffer.period:
                        end = ref.stored_offset + extents(task.spec)[port]
                        sizes[ref.buffer] = max(end, sizes[ref.buffer])
            yield each.layer, RegionKind.SCRATCH, sizes
        elif each.ref:
            edge = RegionKind.OUTPUTS if isinstance(each.step, Unpack) else RegionKind.INPUTS
            kind = RegionKind.EXCHANGE if phases and phases[0] < index < phases[-1] else edge
            yield each.step.layer, kind, {each.ref.buffer: each.ref.buffer.size}


def _live_ranges(plan: Plan, cores: int) -> list[_LiveRange]:
    """Return the live range of every buffer, ordered by first use."""
    lives: dict[Buffer, _LiveRange] = {}
    for step, (layer, kind, sizes) in enumerate(_uses(plan)):
        for buffer, size in sizes.items():
            layers = (0, len(plan.layers) - 1) if buffer.is_state else (layer, layer)
            life = lives.setdefault(buffer, _LiveRange(buffer, step, step, *layers))
            life.last, life.last_layer = step, max(life.last_layer, layer)
            life.size = max(
                life.size, round_up(size, ALIGNMENT) * (cores if buffer.per_core else 1)
            )
            life.needs.add(kind)
    return list(lives.values())


def _store_constants(lives: list[_LiveRange]) -> Array:
    memory = np.zeros(sum(life.size for life in lives), np.uint8)
    stored: dict[tuple[int, int], int] = {}
    end = 0
    for life in lives:
        content = memory[end : end + life.size]
        assert life.buffer.fill
        life.buffer.fill(content[: life.buffer.size])
        life.offset = stored.setdefault((life.size, zlib.crc32(content.data)), end)
        if life.offset != end and np.array_equal(memory[life.offset :][: life.size], content):
            content[:] = 0
        else:
            life.offset, end = end, end + life.size
    return memory[:end]


def _held_until(life: _LiveRange, cores: int) -> int:
    """Return the last step in which no other buffer may take this one's memory.

    A core that overwrites what another core has just read must first wait at a barrier. So with
    several cores a buffer is held for a few more steps, unless it is so large that its layers
    hardly notice a barrier.
    """
    return life.last + (_STEPS_HELD if cores > 1 and life.size <= _LARGEST_HELD else 0)


def _assign_offsets(lives: list[_LiveRange], cores: int) -> None:
    """Place the buffers, largest first, each at the lowest offset that is free while it is live."""
    # Outputs are all live at once, and listing every pair of them would take quadratic time.
    if max(life.first for life in lives) <= min(life.last for life in lives):
        for before, life in pairwise(sorted(lives, key=lambda life: -life.size)):
            life.offset = before.offset + before.size
        return
    conflicts: list[list[int]] = [[] for _ in lives]
    alive: list[int] = []
    for index, life in enumerate(lives):
        alive = [other for other in alive if _held_until(lives[other], cores) >= life.first]
        for other in alive:
            larger, smaller = (other, index) if lives[other].size >= life.size else (index, other)
            conflicts[smaller].append(larger)
        alive.append(index)
    for index in sorted(range(len(lives)), key=lambda index: -lives[index].size):
        life = lives[index]
        for offset, size in sorted(
            (lives[other].offset, lives[other].size) for other in conflicts[index]
        ):
            if offset >= life.offset + life.size:
                break
            life.offset = max(life.offset, offset + size)
