"""The front ends, which turn .ir text, ONNX, PyTorch and Python calls into a `Graph`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from irc.data.files import PathLike, check_path
from irc.diagnostics import IrcError, caller_location, error

if TYPE_CHECKING:
    from irc.ir.graph import Graph

# Each front end is imported when it is used: lark and onnx are both slow to load.


def is_imported(path: PathLike) -> bool:
    """Whether `path` is an ONNX or PyTorch file, as opposed to .ir text."""
    return Path(path).suffix.lower() in (".onnx", ".pt2")


def load(
    path: PathLike,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """Load and verify a graph from a `.onnx`, `.pt2` or `.ir` file.

    `shapes` gives sizes to the inputs' unknown dims. `inputs` and `outputs` name the values at
    which the graph starts and ends. `constants` replaces the named inputs by fixed arrays.
    """
    check_path(path, "file-read")
    if is_imported(path):
        from irc.frontend.onnx import load_onnx
        from irc.frontend.onnx.model import read_model
        from irc.frontend.pytorch import export_file

        read = export_file if Path(path).suffix.lower() == ".pt2" else read_model
        return load_onnx(Path(path), shapes, outputs, constants, read, inputs)
    from irc.frontend.boundary import with_boundary
    from irc.frontend.foreign import foreign_format
    from irc.frontend.text.source import read_text

    try:
        graph = parse(read_text(path), path)
    except IrcError as refusal:
        is_file = os.path.isfile(path)  # noqa: PTH113 (pathlib raises on a name that is too long)
        raise (is_file and foreign_format(Path(path))) or refusal from None
    return with_boundary(graph, shapes, inputs, outputs, constants)


def from_torch(
    module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """Export a `torch.nn.Module` in evaluation mode, called as `module(*args, **kwargs)`.

    `dynamic_shapes` leaves dims unknown, as `torch.export` takes it: `{"x": {0: "batch"}}`.
    Outputs are named after the keys or fields that the module returns, if it returns any.
    """
    from irc.frontend.onnx.translation import Model, convert
    from irc.frontend.pytorch import export_module, with_named_outputs

    location = caller_location()
    try:
        proto = with_named_outputs(export_module(module, args, kwargs, dynamic_shapes))
        graph = convert(Model(proto, None, location), None, outputs, constants)
    except IrcError as refusal:
        raise refusal.at(location) from refusal.__cause__
    graph.name = type(module).__name__
    return graph


def parse(text: str, path: PathLike | None = None) -> Graph:
    """Parse and verify .ir text.

    `path` is used in errors, and `file=` is relative to its folder.
    """
    from irc.frontend.text import Source, parse_source

    if not isinstance(text, str):
        message = f"parse takes text, not a {type(text).__name__}; irc.load reads a file"
        raise error("syntax", message)
    if path is not None:
        check_path(path, "file-read")
    return parse_source(Source(text, path))
