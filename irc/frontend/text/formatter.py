"""Reformats .ir text in the printer's style, keeping every name, value and comment."""

import re
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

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


@dataclass
class _Part:
    """A header, statement, `return` or `}`. It is printed on one line unless it has comments."""

    tokens: list[Token] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # The whitespace and comments before each token.

    @property
    def is_in_body(self) -> bool:
        return self.tokens[0].type not in ("GRAPH", "OP", "RBRACE")


def formatted(source: Source) -> str:
    """Return the reformatted text.

    It only has to parse: no name is resolved and no file is read.
    """
    lines: list[str] = []
    parts, last_gap = _parts(source)
    opens_body = False
    for part in parts:
        first, gap = part.tokens[0].type, part.gaps[0]
        indent = _INDENT if part.is_in_body else ""
        if first == "RBRACE":
            _add_comments(lines, _without_last_lines(gap), _INDENT, "anywhere")
        else:
            gap = gap if part.is_in_body else _with_blank_line(gap, lines)
            _add_comments(lines, gap, indent, "after comments" if opens_body else "anywhere")
        _add_part(lines, part, indent)
        opens_body = part.tokens[-1].type == "LBRACE"
    _add_comments(lines, _without_last_lines(last_gap), "", "anywhere")
    return "".join(f"{line}\n" for line in lines)


def _parts(source: Source) -> tuple[list[_Part], str]:
    """Split the text into parts. Also returns the whitespace and comments after the last one."""
    statements = (s for definition in read_definitions(source) for s in definition.statements)
    starts = {(s.targets[0].line, s.targets[0].column) for s in statements}
    parts: list[_Part] = []
    end = 0
    for token in tokens(source):
        if token.type in _PART_STARTS or (token.line, token.column) in starts:
            parts.append(_Part())
        parts[-1].tokens.append(token)
        parts[-1].gaps.append(source.text[end : token.start_pos])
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


def _add_part(lines: list[str], part: _Part, indent: str) -> None:
    keeps_breaks = any(gap.strip() for gap in part.gaps[1:])
    part = _split_number_lists(part) if keeps_breaks else part
    lines.append(indent + part.tokens[0])
    # `opened` holds the indent of each line whose bracket is still open.
    line_indent, opened = indent, [indent]
    for index, token in enumerate(part.tokens[1:], 1):
        before, gap = part.tokens[index - 1], part.gaps[index]
        if keeps_breaks and "\n" in gap:
            inner = opened[-1] + _INDENT
            _add_comments(lines, gap, inner, "nowhere")
            line_indent = opened[-1] if token.type in (*_CLOSERS, "LBRACE") else inner
            lines.append(line_indent + _token_text(token))
        elif not _is_needless_comma(part, index, keeps_breaks):
            lines[-1] += _space(before, token, is_bracketed=len(opened) > 1) + _token_text(token)
        if token.type in _OPENERS:
            opened.append(line_indent)
        elif token.type in _CLOSERS:
            opened.pop()


def _split_number_lists(part: _Part) -> _Part:
    """Split each list of numbers, which the lexer makes one token, so that its line breaks show."""
    apart = _Part()
    for token, gap in zip(part.tokens, part.gaps, strict=True):
        if token.type != "NUMBERS":
            apart.tokens.append(token)
            apart.gaps.append(gap)
            continue
        for index, (space, text) in enumerate(re.findall(r"(\s*)([][,]|[^][,\s]+)", token)):
            apart.tokens.append(Token(_IN_A_LIST.get(text, "NUMBER"), text))
            apart.gaps.append(space if index else gap)
    return apart


def _is_needless_comma(part: _Part, index: int, keeps_breaks: bool) -> bool:
    """Whether token `index` is a trailing comma to drop. One that ends a line in brackets stays."""
    if part.tokens[index].type != "COMMA":
        return False
    if index + 1 == len(part.tokens):
        return True
    ends_line = keeps_breaks and "\n" in part.gaps[index + 1]
    return part.tokens[index + 1].type in _CLOSERS and not ends_line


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
