"""Defines the parts of the benchmark. Each can run alone, and returns its tables by name."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import irc
from benchmarks import features, models, packing, scaling, tables
from benchmarks.board_times import VENDOR_NETWORKS
from benchmarks.levers import int8_options, levers
from benchmarks.reference_model import modelled_us

Result = TypeVar("Result")
Tables = dict[str, str]

ROOT = Path(__file__).resolve().parent.parent
# The speed-ups are shown for this model, or for the slowest one if the folder lacks it.
_FOR_LEVERS = "r3d_18"


class Zoo:
    """A folder of models and its subfolder `recent/`. It caches figures that several parts need."""

    def __init__(self, folder: Path, vendor: dict[str, dict], scratch: Path, timed: bool) -> None:
        self.models, self.recent = models.found_in(folder), models.found_in(folder / "recent")
        self.everything = models.found_in(folder / "int8") | self.recent | self.models
        self.vendor = vendor
        self._folder, self._scratch, self._timed = folder, scratch, timed

    def file(self, name: str) -> Path:
        return models.with_weights(self.everything[name], self._folder, self._scratch)

    def each(self, named: dict[str, Path], measure: Callable[[Path], Result]) -> dict[str, Result]:
        results = {}
        for name in named:
            print(f"measuring {name}", file=sys.stderr)
            try:
                results[name] = measure(self.file(name))
            except irc.IrcError as refusal:
                print(f"left out: {refusal}", file=sys.stderr)
        return results

    @cached_property
    def figures(self) -> dict[str, models.Figures]:
        results = self.each(self.models, models.timed_figures if self._timed else models.figures)
        if not results:
            sys.exit(f"{self._folder} has no .onnx or .ir file that compiles")
        return results

    @property
    def savings(self) -> dict[str, float]:
        cycles = {name: f.code.summary["vendor_formula_cycles"] for name, f in self.figures.items()}
        return tables.savings(cycles, self.vendor)


def _code(zoo: Zoo) -> Tables:
    codes = {name: figures.code for name, figures in zoo.figures.items()}
    return {
        "code": tables.code(codes, zoo.vendor),
        **({"vendor": tables.against_vendor(zoo.savings, zoo.vendor)} if zoo.savings else {}),
        "roofline": tables.roofline(codes),
    }


def _recent(zoo: Zoo) -> Tables:
    programs = zoo.each(zoo.recent, lambda path: tables.recent_cells(irc.compile(irc.load(path))))
    return {"recent": tables.recent(list(zoo.recent), programs)} if zoo.recent else {}


def _int8(zoo: Zoo) -> Tables:
    """Set irc's int8 programs beside the vendor's, for the networks that the vendor has timed."""

    def modelled(path: Path) -> list[float]:
        graph = irc.load(path)
        return [modelled_us(irc.compile(graph, cores=n, **int8_options(graph))) for n in (1, 3)]

    known = {name: zoo.everything[name] for name in VENDOR_NETWORKS if name in zoo.everything}
    return {"int8": tables.beside_boards(zoo.each(known, modelled))} if known else {}


def _levers(zoo: Zoo) -> Tables:
    name = _FOR_LEVERS
    if name not in zoo.models:
        name = max(zoo.figures, key=lambda name: zoo.figures[name].code.modelled_us)
        if not zoo.figures[name].code.summary["tasks"]:
            return {}
    return {"levers": tables.lever_times(name, levers(irc.load(zoo.file(name))))}


def _tools(zoo: Zoo) -> Tables:
    return {"tools": _measured_here(tables.tools(zoo.figures, zoo.vendor))}


def _host(zoo: Zoo) -> Tables:
    """Time the host's kernels in a new process, which can limit numpy's threads before importing
    it.
    """
    command = [sys.executable, "-m", "benchmarks.host"]
    return {"host": _measured_here(subprocess.check_output(command, cwd=ROOT, text=True).strip())}


def _packing(zoo: Zoo) -> Tables:
    files = {name: zoo.file(name) for name in packing.MODELS if name in zoo.everything}
    return {"packing": _measured_here(packing.measure(files))} if files else {}


def _measured_here(table: str) -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = f"{os.uname().machine}, {named[1]}" if named else os.uname().machine
    return f"{table}\n\nMeasured on {len(os.sched_getaffinity(0))} cores: {processor}."


PARTS: dict[str, Callable[[Zoo], Tables]] = {
    "code": _code,
    "recent": _recent,
    "int8": _int8,
    "levers": _levers,
    "tools": _tools,
    "growth": lambda zoo: {"growth": _measured_here(scaling.growth())},
    "features": lambda zoo: {"features": _measured_here(features.sweep())},
    "cores": lambda zoo: {"cores": _measured_here(scaling.compile_time_by_cores())},
    "host": _host,
    "packing": _packing,
    "errors": lambda zoo: {"errors": tables.model_errors()},
}
