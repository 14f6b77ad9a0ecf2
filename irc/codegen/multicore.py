"""Distributes the tasks of each phase among the NPU's cores.

Routes and tiles are chosen for one core. This module splits chains only along their outputs, so the
weights, the sums and their rounding are the same on any number of cores.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple, TypeAlias

from irc.codegen.evidence import unproven
from irc.codegen.reuse import reusing
from irc.codegen.routes import Phase, chain_time
from irc.npu.cost import TIMINGS, Timing, planned_work
from irc.npu.layout import ATOM, lanes
from irc.npu.split_task import Along, cuts, grids, piece, with_grids, without_gaps
from irc.npu.tasks import Chain, Port, TaskDescription, in_order
from irc.npu.weights import depthwise_group
from irc.options import Options

_FINE_GRAIN = 200
Shares: TypeAlias = list[list[TaskDescription]]  # Shares list the tasks of each core, in order.


class Spread(NamedTuple):
    """One way to share a phase's tasks among the cores."""

    shares: Shares
    busy: list[float]  # each core's microseconds, ignoring contention for the DRAM
    traffic: int
    microseconds: float


def spreads(phase: Phase, options: Options) -> list[Spread]:
    """Return the ways to run a phase that may be the fastest once barriers are counted.

    They are the first core alone, the split that is fastest in itself, and the even splits of the
    rows and of the channels. An even split is the same for consecutive layers, so a layer that
    reads only its own rows or channels needs no barrier before it.
    """
    timing, cores = TIMINGS[options.target], options.cores_per_layer
    alone = _timed([in_order(phase), *[[]] * (cores - 1)], timing)
    times = [chain_time(chain, timing) for chain in phase]
    allowed = unproven(phase, options)

    def is_as_proven(spread: Spread) -> bool:
        return unproven(spread.shares, options) <= allowed

    # If every chain is a tiny part of the phase, whole chains balance well and none needs
    # splitting.
    is_fine = max(times, default=0) * _FINE_GRAIN <= sum(times)
    is_one_row = all(task.spec.output.height == 1 for chain in phase for task in chain)
    axes = [] if is_fine else [Along.COLUMNS if is_one_row else Along.ROWS, Along.CHANNELS]

    fastest = alone
    # Each core fetches its own copy of what they share, so if the DRAM binds, fewer may be faster.
    for used in range(cores, 1, -1):
        balanced = (
            x for along in (None, *axes) for x in _balanced(phase, times, along, used, options)
        )
        ranked = sorted([*balanced, fastest], key=lambda spread: spread.microseconds)
        fastest = next(filter(is_as_proven, ranked))
        if fastest.microseconds == max(fastest.busy):
            break
    even = (_timed(_split_evenly(phase, along, cores), timing) for along in axes)
    limit = fastest.microseconds + 2 * timing.barrier_us  # At best a split saves two barriers.
    return [x for x in (alone, fastest, *even) if x.microseconds <= limit and is_as_proven(x)]


def _balanced(
    phase: Phase, times: list[float], along: Along | None, used: int, options: Options
) -> Iterator[Spread]:
    """Yield two spreads over the first `used` cores, which aim to give each the same time.

    Splitting and CBUF reuse change the chains' `times`, so the second corrects the first.
    """
    idle: Shares = [[]] * (options.cores_per_layer - used)
    portions = [sum(times) / used] * used
    for _ in range(2):
        shares = _assign_chains(phase, times, portions, along)
        spread = _timed(shares + idle, TIMINGS[options.target])
        yield spread
        busy = spread.busy[:used]
        portions = [max(0, p + fmean(busy) - t) for p, t in zip(portions, busy, strict=True)]


def _timed(shares: Shares, timing: Timing) -> Spread:
    works = [[planned_work(spec) for spec in reusing(tasks)] for tasks in shares]
    busy = [sum(map(timing.task, core)) for core in works]
    traffic = sum(work.traffic for core in works for work in core)
    return Spread(shares, busy, traffic, timing.together(busy, traffic))


def _split_evenly(phase: Phase, along: Along, cores: int) -> Shares:
    """Give each core the same rows or channels of the result, however the result is tiled.

    Of 14 rows, three cores take 0 to 4, 5 to 8 and 9 to 13.
    """
    spans = [_span(chain[-1], along) for chain in phase]
    low, high = min(span.start for span in spans), max(span.stop for span in spans)
    unit = depthwise_group(phase[0][-1].spec.output.dtype) if along is Along.CHANNELS else 1
    limits = [low + unit * round((high - low) * n / cores / unit) for n in range(1, cores)]
    borders = ([(limit - span.start) / len(span) for limit in limits] for span in spans)
    return _shares(phase, borders, along, cores)


def _span(task: TaskDescription, along: Along) -> range:
    """Return the indices along an axis of its buffer that a task writes, judging by its address."""
    grid = task.spec.output
    surface, atom = divmod(task.refs[Port.OUTPUT].offset // ATOM, grid.surface_pitch)
    starts = {Along.CHANNELS: surface * lanes(grid.dtype), Along.ROWS: atom // grid.row_pitch}
    start = starts.get(along, atom)
    return range(start, start + along.length(grid))


def _assign_chains(
    phase: Phase, times: list[float], portions: list[float], along: Along | None
) -> Shares:
    """Give each core consecutive chains whose time adds up to its portion.

    Neighbouring chains tend to share weights and inputs. A chain on a boundary is split along
    `along`.
    """
    limits, ends = list(accumulate(portions[:-1])), zip(times, accumulate(times), strict=True)
    borders = ([(limit - end) / time + 1 for limit in limits] for time, end in ends)
    return _shares(phase, borders, along, len(portions))


def _shares(
    phase: Phase, borders: Iterable[list[float]], along: Along | None, cores: int
) -> Shares:
    """Split each chain at its `borders`, and give each core its part.

    A border is a fraction of the chain. One below 0 or above 1 lies in another chain.
    """
    shares: Shares = [[] for _ in range(cores)]
    for chain, fractions in zip(phase, borders, strict=True):
        for core, part in _parts(chain, [min(max(b, 0), 1) for b in fractions], along):
            shares[core] += part
    return [in_order([share]) for share in shares]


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
    spec, refs, rank = piece(task, along, start, size)
    own = {p: without_gaps(grid) for p, grid in grids(spec).items() if refs[p].buffer.per_core}
    return TaskDescription(with_grids(spec, own), refs | {p: task.refs[p] for p in own}, rank)
