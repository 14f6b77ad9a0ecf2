"""Dumps the graph after each pass as a `.ir` file that irc can read again, with an index."""

import re
from collections import Counter
from pathlib import Path

from irc.data.files import PathLike, atomic_write, make_folder
from irc.diagnostics import listing
from irc.ir.graph import Graph
from irc.ir.printer import format_facts
from irc.ir.save import WeightStore, save

INDEX = "index.txt"
_NO_CHANGE = "no change"


class Dumps:
    """Writes numbered `NN-name.ir` files. They share one copy of each weight, under `weights/`."""

    def __init__(self, folder: PathLike, changed_only: bool = False) -> None:
        make_folder(folder)
        self._folder = Path(folder)
        self._changed_only = changed_only
        self._store = WeightStore(self._folder / "weights")
        self._last: Graph | None = None
        self._index: list[str] = []

    def write(self, name: str, graph: Graph) -> None:
        """Dump the graph, and rewrite the index so it is complete even if the next pass fails."""
        stem = f"{len(self._index):02}-{name}"
        change = "" if self._last is None else _change(self._last, graph)
        is_written = change != _NO_CHANGE or not self._changed_only
        if is_written:
            save(graph, self._folder / f"{stem}.ir", self._store)
        self._last = graph
        entry = f"{stem}.ir" if is_written else stem
        self._index.append(f"{entry:<32} {len(graph):>6}  {change}".rstrip())
        with atomic_write(self._folder / INDEX) as stream:
            heading = f"{'Dump':<32} {'Nodes':>6}  Change"
            stream.write("\n".join([heading, *self._index, ""]).encode())


def _change(before: Graph, after: Graph) -> str:
    """Summarize what a pass changed, such as `removed 2 Relu; changed 1 Conv3D`.

    Nodes are matched by name and operator.
    """
    if after is before:
        return _NO_CHANGE
    if after == before:
        return _new_facts(before, after)
    old, new = ({(node.name, node.op.name): node for node in graph} for graph in (before, after))
    groups = {
        "removed": [key for key in old if key not in new],
        "added": [key for key in new if key not in old],
        "changed": [key for key in new if key in old and old[key] != new[key]],
    }
    counts = {verb: Counter(operator for _, operator in keys) for verb, keys in groups.items()}
    phrases = [
        f"{verb} {listing((f'{n} {operator}' for operator, n in count.most_common()), 'and')}"
        for verb, count in counts.items()
        if count
    ]
    return "; ".join(phrases) or "changed the inputs or outputs"


def _new_facts(before: Graph, after: Graph) -> str:
    """Summarize a pass that left every node as it was, but may have changed their facts."""
    pairs = ((node, before[node.name].facts, node.facts) for node in after)
    changed = [(n, old, new) for n, old, new in pairs if format_facts(old) != format_facts(new)]
    places = Counter(new.side for _, old, new in changed if new.side != old.side)
    if places:
        return "placed " + listing((f"{n} as {place}" for place, n in places.items()), "and")
    counts = Counter(node.op.name for node, _, _ in changed).most_common()
    annotated = listing((f"{n} {operator}" for operator, n in counts), "and")
    return f"annotated {annotated}" if changed else _NO_CHANGE


def could_replace(folder: Path, file: Path) -> bool:
    """Whether dumping to `folder` could overwrite `file`."""
    file = file.resolve()
    is_ours = file.name == INDEX or bool(re.fullmatch(r"\d\d-.*\.ir", file.name))
    return file.parent == folder.resolve() and is_ours
