"""Validates the rings and the frame timing of a program that runs in steps."""

import math
from collections.abc import Iterator
from typing import Any

from irc.npu.layout import MAX_RANK
from irc.ops import npu
from irc.ops.npu.state import CLOCK
from irc.program.contents import Contents
from irc.program.rings import RingBuffer, period_of
from irc.program.steps import ON_DEMAND, Batch, Compute, RegionKind
from irc.stepping.timing import Stepping, Track
from irc.tensor import TensorType

# The delay in frames is limited because `finish` must run that many more frames.
_LONGEST_DELAY = 1 << 24


def state_faults(program: Contents) -> Iterator[str]:
    """Yield each inconsistency in the program's state, worded to follow "the program"."""
    regions = [i for i, region in enumerate(program.regions) if region.kind is RegionKind.STATE]
    caches = [(s, s.address) for s in program.steps if isinstance(s, Compute) and s.address]
    if (
        sorted([*(ring.region for ring in program.rings), *(at.region for _, at in caches)])
        != regions
    ):
        yield "does not have one ring or one cache in each state region"
        return
    for step, (region, offset) in caches:
        is_whole = isinstance(step.op, npu.Cache) and not offset and step.result.rank <= MAX_RANK
        if not is_whole or step.layout.nbytes > program.regions[region].size:
            yield f"has a cache, {step.value!r}, that does not suit its region"
            return
    for ring in program.rings:
        if not _is_valid_ring(ring) or ring.nbytes > program.regions[ring.region].size:
            yield f"has a ring, {ring.op.state!r}, that does not suit its region"
            return
    periods = {ON_DEMAND, 1, *(ring.period for ring in program.rings)}
    if any(step.every not in periods for step in program.steps if isinstance(step, Batch)):
        yield "has a batch that runs with the period of no ring"
    on_host = [step for step in program.steps if isinstance(step, Compute)]
    on_host = [step for step in on_host if isinstance(step.op, npu.Stateful)]
    if program.stepping:
        yield from _stepping_faults(program, program.stepping, on_host)
    elif program.rings or on_host:
        yield "has state, and does not say how it steps"


def _is_valid_ring(ring: RingBuffer) -> bool:
    frames, op = ring.frames, ring.op
    return (
        frames.rank == 5
        and frames.size > 0
        and op.axis != 1
        and not op.violations([frames, CLOCK])
        and ring.period == period_of(op.keep, ring.rate)
    )


def _stepping_faults(
    program: Contents, stepping: Stepping, on_host: list[Compute]
) -> Iterator[str]:
    tracks, types = stepping.tracks, program.inputs | program.outputs
    rates = {tracks[name].cadence.rate for name in program.inputs if name in tracks}
    if tracks and (len(rates) != 1 or not program.outputs.keys() <= tracks.keys() <= types.keys()):
        yield "has tracks that are not those of its inputs and outputs"
    elif not all(_suits(track, types[name], max(rates)) for name, track in tracks.items()):
        yield "has a track that does not suit its tensor"
    sizes: list[tuple[Any, int]] = [
        (ring.op, math.prod(ring.layout(ring.op.keep).shape)) for ring in program.rings
    ]
    for step in on_host:
        x = step.input_types[0]
        sizes.append(
            (step.op, step.result.size - (x.size if x and type(step.op) is npu.Ring else 0))
        )
    if len({op.state for op, _ in sizes}) < len({(op.state, size) for op, size in sizes}):
        yield "keeps one state in two sizes"
    held = {(op.holds, size) for op, size in sizes if op.holds}
    for name, _ in sorted(held ^ {(name, x.size) for name, x in stepping.states.items()}):
        yield f"does not keep its state {name!r}"


def _suits(track: Track, type: TensorType, step: int) -> bool:
    cadence = track.cadence
    return (
        track.axis < type.rank
        and type.shape[track.axis] == cadence.rate
        and cadence.length(step) - cadence.length(0) == cadence.rate
        and max(cadence.delay, *map(abs, cadence.lengths)) <= _LONGEST_DELAY
    )
