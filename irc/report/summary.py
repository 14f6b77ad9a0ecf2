"""Formats a program for the terminal: its summary, and tables of its layers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group
from rich.text import Text

from irc.diagnostics import listing
from irc.npu.modes import MODES
from irc.report.layers import LayerRow
from irc.report.text import Cell, Table, count, duration, facts, grouped, plain, plural, ratio, size

_PRECISIONS = {
    "float16": "float32 computes in float16; --precision tf32 or bfloat16 keeps its range",
    "int8": "float32 is quantized to int8",
}


def summary_view(summary: Mapping[str, Any]) -> Group:
    target = f" for {summary['target']}, {plural(summary['cores'], 'core')}"
    precision = summary["precision"]
    computes = _PRECISIONS.get(precision, f"float32 computes in {precision}")
    memory = (
        f"{size(summary['weight_bytes'])} of weights, {size(summary['scratch_bytes'])} of scratch"
    )
    rows: list[tuple[str, list[Cell]]] = [
        *interface(summary["inputs"], summary["outputs"]),
        *(_stepping(summary) if "step" in summary else ()),
        ("also takes", list(map(_variant, summary.get("variants", ())))),
        ("precision", [computes] if precision else []),
        ("error", [f"{name}: {error}" for name, error in measured_errors(summary)]),
        ("remedies", [f"{what}: {layers}" for what, layers in remedies(summary)]),
        ("float32", list(_float32_layers(summary))),
        ("work", [_work(summary)]),
        ("memory", [f"{memory}, {size(summary['traffic_bytes'])} of traffic"]),
        ("cores", list(_cores(summary)) if summary["cores"] > 1 else []),
        ("host", list(_host_steps(summary)) or ["no operator runs on the host"]),
        ("unproven", list(_unproven(summary))),
        ("time", [_total_time(summary), *_gain(summary)]),
    ]
    return Group(plain(summary["name"], "bold").append(target, "not bold"), facts(rows))


def interface(
    inputs: Mapping[str, object], outputs: Mapping[str, object]
) -> list[tuple[str, list[Cell]]]:
    return [
        (label + "s" * (len(types) > 1), [f"{name}: {type}" for name, type in types.items()])
        for label, types in (("input", inputs), ("output", outputs))
    ]


def _variant(summary: Mapping[str, Any]) -> str:
    inputs = ", ".join(f"{name}: {type}" for name, type in summary["inputs"].items())
    return f"{inputs}, in an estimated {duration(summary['estimated_us'])}"


def _stepping(summary: Mapping[str, Any]) -> list[tuple[str, list[Cell]]]:
    step, late = summary["step"], plural(summary["delay_frames"], "frame")
    pace = f"an estimated {duration(summary['estimated_us_per_frame'])} a frame"
    lengths = grouped((frames, name) for name, frames in summary["sliding"].items())
    sliding: list[Cell] = [
        f"over the last {plural(frames, 'frame')}: {listing(names, 'and')}"
        for frames, names in lengths.items()
    ]
    carried = f", with {listing(summary['states'], 'and', most=8)}" if summary["states"] else ""
    return [
        ("step", [f"{plural(step, 'frame')}, {pace}, with a delay of {late}"] if step else []),
        ("state", [f"{size(summary['state_bytes'])} for each feed{carried}"]),
        ("sliding", sliding),
    ]


def _work(summary: Mapping[str, Any]) -> str:
    tasks = f"{plural(summary['tasks'], 'task')} in {plural(summary['batches'], 'batch')}"
    if not summary["mac_cycles"]:
        return tasks
    return f"{tasks}, {count(summary['useful_macs'])} MACs in {count(summary['mac_cycles'])} cycles"


def _cores(summary: Mapping[str, Any]) -> Iterator[str]:
    if summary["target"] == "rocket":
        yield "each runs the whole program, on its own input of a stream"
        return
    for core, share in enumerate(summary["per_core"]):
        work = f"{plural(share['tasks'], 'task')}, {count(share['mac_cycles'])} cycles"
        yield f"core {core}: {work}, an estimated {duration(share['estimated_us'])}"


def _host_steps(summary: Mapping[str, Any]) -> Iterator[Text]:
    steps = (((step["operator"], step["reason"]), step["name"]) for step in summary["host_steps"])
    for (operator, reason), names in grouped(dict.fromkeys(steps)).items():
        yield Text.assemble(
            plain(operator, "yellow"), plain(f" in {listing(names, 'and', most=8)}: {reason}")
        )


def measured_errors(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each output's name, and its error with what that was measured on."""
    samples, probes = (summary["measured_on"][kind] for kind in ("samples", "probes"))
    inputs = plural(samples, "sample") if samples else plural(probes, "seeded probe")
    for name, error in summary["measured_error"].items():
        yield name, f"at most {ratio(error)} on {inputs}, with the chip's rounding modelled"


