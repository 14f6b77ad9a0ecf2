"""Reads calibration samples one at a time, from the user's iterable or from files."""

import math
import os
import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from irc.data.array_files import array_shapes, read_pieces
from irc.data.arrays import conform
from irc.data.pictures import media_files, pixel_samples
from irc.diagnostics import Diagnostic, IrcError, error, listing
from irc.ir.graph import Graph
from irc.ir.steps import interface, stepping_of
from irc.options import Calibration, Options
from irc.passes.precision.evaluator import Trial
from irc.passes.quantization.encoding import has_quantized_values
from irc.stepping.sequencer import Sequencer
from irc.stepping.timing import Stepping
from irc.tensor import Array, Shape, TensorType, ceil_div

_SUFFIXES = (".npy", ".npz")
_SEQUENCE = 256  # A graph with states runs this many samples in a row, starting from zeros.


class Sample(NamedTuple):
    source: str  # where the sample came from, for messages
    inputs: dict[str, Array]


class Spool:
    """Makes a one-shot iterator of samples rereadable, by saving them to a temporary file."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._file, self._starts = tempfile.TemporaryFile(), []  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for index, item in enumerate(source):
            self._starts.append(self._file.tell())
            try:
                pickle.dump(dict(item) if isinstance(item, Mapping) else item, self._file)
            except (pickle.PicklingError, TypeError, AttributeError, OSError) as failure:
                message = f"cannot keep calibration sample {index}: {failure}"
                raise error("calibration-type", message) from None

    def __iter__(self) -> Iterator[Any]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)


def rereadable(options: Options) -> Options:
    """The options with samples that several passes can read, even if they come from a generator."""
    given = options.calibration
    is_stored = isinstance(given, Sequence | Mapping | np.ndarray | Spool)
    if is_stored or not isinstance(given, Iterable):
        return options
    return replace(options, calibration=Spool(given))


def sample_trials(graph: Graph, options: Options) -> Iterator[Trial]:
    """The user's samples, if there are any, as inputs for the steps of this graph.

    For a graph that has states and no time axis, a run of samples makes one sequence.
    """
    if options.calibration is None or has_quantized_values(graph):
        return
    stepping, types = stepping_of(graph) or Stepping(), interface(graph)
    samples = Samples(
        options.calibration, Sequencer(stepping, *types).types, stepping.states, options
    )
    unread, length = iter(samples), _SEQUENCE if stepping.states and not stepping.tracks else 1
    while run := list(islice(unread, length)):
        sequencer = Sequencer(stepping, *types)
        turns = [turn for x in run for turn in sequencer.push(sequencer.checked(x.inputs))]
        if steps := [turn.inputs for turn in chain(turns, sequencer.finish())]:
            total = samples.total and ceil_div(samples.total, length)
            yield Trial(run[0].source, steps, total=total)


class Samples:
    """An iterable of checked samples. The shapes in all files are checked before any is read.

    An unknown dim is time, and may have any length. A sample may also hold the `ignored` names.
    """

    def __init__(
        self,
        calibration: Calibration,
        types: Mapping[str, TensorType],
        ignored: Collection[str] = (),
        options: Options | None = None,
    ) -> None:
        self._types, self._ignored, self._options = types, ignored, options or Options()
        self._given: Iterable[tuple[str, Any]]
        self.total: int | None
        if isinstance(calibration, str | os.PathLike) and (media := media_files(Path(calibration))):
            self.total, self._given = None, self._pixels(media)
        elif isinstance(calibration, str | os.PathLike):
            counts, stacks = zip(*map(self._stack, _files(Path(calibration))), strict=True)
            self.total, self._given = sum(counts), chain(*stacks)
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
        is_empty = True
        for source, given in self._given:
            if isinstance(given, Mapping):
                given = {name: x for name, x in given.items() if name not in self._ignored}
            try:
                inputs = conform(given, self._types)
            except IrcError as refusal:
                if self._options.has_other_shapes and refusal.diagnostics[0].rule == "input-shape":
                    continue
                named = (Diagnostic(d.rule, f"{source}: {d.message}") for d in refusal.diagnostics)
                raise IrcError(*named) from None
            for name, array in inputs.items():
                if not np.isfinite(self._types[name].dtype.widen(array)).all():
                    message = f"{source}: the input {name} holds a NaN or an infinity"
                    raise error("calibration-value", message)
            is_empty = False
            yield Sample(source, inputs)
        if is_empty:
            types = listing((f"{name}: {type}" for name, type in self._types.items()), "and")
            raise error("calibration-empty", f"the calibration data holds no samples for {types}")

    def _pixels(self, files: list[Path]) -> Iterator[tuple[str, dict[str, Array]]]:
        if len(self._types) != 1:
            message = f"pictures give one input, and the graph has {listing(self._types, 'and')}"
            raise error("input-name", f"{message}; fix the others with --const, or use .npz files")
        [(name, type)] = self._types.items()
        for source, pixels in pixel_samples(files, name, type, name in self._options.bgr_inputs):
            yield source, {name: pixels}

    def _keys(self, path: Path, held: Iterable[str]) -> dict[str, str]:
        """The name of each input's array in the file. A lone array needs no name."""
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

    def _stack(self, path: Path) -> tuple[int, Iterable[tuple[str, dict[str, Array]]]]:
        """Count the samples in a file from its headers, and return them to be read lazily."""
        shapes, counts, pieces = array_shapes(path), set(), {}
        for name, key in self._keys(path, shapes).items():
            wanted = self._wanted(name, shapes[key])
            if (count := _samples_in(shapes[key], wanted)) is None:
                if self._options.has_other_shapes:
                    return 0, ()
                message = f"{path}: the input {name} has the shape {list(shapes[key])}"
                raise error("input-shape", f"{message}; expected {self._types[name]}, or a stack")
            counts.add(count)
            pieces[name] = read_pieces(path, key, wanted)
        if len(counts) > 1:
            message = f"{path}: its arrays hold {listing(sorted(counts), 'and')} samples"
            raise error("input-shape", message)
        if not (count := counts.pop()):
            raise error("calibration-empty", f"{path} holds no samples")
        return count, (
            (
                f"{path}, sample {index}" if count > 1 else str(path),
                dict(zip(pieces, x, strict=True)),
            )
            for index, x in enumerate(zip_longest(*pieces.values()))
        )


def _files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = [f for f in path.iterdir() if f.suffix.lower() in _SUFFIXES and f.name[0] != "."]
    except OSError as failure:
        raise error("file-read", f"cannot read {path}: {failure.strerror}") from None
    if not files:
        raise error(
            "calibration-empty", f"the folder {path} holds no .npy or .npz file, picture or video"
        )
    return sorted(files)


def _samples_in(held: Shape, wanted: Shape) -> int | None:
    """Count the samples in an array of shape `held`, or return None if it does not fit `wanted`.

    They may be stacked on a new axis or on the batch axis. A single sample may omit a batch of 1.
    """
    is_whole = held == wanted or (1, *held) == wanted or (held and held[1:] == wanted)
    on_batch = held and wanted and held[1:] == wanted[1:] and held[0] % max(wanted[0], 1) == 0
    return math.prod(held) // max(math.prod(wanted), 1) if is_whole or on_batch else None
