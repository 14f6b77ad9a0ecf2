"""The top of the report: the verdict of `--verify`, the headline figures and the Time section."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from irc.report.html.estimated import Cause, EstimatedRun
from irc.report.html.markup import Markup, meter, section, tag
from irc.report.layers import LayerRow
from irc.report.text import count, duration, grouped, plural, share, size, tail

Key = TypeVar("Key", bound=Hashable)
Split = dict[Cause, float]

_RANKED = 6
_MEANINGS = {
    Cause.MACS: "layers in which the multipliers set the pace",
    Cause.MEMORY: "layers that wait for features and weights",
    Cause.STARTS: "layers that mostly start small tasks",
    Cause.HOST: "operators that run on the CPU",
    Cause.PACKING: "converting layouts on the CPU",
}


Verification = Mapping[str, Any]  # The "verification" object of `irc run --verify --json`.
_LISTED_OUTPUTS = 8


def verdict(found: Verification) -> Markup:
    outputs = sorted(found["outputs"].items(), key=lambda output: output[1]["passed"])
    items = [_output(name, output) for name, output in outputs[:_LISTED_OUTPUTS]]
    if len(outputs) > len(items):
        items.append(tag("li", f"And {len(outputs) - len(items):,} more; the failed come first."))
    word = "passed" if found["passed"] else "failed"
    return tag(
        "div",
        tag("b", f"Verification {word}"),
        tag("ul", *items),
        tag("p", found["departure"]) if found["departure"] else "",
        id="verdict",
        class_=f"panel {word}",
    )


def _output(name: str, output: Mapping[str, Any]) -> Markup:
    error, tolerance = output["error"], output["tolerance"]
    if error is None:  # There is no relative error, as when the shapes or the NaNs differ.
        measured = "does not match the reference"
    else:
        measured = f"has a relative L2 error of {error * 100:.3g}%" if error else "is exact"
    allowed = f"{tolerance * 100:.3g}%" + ("" if tolerance else " (it must be exact)")
    detail = f"; {output['detail']}" if output["detail"] else ""
    side = "within" if output["passed"] else "beyond"
    text = f" {measured}, {side} the tolerance of {allowed}{detail}"
    return tag("li", tag("span", name, class_="name"), text)


def figures(run: EstimatedRun) -> Markup:
    summary = run.summary
    busy = sum(core["estimated_us"] for core in summary["per_core"])
    cores = len({task.core for task in run.program.tasks})
    host_ops = len(summary["host_ops"])
    use = f"{plural(cores, 'core')}, {share(run.share(busy) / max(cores, 1))} busy"
    if run.is_replicated:
        use = f"each of {run.program.cores} cores runs the whole program"
    time = ("Estimated time", duration(run.total_us), use)
    state = []
    if run.program.stepping:
        frames = summary["step"]
        whole = f"{duration(run.total_us)} a step of {frames} frames; " * bool(
            frames and frames > 1
        )
        name = "Estimated time a frame" if frames else "Estimated time a step"
        time = (name, duration(run.total_us / (frames or 1)), whole + use)
        state = [("State", size(summary["state_bytes"]), "for each feed")]
    tiles = [
        time,
        *state,
        ("Useful MACs", count(summary["useful_macs"]), f"in {count(summary['mac_cycles'])} cycles"),
        ("Tasks", f"{summary['tasks']:,}", f"in {plural(summary['batches'], 'batch')}"),
        ("Traffic", size(summary["traffic_bytes"]), "to and from DRAM"),
        ("Weights", size(summary["weight_bytes"]), f"and {size(summary['scratch_bytes'])} scratch"),
        (
            "On the host",
            plural(host_ops, "op"),
            tail(", ".join(dict.fromkeys(summary["host_ops"])), 60) or "only packing",
        ),
    ]
    return tag(
        "dl",
        *(
            tag("div", tag("dt", name), tag("dd", value), tag("dd", detail), class_="panel")
            for name, value, detail in tiles
        ),
        class_="figures",
    )


def time_section(run: EstimatedRun) -> Markup:
    whole = _splits(run, lambda row, cause: None).get(None)
    if not whole:
        return section("Time", "This program has nothing to do.")
    first = max(whole, key=whole.__getitem__)
    lead = f"An estimated {share(run.share(whole[first]))} goes to {_MEANINGS[first]}."
    causes = tag(
        "div",
        meter({cause.style: run.share(time) for cause, time in whole.items()}),
        tag("ul", *(_cause(run, cause, time) for cause, time in whole.items())),
        class_="causes",
    )
    rankings = (
        tag("div", tag("h3", "Slowest nodes"), *_slowest_nodes(run)),
        tag("div", tag("h3", "By kind of work"), *_kinds(run)),
    )
    return section(
        "Time", lead, tag("div", causes, tag("div", *rankings, class_="rankings"), class_="panel")
    )


def _cause(run: EstimatedRun, cause: Cause, time: float) -> Markup:
    amount = f" {share(run.share(time))} · {duration(time)}"
    name = tag("b", cause.value, class_=f"key {cause.style}")
    return tag("li", name, amount, tag("small", _MEANINGS[cause]))


def _slowest_nodes(run: EstimatedRun) -> Iterator[Markup]:
    """Rank the source graph's nodes by time, linking each to its slowest layer."""
    groups = _splits(run, lambda row, cause: row["origin"])
    busy = (run.rows[index] for index in dict.fromkeys(index for index, _ in run.spent))
    layers = grouped((row["origin"], row) for row in busy)
    for origin, bar in _ranked(run, groups):
        rows, time = layers[origin], sum(groups[origin].values())
        tip = (
            f"{duration(time)} in {plural(len(rows), 'layer')}, {share(run.share(time))} of the run"
        )
        slowest = max(rows, key=lambda row: row["estimated_us"])
        link = run.link(slowest, tip, (row["index"] for row in rows))
        name = tag("span", tail(origin, 44), class_="name")
        yield tag("div", name, *bar, class_="rank node", **link)


def _kinds(run: EstimatedRun) -> Iterator[Markup]:
    for kind, bar in _ranked(run, _splits(run, _kind)):
        yield tag("div", tag("span", kind), *bar, class_="rank", data_tip=kind)


def _kind(row: LayerRow, cause: Cause) -> str:
    """Label a layer by its operator and its route, without details such as tile sizes."""
    if cause is Cause.PACKING:
        return "Packing"
    method = re.split(r"[,;]| \(", row["route"])[0]
    return f"{row['operator'].removeprefix('npu.')}, {method}"


def _splits(run: EstimatedRun, key: Callable[[LayerRow, Cause], Key]) -> dict[Key, Split]:
    groups: dict[Key, Split] = defaultdict(lambda: defaultdict(float))
    order = list(Cause)
    for index, cause in sorted(run.spent, key=lambda spent: order.index(spent[1])):
        groups[key(run.rows[index], cause)][cause] += run.spent[index, cause]
    return groups


def _ranked(run: EstimatedRun, groups: dict[Key, Split]) -> Iterator[tuple[Key, list[Markup]]]:
    totals = {key: sum(split.values()) for key, split in groups.items()}
    longest = max(totals.values())
    for key in sorted(totals, key=totals.__getitem__, reverse=True)[:_RANKED]:
        bar = meter({cause.style: time / longest for cause, time in groups[key].items()})
        yield key, [bar, tag("span", share(run.share(totals[key])), class_="number")]
