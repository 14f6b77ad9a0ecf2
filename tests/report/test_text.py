"""Views for a terminal, and for a pipe."""

import io

from rich.console import Console

import irc
from irc.report.summary import summary_view
from irc.report.text import Table


def lines(view, terminal=False):
    console = Console(file=io.StringIO(), force_terminal=terminal, color_system=None, width=999)
    console.print(view)
    return [line.rstrip() for line in console.file.getvalue().splitlines()]


def test_a_pipe_gets_the_columns_that_a_wide_terminal_does():
    table = Table((">#", "layer", ">time"), [("1", "卷积层卷", ""), ("100", "[b]", "2.5 ms")])
    assert lines(table) == lines(table, terminal=True)
    assert lines(table)[2] == "  100  [b]       2.5 ms"


def test_the_summary_counts_the_host_layers_that_it_does_not_name():
    summary = irc.compile(irc.parse("graph g(x: int8[1]) { return x }")).summary()
    steps = [{"name": f"n{n}", "operator": "Log", "reason": "why"} for n in range(3000)]
    text = "\n".join(lines(summary_view(summary | {"host_steps": steps})))
    assert "n6, n7 and 2,992 more: why" in text
