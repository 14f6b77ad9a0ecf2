"""What the cores and the host do and what memory holds, over one axis of estimated time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import groupby

from irc.program.estimate import Event
from irc.program.program import Allocation
from irc.program.steps import RegionKind, Task
from irc.report.html.estimated import EstimatedRun
from irc.report.html.markup import Markup, tag, void
from irc.report.html.widgets import note, percent, section
from irc.report.units import duration, plural, share, size

MAX_BARS = 1500  # in one lane
MAX_BUFFERS = 1500  # in one region
_LANE_HEIGHT, _MEMORY_HEIGHT = 26, 130
_FINE_TICKS = 10  # for each tick, once zoomed in

Span = tuple[float, float]


def timeline_section(run: EstimatedRun) -> Markup:
    lanes: dict[int | None, list[Event]] = {core: [] for core in range(run.program.cores)}
    lanes[None] = []
    for event in run.events:
        lanes[event.step.core if isinstance(event.step, Task) else None].append(event)
    buffers: dict[int, list[Allocation]] = defaultdict(list)
    for allocation in run.program.allocations:
        buffers[allocation.region].append(allocation)

    zoom = void("input", type="range", id="zoom", min=0, max=6, step=0.25, value=0)
    tracks = (
        _track("", "", tag("svg", *_ticks(run), height=20, class_="axis")),
        *(_lane(run, core, events) for core, events in lanes.items()),
        *_memory(run, buffers),
    )
    notes = []
    if any(len(events) > MAX_BARS for events in lanes.values()):
        notes.append(note("Steps too short to tell apart share a bar, named for the longest."))
    if any(len(members) > MAX_BUFFERS for members in buffers.values()):
        notes.append(note(f"Each region shows only its {MAX_BUFFERS:,} largest buffers."))
    return section(
        "Timeline",
        "Each task on its core and each step on the host, by estimate; "
        "below them, the memory map: each buffer at its address for as long as it is needed.",
        tag("label", "Zoom", zoom, class_="controls"),
        tag("div", tag("div", *tracks, id="tracks"), class_="panel timeline"),
        *notes,
    )


def _track(name: str, detail: str, picture: Markup) -> Markup:
    return tag("div", tag("div", name, tag("small", detail)), picture, class_="track")


def _ticks(run: EstimatedRun) -> Iterator[Markup]:
    if not run.total_us:
        return
    decade = 10 ** math.floor(math.log10(run.total_us / 6))
    step = next(decade * n for n in (1, 2, 5, 10) if run.total_us <= 6 * decade * n)
    fine = step / _FINE_TICKS
    for index in range(math.ceil(run.total_us / fine)):
        x = percent(run.share(index * fine))
        yield tag(
            "g",
            tag("line", x1=x, x2=x, y1=4, y2=20),
            tag("text", duration(index * fine) if index else "0", x=x, dx=4, y=14),
            class_="fine" if index % _FINE_TICKS else None,
        )


def _extent(run: EstimatedRun, start: float, end: float) -> dict[str, str]:
    return {"x": percent(run.share(start)), "width": percent(run.share(end - start))}


def _lane(run: EstimatedRun, core: int | None, events: list[Event]) -> Markup:
    busy = run.share(sum(event.duration for event in events))
    bars, shaded, last_layer = [], True, None
    for group in _bars(run, events):
        longest = max(group, key=lambda event: event.duration)
        shaded, last_layer = shaded ^ (longest.step.layer != last_layer), longest.step.layer
        start, end = group[0].start, group[-1].end
        what = type(longest.step).__name__ if len(group) == 1 else plural(len(group), "step")
        tip = f"{what} at {duration(start)}, for {duration(end - start)}"
        bars.append(
            tag(
                "rect",
                class_=run.cause(longest).style + " shaded" * shaded,
                height="100%",
                **_extent(run, start, end),
                **run.link(run.rows[last_layer], tip),
            )
        )
    name = "Host" if core is None else f"Core {core}"
    return _track(name, f"{share(busy)} busy", tag("svg", *bars, height=_LANE_HEIGHT))


def _bars(run: EstimatedRun, events: list[Event]) -> list[list[Event]]:
    if len(events) <= MAX_BARS:
        return [[event] for event in events]
    slots = groupby(events, lambda event: int(run.share(event.start) * MAX_BARS))
    return [list(group) for _, group in slots]


def _memory(run: EstimatedRun, buffers: dict[int, list[Allocation]]) -> Iterator[Markup]:
    regions = run.program.regions
    largest = max((regions[index].size for index in buffers), default=0)
    of_tasks = _spans(run, (event for event in run.events if isinstance(event.step, Task)))
    of_steps = _spans(run, run.events)
    for index, members in buffers.items():
        region = regions[index]
        # A layer's packing may come long before its tasks, and touches no scratch memory.
        spans = of_tasks if region.kind is RegionKind.SCRATCH else of_steps
        shown = nlargest(MAX_BUFFERS, members, key=lambda allocation: allocation.size)
        boxes = (_buffer(run, buffer, spans, region.size) for buffer in shown if buffer.size)
        height = max(_LANE_HEIGHT, _MEMORY_HEIGHT * region.size // max(largest, 1))
        picture = tag("svg", *boxes, height=height, class_="buffers")
        yield _track(str(region.kind).capitalize(), size(region.size), picture)


def _spans(run: EstimatedRun, events: Iterable[Event]) -> list[Span]:
    """From the first to the last of each layer's events; with none, the moment of its turn."""
    found: dict[int, Span] = {}
    for event in events:
        start, end = found.get(event.step.layer, (event.start, event.end))
        found[event.step.layer] = min(start, event.start), max(end, event.end)
    spans, now = [], 0.0
    for layer in range(len(run.rows)):
        spans.append(found.get(layer, (now, now)))
        now = spans[-1][1]
    return spans


def _buffer(run: EstimatedRun, buffer: Allocation, spans: list[Span], whole: int) -> Markup:
    times = [*spans[buffer.first_layer], *spans[buffer.last_layer]]
    tip = f"{buffer.name}: {size(buffer.size)} at {buffer.offset:#x}"
    return tag(
        "rect",
        y=percent(buffer.offset / whole),
        height=percent(buffer.size / whole),
        **_extent(run, min(times), max(times)),
        **run.link(run.rows[buffer.first_layer], tip),
    )
