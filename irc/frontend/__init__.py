"""Text, ONNX and Python, to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from irc.diagnostics import error
from irc.files import PathLike, check_path

if TYPE_CHECKING:
    from irc.ir.graph import Graph

# Each front end is imported when it is used: lark and onnx are both slow to load.


def is_onnx(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def load(path: PathLike, *, shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """The verified graph of a `.onnx` file, or else of a `.ir` file, with `shapes` bound."""
    check_path(path, "file-read")
    if is_onnx(path):
        from irc.frontend.onnx import load_onnx

        return load_onnx(Path(path), shapes)
    from irc.frontend.text.source import read_text
    from irc.ir.shapes import bind_shapes

    graph = parse(read_text(path), path)
    return graph if shapes is None else bind_shapes(graph, shapes)


def parse(text: str, path: PathLike | None = None) -> Graph:
    """The verified graph of `.ir` text. `path` names it in errors, and anchors `file=`."""
    from irc.frontend.text import Source, parse_source

    if not isinstance(text, str):
        message = f"parse takes text, not a {type(text).__name__}; irc.load reads a file"
        raise error("syntax", message)
    if path is not None:
        check_path(path, "file-read")
    return parse_source(Source(text, path))
