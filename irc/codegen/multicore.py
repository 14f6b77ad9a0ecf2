"""Sharing each phase out among the cores.

Routes and tiles are chosen for one core. Here chains are only cut along their outputs, so the
weights, the sums and their rounding are the same on any number of cores.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple, TypeAlias

from irc.codegen.evidence import unproven
from irc.codegen.reuse import reusing
from irc.codegen.routes import Phase, chain_time
from irc.npu.cost import TIMINGS, Timing, planned_work
from irc.npu.split_task import Along, cuts, grids, piece, with_grids, without_gaps
from irc.npu.tasks import Chain, TaskDescription
from irc.options import Options

_FINE_GRAIN = 200
Shares: TypeAlias = list[list[TaskDescription]]  # what each core does, in order


def share_out(phases: Sequence[Phase], options: Options) -> list[Shares]:
    """Small phases stay on the first core where the barriers around them would cost more."""
    alone: list[Shares] = [[[task for chain in phase for task in chain]] for phase in phases]
    if options.cores_per_layer == 1:
        return alone
    timing = TIMINGS[options.target]
    spread = [_fastest_spread(phase, options) for phase in phases]
    alone_us = [_timed(shares, timing).microseconds for shares in alone]
    spreads = worth_spreading(alone_us, [many.microseconds for many in spread], timing)
    return [
        many.shares if is_spread else one
        for one, many, is_spread in zip(alone, spread, spreads, strict=True)
    ]


class _Totals(NamedTuple):
    """The least time to the end of a phase, if that one runs alone and if it is spread."""

    alone: float
    spread: float


def worth_spreading(
    alone_us: Sequence[float], spread_us: Sequence[float], timing: Timing
) -> list[bool]:
    """The fastest choice, where a barrier parts any two phases unless both run alone."""
    totals: list[_Totals] = []
    barrier_us = timing.barrier_us
    before = _Totals(timing.submit_us, barrier_us)  # when the next phase could start
    for alone, spread in zip(alone_us, spread_us, strict=True):
        totals.append(_Totals(before.alone + alone, before.spread + spread))
        past_barrier = min(totals[-1]) + barrier_us
        before = _Totals(min(totals[-1].alone, past_barrier), past_barrier)
    backwards: list[bool] = []
    for total in reversed(totals):
        next_is_alone = bool(backwards) and not backwards[-1]
        backwards.append(total.spread + barrier_us * next_is_alone < total.alone)
    return backwards[::-1]


class _Spread(NamedTuple):
    shares: Shares
    busy: list[float]  # each core's microseconds, if it had the DRAM to itself
    microseconds: float


def _timed(shares: Shares, timing: Timing) -> _Spread:
    works = [[planned_work(spec) for spec in reusing(tasks)] for tasks in shares]
    busy = [sum(map(timing.task, core)) for core in works]
    traffic = sum(work.traffic for core in works for work in core)
    return _Spread(shares, busy, timing.together(busy, traffic))


def _fastest_spread(phase: Phase, options: Options) -> _Spread:
    timing, cores = TIMINGS[options.target], options.cores_per_layer
    times = [chain_time(chain, timing) for chain in phase]
    allowed = unproven((task.spec for chain in phase for task in chain), options)

    def is_as_proven(spread: _Spread) -> bool:
        found = unproven((task.spec for tasks in spread.shares for task in tasks), options)
        return found.forbidden <= allowed.forbidden and found.inferred <= allowed.inferred

    spreads = []
    is_fine = max(times, default=0) * _FINE_GRAIN < sum(times)  # then whole chains share out evenly
    for along in (None,) if is_fine else (None, Along.ROWS, Along.CHANNELS):
        portions = [sum(times) / cores] * cores
        for _ in range(2):  # cuts and reuse change the times, which the second try makes up for
            spreads.append(_timed(_dealt(phase, times, portions, along), timing))
            busy = spreads[-1].busy
            portions = [max(0, p + fmean(busy) - t) for p, t in zip(portions, busy, strict=True)]
    return next(filter(is_as_proven, sorted(spreads, key=lambda spread: spread.microseconds)))


def _dealt(phase: Phase, times: list[float], portions: list[float], along: Along | None) -> Shares:
    """Each core takes a run of neighbouring chains, which tend to share weights and inputs."""
    shares: Shares = [[] for _ in portions]
    limits = list(accumulate(portions[:-1]))
    for chain, time, end in zip(phase, times, accumulate(times), strict=True):
        borders = [min(max((limit - end) / time + 1, 0), 1) for limit in limits]
        for core, part in _parts(chain, borders, along):
            shares[core] += part
    return shares


def _parts(chain: Chain, borders: list[float], along: Along | None) -> Iterator[tuple[int, Chain]]:
    """Each core's part of a chain, cut as near as can be to these fractions of it."""
    places = _places(chain, along) if along and any(0 < b < 1 for b in borders) else [0, 1]
    stops, length = [places[round(b * (len(places) - 1))] for b in borders], places[-1]
    for core, (start, stop) in enumerate(pairwise([0, *stops, length])):
        if stop - start == length:
            yield core, chain
        elif along and start < stop:
            yield core, [_piece(task, along, start, stop - start) for task in chain]


def _places(chain: Chain, along: Along) -> list[int]:
    """A chain's two ends, and between them the places where all of its tasks can be cut."""
    lengths = {along.length(task.spec.output) for task in chain}
    if len(lengths) > 1:
        return [0, 1]
    each = [cuts(task.spec, along) for task in chain]
    first, stop = max(places.start for places in each), min(places.stop for places in each)
    return [0, *range(first, stop, max(places.step for places in each)), *lengths]


def _piece(task: TaskDescription, along: Along, start: int, size: int) -> TaskDescription:
    """A core's own buffers hold just its piece, densely."""
    spec, refs = piece(task, along, start, size)
    own = {p: without_gaps(grid) for p, grid in grids(spec).items() if refs[p].buffer.per_core}
    return TaskDescription(with_grids(spec, own), refs | {port: task.refs[port] for port in own})
