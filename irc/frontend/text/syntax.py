"""Parses a whole .ir file, resuming at the next statement after each syntax error."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress

from irc.data.limits import MAX_NODES, MAX_SYNTAX_ERRORS, check_node_count
from irc.diagnostics import Diagnostic, IrcError
from irc.frontend.text.parser import parse
from irc.frontend.text.scanner import part_starts
from irc.frontend.text.source import Source
from irc.frontend.text.syntax_errors import SyntaxFault
from irc.frontend.text.tree import Definition, Statement

_CALL_OR_NOT_CODE = re.compile(r"""\(|//.*|#.*|"[^"\n]*"|'[^'\n]*'|`[^`\n]*`""")


def read_definitions(source: Source) -> list[Definition]:
    """Parse the file's definitions, or raise one `IrcError` with all of its syntax errors."""
    _count_statements(source)
    try:
        return list(parse(source))
    except SyntaxFault as first:
        faults = list(itertools.islice(_faults(source, first), MAX_SYNTAX_ERRORS + 1))
    if len(faults) > MAX_SYNTAX_ERRORS:
        faults.pop()
        faults[-1].message += f" (the search stops here, at {MAX_SYNTAX_ERRORS:,} errors)"
    raise IrcError(*(Diagnostic(f.rule, f.message, source.at_offset(f.offset)) for f in faults))


def salvage_definitions(source: Source) -> list[Definition]:
    """Recover what is possible from a file with syntax errors, by parsing each statement alone."""
    definitions: list[Definition] = []
    offsets = [*(start.offset for start in part_starts(source.text)), len(source.text)]
    for start, end in itertools.pairwise(offsets[:MAX_NODES]):
        with suppress(SyntaxFault):
            part = parse(source, "part", start, end)
            if isinstance(part, Definition):
                definitions.append(part)
            elif definitions and isinstance(part, Statement):
                definitions[-1].statements.append(part)
            elif definitions:
                definitions[-1].results = part
    return definitions


def _faults(source: Source, last: SyntaxFault) -> Iterator[SyntaxFault]:
    """Yield the syntax error `last`, and then all the later ones in the file.

    Parsing restarts at the statement in which an error was found, because the mistake may be in the
    one before: in `a = Relu(x  b = Relu(a)` the parser stops at `b`, whose own statement is valid.
    If that makes no progress, parsing restarts at the next statement.
    """
    yield last
    is_misencoded = last.rule == "encoding"
    starts = itertools.chain(part_starts(source.text), [None])
    for start, following in itertools.pairwise(starts):
        if start is None or not start.offset or (following and following.offset <= last.offset):
            continue
        try:
            parse(source, "rest" if start.is_in_body else "start", start.offset)
            return
        except SyntaxFault as fault:
            if fault.offset > last.offset:
                last = fault
                # A wrong encoding is reported only once, however many bytes it affects.
                if not (is_misencoded and fault.rule == "encoding"):
                    yield fault
                is_misencoded |= fault.rule == "encoding"


def _count_statements(source: Source) -> None:
    """Refuse a file with too many statements, by counting parentheses instead of parsing."""
    if source.text.count("(") > MAX_NODES:
        calls = (found for found in _CALL_OR_NOT_CODE.finditer(source.text) if found[0] == "(")
        if excess := next(itertools.islice(calls, MAX_NODES + 1, None), None):
            check_node_count(MAX_NODES + 1, source.at_offset(excess.start()))
