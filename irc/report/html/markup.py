"""Builds HTML elements, and the small components that the report's sections share.

Every plain string is escaped, so that users' text cannot become markup.
"""

from collections.abc import Iterable, Mapping
from html import escape

from irc.diagnostics import printable


class Markup(str):
    """A string of HTML that is already escaped, and is put in the page unchanged."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """Build an HTML element, escaping any child that is not `Markup`.

    The keywords `class_` and `data_tip` become the attributes `class` and `data-tip`. An attribute
    whose value is None is omitted.
    """
    return Markup(f"{void(name, **attributes)}{joined(children)}</{name}>")


def void(name: str, /, **attributes: object) -> Markup:
    """Build an HTML element that has no end tag, such as `<input>`."""
    formatted = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{formatted}>")


def joined(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else _text(part) for part in parts))


def _text(text: str) -> str:
    return escape(printable(text))


def section(title: str, lead: str, *content: str) -> Markup:
    heading = tag("h2", title), tag("p", lead, class_="lead")
    return tag("section", *heading, *content, id=title.lower())


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def percent(share: float) -> str:
    """Format a fraction as a CSS or SVG percentage, precise enough for the deepest zoom."""
    return f"{100 * share:.4f}".rstrip("0").rstrip(".") + "%"


def stretch(start: float, end: float) -> tuple[str, str]:
    """Return the position and the length, as percentages, of a shape between two fractions.

    Both ends are rounded before subtracting, so that adjacent shapes do not overlap.
    """
    start, end = round(start, 6), round(end, 6)
    return percent(start), percent(end - start)


def track(name: str, detail: str, picture: Markup, scale: str = "") -> Markup:
    """Build one row of the timeline: a label on the left, and `picture` beside it."""
    return tag("div", tag("div", name, tag("small", detail), scale), picture, class_="track")


def meter(parts: Mapping[str, float]) -> Markup:
    """Build a stacked bar. `parts` maps each segment's CSS class to its share of the full width."""
    bars = (tag("i", class_=c, style=f"width:{percent(share)}") for c, share in parts.items())
    return tag("span", *bars, class_="meter")


def badge(word: str | None) -> str:
    return "" if word is None else tag("span", word, class_=f"badge {word.split()[0]}")


def number(value: float | None, *shown: str) -> Markup:
    """Build a table cell that displays `shown` and sorts by `value`. None displays as a dot."""
    return tag("td", *(("·",) if value is None else shown), class_="number", data_value=value)


def table(headings: Mapping[str, bool], rows: Iterable[Markup]) -> Markup:
    """Build a sortable table. `headings` maps each column's title to whether it holds numbers."""
    cells = (
        tag("th", tag("button", heading), scope="col", class_="number" if numeric else None)
        for heading, numeric in headings.items()
    )
    head = tag("thead", tag("tr", *cells))
    return tag("div", tag("table", head, tag("tbody", *rows)), class_="panel scroll")
