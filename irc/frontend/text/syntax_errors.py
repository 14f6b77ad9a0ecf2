"""Turns the parser's failures into readable messages with hints."""

import re
import unicodedata
from collections.abc import Callable

from lark import Token, UnexpectedToken

from irc.diagnostics import listing

_UNDECODED = re.compile("[\udc80-\udcff]")
_TERMINALS = {
    **dict.fromkeys(("NAME", "QUOTED_NAME"), "a name"),
    **dict.fromkeys(("NUMBER", "STRING"), "a value"),
    "FORMAT": "a format",
    "NUMBERS": "'['",
    "$END": "the end of the file",
}
_LOOKALIKES = {
    **dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"'),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"),
    "\u3001": ",",
    "\u3002": ".",
    "\u3010": "[",
    "\u3011": "]",
    "\u00d7": ",",
}
_HINTS = {
    ";": "; statements need nothing between them",
    "?": "; an unknown dim is -1",
    "/": "; a comment begins with // or #",
}


class SyntaxFault(Exception):
    """A syntax error at an offset in the text. The caller adds the file, line and column."""

    def __init__(self, rule: str, message: str, offset: int | None) -> None:
        self.rule, self.message, self.offset = rule, message, offset or 0


def stray_in(token: Token) -> SyntaxFault | None:
    """Return an error for the first invalid character in `token`, or None if all are valid."""
    if token.type in ("NAME", "FORMAT"):
        strays = (i for i, c in enumerate(token) if not (f"_{c}" if i else c).isidentifier())
        index = next(strays, None)
    else:
        index = match.start() if (match := _UNDECODED.search(token)) else None
    return None if index is None else stray(token[index], (token.start_pos or 0) + index)


def stray(character: str, offset: int) -> SyntaxFault:
    return SyntaxFault(*_describe_stray(character), offset)


def _describe_stray(character: str) -> tuple[str, str]:
    if _UNDECODED.match(character):
        byte = ord(character) & 0xFF
        return "encoding", f"the byte 0x{byte:02X} is not UTF-8; save the file as UTF-8"
    if character in "\"'`":
        return "syntax", f"this {character} is not closed on its line, or quotes an empty name"
    if character.isascii() and character.isprintable():
        hint = _HINTS.get(character, "; a name with such characters goes in `backquotes`")
        return "syntax", f"unexpected '{character}'{hint}"
    name = f"U+{ord(character):04X} {unicodedata.name(character, 'control character')}"
    plain = _LOOKALIKES.get(character) or unicodedata.normalize("NFKC", character)
    fix = f"write {plain} instead" if plain.isascii() and plain != character else "remove it"
    return "syntax", f"unexpected character {character} ({name}); {fix}"


def unexpected(failure: UnexpectedToken, end: int, spelling: Callable[[str], str]) -> SyntaxFault:
    """Describe an unexpected token, and what was expected in its place.

    `end` is the offset at which the text ends. `spelling` maps a terminal such as COMMA to its
    text.
    """
    token = failure.token
    if fault := stray_in(token):
        return fault
    accepted = failure.accepts
    expected = listing(sorted({_TERMINALS.get(name) or f"'{spelling(name)}'" for name in accepted}))
    if token.type == "$END":
        return SyntaxFault("syntax", f"expected {expected}, but the file ends", end)
    hint = ""
    if token == "(" and "RPAR" in accepted:
        hint = "; a list goes in [brackets], and each call needs a statement of its own"
    elif token == "(" and "LSQB" in accepted:
        hint = "; a list goes in [brackets]"
    elif token == "}" and "RETURN" in accepted:
        expected = "a statement or 'return'"
        hint = "; a body ends by returning its results"
    elif token == "." and "EQUAL" in accepted:
        hint = "; a name with a dot goes in `backquotes`"
    found = token if len(token) <= 30 else f"{token[:27]}..."
    return SyntaxFault("syntax", f"expected {expected}, but found '{found}'{hint}", token.start_pos)
