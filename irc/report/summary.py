"""Formats `Program.summary()` for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group
from rich.text import Text

from irc.diagnostics import listing
from irc.npu.modes import MODES
from irc.report.text import Cell, facts, plain
from irc.report.units import count, duration, plural, ratio, size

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
        ("time", [_time(summary), *_gain(summary)]),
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
    lengths: dict[int, list[str]] = defaultdict(list)
    for name, frames in summary["sliding"].items():
        lengths[frames].append(name)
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
    names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for step in summary["host_steps"]:
        names[step["operator"], step["reason"]][step["name"]] = None
    for (operator, reason), group in names.items():
        yield Text.assemble(
            plain(operator, "yellow"), plain(f" in {listing(group, 'and', most=8)}: {reason}")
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
    names: dict[str, list[str]] = defaultdict(list)
    for layer in summary["wide_layers"]:
        names[layer["reason"]].append(layer["name"])
    for reason, group in names.items():
        yield Text.assemble(plain(listing(group, "and", most=8), "yellow"), plain(f": {reason}"))


def _unproven(summary: Mapping[str, Any]) -> Iterator[Text]:
    for name, use in summary["unproven_modes"].items():
        detail = f" ({use['evidence']}, {plural(use['tasks'], 'task')}): {MODES[name].summary}"
        yield Text.assemble((name, "yellow"), detail)


def _time(summary: Mapping[str, Any]) -> Text:
    host = f", of which {duration(summary['estimated_host_us'])} is on the host, packing included"
    return Text.assemble("an estimated ", (duration(summary["estimated_us"]), "bold"), host)
