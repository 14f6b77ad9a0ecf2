"""Calibration samples, one at a time, from the user's iterable or from files."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from irc.data.array_files import array_shapes, read_pieces
from irc.data.arrays import conform
from irc.diagnostics import Diagnostic, IrcError, error, listing
from irc.options import Calibration
from irc.tensor import Array, Shape, TensorType

_SUFFIXES = (".npy", ".npz")


class Sample(NamedTuple):
    source: str  # for messages: a file, or a place in one or in the iterable
    inputs: dict[str, Array]


class Samples:
    """Each sample is checked as it is read. Files are all checked for their shapes first.

    An unknown dim is time, and may have any length. A sample may also hold what is `ignored`.
    """

    def __init__(
        self,
        calibration: Calibration,
        types: Mapping[str, TensorType],
        ignored: Collection[str] = (),
    ) -> None:
        self._types, self._ignored = types, ignored
        self._given: Iterable[tuple[str, Any]]
        self.total: int | None
        if isinstance(calibration, str | os.PathLike):
            files = {path: self._count(path) for path in _files(Path(calibration))}
            self.total = sum(files.values())
            self._given = (each for file in files.items() for each in self._read(*file))
        elif isinstance(calibration, Mapping | np.ndarray) or not isinstance(calibration, Iterable):
            kind = type(calibration).__name__
            message = (
                f"calibration must be a path, or a list or iterator of input dicts, not {kind}"
            )
            raise error("calibration-type", message)
        else:
            self.total = len(calibration) if isinstance(calibration, Sized) else None
            self._given = ((f"calibration sample {i}", x) for i, x in enumerate(calibration))

    def __iter__(self) -> Iterator[Sample]:
        source = None
        for source, given in self._given:
            if isinstance(given, Mapping):
                given = {name: x for name, x in given.items() if name not in self._ignored}
            try:
                inputs = conform(given, self._types)
            except IrcError as refusal:
                named = (Diagnostic(d.rule, f"{source}: {d.message}") for d in refusal.diagnostics)
                raise IrcError(*named) from None
            for name, array in inputs.items():
                if not np.isfinite(self._types[name].dtype.widen(array)).all():
                    message = f"{source}: the input {name} holds a NaN or an infinity"
                    raise error("calibration-value", message)
            yield Sample(source, inputs)
        if source is None:
            raise error("calibration-empty", "the calibration data holds no samples")

    def _keys(self, path: Path, held: Iterable[str]) -> dict[str, str]:
        """For each input, its array's name in the file. A lone array needs no name."""
        held = list(held)
        if len(held) == len(self._types) == 1:
            return dict(zip(self._types, held, strict=True))
        if not self._types.keys() <= set(held):
            has = "one unnamed array" if held == [""] else listing(held, "and")
            needs = listing(self._types, "and")
            raise error("input-name", f"{path} holds {has}; expected a .npz file with {needs}")
        return {name: name for name in self._types}

    def _wanted(self, name: str, held: Shape) -> Shape:
        shape = self._types[name].shape
        given = ((1,) * len(shape) + held)[len(held) :]
        return tuple(own if dim < 0 else dim for dim, own in zip(shape, given, strict=True))

    def _count(self, path: Path) -> int:
        shapes = array_shapes(path)
        counts = set()
        for name, key in self._keys(path, shapes).items():
            if (count := _samples_in(shapes[key], self._wanted(name, shapes[key]))) is None:
                message = f"{path}: the input {name} has the shape {list(shapes[key])}"
                raise error("input-shape", f"{message}; expected {self._types[name]}, or a stack")
            counts.add(count)
        if len(counts) > 1:
            message = f"{path}: its arrays hold {listing(sorted(counts), 'and')} samples"
            raise error("input-shape", message)
        if counts == {0}:
            raise error("calibration-empty", f"{path} holds no samples")
        return counts.pop()

    def _read(self, path: Path, count: int) -> Iterator[tuple[str, dict[str, Array]]]:
        shapes = array_shapes(path)
        keys = self._keys(path, shapes)
        readers = [
            read_pieces(path, key, self._wanted(name, shapes[key])) for name, key in keys.items()
        ]
        for index, arrays in enumerate(zip_longest(*readers)):
            source = f"{path}, sample {index}" if count > 1 else str(path)
            yield source, dict(zip(keys, arrays, strict=True))


def _files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = [f for f in path.iterdir() if f.suffix.lower() in _SUFFIXES and f.name[0] != "."]
    except OSError as failure:
        raise error("file-read", f"cannot read {path}: {failure.strerror}") from None
    if not files:
        raise error("calibration-empty", f"the folder {path} holds no .npy or .npz file")
    return sorted(files)


def _samples_in(held: Shape, wanted: Shape) -> int | None:
    """One sample, with or without a batch axis of 1; or many, on a new axis or the batch axis."""
    is_whole = held == wanted or (1, *held) == wanted or (held and held[1:] == wanted)
    on_batch = held and wanted and held[1:] == wanted[1:] and held[0] % max(wanted[0], 1) == 0
    return math.prod(held) // max(math.prod(wanted), 1) if is_whole or on_batch else None
