"""Text to a tree, by `grammars/ir.lark`, and syntax errors in plain words."""

from __future__ import annotations

import functools
import itertools
import math
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from irc.diagnostics import error, listing
from irc.frontend.text.source import Source
from irc.frontend.text.tree import (
    Argument,
    Definition,
    Literal,
    Statement,
    TypeSyntax,
    Word,
    as_literal,
)
from irc.ir.names import is_unicode
from irc.limits import MAX_NESTING, MAX_NODES, check_node_count

_ESCAPE = re.compile(r"""\\([\\"'`])|\\u\{([0-9a-fA-F]{1,6})\}""")
_UNDECODED = re.compile("[\udc80-\udcff]")
_CALL_OR_NOT_CODE = re.compile(r"""\(|//.*|#.*|"[^"\n]*"|'[^'\n]*'|`[^`\n]*`""")
_MAX_DIGITS = 300  # any more, and an integer is beyond the floats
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


class _Refusal(Exception):
    """An error found inside the parser, which does not know the source: rule, message, offset."""


def read_definitions(source: Source) -> list[Definition]:
    _count_statements(source)
    try:
        definitions: Any = _parser().parse(source.text)
    except _Refusal as refusal:
        rule, message, offset = refusal.args
    except UnexpectedCharacters as failure:
        offset = failure.pos_in_stream or 0
        rule, message = _stray(source.text[offset])
    except UnexpectedToken as failure:
        rule, message, offset = _unexpected(failure, source.text)
    else:
        return list(definitions)
    raise error(rule, message, source.at_offset(offset))


def _count_statements(source: Source) -> None:
    """Refuse too many by their opening parentheses, which is far quicker than parsing them."""
    if source.text.count("(") > MAX_NODES:
        calls = (found for found in _CALL_OR_NOT_CODE.finditer(source.text) if found[0] == "(")
        if excess := next(itertools.islice(calls, MAX_NODES + 1, None), None):
            check_node_count(MAX_NODES + 1, source.at_offset(excess.start()))


@functools.cache
def _parser() -> Lark:
    here = Path(__file__).resolve().parent
    installed, checked_out = here / "ir.lark", here.parents[2] / "grammars" / "ir.lark"
    grammar = (installed if installed.exists() else checked_out).read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", transformer=_TreeBuilder(), postlex=_TokenChecks())


class _TokenChecks(PostLex):
    always_accept = ()

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = 0
        for token in stream:
            kind = token.type
            depth += (kind == "LSQB") - (kind == "RSQB")
            if depth + (kind == "NUMBERS") > MAX_NESTING:
                raise _Refusal("too-deep", f"lists may be {MAX_NESTING} deep", token.start_pos)
            if not token.isascii() and (found := _stray_in(token)):
                raise _Refusal(*found)
            yield token


def _stray_in(token: Token) -> tuple[str, str, int] | None:
    """The error for the first character of a token that has no place in it."""
    if token.type in ("NAME", "FORMAT"):
        strays = (i for i, c in enumerate(token) if not (f"_{c}" if i else c).isidentifier())
        index = next(strays, None)
    else:
        index = match.start() if (match := _UNDECODED.search(token)) else None
    return None if index is None else (*_stray(token[index]), (token.start_pos or 0) + index)


def _stray(character: str) -> tuple[str, str]:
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


def _unexpected(failure: UnexpectedToken, text: str) -> tuple[str, str, int]:
    token = failure.token
    if stray := _stray_in(token):
        return stray
    accepted = failure.accepts
    expected = listing(sorted({_described(terminal) for terminal in accepted}))
    if token.type == "$END":
        return "syntax", f"expected {expected}, but the file ends", len(text.rstrip())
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
    return "syntax", f"expected {expected}, but found '{found}'{hint}", token.start_pos


def _described(terminal: str) -> str:
    return _TERMINALS.get(terminal) or f"'{_parser().get_terminal(terminal).pattern.value}'"


def _unquoted(token: Token) -> str:
    """Any backslash that is not an escape stands for itself, as in a Windows path."""

    def unescape(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        if int(match[2], 16) > sys.maxunicode:
            raise _Refusal("syntax", f"{match[0]} is not a character", token.start_pos)
        return chr(int(match[2], 16))

    return _ESCAPE.sub(unescape, token[1:-1])


def _number(text: str, token: Token) -> int | float:
    if len(text) < _MAX_DIGITS and text.lstrip("+-").isdigit():
        return int(text)
    value = float(text)
    if math.isinf(value) and not text.endswith("inf"):
        raise _Refusal("syntax", "a number here is too large for a float", token.start_pos)
    return value


def _word(token: Any) -> Word:
    text = _unquoted(token) if token.type == "QUOTED_NAME" else token.value
    if not is_unicode(text):
        raise _Refusal("syntax", "a name may hold only Unicode's characters", token.start_pos)
    return Word(text, token.line, token.column)


def _present(children: list[Any]) -> list[Any]:
    return [child for child in children if child is not None]


class _TreeBuilder(Transformer[Token, Any]):
    """A method for each rule of the grammar, called as the rule is reduced."""

    def start(self, children: list[Definition]) -> list[Definition]:
        return children

    def graph(self, children: list[Any]) -> Definition:
        name, *inputs, body = _present(children)
        return Definition(True, name, inputs, *body)

    def operator(self, children: list[Any]) -> Definition:
        name, *inputs, body = _present(children)
        return Definition(False, name, [(word, None) for word in inputs], *body)

    def input(self, children: list[Any]) -> tuple[Word, TypeSyntax]:
        return children[0], self.type(children[1:])

    def body(self, children: list[Any]) -> tuple[list[Statement], list[Word]]:
        statements = [child for child in children if isinstance(child, Statement)]
        return statements, children[len(statements) :]

    def statement(self, children: list[Any]) -> Statement:
        targets, callee, *arguments, type = children
        return Statement(targets, callee, _present(arguments), type)

    def targets(self, children: list[Word]) -> list[Word]:
        return children

    def callee(self, children: list[Any]) -> Word:
        words = _present(children)
        return Word(".".join(word.text for word in words), words[0].line, words[0].column)

    def type(self, children: list[Any]) -> TypeSyntax:
        dtype, dims, format = children
        return TypeSyntax(dtype, dims, format and _word(format))

    def named(self, children: list[Any]) -> Argument:
        return Argument(*children)

    def positional(self, children: list[Any]) -> Argument:
        return Argument(None, children[0])

    def name(self, children: list[Any]) -> Word:
        return _word(children[0])

    def items(self, children: list[Any]) -> Literal:
        bracket, *values = _present(children)
        return Literal(list(map(as_literal, values)), bracket.line, bracket.column)

    def numbers(self, children: list[Any]) -> Literal:
        token = children[0]
        values = [
            _number(text.strip(), token) for text in token[1:-1].rstrip().rstrip(",").split(",")
        ]
        return Literal(values, token.line, token.column)

    def number(self, children: list[Any]) -> Literal:
        return Literal(_number(children[0], children[0]), children[0].line, children[0].column)

    def string(self, children: list[Any]) -> Literal:
        return Literal(_unquoted(children[0]), children[0].line, children[0].column)
