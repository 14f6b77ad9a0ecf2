"""Writes a graph in Graphviz's DOT language."""

from typing import Any

from irc.diagnostics import printable
from irc.ir.graph import Graph, Node
from irc.ir.printer import format_value
from irc.ops.sources import Const, Data
from irc.report.text import head

_LONGEST_LINE = 120  # Graphviz refuses strings of 16 KB, and boxes wider than 65,535 points.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "<": "&lt;", ">": "&gt;"})


def to_dot(graph: Graph) -> str:
    """Return DOT text with a box for each node, giving its name, operator, attributes and type."""
    ids = {node.name: f"n{index}" for index, node in enumerate(graph)}
    lines = [
        f"label={_label(graph.name)}",
        "labelloc=t",
        'fontname="Helvetica"',
        'node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=10]',
        'edge [color="#667085", fontname="Helvetica", fontsize=9]',
    ]
    for node in graph:
        lines.append(f"{ids[node.name]} [{_appearance(graph, node)}]")
        roles = node.op.signature.names
        for position, operand in enumerate(node.inputs):
            if operand is not None:
                role = roles[position] if len(node.inputs) <= len(roles) else str(position)
                label = f" [label={_label(role)}]" if len(node.inputs) > 1 else ""
                lines.append(f"{ids[operand]} -> {ids[node.name]}{label}")
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _appearance(graph: Graph, node: Node[Any]) -> str:
    attributes = {} if isinstance(node.op, Const | Data) else node.op.attributes()
    formatted = (f"{name}={format_value(value)}" for name, value in attributes.items())
    label = _label(node.name, node.op.name, *formatted, str(node.type))
    if isinstance(node.op, Data) or graph.is_output(node.name):
        fill = "#fde9c8"
    else:
        fill = "#f2f4f7" if graph.is_constant(node.name) else "#dbe8fd"
    return f'label={label}, fillcolor="{fill}"'


def _label(*lines: str) -> str:
    """Quote lines as a DOT label, escaping backslashes and HTML entities."""
    cut = (head(printable(line), _LONGEST_LINE) for line in lines)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in cut) + '"'
