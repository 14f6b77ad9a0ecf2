"""Distributes the tasks of each phase among the NPU's cores.

Routes and tiles are chosen for one core. This module splits chains only along their outputs, so the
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
Shares: TypeAlias = list[list[TaskDescription]]  # Shares list the tasks of each core, in order.


def share_out(phases: Sequence[Phase], options: Options) -> list[Shares]:
    """Assign each phase's tasks to cores.

    A small phase stays on the first core if the barriers around it would cost more than spreading
    it saves.
    """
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
    """The best total time up to the end of a phase, if it runs on one core and if it is spread."""

    alone: float
    spread: float


def worth_spreading(
    alone_us: Sequence[float], spread_us: Sequence[float], timing: Timing
) -> list[bool]:
    """Decide by dynamic programming which phases to spread over the cores.

    A barrier is needed between two consecutive phases unless both run on the first core alone.
    """
    totals: list[_Totals] = []
    barrier_us = timing.barrier_us
    # The earliest start of the next phase, for each choice.
    before = _Totals(timing.submit_us, barrier_us)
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
    busy: list[float]  # each core's microseconds, ignoring contention for the DRAM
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
    # If every chain is a tiny part of the phase, whole chains balance well and none needs
    # splitting.
    is_fine = max(times, default=0) * _FINE_GRAIN < sum(times)
    for along in (None,) if is_fine else (None, Along.ROWS, Along.CHANNELS):
        portions = [sum(times) / cores] * cores
        # Splitting and CBUF reuse change the times, so a second round corrects the portions.
        for _ in range(2):
            spreads.append(_timed(_assign_chains(phase, times, portions, along), timing))
            busy = spreads[-1].busy
            portions = [max(0, p + fmean(busy) - t) for p, t in zip(portions, busy, strict=True)]
    return next(filter(is_as_proven, sorted(spreads, key=lambda spread: spread.microseconds)))


def _assign_chains(
    phase: Phase, times: list[float], portions: list[float], along: Along | None
) -> Shares:
    """Give each core consecutive chains whose time adds up to its portion.

    Neighbouring chains tend to share weights and inputs. A chain on a boundary is split along
    `along`.
    """
    shares: Shares = [[] for _ in portions]
    limits = list(accumulate(portions[:-1]))
    for chain, time, end in zip(phase, times, accumulate(times), strict=True):
        borders = [min(max((limit - end) / time + 1, 0), 1) for limit in limits]
        for core, part in _parts(chain, borders, along):
            shares[core] += part
    return shares


def _parts(chain: Chain, borders: list[float], along: Along | None) -> Iterator[tuple[int, Chain]]:
    """Split a chain at about the fractions in `borders`, and yield each core with its part."""
    places = _split_points(chain, along) if along and any(0 < b < 1 for b in borders) else [0, 1]
    stops, length = [places[round(b * (len(places) - 1))] for b in borders], places[-1]
    for core, (start, stop) in enumerate(pairwise([0, *stops, length])):
        if stop - start == length:
            yield core, chain
        elif along and start < stop:
            yield core, [_piece(task, along, start, stop - start) for task in chain]


def _split_points(chain: Chain, along: Along) -> list[int]:
    """Return the output indices at which all of a chain's tasks can be split, and both ends."""
    lengths = {along.length(task.spec.output) for task in chain}
    if len(lengths) > 1:
        return [0, 1]
    each = [cuts(task.spec, along) for task in chain]
    first, stop = max(places.start for places in each), min(places.stop for places in each)
    return [0, *range(first, stop, max(places.step for places in each)), *lengths]


def _piece(task: TaskDescription, along: Along, start: int, size: int) -> TaskDescription:
    """Return one piece of a task, with each per-core temporary laid out densely for that piece."""
    spec, refs = piece(task, along, start, size)
    own = {p: without_gaps(grid) for p, grid in grids(spec).items() if refs[p].buffer.per_core}
    return TaskDescription(with_grids(spec, own), refs | {port: task.refs[port] for port in own})
