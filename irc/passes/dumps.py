"""The graph after each pass, as files that are themselves valid input."""

import re
from pathlib import Path

from irc.files import PathLike, make_folder
from irc.ir.graph import Graph
from irc.ir.save import WeightStore, save


class Dumps:
    """Writes `NN-name.ir` in turn. All of them share one copy of each weight, under `weights/`."""

    def __init__(self, folder: PathLike) -> None:
        make_folder(folder)
        self._folder = Path(folder)
        self._store = WeightStore(self._folder / "weights")
        self._count = 0

    def write(self, name: str, graph: Graph) -> None:
        save(graph, self._folder / f"{self._count:02}-{name}.ir", self._store)
        self._count += 1


def could_replace(folder: Path, file: Path) -> bool:
    """Whether dumps to `folder` could be written over `file`."""
    file = file.resolve()
    return file.parent == folder.resolve() and bool(re.fullmatch(r"\d\d-.*\.ir", file.name))
