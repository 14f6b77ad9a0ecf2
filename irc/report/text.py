"""The pieces of every view for a terminal. Whatever a model names stays plain text in them."""

from collections.abc import Iterable, Sequence

from rich.table import Table
from rich.text import Text

from irc.diagnostics import printable

Cell = str | Text


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def facts(rows: Iterable[tuple[str, Iterable[Cell]]]) -> Table:
    """Labels down the left, each with its lines. One with no lines is left out."""
    grid = Table.grid()
    grid.add_column(style="cyan", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, cells in rows:
        if lines := [_text(cell) for cell in cells]:
            grid.add_row(plain(f"  {label:11}"), Text("\n").join(lines))
    return grid


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    """A heading that starts with `>` is over numbers, which align to the right."""
    result = Table(box=None, header_style="bold cyan", padding=(0, 0, 0, 2))
    for heading in headings:
        if heading.startswith(">"):
            result.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*map(_text, row))
    return result


def _text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else plain(cell)
