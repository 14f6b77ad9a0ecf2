"""Writing HTML so that a plain string can only ever be text."""

from collections.abc import Iterable
from html import escape

from irc.diagnostics import printable


class Markup(str):
    """HTML that is safe to put in a page as it is."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """An element. `class_` and `data_tip` give `class` and `data-tip`; None leaves one out."""
    return Markup(f"{void(name, **attributes)}{joined(children)}</{name}>")


def void(name: str, /, **attributes: object) -> Markup:
    """An element that has no end tag."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{spelled}>")


def joined(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else _text(part) for part in parts))


def _text(text: str) -> str:
    return escape(printable(text))
