"""The report's Decisions section: placement, layouts, precision and state, grouped by reason."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from irc.ops import npu
from irc.program.program import Layer, Place
from irc.program.steps import Compute
from irc.report.html.estimated import EstimatedRun
from irc.report.html.markup import Markup, note, section, tag
from irc.report.layers import LayerRow
from irc.report.summary import measured_errors, remedies
from irc.report.text import grouped, plural, size, tail

MAX_DECISIONS = 40  # The most lines that are listed under one heading.
_NAMED = 6
_PLACES = {Place.HOST: "On the host", Place.NPU: "On the NPU", Place.EDGE: "In the packing"}
_HAS_A_ROUTE = "the NPU can run these layers; each layer's row gives its route and the reason"

_Choice = tuple[str, str]  # A decision and its reason.


class _Decision(NamedTuple):
    what: str
    why: str
    rows: Sequence[LayerRow] = ()


def decisions_section(run: EstimatedRun) -> str:
    narrow = run.program.precision
    topics = {
        "Placement": _decided(run, _placement),
        "Layouts": _decided(run, _layout),
        "Precision": _decided(run, lambda layer: _precision(layer, f"Wider than {narrow}")),
        "Measured error": [
            *(_Decision(name, error) for name, error in measured_errors(run.summary)),
            *(_Decision(what.capitalize(), layers) for what, layers in remedies(run.summary)),
        ],
        "State": list(_state(run)),
    }
    shown = [_topic(run, title, found) for title, found in topics.items() if found]
    lead = "Layers are grouped by decision and reason, with the slowest first."
    return section("Decisions", lead, tag("div", *shown, class_="panel")) if shown else ""


def _placement(layer: Layer) -> _Choice:
    return _PLACES[layer.place], _HAS_A_ROUTE if layer.place is Place.NPU else layer.reason


def _layout(layer: Layer) -> _Choice | None:
    what, _, why = layer.layout.partition(", ")
    return (what.capitalize(), why) if what else None


def _precision(layer: Layer, what: str) -> _Choice | None:
    return (what, layer.precision) if layer.precision and layer.place is not Place.EDGE else None


def _decided(run: EstimatedRun, decide: Callable[[Layer], _Choice | None]) -> list[_Decision]:
    slowest_first = sorted(run.rows, key=lambda row: -row["estimated_us"])
    groups = grouped((decide(run.program.layers[row["index"]]), row) for row in slowest_first)
    return [_Decision(*choice, rows) for choice, rows in groups.items() if choice]


def _state(run: EstimatedRun) -> Iterator[_Decision]:
    program = run.program
    if not program.stepping:
        return
    total, step = size(run.summary["state_bytes"]), run.summary["step"]
    late = plural(run.summary["delay_frames"], "frame")
    pace = f" of {plural(step, 'frame')}, with a delay of {late}" if step else ""
    yield _Decision(f"{total} for each feed", f"a run is one step{pace}")
    for name, frames in program.stepping.sliding.items():
        why = "it reduces over time, and sliding was asked for"
        yield _Decision(f"{name} sees the last {plural(frames, 'frame')}", why)
    for ring in sorted(program.rings, key=lambda ring: -ring.nbytes):
        why = f"{_purpose(ring.op)}; the ring is rewound every {plural(ring.period, 'step')}"
        yield _Decision(f"{ring.op.state}: {size(ring.nbytes)} on the NPU", why)
    for held in program.steps:
        if isinstance(held, Compute) and isinstance(held.op, npu.Ring | npu.Carry):
            why = f"{_purpose(held.op)}; {program.layers[held.layer].reason}"
            yield _Decision(f"{held.op.state}: {size(held.result.nbytes)} on the host", why)


def _purpose(op: npu.Stateful) -> str:
    if op.holds or not isinstance(op, npu.Ring):
        return "the model's own state, carried from each step to the next"
    if not op.keep:
        return "frames outside the sequence are padded here"
    return f"a later layer reads {plural(op.keep, 'frame')} from earlier steps"


def _topic(run: EstimatedRun, title: str, decisions: list[_Decision]) -> Markup:
    lines = (
        tag("li", tag("b", what), f" {why}", _layers(run, rows) if rows else "")
        for what, why, rows in decisions[:MAX_DECISIONS]
    )
    more = len(decisions) - MAX_DECISIONS
    omitted = note(f"And {more:,} more.") if more > 0 else ""
    return tag("div", tag("h3", title), tag("ul", *lines), omitted, class_="topic")


def _layers(run: EstimatedRun, rows: Sequence[LayerRow]) -> Markup:
    """List the source nodes behind `rows`. Each name links to that node's slowest layer."""
    by_origin = grouped((row["origin"], row) for row in rows)
    names = (
        tag("span", tail(origin, 44), class_="name", **run.link(layers[0]))
        for origin, layers in list(by_origin.items())[:_NAMED]
    )
    more = len(by_origin) - _NAMED
    rest = f"and {plural(more, 'more node')}" if more > 0 else ""
    return tag("small", f"{plural(len(rows), 'layer')}, of", *names, rest)
