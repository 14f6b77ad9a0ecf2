"""Assigns addresses to buffers.

Equal constants are stored once, and other buffers share memory when their live ranges do not
overlap.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from irc.codegen.plan import Plan, Transfer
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
    kind: RegionKind
    size: int
    first: int
    last: int
    first_layer: int
    last_layer: int
    offset: int = 0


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
    lives = _live_ranges(plan, cores)
    regions: list[Region] = []
    allocations, starts = [], {}
    constants: Array = np.zeros(0, np.uint8)
    for kind in RegionKind:
        members = [life for life in lives if life.kind is kind]
        if not members or kind is RegionKind.STATE:
            continue
        if kind is RegionKind.CONSTANTS:
            constants = _store_constants(members)
        else:
            _assign_offsets(members, cores)
            allocations += [
                Allocation(
                    m.buffer.name, len(regions), m.offset, m.size, m.first_layer, m.last_layer
                )
                for m in members
            ]
        starts.update({life.buffer: Address(len(regions), life.offset) for life in members})
        regions.append(Region(kind, max(life.offset + life.size for life in members)))
    for life in (life for life in lives if life.kind is RegionKind.STATE):
        starts[life.buffer], last = Address(len(regions), 0), len(plan.layers) - 1
        allocations.append(Allocation(life.buffer.name, len(regions), 0, life.size, 0, last))
        regions.append(Region(RegionKind.STATE, life.size))
    return Memory(tuple(regions), constants, tuple(allocations), starts)


def _uses(plan: Plan) -> Iterator[tuple[int, RegionKind | None, list[Buffer]]]:
    """Yield each step's layer, the kind of region that it requires if any, and its buffers."""
    last_section = (
        max((i for i, section in enumerate(plan.sections) if section.phases), default=0) + 1
    )
    for index, section in enumerate(plan.sections):
        for transfer in section.host:
            if isinstance(transfer, Transfer):
                edge = (
                    RegionKind.OUTPUTS if isinstance(transfer.step, Unpack) else RegionKind.INPUTS
                )
                kind = edge if index in (0, last_section) else RegionKind.EXCHANGE
                yield transfer.step.layer, kind, [transfer.ref.buffer]
        for layer, chains, _ in section.phases:
            buffers = (
                ref.buffer for chain in chains for task in chain for ref in task.refs.values()
            )
            yield layer, None, list(dict.fromkeys(buffers))


def _periodic_sizes(plan: Plan) -> dict[Buffer, int]:
    """How many bytes of each periodic constant must be stored for its tasks."""
    sizes: dict[Buffer, int] = {}
    chains = (c for section in plan.sections for phase in section.phases for c in phase.chains)
    for task in (task for chain in chains for task in chain):
        for port, ref in task.refs.items():
            if ref.buffer.period:
                end = ref.stored_offset + extents(task.spec)[port]
                sizes[ref.buffer] = max(end, sizes.get(ref.buffer, 0))
    return sizes


def _live_ranges(plan: Plan, cores: int) -> list[_LiveRange]:
    """Return the live range of every buffer, ordered by first use."""
    lives: dict[Buffer, _LiveRange] = {}
    read = _periodic_sizes(plan)
    for step, (layer, asked, buffers) in enumerate(_uses(plan)):
        for buffer in buffers:
            if buffer not in lives:
                kind = RegionKind.CONSTANTS if buffer.fill else RegionKind.SCRATCH
                kind = RegionKind.STATE if buffer.is_state else kind
                size = round_up(read.get(buffer, buffer.size), ALIGNMENT)
                size *= cores if buffer.per_core else 1
                lives[buffer] = _LiveRange(buffer, kind, size, step, step, layer, layer)
            life = lives[buffer]
            life.last, life.last_layer = step, max(life.last_layer, layer)
            if asked and not (buffer.fill or buffer.is_state):
                life.kind = (
                    asked if life.kind in (RegionKind.SCRATCH, asked) else RegionKind.EXCHANGE
                )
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
    if lives and max(life.first for life in lives) <= min(life.last for life in lives):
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
