"""Analyzes an open .ir file, which may be incomplete, and answers queries by text position."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from irc.diagnostics import Diagnostic, IrcError, listing
from irc.frontend.text.inline import inline
from irc.frontend.text.operator_help import operator_help
from irc.frontend.text.resolve import Body, resolve
from irc.frontend.text.scanner import scan
from irc.frontend.text.source import Source
from irc.frontend.text.syntax import read_definitions, salvage_definitions
from irc.frontend.text.tree import Definition, Statement, Word, as_literal, words_in
from irc.ir.printer import format_name, format_value
from irc.ops.base import Op
from irc.ops.registry import operator_named
from irc.tensor import TensorType

# The most types that are shown for a value in a user's operator with many call sites.
_MOST_TYPES = 4


@dataclass(frozen=True)
class Mention:
    """A name in the text, with its declaration and the description that hovering shows."""

    word: Word
    declaration: Word | None  # Where the name is declared, or None for a built-in.
    description: str  # The hover text, in Markdown.


class Document:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.diagnostics: list[Diagnostic] = []
        warnings: list[Diagnostic] = []
        self._types: dict[tuple[object, ...], dict[TensorType, None]] = defaultdict(dict)
        try:
            self.definitions = read_definitions(source)
        except IrcError as refusal:
            self.diagnostics = refusal.diagnostics
            self.definitions = salvage_definitions(source)
        try:
            module = resolve(self.definitions, source)
            warnings = module.warnings
            inline(module, self._observe)
        except IrcError as refusal:
            self.diagnostics = self.diagnostics or refusal.diagnostics
        self.diagnostics += dict.fromkeys(warnings)
        self.operators = {d.name.text: d for d in reversed(self.definitions) if not d.is_graph}

    def _observe(self, body: Body, name: str, type: TensorType) -> None:
        self._types[body.location.line, body.location.column, name][type] = None

    def start_of(self, word: Word) -> int:
        return self.source.offset_of(word.line, word.column)

    def end_of(self, start: int) -> int:
        """Return the end offset of the token at `start`. A dotted name counts as one token."""
        text, end = self.source.text, start
        for token in scan(text, start):
            if token.start() > end or (end > start and "." not in (token[0], text[end - 1])):
                break
            end = token.end()
        return end

    def definition_at(self, offset: int) -> Definition | None:
        index = bisect.bisect_right(self.definitions, offset, key=lambda d: self.start_of(d.name))
        return self.definitions[index - 1] if index else None

    def callee(self, name: str) -> Definition | type[Op] | None:
        try:
            return self.operators.get(name) or operator_named(name)
        except IrcError:
            return None

    def mention_at(self, offset: int) -> Mention | None:
        """Return the name under the cursor, or the one that ends just before the cursor."""
        if (definition := self.definition_at(offset)) is None:
            return None
        before = [pair for pair in _words(definition) if self.start_of(pair[0]) <= offset]
        word, statement = max(before, key=lambda pair: self.start_of(pair[0]))
        if offset > self.end_of(self.start_of(word)):
            return None
        if word is definition.name:
            return Mention(word, word, _code(header(definition)))
        if statement and word is statement.callee:
            return self._operator(statement, definition)
        if statement and any(word is argument.name for argument in statement.arguments):
            callee = self.callee(statement.callee.text)
            if isinstance(callee, Definition):
                return self._local(word, callee)
            return Mention(word, None, operator_help(callee, only=word.text)) if callee else None
        return self._local(word, definition)

    def type_text(self, name: str, definition: Definition) -> str:
        """Format the type of the value `name`, or return "" if it is unknown.

        A value inside a user's operator may have a different type at each call; all are listed.
        """
        types = self._types.get((definition.name.line, definition.name.column, name))
        return listing(types, most=_MOST_TYPES) if types else ""

    def _operator(self, statement: Statement, definition: Definition) -> Mention | None:
        callee = self.callee(statement.callee.text)
        results = _code("\n".join(self._typed(word, definition) for word in statement.targets))
        if isinstance(callee, Definition):
            return Mention(statement.callee, callee.name, f"{results}\n\n{_code(header(callee))}")
        if callee is None:
            return None
        return Mention(statement.callee, None, f"{results}\n\n{operator_help(callee)}")

    def _local(self, word: Word, definition: Definition) -> Mention | None:
        for name, default in definition.attributes:
            if name.text == word.text:
                return Mention(
                    word, name, _code(f"{name.text}={format_value(as_literal(default))}")
                )
        declaration = next((name for name in values_of(definition) if name.text == word.text), None)
        if declaration is None:
            return None
        return Mention(word, declaration, _code(self._typed(word, definition)))

    def _typed(self, word: Word, definition: Definition) -> str:
        return f"{format_name(word.text)}: {self.type_text(word.text, definition) or 'unknown'}"


def values_of(definition: Definition) -> list[Word]:
    targets = (word for statement in definition.statements for word in statement.targets)
    return [*(word for word, _ in definition.inputs), *targets]


def header(definition: Definition) -> str:
    inputs = (format_name(word.text) for word, _ in definition.inputs)
    attributes = (
        f"{format_name(w.text)}={format_value(as_literal(d))}" for w, d in definition.attributes
    )
    keyword = "graph" if definition.is_graph else "op"
    return f"{keyword} {format_name(definition.name.text)}({', '.join([*inputs, *attributes])})"


def _words(definition: Definition) -> Iterator[tuple[Word, Statement | None]]:
    """Yield each name that occurs in `definition`, with its statement if it is in one."""
    yield from ((word, None) for word in (definition.name, *definition.results))
    yield from ((word, None) for word, _ in definition.inputs)
    for name, default in definition.attributes:
        yield from ((word, None) for word in (name, *words_in(default)))
    for statement in definition.statements:
        keys = filter(None, (argument.name for argument in statement.arguments))
        used = (word for value in statement.values for word in words_in(value))
        for word in (*statement.targets, statement.callee, *keys, *used):
            yield word, statement


def _code(text: str) -> str:
    return f"```ir\n{text}\n```"
