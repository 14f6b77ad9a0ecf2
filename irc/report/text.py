"""Building blocks for terminal output. Names from a model are escaped, never read as markup."""

from collections.abc import Iterable, Iterator, Sequence

import rich.table
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.text import Text

from irc.diagnostics import printable

Cell = str | Text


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
