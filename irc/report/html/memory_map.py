"""Draws each memory region's buffers, with addresses downward and estimated time to the right."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import nlargest

from irc.ops import npu
from irc.program.estimate import Event
from irc.program.program import Allocation
from irc.program.steps import Batch, Pack, PackWeights, RegionKind, Task, Unpack
from irc.report.html.estimated import EstimatedRun
from irc.report.html.markup import Markup, meter, note, percent, stretch, tag, track
from irc.report.text import grouped, plural, size

MAX_BUFFERS = 1500  # The most buffers that are drawn for one region.
_LEAST_HEIGHT, _MOST_HEIGHT, _TICK_SPACING = 44, 150, 18  # These are in pixels.

Span = tuple[float, float]


@dataclass
class _Box:
    buffer: Allocation
    start: float
    end: float


def memory_map(run: EstimatedRun) -> tuple[list[Markup], list[Markup]]:
    """Return a timeline row for each memory region, and a note if some buffers were omitted."""
    regions, allocations = run.program.regions, run.program.allocations
    kept = {index for index, region in enumerate(regions) if region.kind is RegionKind.STATE}
    states = [allocation for allocation in allocations if allocation.region in kept]
    buffers = grouped((a.region, a) for a in allocations if a.size and a.region not in kept)
    is_cut = any(len(members) > MAX_BUFFERS for members in (*buffers.values(), states))
    notes = [note(f"Each region shows only its {MAX_BUFFERS:,} largest buffers.")] * is_cut
    return [*_tracks(run, buffers), *([_state_track(run, states)] if states else [])], notes


def _state_track(run: EstimatedRun, states: list[Allocation]) -> Markup:
    """Draw a named bar for each state, largest first.

    States outlive a run, so the bars show size and not time.
    """
    shown, owners = nlargest(MAX_BUFFERS, states, key=lambda state: state.size), _owners(run)
    bars = (
        tag(
            "div",
            tag("span", tag("bdi", state.name.removesuffix("_frames")), class_="name"),
            tag("small", size(state.size)),
            meter({"held": state.size / max(shown[0].size, 1)}),
            **run.link(
                run.rows[owners.get(state.region, state.first_layer)],
                f"{state.name}: {size(state.size)}, kept from step to step",
            ),
        )
        for state in shown
    )
    total = size(sum(state.size for state in states))
    return track(
        "State", f"{plural(len(states), 'ring')}, {total}", tag("div", *bars, class_="states")
    )


def _owners(run: EstimatedRun) -> dict[int, int]:
    """For each region, the layer that a state in that region belongs to.

    That is the layer that rewinds the ring, or else the ring layer that copies frames into it, or
    else the first layer to use it, which writes its frames in place.
    """
    stateful = {npu.Ring.name, npu.Carry.name}
    uses = {
        (batch.every == 1, run.rows[task.layer]["operator"] not in stateful, task.layer, region)
        for batch in run.program.steps
        if isinstance(batch, Batch)
        for task in batch.tasks
        for _, region in task.relocations
    }
    return {region: layer for *_, layer, region in sorted(uses, reverse=True)}


def _tracks(run: EstimatedRun, buffers: dict[int, list[Allocation]]) -> Iterator[Markup]:
    regions = run.program.regions
    largest = max((regions[index].size for index in buffers), default=0)
    of_tasks = _spans(run, (event for event in run.events if isinstance(event.step, Task)))
    of_steps = _spans(run, run.events)
    for index, members in buffers.items():
        region = regions[index]
        # Scratch buffers live only during tasks: a layer's packing may run much earlier, and does
        # not touch them.
        spans = of_tasks if region.kind is RegionKind.SCRATCH else of_steps
        shown = set(nlargest(MAX_BUFFERS, members, key=lambda allocation: allocation.size))
        boxes = [_box(buffer, spans) for buffer in members if buffer in shown]
        _cover_transfers(boxes, run.events, index)
        _trim_overlaps(boxes)
        height = max(_LEAST_HEIGHT, _MOST_HEIGHT * region.size // largest)
        step = 1 << (region.size * _TICK_SPACING // height).bit_length()
        shapes = (_shape(run, box, region.size) for box in boxes)
        rules = f"background-size:100% {percent(step / region.size)}"
        picture = tag("svg", *shapes, height=height, class_="buffers", style=rules)
        name = str(region.kind).capitalize()
        yield track(name, size(region.size), picture, _scale(region.size, step))


def _scale(whole: int, step: int) -> Markup:
    # The last tick is dropped if there is no room for its label below it.
    addresses = range(0, whole - step // 4, step)
    ticks = (tag("span", f"{a:#x}", style=f"top:{percent(a / whole)}") for a in addresses)
    return tag("span", *ticks, class_="scale")


def _spans(run: EstimatedRun, events: Iterable[Event]) -> list[Span]:
    """Return each layer's time span, from the start of its first event to the end of its last.

    A layer with no event gets an empty span at the end of the previous layer.
    """
    times = grouped((e.step.layer, time) for e in events for time in (e.start, e.end))
    spans, now = [], 0.0
    for layer in range(len(run.rows)):
        start, now = min(times[layer], default=now), max(times[layer], default=now)
        spans.append((start, now))
    return spans


def _box(buffer: Allocation, spans: list[Span]) -> _Box:
    times = [*spans[buffer.first_layer], *spans[buffer.last_layer]]
    return _Box(buffer, min(times), max(times))


def _cover_transfers(boxes: list[_Box], events: Iterable[Event], region: int) -> None:
    """Extend each box over the host steps that pack or unpack its buffer.

    A transfer often belongs to another layer than the tasks do, so it is matched by address: a pack
    fills the next buffer at its address, and an unpack reads the most recent one.
    """
    for event in events:
        step = event.step
        if not (isinstance(step, Pack | PackWeights | Unpack) and step.address.region == region):
            continue
        here = [b for b in boxes if 0 <= step.address.offset - b.buffer.offset < b.buffer.size]
        if isinstance(step, Unpack):
            found = sorted((b for b in here if b.start <= event.start), key=lambda b: -b.start)
        else:
            found = sorted((b for b in here if b.end >= event.end), key=lambda b: b.end)
        for box in found[:1]:
            box.start, box.end = min(box.start, event.start), max(box.end, event.end)


def _trim_overlaps(boxes: list[_Box]) -> None:
    """Trim the boxes so that two buffers at the same address never overlap in the picture.

    `boxes` is in order of first use. Layers overlap in time: if core 1 reads its part of A until 12
    µs, and core 0 writes B over another part from 10 µs, then A is drawn until 10 µs. Two buffers
    that follow each other within one layer get half of its time each.
    """
    for index, later in enumerate(boxes):
        low, high = later.buffer.offset, later.buffer.offset + later.buffer.size
        for earlier in boxes[:index]:
            meet = earlier.end > later.start and later.end > earlier.start
            if meet and low - earlier.buffer.size < earlier.buffer.offset < high:
                if later.start <= earlier.start:
                    later.start = (earlier.start + min(earlier.end, later.end)) / 2
                earlier.end = later.start


def _shape(run: EstimatedRun, box: _Box, whole: int) -> Markup:
    buffer = box.buffer
    x, width = stretch(run.share(box.start), run.share(box.end))
    y, height = stretch(buffer.offset / whole, (buffer.offset + buffer.size) / whole)
    tip = f"{buffer.name}: {size(buffer.size)} at {buffer.offset:#x}"
    link = run.link(run.rows[buffer.first_layer], tip)
    return tag("rect", x=x, y=y, width=width, height=height, **link)
