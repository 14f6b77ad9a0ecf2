"""The .ir front end: `syntax` parses, `resolve` looks up names and `inline` builds the graph."""

from irc.diagnostics import warn
from irc.frontend.text.inline import inline
from irc.frontend.text.resolve import resolve
from irc.frontend.text.source import Source
from irc.frontend.text.syntax import read_definitions
from irc.ir.graph import Graph

__all__ = ["Source", "parse_source"]


def parse_source(source: Source) -> Graph:
    module = resolve(read_definitions(source), source)
    graph = inline(module)
    for warning in dict.fromkeys(module.warnings):
        warn(warning)
    return graph
