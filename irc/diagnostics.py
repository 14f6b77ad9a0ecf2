"""Errors and warnings with a rule name and a source location. All of irc reports through these."""

from __future__ import annotations

import difflib
import inspect
import linecache
import unicodedata
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Literal

# `caller_location` skips the frames of irc, and of the standard modules that wrap its functions.
_OUR_MODULES = ("irc", "contextlib", "dataclasses")
_EXCERPT_RADIUS = 100
_LONGEST_MISSPELLING = 100  # Longer words get no suggestion, as comparing takes quadratic time.


@dataclass(frozen=True, slots=True)
class Location:
    """A position in a user's file. Lines and columns count from 1; ONNX files have neither."""

    file: str | None = None
    line: int | None = None
    column: int | None = None
    source_line: str | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line, self.column) if part)

    def without_folders(self) -> Location:
        """Return this location with only the file's base name, for files that users may share."""
        return replace(self, file=self.file and PurePath(self.file).name)


NOWHERE = Location()


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One error or warning: its rule's name, a message with the offending values, a location."""

    rule: str
    message: str
    location: Location = NOWHERE
    # The operator attributes that may be at fault, likeliest first. The .ir front end moves the
    # location to the first of these that the user wrote.
    subjects: tuple[str, ...] = field(default=(), compare=False, repr=False)
    severity: Literal["error", "warning"] = field(default="error", repr=False)

    @property
    def line(self) -> int | None:
        return self.location.line

    @property
    def column(self) -> int | None:
        return self.location.column

    def __str__(self) -> str:
        place = str(self.location)
        heading = f"{place + ': ' if place else ''}{self.severity}[{self.rule}]"
        text = printable(f"{heading}: {self.message}")
        source = self.location.source_line
        if source is None or self.column is None:
            return text
        return text + _excerpt(source, self.column - 1)


def _excerpt(line: str, index: int) -> str:
    """Format the part of `line` around `index`, with a caret under that character."""
    start, stop = max(index - _EXCERPT_RADIUS, 0), index + _EXCERPT_RADIUS
    before = ("..." if start else "") + line[start:index]
    after = line[index:stop] + ("..." if stop < len(line) else "")
    indent = sum(map(_cells, printable(before.expandtabs(4))))
    return f"\n  {printable((before + after).expandtabs(4))}\n  {' ' * indent}^"


def _cells(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def printable(text: str) -> str:
    """Replace control and invisible characters by escapes such as `\\u{1b}`, for safe display."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else f"\\u{{{ord(c):x}}}" for c in text)


class IrcError(Exception):
    """The exception for all mistakes in a user's input. `diagnostics` lists each error found."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = list(diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))

    def at(self, location: Location) -> IrcError:
        """Return a copy in which the diagnostics that have no location are given `location`."""
        return IrcError(
            *(
                replace(d, location=location) if d.location == NOWHERE else d
                for d in self.diagnostics
            )
        )


def error(rule: str, message: str, location: Location = NOWHERE) -> IrcError:
    """Return an `IrcError` with one diagnostic, for the caller to raise."""
    return IrcError(Diagnostic(rule, message, location))


class IrcWarning(UserWarning):
    """Warns that irc did what was asked, but that the result may not be what the user expects."""


def warn(message: str | Diagnostic) -> None:
    """Issue an `IrcWarning` at the user's calling line. Its `args[0]` is `message`."""
    place = caller_location()
    warning = IrcWarning(printable(message) if isinstance(message, str) else message)
    warnings.warn_explicit(warning, IrcWarning, place.file or "irc", place.line or 0)


def caller_location(within: int | None = None) -> Location:
    """Return the line of the user's Python code that called into irc.

    Returns `NOWHERE` if that line is more than `within` stack frames away.
    """
    frame, distance = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _OUR_MODULES:
        frame, distance = frame.f_back, distance + 1
    if frame is None or (within is not None and distance > within):
        return NOWHERE
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line, frame.f_globals).rstrip()
    return Location(file, line, len(source) - len(source.lstrip()) + 1, source or None)


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the entry of `known` that `word` most likely misspells, or None if none is close."""
    if len(word) > _LONGEST_MISSPELLING:
        return None
    spellings = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), spellings, n=1)
    return spellings[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return "; did you mean X?" for the known word nearest to `word`, or "" if none is close."""
    return f"; did you mean {match}?" if (match := nearest(word, known)) else ""


def listing(items: Iterable[object], conjunction: str = "or", most: int | None = None) -> str:
    """Join items as `a, b or c`. Items after the first `most` are summarized as `N more`."""
    words = [str(item) for item in items] or ["none"]
    if most is not None and len(words) > most:
        words[most:] = [f"{len(words) - most:,} more"]
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last
