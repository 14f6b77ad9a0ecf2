"""Parses .ir text into a syntax tree with the grammar `grammars/ir.lark`, up to the first error."""

import functools
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lark import Lark, TextSlice, Token, Transformer, UnexpectedCharacters, UnexpectedToken
from lark.lark import PostLex

from irc.data.limits import MAX_NESTING
from irc.frontend.text.source import Source
from irc.frontend.text.syntax_errors import SyntaxFault, stray, stray_in, unexpected
from irc.frontend.text.tree import Argument, Definition, Items, Literal, Statement, TypeSyntax, Word
from irc.ir.names import is_unicode

_ESCAPE = re.compile(r"""\\([\\"'`])|\\u\{([0-9a-fA-F]{1,6})\}""")
_MAX_DIGITS = 300  # Longer integers are parsed as floats, which detects those that are too large.


def parse(source: Source, rule: str = "start", start: int = 0, end: int | None = None) -> Any:
    """Parse the text from `start` to `end` as the grammar's `rule`. Raises `SyntaxFault`."""
    parser = _parser().parse_interactive(TextSlice(source.text, 0, end), rule)  # type: ignore[arg-type]
    # The lexer's position is set directly, as Lark would recount the lines for each error.
    if start:
        place, counter = source.at_offset(start), parser.lexer_thread.state.line_ctr  # type: ignore[union-attr]
        counter.char_pos, counter.line, counter.column = start, place.line or 1, place.column or 1
        counter.line_start_pos = start - counter.column + 1
    try:
        return parser.resume_parse()  # type: ignore[no-untyped-call]
    except UnexpectedCharacters as failure:
        offset = failure.pos_in_stream or 0
        raise stray(source.text[offset], offset) from None
    except UnexpectedToken as failure:
        raise unexpected(failure, failure.token.end_pos or start, _spelling) from None


def tokens(source: Source) -> list[Token]:
    """Return the tokens of a text, which must have no syntax error."""
    return _parser().parse_interactive(source.text, "start").exhaust_lexer()


def pattern(terminal: str) -> str:
    """Return the regular expression of the grammar's terminal of that name."""
    return _parser().get_terminal(terminal).pattern.to_regexp()


def _spelling(terminal: str) -> str:
    return _parser().get_terminal(terminal).pattern.value


@functools.cache
def _parser() -> Lark:
    here = Path(__file__).resolve().parent
    installed, checked_out = here / "ir.lark", here.parents[2] / "grammars" / "ir.lark"
    grammar = (installed if installed.exists() else checked_out).read_text(encoding="utf-8")
    starts = ["start", "rest", "part"]
    return Lark(
        grammar, start=starts, parser="lalr", transformer=_TreeBuilder(), postlex=_TokenChecks()
    )


class _TokenChecks(PostLex):
    always_accept = ()

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = 0
        for token in stream:
            kind = token.type
            depth += (kind == "LSQB") - (kind == "RSQB")
            if depth + (kind == "NUMBERS") > MAX_NESTING:
                raise SyntaxFault("too-deep", f"lists may be {MAX_NESTING} deep", token.start_pos)
            if not token.isascii() and (fault := stray_in(token)):
                raise fault
            yield token


def _unquoted(token: Token) -> str:
    """Strip a token's quotes and decode its escapes. Other backslashes stay, as in paths."""

    def unescape(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        if int(match[2], 16) > sys.maxunicode:
            raise SyntaxFault("syntax", f"{match[0]} is not a character", token.start_pos)
        return chr(int(match[2], 16))

    return _ESCAPE.sub(unescape, token[1:-1])


def _number(text: str, token: Token) -> int | float:
    if len(text) < _MAX_DIGITS and text.lstrip("+-").isdigit():
        return int(text)
    value = float(text)
    if math.isinf(value) and not text.endswith("inf"):
        raise SyntaxFault("syntax", "a number here is too large for a float", token.start_pos)
    return value


def _word(token: Any) -> Word:
    text = _unquoted(token) if token.type == "QUOTED_NAME" else token.value
    if not is_unicode(text):
        raise SyntaxFault("syntax", "a name may hold only Unicode's characters", token.start_pos)
    return Word(text, token.line, token.column)


def _present(children: list[Any]) -> list[Any]:
    return [child for child in children if child is not None]


class _TreeBuilder(Transformer[Token, Any]):
    """Builds the syntax tree. Lark calls the method named after each rule that it reduces."""

    def start(self, children: list[Any]) -> list[Any]:
        return children

    body = rest = results = targets = start

    def definition(self, children: list[Any]) -> Definition:
        definition: Definition = children[0]
        *definition.statements, definition.results = children[1]
        return definition

    def graph(self, children: list[Any]) -> Definition:
        name, *inputs = _present(children)
        return Definition(True, name, inputs, [])

    def operator(self, children: list[Any]) -> Definition:
        name, *parameters = _present(children)
        inputs = [pair for pair in parameters if pair[1] is None]
        return Definition(False, name, inputs, [pair for pair in parameters if pair[1]])

    def parameter(self, children: list[Any]) -> tuple[Any, ...]:
        return tuple(children)

    def input(self, children: list[Any]) -> tuple[Word, TypeSyntax]:
        return children[0], self.type(children[1:])

    def statement(self, children: list[Any]) -> Statement:
        targets, callee, *arguments, type = children
        return Statement(targets, callee, _present(arguments), type)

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

    def items(self, children: list[Any]) -> Items:
        bracket, *values = _present(children)
        return Items(values, bracket.line, bracket.column)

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
