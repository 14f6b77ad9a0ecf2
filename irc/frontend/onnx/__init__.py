"""Imports ONNX models. Each family of operators has its own file of translations (mappings)."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto

from irc.diagnostics import NOWHERE, IrcError, Location, printable
from irc.frontend.onnx import (  # noqa: F401 (importing a family registers its mappings)
    attention,
    contrib,
    control,
    elementwise,
    indexing,
    masks,
    moves,
    products,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
    spectra,
    windows,
)
from irc.frontend.onnx.model import read_model
from irc.frontend.onnx.translation import Model, convert
from irc.ir.graph import Graph


def load_onnx(
    path: str | Path,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    read: Callable[[Path], ModelProto] = read_model,
    inputs: Sequence[str] | None = None,
) -> Graph:
    """Load an ONNX file as a graph. Symbolic dims that `shapes` does not bind become -1."""
    path = Path(path)
    location = Location(str(path))
    try:
        graph = convert(Model(read(path), path, location), shapes, outputs, constants, inputs)
    except IrcError as refusal:
        raise refusal.at(location) from None
    # The file's name is used, because exporters give every graph the same name.
    graph.name = printable(path.stem)
    return graph


def from_model(model: ModelProto, constants: Mapping[str, Any] | None = None) -> Graph:
    """Convert a model in memory to a graph, fixing the inputs that `constants` names."""
    return convert(Model(model, None, NOWHERE), constants=constants)
