"""The graph after each pass, as files that are themselves valid input."""

from pathlib import Path

from irc.diagnostics import Location, error
from irc.files import PathLike, check_path
from irc.ir.graph import Graph
from irc.ir.save import WeightStore, save


class Dumps:
    """Writes `NN-name.ir` in turn. All of them share one copy of each weight, under `weights/`."""

    def __init__(self, folder: PathLike) -> None:
        check_path(folder, "file-write")
        self._folder = Path(folder)
        self._store = WeightStore(self._folder / "weights")
        self._count = 0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as failure:
            message = f"cannot make this folder: {failure.strerror}"
            raise error("file-write", message, Location(str(folder))) from None

    def write(self, name: str, graph: Graph) -> None:
        save(graph, self._folder / f"{self._count:02}-{name}.ir", self._store)
        self._count += 1
