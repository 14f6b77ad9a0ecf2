"""The report's Timeline section: the cores, the host and memory, on one axis of estimated time."""

import math
from collections.abc import Iterator
from itertools import groupby

from irc.program.estimate import Event
from irc.program.steps import Task
from irc.report.html.estimated import EstimatedRun
from irc.report.html.markup import Markup, note, percent, section, stretch, tag, track, void
from irc.report.html.memory_map import memory_map
from irc.report.text import duration, grouped, plural, share

MAX_BARS = 1500  # The most bars that are drawn for one core, or for the host.
_LANE_HEIGHT = 26
_FINE_TICKS = 10  # The number of minor ticks for each major one. They show only when zoomed in.


def timeline_section(run: EstimatedRun) -> Markup:
    lanes = grouped((e.step.core if isinstance(e.step, Task) else None, e) for e in run.events)
    regions, notes = memory_map(run)
    zoom = void(
        "input", type="range", id="zoom", min=0, max=6, step=0.25, value=0, autocomplete="off"
    )
    tracks = (
        track("", "", tag("svg", *_ticks(run), height=20, class_="axis")),
        *(_lane(run, core, lanes[core]) for core in (*range(run.program.cores), None)),
        *regions,
    )
    if any(len(events) > MAX_BARS for events in lanes.values()):
        notes.append(note("Steps too short to tell apart share a bar, named for the longest."))
    return section(
        "Timeline",
        "Each task on its core and each step on the host, by estimate; "
        "below them, each buffer at its address for as long as it is needed.",
        tag("label", "Zoom", zoom, class_="controls"),
        tag("div", tag("div", *tracks, id="tracks"), class_="panel timeline"),
        *notes,
    )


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


def _lane(run: EstimatedRun, core: int | None, events: list[Event]) -> Markup:
    if core and run.is_replicated:
        twin = tag("p", "As core 0: each core runs the whole program, on its own input of a stream")
        return track(f"Core {core}", "", twin)
    busy = run.share(sum(event.duration for event in events))
    bars, shaded, last_layer = [], True, None
    for group in _bars(run, events):
        longest = max(group, key=lambda event: event.duration)
        shaded, last_layer = shaded ^ (longest.step.layer != last_layer), longest.step.layer
        start, end = group[0].start, group[-1].end
        what = type(longest.step).__name__ if len(group) == 1 else plural(len(group), "step")
        tip = f"{what} at {duration(start)}, for {duration(end - start)}"
        x, width = stretch(run.share(start), run.share(end))
        bars.append(
            tag(
                "rect",
                class_=run.cause(longest).style + " shaded" * shaded,
                height="100%",
                x=x,
                width=width,
                **run.link(run.rows[last_layer], tip, (event.step.layer for event in group)),
            )
        )
    name = "Host" if core is None else f"Core {core}"
    return track(name, f"{share(busy)} busy", tag("svg", *bars, height=_LANE_HEIGHT, class_="lane"))


def _bars(run: EstimatedRun, events: list[Event]) -> list[list[Event]]:
    if len(events) <= MAX_BARS:
        return [[event] for event in events]
    slots = groupby(events, lambda event: int(run.share(event.start) * MAX_BARS))
    return [list(group) for _, group in slots]
