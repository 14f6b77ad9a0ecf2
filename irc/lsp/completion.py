"""Suggests completions at the cursor, from the tokens of the statement typed so far."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from irc.frontend.text import constants
from irc.frontend.text.scanner import part_starts, scan
from irc.frontend.text.tree import Definition, as_literal
from irc.ir.printer import format_name, format_value
from irc.lsp.document import Document, header, values_of
from irc.ops.base import OPERATORS, Op
from irc.ops.sources import Const
from irc.tensor import DType, Format


class Offer(NamedTuple):
    label: str
    kind: Literal["operator", "attribute", "value", "word"]
    detail: str = ""


def offers(document: Document, offset: int) -> list[Offer]:
    tokens, brackets = _typed_so_far(document.source.text, offset)
    if not tokens:
        return []
    last = tokens[-1]
    if last == ":":
        return [Offer(str(dtype), "word") for dtype in DType]
    if last == "]" and ":" in tokens and (not brackets or tokens[0] == "graph"):
        return [Offer(str(format), "word") for format in Format]
    if tokens[0] == "return":
        return list(_values(document, offset))
    if not brackets:
        return list(_operators(document)) if last == "=" else []
    opening = brackets[0]
    if tokens[opening] != "(" or "=" not in tokens[:opening]:
        return []
    callee = document.callee("".join(tokens[tokens.index("=") + 1 : opening]))
    if len(brackets) > 1:
        return list(_own_attributes(document, offset))
    if last == "=":
        return list(_values_for(tokens[-2], callee, document, offset))
    written = {tokens[index - 1] for index in range(opening, len(tokens)) if tokens[index] == "="}
    keys = [offer for offer in _keys(callee) if offer.label not in written]
    return keys if written else [*_values(document, offset), *keys]


def _typed_so_far(text: str, offset: int) -> tuple[list[str], list[int]]:
    """Return the statement's tokens before the word at `offset`, and the indices of open brackets.

    There are none inside a comment, a string or a number.
    """
    start = max((part.offset for part in part_starts(text[:offset])), default=0)
    tokens, brackets = list[str](), list[int]()
    for token in scan(text, start):
        if token.start() >= offset or (token.lastgroup == "name" and token.end() >= offset):
            break
        if token.end() + (token.lastgroup == "comment") > offset:
            return [], []
        if token[0] in ("(", "["):
            brackets.append(len(tokens))
        elif token[0] in (")", "]") and brackets:
            brackets.pop()
        if token.lastgroup != "comment":
            tokens.append("]" if token[0].endswith("]") else token[0])
    return tokens, brackets


def _operators(document: Document) -> Iterator[Offer]:
    for name, definition in document.operators.items():
        yield Offer(format_name(name), "operator", header(definition))
    for name, operator in OPERATORS.items():
        if name != "Data" and "." not in name and name not in document.operators:
            yield Offer(name, "operator", " ".join((operator.__doc__ or "").split()))


def _keys(callee: Definition | type[Op] | None) -> Iterator[Offer]:
    """Offer the names that `callee` accepts as `name=`: its attributes and optional inputs."""
    if isinstance(callee, Definition):
        for word, default in callee.attributes:
            detail = f"by default {format_value(as_literal(default))}"
            yield Offer(format_name(word.text), "attribute", detail)
    elif callee is Const:
        yield from (Offer(name, "attribute") for name in constants.ATTRIBUTES)
    elif callee:
        yield from (Offer(name, "attribute", "an input") for name in callee.signature.optional)
        for name, kind in callee.kinds().items():
            yield Offer(name, "attribute", kind.description)


def _values_for(
    key: str, callee: Definition | type[Op] | None, document: Document, offset: int
) -> Iterator[Offer]:
    if isinstance(callee, Definition):
        if key in (word.text for word, _ in callee.inputs):
            yield from _values(document, offset)
    elif callee and key in callee.signature.names:
        yield from _values(document, offset)
    elif callee and callee is not Const and (kind := callee.kinds().get(key)):
        yield from (Offer(spelling, "word") for spelling in kind.spellings)
    yield from _own_attributes(document, offset)


def _values(document: Document, offset: int) -> Iterator[Offer]:
    if definition := document.definition_at(offset):
        for word in values_of(definition):
            if document.start_of(word) < offset:
                type = document.type_text(word.text, definition)
                yield Offer(format_name(word.text), "value", type)


def _own_attributes(document: Document, offset: int) -> Iterator[Offer]:
    definition = document.definition_at(offset)
    for word, _ in definition.attributes if definition else ():
        yield Offer(format_name(word.text), "value", "an attribute of this operator")
