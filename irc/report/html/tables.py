"""The report's tables of layers, hardware modes and int8 accuracy."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from irc.ir.graph import AnyNode, Graph
from irc.npu.modes import MODES, Evidence
from irc.ops import npu
from irc.ops.npu.epilogue import Epilogue
from irc.program.program import Layer
from irc.report.html.estimated import MAX_LISTED_LAYERS, EstimatedRun, style_of
from irc.report.html.markup import Markup, badge, meter, note, number, section, table, tag, void
from irc.report.layers import LayerRow
from irc.report.text import count, duration, plural, ratio, share, size

# Each row has "name", "operator" and the keys of `_ERRORS`.
AccuracyRows = Sequence[Mapping[str, Any]]
_ERRORS = {
    "effect": "Effect on the outputs",
    "alone": "Error alone",
    "accumulated": "Error accumulated",
    "clipped": "Clipped",
}

_LAYER_COLUMNS = {
    "#": True,
    "Layer": False,
    "Route, and why": False,
    "Est. time": True,
    "Bound by": False,
    "Tasks": True,
    "Cycles": True,
    "MAC use": True,
    "Traffic": True,
    "Evidence": False,
}


def layers_section(run: EstimatedRun, graph: Graph | None) -> Markup:
    fused = {node.name: _fused_into(node) for node in graph or ()}
    rows = [row for row in run.rows if row["index"] in run.listed]
    longest = max((row["estimated_us"] for row in rows), default=0.0)
    free = sum(style_of(row) is None for row in rows)
    search = void(
        "input",
        type="search",
        id="filter",
        placeholder="Filter",
        aria_label="Filter",
        autocomplete="off",
    )
    toggle = void("input", type="checkbox", id="show-free", autocomplete="off")
    omitted = (
        f"These are the slowest {len(rows):,} of {len(run.rows):,} layers; "
        "irc inspect lists them all."
    )
    body = (
        _layer(row, run.program.layers[row["index"]], longest, fused.get(row["name"], []))
        for row in rows
    )
    return section(
        "Layers",
        "A layer's time is that of its busiest core, plus its packing. Layers can overlap.",
        tag(
            "div",
            tag("output", id="count", for_="filter"),
            tag("label", toggle, f"Show {plural(free, 'free layer')}") if free else "",
            search,
            class_="controls",
        ),
        table(_LAYER_COLUMNS, body),
        tag("p", "No layer matches the filter.", class_="note", id="no-match", hidden=""),
        tag("button", id="free-matches", class_="note", hidden=""),
        note(omitted) if len(rows) < len(run.rows) else "",
    )


def _layer(row: LayerRow, layer: Layer, longest: float, fused: list[str]) -> Markup:
    time, use = row["estimated_us"], row["mac_use"]
    style = style_of(row)
    bar = meter({style: time / longest}) if style and time else ""
    place = PurePath(row["location"]).name
    is_unpacked_too = row["unpacked_bytes"] and row["route"] != "unpacking"
    unproven = [name for name in row["modes"] if MODES[name].evidence is not Evidence.REPORTED]
    return tag(
        "tr",
        number(row["index"], str(row["index"])),
        tag(
            "td",
            tag("span", row["origin"], class_="name"),
            tag("small", f"{row['operator']} → {row['type']}"),
            tag("small", f"fused: {', '.join(fused)}") if fused else "",
            tag("small", place) if ":" in place else "",
        ),
        tag(
            "td",
            row["route"],
            tag("small", row["reason"]),
            tag("small", f"layout: {layer.layout}") if layer.layout else "",
            tag("small", f"precision: {layer.precision}") if layer.precision else "",
            tag("small", f"then unpacking {size(row['unpacked_bytes'])}")
            if is_unpacked_too
            else "",
        ),
        number(time or None, duration(time), bar),
        tag("td", tag("span", row["bound"], class_=f"key {style}") if row["bound"] else ""),
        number(row["tasks"] or None, f"{row['tasks']:,}"),
        number(row["mac_cycles"] or None, count(row["mac_cycles"])),
        number(use or None, share(use or 0)),
        number(row["traffic_bytes"] or None, size(row["traffic_bytes"])),
        tag(
            "td",
            badge(row["evidence"]),
            tag("small", f"unproven: {', '.join(unproven)}") if unproven else "",
            data_tip=", ".join(row["modes"]) or None,
        ),
        id=f"layer-{row['index']}",
        class_=None if style else "free",
    )


def _fused_into(node: AnyNode) -> list[str]:
    """Return the names of the operators fused into `node`, in the order in which they run."""
    op = node.op
    if isinstance(op, Epilogue):
        links = op.links(bool(op.signature.bind(node.inputs).get("residual")))
    else:
        links = op.then if isinstance(op, npu.Fused) else ()
    return [link.op.name for link in links]


def modes_section(run: EstimatedRun) -> Markup:
    layers = Counter(name for row in run.rows for name in row["modes"])
    modes = sorted((MODES[name] for name in layers), key=lambda m: (-m.evidence, m.name))
    rows = (
        tag(
            "tr",
            tag("td", tag("span", mode.name, class_="name")),
            tag("td", badge(str(mode.evidence))),
            number(layers[mode.name], f"{layers[mode.name]:,}"),
            tag("td", mode.summary, tag("small", mode.source)),
            data_filter=mode.name,
        )
        for mode in modes
    )
    columns = {"Mode": False, "Evidence": False, "Layers": True, "What it is, and source": False}
    return section(
        "Modes",
        "The register settings that this program uses, least certain first. Reported: a source "
        "has run it on a board. Composed: each part is reported, but not the whole. "
        "Inferred: only documented, or deduced.",
        table(columns, rows) if modes else note("This program gives the NPU no task."),
    )


def accuracy_section(rows: AccuracyRows) -> Markup:
    shown = rows[:MAX_LISTED_LAYERS]
    largest = {
        key: max((row[key] for row in shown if math.isfinite(row[key])), default=0.0)
        for key in _ERRORS
    }
    body = (
        tag(
            "tr",
            tag("td", tag("span", row["name"], class_="name")),
            tag("td", row["operator"]),
            *(_fraction(row[key], largest[key]) for key in _ERRORS),
            data_filter=f'"{row["name"]}"',
        )
        for row in shown
    )
    columns = {"Layer": False, "Operator": False} | dict.fromkeys(_ERRORS.values(), True)
    omitted = f"These are the first {len(shown):,} of {len(rows):,} layers."
    return section(
        "Accuracy",
        "For each int8 layer: the outputs' relative L2 error if only its result is rounded; its "
        "own error, alone and with all that the layers before it add; and the share of its values "
        "that were clipped.",
        table(columns, body),
        note(omitted) if len(shown) < len(rows) else "",
    )


def _fraction(value: float, largest: float) -> Markup:
    bar = meter({"lossy": value / largest}) if 0 < value <= largest else ""
    return number(value, ratio(value), bar)