def remedies(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each remedy with its cost, and the layers that it applies to."""
    for remedy in summary["remedies"]:
        cost = remedy["estimated_us"]
        price = f"an estimated {duration(cost)} more" if cost > 0 else "no extra time"
        yield f"{remedy['remedy']}, for {price}", listing(remedy["layers"], "and", most=6)


def _gain(summary: Mapping[str, Any]) -> list[str]:
    in_float16 = summary["float16_estimated_us"]
    return [f"in float16 it would take an estimated {duration(in_float16)}"] if in_float16 else []


def _float32_layers(summary: Mapping[str, Any]) -> Iterator[Text]:
    names = grouped((layer["reason"], layer["name"]) for layer in summary["wide_layers"])
    for reason, group in names.items():
        yield Text.assemble(plain(listing(group, "and", most=8), "yellow"), plain(f": {reason}"))


def _unproven(summary: Mapping[str, Any]) -> Iterator[Text]:
    for name, use in summary["unproven_modes"].items():
        detail = f" ({use['evidence']}, {plural(use['tasks'], 'task')}): {MODES[name].summary}"
        yield Text.assemble((name, "yellow"), detail)


def _total_time(summary: Mapping[str, Any]) -> Text:
    host = f", of which {duration(summary['estimated_host_us'])} is on the host, packing included"
    return Text.assemble("an estimated ", (duration(summary["estimated_us"]), "bold"), host)


def cost_table(rows: Sequence[LayerRow]) -> Table:
    split = any(share["tasks"] for row in rows for share in row["per_core"][1:])
    headings = [">#", "layer", ">tasks", ">cycles", ">MAC use"]
    headings += [">traffic", ">compute", ">packing", "bound by"]
    return Table(headings, (_costs(row, split) for row in rows))


def _costs(row: LayerRow, split: bool) -> list[Cell]:
    tasks = "+".join(str(share["tasks"]) for share in row["per_core"][: None if split else 1])
    return [
        str(row["index"]),
        row["name"],
        tasks if row["tasks"] else "",
        count(row["mac_cycles"]) if row["mac_cycles"] else "",
        f"{row['mac_use']:.0%}" if row["mac_use"] else "",
        size(row["traffic_bytes"]) if row["traffic_bytes"] else "",
        _time(row["compute_us"]),
        _time(row["packing_us"]),
        row["bound"] or "",
    ]


def route_table(rows: Sequence[LayerRow]) -> Table:
    cells = (
        (
            str(row["index"]),
            _source(row),
            row["operator"],
            row["route"],
            plain(row["evidence"] or "", "" if row["evidence"] == "reported" else "yellow"),
            plain(row["reason"], "dim"),
        )
        for row in rows
    )
    return Table((">#", "source", "operator", "route", "evidence", "why"), cells)


def _source(row: LayerRow) -> str:
    """Return the name of the source node that a layer came from, with its line number if known."""
    parts = row["location"].rsplit(":", 2)
    has_line = len(parts) == 3 and parts[1].isdigit()
    return row["origin"] + (f", line {parts[1]}" if has_line else "")


def profile_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    keys = ("measured_compute_us", "compute_us", "measured_packing_us", "packing_us")
    headings = (
        ">#",
        "layer",
        ">compute: measured",
        ">estimated",
        ">packing: measured",
        ">estimated",
    )
    cells = ([str(row["index"]), row["name"], *(_time(row[key]) for key in keys)] for row in rows)
    return Table(headings, cells)


def accuracy_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    keys = ("effect", "alone", "accumulated", "clipped")
    cells = ([row["name"], row["operator"], *(ratio(row[key]) for key in keys)] for row in rows)
    headings = ("layer", "operator", ">effect", ">error alone", ">accumulated", ">clipped")
    return Table(headings, cells)


def _time(microseconds: float) -> str:
    return duration(microseconds) if microseconds else ""
