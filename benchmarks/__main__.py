"""Print the benchmark's tables for a folder of .onnx or .ir files."""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime

from benchmarks.chart import bar_chart
from benchmarks.parts import PARTS, ROOT, Tables, Zoo
from benchmarks.tables import read_baseline

PAGE = ROOT / "docs/reference/performance.md"


def publish(found: Tables, zoo: Zoo) -> None:
    """Rewrite the performance page with new tables.

    Each replaces the table under the HTML comment of its name, along with any "Measured on" line.
    """
    page = PAGE.read_text()
    for name, table in found.items():
        marked = re.search(rf"<!-- {name} -->\n((\|.*\n)*(\nMeasured on .*\n)?)", page)
        page = f"{page[: marked.start(1)]}{table}\n{page[marked.end(1) :]}"
    PAGE.write_text(page)
    if "vendor" in found:
        title = "rknn-toolkit2's cycles over irc's, by the vendor's formula (an estimate)"
        PAGE.with_suffix(".svg").write_text(bar_chart(title, zoo.savings))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("examples"))
    parser.add_argument("--baseline", type=Path, help="the vendor's figures, shown in brackets")
    parser.add_argument("--docs", action="store_true", help=f"rewrite the figures of {PAGE.name}")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="these parts")
    options = parser.parse_args()
    if options.docs and not options.baseline:
        parser.error("--docs needs --baseline")
    if not options.folder.is_dir():
        parser.error(f"there is no folder {options.folder}")
    onnxruntime.set_default_logger_severity(3)
    try:
        vendor = read_baseline(options.baseline) if options.baseline else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as failure:
        parser.error(f"{options.baseline} is no baseline ({type(failure).__name__}: {failure})")
    print("Times for the chip are estimates, unless a column says that a board measured them.")
    with tempfile.TemporaryDirectory() as scratch:
        zoo = Zoo(options.folder, vendor, Path(scratch), timed="tools" in options.only)
        for part in options.only:
            start, found = time.monotonic(), PARTS[part](zoo)
            print(*(f"\n{table}\n" for table in found.values()), sep="", end="", flush=True)
            print(f"{part} took {time.monotonic() - start:.0f} s", file=sys.stderr)
            if options.docs:
                publish(found, zoo)


if __name__ == "__main__":
    main()
