"""Marks the layers that the user names in `keep_float` and `keep_float32`."""

from fnmatch import fnmatchcase

from irc.diagnostics import error, suggestion
from irc.ir.facts import Facts
from irc.ir.graph import Graph
from irc.options import Options
from irc.tensor import DType


def with_kept_layers(graph: Graph, options: Options) -> Graph:
    """Set `kept_in` on the named layers. Whatever the passes make of a layer inherits it."""
    named = {DType.FLOAT16: options.keep_float, DType.FLOAT32: options.keep_float32}
    for dtype, patterns in named.items():
        for pattern in sorted(patterns):
            graph = graph.with_facts(
                dict.fromkeys(_matching(graph, pattern, dtype), Facts(kept_in=dtype))
            )
    return graph


def _matching(graph: Graph, pattern: str, dtype: DType) -> list[str]:
    """The nodes of the layer with this name, or else of the layers that match it as a glob."""
    nodes = graph.computed_nodes()
    origins = {name: node.origin for node in nodes for name in (node.origin, node.name)}
    names = [pattern] if pattern in origins else [n for n in origins if fnmatchcase(n, pattern)]
    if not names:
        hint = suggestion(pattern, origins)
        raise error("unknown-layer", f"there is no layer {pattern} to keep in {dtype}{hint}")
    layers = {origins[name] for name in names}
    return [node.name for node in nodes if node.origin in layers]
