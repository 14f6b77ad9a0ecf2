"""Formats names, numbers and tables for people. A model's names are never read as markup."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import rich.table
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.text import Text

from irc.diagnostics import printable

Cell = str | Text
Key = TypeVar("Key")
Item = TypeVar("Item")


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def facts(rows: Iterable[tuple[str, Iterable[Cell]]]) -> rich.table.Table:
    """Build a two-column grid of labels and their lines. A label with no lines is omitted."""
    grid = rich.table.Table.grid()
    grid.add_column(style="cyan", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, cells in rows:
        if lines := [_text(cell) for cell in cells]:
            grid.add_row(plain(f"  {label:11}"), Text("\n").join(lines))
    return grid


class Table:
    """A table for the terminal. Start a heading with `>` to right-align a column of numbers."""

    def __init__(self, headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        self._headings = [heading.removeprefix(">") for heading in headings]
        self._numeric = [heading.startswith(">") for heading in headings]
        self._rows = [list(map(_text, row)) for row in rows]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Use rich's slow column fitting on a terminal, and plain padding elsewhere."""
        return [self._fitted()] if console.is_terminal else map(Segment, self._padded())

    def _fitted(self) -> rich.table.Table:
        result = rich.table.Table(box=None, header_style="bold cyan", padding=(0, 0, 0, 2))
        for heading, numeric in zip(self._headings, self._numeric, strict=True):
            if numeric:
                result.add_column(heading, justify="right", no_wrap=True)
            else:
                result.add_column(heading, overflow="fold")
        for row in self._rows:
            result.add_row(*row)
        return result

    def _padded(self) -> Iterator[str]:
        rows = [self._headings, *([cell.plain for cell in row] for row in self._rows)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            line = ""
            for cell, width, numeric in zip(row, widths, self._numeric, strict=True):
                gap = " " * (width - cell_len(cell))
                line += f"  {gap}{cell}" if numeric else f"  {cell}{gap}"
            yield f"{line}\n"


def _text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else plain(cell)


def duration(microseconds: float) -> str:
    return _scaled(microseconds, 1000, (" µs", " ms", " s"))


def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, (" B", " KiB", " MiB", " GiB"))


def count(number: float) -> str:
    return _scaled(number, 1000, ("", " k", " M", " G", " T"))


def share(fraction: float) -> str:
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 else f"{fraction:.0%}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    """Format `value` with three significant digits, in the largest unit that keeps it above 1."""
    power = 0
    while value >= step - 0.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return (f"{value:.3g}" if value < 999.5 else f"{value:,.0f}") + units[power]


def ratio(value: float) -> str:
    return f"{value:.2%}" if math.isfinite(value) else "overflow"


def head(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def tail(name: str, length: int) -> str:
    """Shorten `name` to its last characters, because exported path-like names differ at the end."""
    return name if len(name) <= length else "…" + name[1 - length :]


def grouped(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """Collect the items that have the same key. A key that has none gives an empty list."""
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return groups
