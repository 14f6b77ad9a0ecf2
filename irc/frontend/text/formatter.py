"""Reformats .ir text in the printer's style, keeping every name, value and comment."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

from lark import Token

from irc.frontend.text.parser import tokens
from irc.frontend.text.scanner import COMMENT
from irc.frontend.text.source import Source
from irc.frontend.text.syntax import read_definitions

_INDENT = "  "
_OPENERS, _CLOSERS = ("LPAR", "LSQB"), ("RPAR", "RSQB", "RBRACE")
# These tokens start a new line, as does the first name of each statement.
_PART_STARTS = ("GRAPH", "OP", "RETURN", "RBRACE")
_IN_A_LIST = {"[": "LSQB", ",": "COMMA", "]": "RSQB"}
_COMMENT = re.compile(COMMENT)
# Where blank lines are preserved.
_Blank: TypeAlias = Literal["anywhere", "after comments", "nowhere"]


class _Piece(NamedTuple):
    gap: str  # The whitespace and comments before the token.
    token: Token


def formatted(source: Source) -> str:
    """Return the reformatted text. It only has to parse: no name is resolved, no file is read."""
    lines: list[str] = []
    parts, last_gap = _parts(source)
    opens_body = False
    for part in parts:
        gap, first = part[0]
        indent = "" if first.type in ("GRAPH", "OP", "RBRACE") else _INDENT
        if first.type == "RBRACE":
            _add_comments(lines, _without_last_lines(gap), _INDENT, "anywhere")
        else:
            gap = gap if indent else _with_blank_line(gap, lines)
            _add_comments(lines, gap, indent, "after comments" if opens_body else "anywhere")
        _add_part(lines, part, indent)
        opens_body = part[-1].token.type == "LBRACE"
    _add_comments(lines, _without_last_lines(last_gap), "", "anywhere")
    return "".join(f"{line}\n" for line in lines)


def _parts(source: Source) -> tuple[list[list[_Piece]], str]:
    """Split the text into its headers, statements, `return`s and `}`s, and the gap after the last.

    Each of these parts is printed on one line, unless it has comments inside.
    """
    statements = (s for definition in read_definitions(source) for s in definition.statements)
    starts = {(s.targets[0].line, s.targets[0].column) for s in statements}
    parts: list[list[_Piece]] = []
    end = 0
    for token in tokens(source):
        if token.type in _PART_STARTS or (token.line, token.column) in starts:
            parts.append([])
        parts[-1].append(_Piece(source.text[end : token.start_pos], token))
        end = token.end_pos or 0
    return parts, source.text[end:]


def _with_blank_line(gap: str, lines: list[str]) -> str:
    """Insert a blank line into the gap between two definitions, above the second one's comments."""
    same_line, _, rest = gap.partition("\n")
    return f"{same_line}\n\n{rest}" if lines else gap


def _without_last_lines(gap: str) -> str:
    """Return `gap` without the whitespace after its last comment."""
    return gap[: max((comment.end() for comment in _COMMENT.finditer(gap)), default=0)]


def _add_comments(lines: list[str], gap: str, indent: str, blank: _Blank) -> None:
    """Append the comments in `gap` to `lines`, collapsing each run of blank lines into one.

    A comment that trailed a line stays on that line.
    """
    rows = gap.split("\n")
    wants_blank = blank == "anywhere"
    for index, row in enumerate(rows):
        comment = row.lstrip().rstrip(" \t")
        if comment and index == 0 and lines:
            lines[-1] += f"  {comment}"
        elif comment:
            lines.append(indent + comment)
            wants_blank = blank != "nowhere"
        elif wants_blank and 0 < index < len(rows) - 1 and lines and lines[-1]:
            lines.append("")


def _add_part(lines: list[str], part: list[_Piece], indent: str) -> None:
    keeps_breaks = any(gap.strip() for gap, _ in part[1:])
    part = list(_split_number_lists(part)) if keeps_breaks else part
    line = [indent, part[0].token]  # The current line's indent, and then its pieces.
    # `opened` holds the indent of each line whose bracket is still open.
    opened = [indent]
    for (_, before), (gap, token), after in zip(part, part[1:], [*part[2:], None], strict=False):
        if keeps_breaks and "\n" in gap:
            inner = opened[-1] + _INDENT
            lines.append("".join(line))
            _add_comments(lines, gap, inner, "nowhere")
            line = [
                opened[-1] if token.type in (*_CLOSERS, "LBRACE") else inner,
                _token_text(token),
            ]
        elif token.type != "COMMA" or _needs_comma(after, keeps_breaks):
            line += _space(before, token, is_bracketed=len(opened) > 1), _token_text(token)
        if token.type in _OPENERS:
            opened.append(line[0])
        elif token.type in _CLOSERS:
            opened.pop()
    lines.append("".join(line))


def _split_number_lists(part: list[_Piece]) -> Iterator[_Piece]:
    """Split each list of numbers, which the lexer makes one token, so that its line breaks show."""
    for gap, token in part:
        if token.type == "NUMBERS":
            for space, text in re.findall(r"(\s*)([][,]|[^][,\s]+)", token):
                yield _Piece(
                    gap if text == "[" else space, Token(_IN_A_LIST.get(text, "NUMBER"), text)
                )
        else:
            yield _Piece(gap, token)


def _needs_comma(after: _Piece | None, keeps_breaks: bool) -> bool:
    """Whether to keep a comma before `after`. A trailing one stays only at the end of a line."""
    if after is None:
        return False
    return after.token.type not in _CLOSERS or (keeps_breaks and "\n" in after.gap)


def _space(before: Token, token: Token, is_bracketed: bool) -> str:
    if before.type in (*_OPENERS, "DOT") or token.type in (*_CLOSERS, "COMMA", "DOT", "LPAR"):
        return ""
    if "EQUAL" in (before.type, token.type) or token.type == "COLON":
        return "" if is_bracketed else " "
    return "" if token.type in ("LSQB", "NUMBERS") and before.type != "COMMA" else " "


def _token_text(token: Token) -> str:
    if token.type == "NUMBERS":
        return f"[{', '.join(token[1:-1].replace(',', ' ').split())}]"
    if token.type == "STRING" and '"' not in token[1:-1]:
        return f'"{token[1:-1]}"'
    return str(token)
