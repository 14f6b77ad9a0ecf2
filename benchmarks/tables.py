"""Formats the benchmark's figures as Markdown tables."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import irc
from benchmarks import calibration
from benchmarks.board_times import CALIBRATION, VALIDATION, VENDOR_NETWORKS
from benchmarks.models import Code, Figures
from benchmarks.reference_model import modelled_us
from benchmarks.roofline import NETWORKS
from irc.options import Place
from irc.program.estimate import timeline
from irc.program.steps import Compute, Task

MIB = 1 << 20


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def read_baseline(path: Path) -> dict[str, dict]:
    """Read the vendor's float16 figures for each model that it compiled, with or without an
    edit.
    """
    found = {}
    for name, entry in json.loads(path.read_text()).items():
        if (run := entry.get("fp16_edited", entry["fp16"]))["ok"]:
            inferences = run["compile_wall_s"] * 1e3 / entry["onnxruntime_ms"]
            found[name] = {**run, "is_3d": len(entry["input_shape"]) == 5, "inferences": inferences}
    return found


def savings(cycles: dict[str, int], vendor: dict[str, dict]) -> dict[str, float]:
    """Return the ratio of the vendor's cycles to irc's, for each model that both compile."""
    shared = (name for name in cycles if name in vendor and cycles[name])
    return {name: vendor[name]["npu_cycles"] / cycles[name] for name in shared}


def mean_saving_in_3d(ratios: dict[str, float], vendor: dict[str, dict]) -> float:
    return geometric_mean(ratio for name, ratio in ratios.items() if vendor[name]["is_3d"])


def _beside(ours: float, theirs: float | None, unit: float, digits: int) -> str:
    return f"{ours / unit:.{digits}f}" + (f" ({theirs / unit:.{digits}f})" if theirs else "")


def code(results: dict[str, Code], vendor: dict[str, dict]) -> str:
    header = (
        *("Model", "Tasks", "Mcycles", "Modelled ms", "On 3 cores"),
        *("Estimated ms", "Of that, host", "File MiB", "Scratch MiB"),
    )
    rows = []
    for name, (summary, file_bytes, one, three, _) in results.items():
        theirs = vendor.get(name, {})
        times = (one, three, summary["estimated_us"], summary["estimated_host_us"])
        rows.append(
            [
                name,
                summary["tasks"],
                _beside(summary["vendor_formula_cycles"], theirs.get("npu_cycles"), 1e6, 2),
                *(f"{time / 1e3:.1f}" for time in times),
                _beside(file_bytes, theirs.get("file_bytes"), MIB, 1),
                _beside(summary["scratch_bytes"], theirs.get("internal_kb", 0) * 1024, MIB, 1),
            ]
        )
    return table(header, rows)


def roofline(results: dict[str, Code]) -> str:
    """Tabulate the roofline of the `NETWORKS`, or else of every model that has a convolution."""
    shown = {name: results[name] for name in NETWORKS if name in results}
    shown = shown or {name: code for name, code in results.items() if code.roofline_us}
    ratios = {name: code.modelled_us / code.roofline_us for name, code in shown.items()}
    rows = [
        (
            name,
            f"{code.roofline_us / 1e3:.2f}",
            f"{code.modelled_us / 1e3:.2f}",
            f"{ratios[name]:.2f}",
        )
        for name, code in shown.items()
    ]
    if ratios and all(ratios.values()):
        rows.append(
            (f"Geometric mean of {len(rows)}", "", "", f"{geometric_mean(ratios.values()):.2f}")
        )
    return table(("Model", "Roofline ms", "Modelled ms", "Ratio"), rows)


def recent_cells(program: irc.Program) -> list[object]:
    events = timeline(program)
    total = max((event.end for event in events), default=0)
    on_host = [event for event in events if not isinstance(event.step, Task)]
    operators = [
        event.duration
        for event in on_host
        if isinstance(event.step, Compute) and program.layers[event.step.layer].place is Place.HOST
    ]
    times = (modelled_us(program), total, sum(event.duration for event in on_host))
    milliseconds = (f"{time / 1e3:.1f}" for time in times)
    share = sum(operators) / total if total else 0
    return [len(program.tasks), *milliseconds, len(operators), f"{share:.1%}"]


def recent(names: list[str], cells: dict[str, list[object]]) -> str:
    header = (
        *("Model", "Tasks", "Modelled ms", "Estimated ms", "Of that, host"),
        *("Host operators", "Their share"),
    )
    refused = ["refused", *[""] * (len(header) - 2)]
    return table(header, ([name, *cells.get(name, refused)] for name in names))


def beside_boards(modelled: dict[str, list[float]]) -> str:
    """`modelled` has each network's microseconds on one core and on three."""
    header = (
        *("Network, in int8", "Vendor, measured ms", "Vendor, modelled ms"),
        *("irc, modelled ms", "On 3 cores", "Vendor over irc, 1 core; 3 cores"),
    )
    rows = []
    for name, ours in modelled.items():
        theirs = VENDOR_NETWORKS[name]
        times = (f"{time / 1e3:.2f}" for time in (*theirs, *ours))
        rows.append([name, *times, "; ".join(f"{theirs.modelled_us / time:.2f}" for time in ours)])
    return table(header, rows)


def tools(results: dict[str, Figures], vendor: dict[str, dict]) -> str:
    header = (
        *("Model", "Compile s", "Peak MiB", "Simulate s", "Of that, host", "onnxruntime s"),
        *("Compile, in inferences", "Simulate, in inferences"),
    )
    rows = []
    for name, (_, ((seconds, peak), simulated, host, reference)) in results.items():
        theirs = vendor.get(name, {})
        relative = ["", "", ""]
        if reference:
            compiling = _beside(seconds / reference, theirs.get("inferences"), 1, 1)
            relative = [f"{reference:.3f}", compiling, f"{simulated / reference:.1f}"]
        rows.append(
            [
                name,
                _beside(seconds, theirs.get("compile_wall_s"), 1, 2),
                _beside(peak / MIB, theirs.get("peak_rss_mb"), 1, 0),
                f"{simulated:.3f}",
                f"{host:.4f}",
                *relative,
            ]
        )
    return table(header, rows)


def against_vendor(ratios: dict[str, float], vendor: dict[str, dict]) -> str:
    least = min(ratios, key=ratios.__getitem__)
    rows = [(f"The least ({least})", f"{ratios[least]:.2f}")]
    if any(vendor[name]["is_3d"] for name in ratios):
        mean = mean_saving_in_3d(ratios, vendor)
        rows.append(("Geometric mean of the 3-D models and layers", f"{mean:.2f}"))
    return table(("The vendor's cycles over irc's", "Ratio"), rows)


def lever_times(name: str, times: dict[str, float]) -> str:
    slowest = next(iter(times.values()))
    rows = [(lever, f"{us / 1e3:.1f}", f"{slowest / us:.2f}") for lever, us in times.items()]
    return table((f"Lever, for {name}", "Estimated ms", "Speed-up"), rows)


def model_errors() -> str:
    rows = []
    for name, measured, timing in (
        ("Fitted, `rocket`", CALIBRATION, calibration.ROCKET),
        ("Held out, `rknpu`", VALIDATION, calibration.RKNPU),
    ):
        errors = calibration.errors(measured, timing)
        spread = (f"{np.median(abs(errors)):.0%}", f"{errors.min():+.0%}", f"{errors.max():+.0%}")
        rows.append((name, len(measured), *spread))
    return table(("Times from boards", "Rows", "Median error", "Lowest", "Highest"), rows)
