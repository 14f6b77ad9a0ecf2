"""A tolerant scanner that finds tokens and statement starts, even in text that does not parse."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from irc.frontend.text.parser import pattern

COMMENT = r"(?://|#)[^\n]*"
_GAP = rf"(?:\s|{COMMENT}\n)*"
_OPENERS = {*",([=:."}  # A statement cannot end with one of these tokens.
_CONTINUERS = {*",()[]:.{}"}  # A statement cannot begin with one of these tokens.


class PartStart(NamedTuple):
    """The position at which a definition's header, a statement or a `return` begins."""

    offset: int
    is_in_body: bool


class _Patterns(NamedTuple):
    token: re.Pattern[str]
    header: re.Pattern[str]
    statement: re.Pattern[str]
    argument: re.Pattern[str]


@functools.cache
def _patterns() -> _Patterns:
    # The grammar's NAME is not used, as its nested repeats backtrack exponentially on a failed
    # match.
    name = rf"(?:[^\W\d]\w*|{pattern('QUOTED_NAME')})"
    values = "|".join(map(pattern, ("STRING", "NUMBERS", "NUMBER")))
    targets = rf"{name}(?:{_GAP},{_GAP}{name}){{0,64}}"
    return _Patterns(
        token=re.compile(rf"(?P<comment>{COMMENT})|(?P<name>{name})|{values}|\S"),
        header=re.compile(rf"(?:graph|op)\b{_GAP}{name}"),
        statement=re.compile(rf"{targets}{_GAP}={_GAP}{name}(?:\.{name})?{_GAP}\("),
        argument=re.compile(rf"{name}\s*(?::|=\s*(?:{name}\s*[,)]|[-\d\[\"']))"),
    )


def scan(text: str, start: int = 0) -> Iterator[re.Match[str]]:
    """Tokenize any text, valid or not. Each match's `lastgroup` is "name", "comment" or None."""
    return _patterns().token.finditer(text, start)


def part_starts(text: str) -> Iterator[PartStart]:
    """Guess where each header, statement and `return` begins, for error recovery.

    One begins wherever the text looks like one, and at any line that does not continue the previous
    line.
    """
    looks = _patterns()
    last, last_end, part_indent, indent, was_in_body = "}", 0, 0, 0, False
    for token in scan(text):
        if token.lastgroup == "comment":
            continue
        word, offset = token[0], token.start()
        line_start = text.rfind("\n", last_end, offset) + 1
        if line_start:
            indent = offset - line_start
        could_start = bool(line_start) or last not in _OPENERS
        is_in_body: bool | None = None
        if could_start and looks.header.match(text, offset):
            is_in_body = False
        elif could_start and (word == "return" or looks.statement.match(text, offset)):
            is_in_body = True
        elif last in ("{", "}"):
            is_in_body = last == "{"
        elif line_start and last not in _OPENERS and word[0] not in _CONTINUERS:
            is_continued = last not in (")", ";") and (
                indent > part_indent or looks.argument.match(text, offset)
            )
            is_in_body = None if is_continued else was_in_body
        if is_in_body is not None:
            part_indent, was_in_body = indent, is_in_body
            yield PartStart(offset, is_in_body)
        last, last_end = word, token.end()
