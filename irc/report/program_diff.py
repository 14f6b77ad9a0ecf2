"""Compares two programs, or two dumps of register commands, for `irc inspect A B`."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from rich.text import Text

from irc.program import Program
from irc.program.steps import Batch
from irc.report.disassembly import Listed, format_field, writes
from irc.report.text import grouped, plain


class Change(TypedDict):
    """One property that differs. `first` or `second` is None if that side lacks the property."""

    what: str
    first: Any
    second: Any


class TaskChange(TypedDict):
    layer: str | None
    first: int | None  # The task's index in each program, or None if it is absent there.
    second: int | None
    changes: list[Change]


def program_changes(first: Program, second: Program) -> list[Change]:
    """List the differences in summary figures, routes, weights and host steps, but not in tasks."""
    return _changes(_facts(first), _facts(second))


def _facts(program: Program) -> dict[str, Any]:
    facts = dict(_flattened(program.summary()))
    facts |= {f"route of {layer.name}": layer.route for layer in program.layers}
    weights = hashlib.sha256(np.ascontiguousarray(program.constants).data)
    for _, array in sorted(program.host_constants.items()):
        weights.update(array.tobytes())
    steps = [len(step.tasks) if isinstance(step, Batch) else step for step in program.steps]
    facts["digest of the weights"] = weights.hexdigest()[:12]
    facts["digest of the steps"] = hashlib.sha256(ascii(steps).encode()).hexdigest()[:12]
    return facts


def _flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _changes(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[Change]:
    return [
        {"what": what, "first": first.get(what), "second": second.get(what)}
        for what in {**first, **second}
        if first.get(what) != second.get(what)
    ]


def differing_tasks(
    first: Sequence[Listed], second: Sequence[Listed]
) -> list[tuple[Listed | None, Listed | None]]:
    """Pair up the tasks of two programs, and return the pairs that differ.

    Tasks are paired within layers of the same name, or by position if no layer name is shared.
    """
    by_layer = not {task.layer for task in first}.isdisjoint(task.layer for task in second)
    left, right = _keyed(first, by_layer), _keyed(second, by_layer)
    pairs = ((left.get(key), right.get(key)) for key in left | right)
    return [(a, b) for a, b in pairs if not (a and b and _same(a, b))]


def _keyed(tasks: Sequence[Listed], by_layer: bool) -> dict[object, Listed]:
    groups = grouped((task.layer if by_layer else None, task) for task in tasks)
    return {(key, n): task for key, group in groups.items() for n, task in enumerate(group)}


def _same(a: Listed, b: Listed) -> bool:
    placed_alike = None in (a.core, b.core) or (a.core, a.regions) == (b.core, b.regions)
    return placed_alike and np.array_equal(a.words, b.words)


def task_change(a: Listed | None, b: Listed | None) -> TaskChange:
    changes: list[Change] = []
    if a and b:
        placed = None not in (a.core, b.core)
        changes = _changes(_settings(a, placed), _settings(b, placed))
        changes = changes or [{"what": "order of the words", "first": "one", "second": "another"}]
    layer = (a.layer if a else None) or (b.layer if b else None)
    first, second = (task.index if task else None for task in (a, b))
    return {"layer": layer, "first": first, "second": second, "changes": changes}


def _settings(task: Listed, placed: bool) -> dict[str, Any]:
    """Return a task's register fields by full name. Repeated writes get the suffixes #2, #3..."""
    settings: dict[str, Any] = {"core": task.core if placed else None}
    seen: Counter[str] = Counter()
    for write in writes(task):
        name = write["register"]
        seen[name] += 1
        name += f"#{seen[name]}" if seen[name] > 1 else ""
        fields = {f"{name}.{field}": value for field, value in write["fields"].items()}
        settings |= fields or {name: write["value"]}
        if placed:
            settings[f"{name} region"] = write["region"]
    return settings


def change_line(change: Change, in_task: bool = False) -> Text:
    what = change["what"]

    def formatted(value: Any) -> str:
        if in_task and isinstance(value, int):
            return format_field(what, value)
        return "absent" if value is None else str(value)

    first, second = (
        plain(formatted(change["first"]), "red"),
        plain(formatted(change["second"]), "green"),
    )
    return Text.assemble(plain(f"  {what}: "), first, " -> ", second)


def task_change_lines(change: TaskChange) -> Iterator[Text]:
    first, second = change["first"], change["second"]
    owner = "" if change["layer"] is None else f" of {change['layer']}"
    if first is None or second is None:
        side, index = ("first", first) if second is None else ("second", second)
        yield plain(f"task {index}{owner}: only in the {side}", "bold")
    else:
        yield plain(f"task {first}{'' if first == second else f' -> {second}'}{owner}", "bold")
        yield from (change_line(item, in_task=True) for item in change["changes"])
