"""The pieces that several sections of the page are made of."""

from collections.abc import Iterable, Mapping

from irc.report.html.markup import Markup, tag


def section(title: str, lead: str, *content: str) -> Markup:
    heading = tag("h2", title), tag("p", lead, class_="lead")
    return tag("section", *heading, *content, id=title.lower())


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def percent(share: float) -> str:
    """A length in CSS or SVG, fine enough for the timeline's deepest zoom."""
    return f"{100 * share:.4f}".rstrip("0").rstrip(".") + "%"


def stretch(start: float, end: float) -> tuple[str, str]:
    """A position and a length. The ends are rounded, so that shapes which touch do not overlap."""
    start, end = round(start, 6), round(end, 6)
    return percent(start), percent(end - start)


def track(name: str, detail: str, picture: Markup, scale: str = "") -> Markup:
    """One row of the timeline."""
    return tag("div", tag("div", name, tag("small", detail), scale), picture, class_="track")


def meter(parts: Mapping[str, float]) -> Markup:
    """A bar of parts, given as {CSS class: share of the full length}."""
    bars = (tag("i", class_=c, style=f"width:{percent(share)}") for c, share in parts.items())
    return tag("span", *bars, class_="meter")


def badge(word: str | None) -> str:
    return "" if word is None else tag("span", word, class_=f"badge {word.split()[0]}")


def number(value: float | None, *shown: str) -> Markup:
    """A cell that sorts by `value`, and is a dash without one."""
    return tag("td", *(("·",) if value is None else shown), class_="number", data_value=value)


def table(headings: Mapping[str, bool], rows: Iterable[Markup]) -> Markup:
    """A sortable table. `headings` says of each column whether it holds numbers."""
    cells = (
        tag("th", tag("button", heading), scope="col", class_="number" if numeric else None)
        for heading, numeric in headings.items()
    )
    head = tag("thead", tag("tr", *cells))
    return tag("div", tag("table", head, tag("tbody", *rows)), class_="panel scroll")
