"""Located errors: the one way in which irc tells users that something is wrong."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class Location:
    """A place in a user's file. Lines and columns count from 1; ONNX files have neither."""

    file: str | None = None
    line: int | None = None
    column: int | None = None
    source_line: str | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line, self.column) if part)


NOWHERE = Location()


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One broken rule. The message gives the offending values and, where there is one, the fix."""

    rule: str
    message: str
    location: Location = NOWHERE

    @property
    def line(self) -> int | None:
        return self.location.line

    @property
    def column(self) -> int | None:
        return self.location.column

    def __str__(self) -> str:
        place = str(self.location)
        text = f"{place + ': ' if place else ''}error[{self.rule}]: {self.message}"
        source = self.location.source_line
        if source is None or self.column is None:
            return text
        indent = source[: self.column - 1].expandtabs(4)
        return f"{text}\n  {source.expandtabs(4)}\n  {' ' * len(indent)}^"


class IrcError(Exception):
    """Anything that a user can get wrong. `diagnostics` holds every independent error found."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = list(diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))

    def at(self, location: Location) -> IrcError:
        """The same errors, with `location` given to those that have none."""
        return IrcError(
            *(
                replace(d, location=location) if d.location == NOWHERE else d
                for d in self.diagnostics
            )
        )


def error(rule: str, message: str, location: Location = NOWHERE) -> IrcError:
    """An `IrcError` of one diagnostic, ready to raise."""
    return IrcError(Diagnostic(rule, message, location))


def suggestion(word: str, known: Iterable[str]) -> str:
    """A message's tail that offers the nearest known word, or nothing if none is near."""
    spellings = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""


def listing(items: Iterable[object], conjunction: str = "or") -> str:
    """Items as a sentence lists them: `a, b or c`."""
    *others, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(others)} {conjunction} {last}" if others else last
