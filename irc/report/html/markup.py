"""Builds HTML in which every plain string is escaped, so that users' text cannot become markup."""

from collections.abc import Iterable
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
