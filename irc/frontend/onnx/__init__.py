"""ONNX models as graphs. Each family of operators has a file of mappings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto

from irc.diagnostics import NOWHERE, IrcError, Location, printable
from irc.frontend.onnx import (  # noqa: F401 (importing a family registers its mappings)
    borders,
    elementwise,
    linear,
    moves,
    norms,
    quantization,
    reductions,
    resampling,
    windows,
)
from irc.frontend.onnx.importer import Importer
from irc.frontend.onnx.model import read_model
from irc.ir.graph import Graph
from irc.tensor import Array


def load_onnx(path: str | Path, shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """The graph of a model file. The symbolic dims that `shapes` leaves unbound are -1."""
    path = Path(path)
    location = Location(str(path))
    try:
        graph = Importer(read_model(path), {}, path.parent, location).run(
            {} if shapes is None else shapes
        )
    except IrcError as refusal:
        raise refusal.at(location) from None
    graph.name = printable(path.stem)  # exporters give every graph the same name
    return graph


def from_model(model: ModelProto, constants: Mapping[str, Array] | None = None) -> Graph:
    """The graph of a model in memory, with the inputs named in `constants` fixed."""
    return Importer(model, constants or {}, None, NOWHERE).run({})
