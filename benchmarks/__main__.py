"""Print the benchmark's tables for a folder of .onnx or .ir files."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import onnxruntime

import irc
from benchmarks import tables
from benchmarks.chart import bar_chart
from benchmarks.levers import levers
from benchmarks.models import figures, models_in, name_of

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
_FOR_LEVERS = "r3d_18"  # where the folder has it; else its slowest model


def measure(folder: Path, vendor: dict[str, dict]) -> tuple[dict[str, str], dict[str, float]]:
    """The tables by name, and the vendor's cycles over ours for each model."""
    results, paths = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for path in models_in(folder, Path(scratch)):
            print(f"measuring {path.name}", file=sys.stderr)
            try:
                results[name_of(path)], paths[name_of(path)] = figures(path), path
            except irc.IrcError as refusal:
                print(f"left out: {refusal}", file=sys.stderr)
        if not results:
            sys.exit(f"{folder} has no .onnx or .ir file that compiles")
        name = max(results, key=lambda n: (n == _FOR_LEVERS, results[n].code.modelled_us))
        lever_times = levers(irc.load(paths[name]))
    cycles = {name: f.code.summary["vendor_formula_cycles"] for name, f in results.items()}
    ratios = tables.savings(cycles, vendor)
    found = {
        "code": tables.code(results, vendor),
        **({"vendor": tables.against_vendor(ratios, vendor)} if ratios else {}),
        "levers": tables.lever_times(name, lever_times),
        "tools": tables.tools(results, vendor),
        "growth": tables.growth(),
        "errors": tables.model_errors(),
    }
    return found, ratios


def publish(found: dict[str, str], ratios: dict[str, float]) -> None:
    """Each table replaces the one under the comment that names it."""
    marked = re.compile(r"(<!-- (\w+) -->\n)(\|.*\n)*")
    PAGE.write_text(marked.sub(lambda match: f"{match[1]}{found[match[2]]}\n", PAGE.read_text()))
    title = "rknn-toolkit2's cycles over irc's, by the vendor's formula (an estimate)"
    PAGE.with_suffix(".svg").write_text(bar_chart(title, ratios))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("examples"))
    parser.add_argument("--baseline", type=Path, help="the vendor's figures, shown in brackets")
    parser.add_argument("--docs", action="store_true", help=f"rewrite the figures of {PAGE.name}")
    options = parser.parse_args()
    if options.docs and not options.baseline:
        parser.error("--docs needs --baseline")
    if options.baseline and not options.baseline.is_file():
        parser.error(f"there is no file {options.baseline}")
    onnxruntime.set_default_logger_severity(3)
    vendor = tables.read_baseline(options.baseline) if options.baseline else {}
    found, ratios = measure(options.folder, vendor)
    print("Times for the chip are estimates.", *found.values(), sep="\n\n")
    if options.docs:
        publish(found, ratios)


if __name__ == "__main__":
    main()
