"""Writes a graph as a .ir file, and its large constants to safetensors files nearby."""

import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from irc.data.files import PathLike, atomic_write, make_folder, written_together
from irc.ir.graph import Graph
from irc.ir.printer import format_constant, format_file, is_short
from irc.ops.sources import Const, Held


class WeightStore:
    """A folder with a file for each distinct constant, which many saved graphs can share."""

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(os.path.realpath(folder))
        self._written: set[Path] = set()

    def put(self, const: Const) -> Path:
        """Store `const` in a file named after its digest, and return the file's path."""
        path = self.folder / f"{const.digest}.safetensors"
        if path not in self._written:
            make_folder(self.folder)
            _write_weights(path, [const])
            self._written.add(path)
        return path


def weights_path(path: PathLike) -> Path:
    """Return the file in which `save` puts the weights of a graph that it writes to `path`."""
    target = Path(os.path.realpath(path))
    return target.parent / f"{target.stem}.weights.safetensors"


def save(graph: Graph, path: PathLike, store: WeightStore | None = None) -> None:
    """Write `graph`. Its weights go to `store`, or else to `NAME.weights.safetensors` beside it.

    The text refers only to those files, by relative paths, so they can all be moved together.
    """
    beside = weights_path(path)
    weights: list[Const] = []

    def formatted(const: Const) -> str:
        if not isinstance(const.source, Held):
            return format_constant(const)
        if is_short(const):
            return format_constant(Const(type=const.type, source=Held(const.stored)))
        weights.append(const)
        file = store.put(const) if store else beside
        return format_file(os.path.relpath(file, beside.parent), const.digest)

    text = graph.to_text(formatted)
    with written_together():
        with atomic_write(path) as stream:
            stream.write(text.encode())
        if weights and not store:
            _write_weights(beside, weights)


def _write_weights(path: Path, constants: list[Const]) -> None:
    arrays = {const.digest: np.ascontiguousarray(const.stored) for const in constants}
    with atomic_write(path) as stream:
        stream.write(safetensors.numpy.save(arrays))
