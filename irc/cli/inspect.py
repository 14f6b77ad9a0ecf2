"""The `irc inspect` command, which disassembles and compares programs and raw dumps."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from irc.cli.files import check_outputs, is_program, write_report
from irc.cli.flags import Json, Report, usage
from irc.cli.terminal import diagnostic_row, show, show_errors, show_json, show_lines
from irc.diagnostics import Diagnostic, IrcError, Location, suggestion
from irc.npu.hazards import Validator
from irc.program import Program
from irc.report.disassembly import Listed, listed_tasks, task_heading, task_lines, task_row
from irc.report.layers import layer_rows
from irc.report.program_diff import (
    change_line,
    differing_tasks,
    program_changes,
    task_change,
    task_change_lines,
)
from irc.report.raw_dump import read_dump
from irc.report.summary import cost_table, route_table, summary_view
from irc.report.text import plain, plural

_TASKS_IN_A_DIFF = 10
_MORE = "choose others with --task N, N-M or all, or with --layer NAME"


def command(
    file: Annotated[Path, Argument(metavar="FILE", help="A .npu file, or a dump of commands.")],
    other: Annotated[
        Path | None, Argument(metavar="[OTHER]", help="A second one, to compare with.")
    ] = None,
    layer: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this layer: a name, node or number.")
    ] = None,
    task: Annotated[
        list[str] | None, Option(metavar="N|N-M|all", help="Decode these tasks.")
    ] = None,
    zeros: Annotated[bool, Option("--zeros", help="Show the fields that are 0 too.")] = False,
    report: Report = None,
    json: Json = False,
) -> None:
    """Show a program's layers and tasks, or how two programs differ."""
    check_outputs([report], [file, other])
    subjects = [_Subject.read(path) for path in (file, other) if path]
    first = subjects[0]
    chosen = _Filter(_layers(layer, subjects), _ranges(task, subjects))
    if report:
        if not first.program:
            raise usage(f"--report needs a .npu file, and {file} is a dump of commands")
        write_report(report, first.program)
    if other:
        _compare(first, subjects[1], chosen, json)
    elif first.program:
        _show_program(first.program, first.tasks, chosen, zeros, json)
    else:
        _show_dump(file, first.tasks, chosen, zeros, json)


@dataclass(frozen=True)
class _Subject:
    program: Program | None
    tasks: list[Listed]

    @staticmethod
    def read(path: Path) -> "_Subject":
        if path.suffix.lower() in (".ir", ".onnx"):
            raise usage(f"{path} is a model; `irc compile` makes the .npu file that inspect takes")
        if not is_program(path):
            return _Subject(None, read_dump(path))
        program = Program.load(path)
        return _Subject(program, listed_tasks(program))


@dataclass(frozen=True)
class _Filter:
    layers: set[str]
    ranges: list[range]

    def __bool__(self) -> bool:
        return bool(self.layers or self.ranges)

    def admits(self, task: Listed | None) -> bool:
        return (
            task is not None
            and (not self.layers or task.layer in self.layers)
            and (not self.ranges or any(task.index in span for span in self.ranges))
        )

    def among(self, tasks: list[Listed]) -> list[Listed]:
        return list(filter(self.admits, tasks)) if self else tasks[:1]


def _layers(items: list[str] | None, subjects: Sequence[_Subject]) -> set[str]:
    layers = [pair for s in subjects if s.program for pair in enumerate(s.program.layers)]
    names = set()
    for item in items or ():
        found = {layer.name for _, layer in layers if item in (layer.name, layer.origin)}
        found = found or {layer.name for index, layer in layers if str(index) == item}
        if not found:
            hint = suggestion(item, (layer.name for _, layer in layers))
            raise usage(f"there is no layer {item}{hint}")
        names |= found
    return names


def _ranges(items: list[str] | None, subjects: Sequence[_Subject]) -> list[range]:
    total = max(len(subject.tasks) for subject in subjects)
    ranges = []
    for part in (part.strip() for item in items or () for part in item.split(",")):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(total)
        if part != "all" and not (match and span and span.start < total):
            tasks = f"{plural(total, 'task')}, counted from 0"
            raise usage(f"--task takes N, N-M or all, not {part!r}; there are {tasks}")
        ranges.append(span)
    return ranges


def _show_program(
    program: Program, tasks: list[Listed], chosen: _Filter, zeros: bool, json: bool
) -> None:
    shown = chosen.among(tasks)
    rows = [row for row in layer_rows(program) if not chosen.layers or row["name"] in chosen.layers]
    if json:
        decoded = list(map(task_row, shown))
        return show_json({"summary": program.summary(), "layers": rows, "tasks": decoded})
    if not chosen:
        show(summary_view(program.summary()), "")
        rows = [row for row in rows if row["bound"] or row["place"] == "host"]
    if chosen.layers or not chosen:
        show(plain("estimated costs", "bold"), cost_table(rows), "")
        show(plain("routes", "bold"), route_table(rows))
    return _show_tasks(shown, len(tasks), chosen, zeros)


def _show_tasks(shown: list[Listed], total: int, chosen: _Filter, zeros: bool) -> None:
    for task in shown:
        show_lines([plain(""), *task_lines(task_row(task), zeros)])
    if not chosen and total > len(shown):
        show("", plain(f"That is the first of {plural(total, 'task')}; {_MORE}.", "dim"))


def _show_dump(file: Path, tasks: list[Listed], chosen: _Filter, zeros: bool, json: bool) -> None:
    hazards = [replace(found, location=Location(str(file))) for found in _hazards(tasks)]
    words = sum(len(task.words) for task in tasks)
    if json:
        rows = list(map(task_row, chosen.among(tasks)))
        summary = {"tasks": len(tasks), "words": words}
        show_json({"summary": summary, "tasks": rows, "errors": list(map(diagnostic_row, hazards))})
    else:
        verdict = plural(len(hazards), "broken rule") if hazards else "no rule is broken"
        show(plain(f"{plural(len(tasks), 'task')} in {plural(words, 'word')}; {verdict}", "bold"))
        if not chosen and len(tasks) > 1:
            show_lines(task_heading(task_row(task)) for task in tasks)
        _show_tasks(chosen.among(tasks), len(tasks), chosen, zeros)
    if hazards:
        show_errors(IrcError(*hazards))
        raise Exit(1)


def _hazards(tasks: list[Listed]) -> Iterator[Diagnostic]:
    validator = Validator()
    for task in tasks:
        try:
            validator.check(task.words)
        except IrcError as refusal:
            yield from refusal.diagnostics


def _compare(first: _Subject, second: _Subject, chosen: _Filter, json: bool) -> None:
    changes = []
    if first.program and second.program and not chosen:
        changes = program_changes(first.program, second.program)
    pairs = differing_tasks(first.tasks, second.tasks)
    pairs = [pair for pair in pairs if any(map(chosen.admits, pair))]
    shown = pairs if chosen else pairs[:_TASKS_IN_A_DIFF]
    if json:
        found: dict[str, Any] = {"identical": not (changes or pairs), "program": changes}
        tasks = [task_change(*pair) for pair in shown]
        return show_json({**found, "differing_tasks": len(pairs), "tasks": tasks})
    if changes:
        show_lines([plain("program", "bold"), *map(change_line, changes)])
    for pair in shown:
        show_lines(task_change_lines(task_change(*pair)))
    if len(shown) < len(pairs):
        show(plain(f"Those are {len(shown)} of {len(pairs):,} tasks that differ; {_MORE}.", "dim"))
    elif not pairs:
        show("no task differs" if changes or chosen else "no differences: they are identical")
    return None
