"""Checks the paths that the commands are given, reads input arrays, and writes the results."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from irc.cli.flags import usage
from irc.data.array_files import read_array, read_arrays
from irc.data.files import atomic_write, is_safetensors, open_regular
from irc.data.pictures import Pixels, is_media, read_pixels
from irc.diagnostics import Location, error, listing, suggestion
from irc.program import Program
from irc.tensor import Array

if TYPE_CHECKING:
    from irc.ir.record import PassRecord


def is_program(path: Path) -> bool:
    """Whether `path` is a compiled program, judging by its suffix or by its first bytes."""
    if path.suffix.lower() == ".npu":
        return True
    try:
        # Pipes are refused, because peeking would consume their data.
        with open_regular(path) as stream:
            return is_safetensors(stream.read(9))
    except OSError:
        return False


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Raise if an output path cannot be written, or would overwrite an input or another output.

    Commands call this first, so that the mistake is reported before any slow work.
    """
    taken = {_identity(path): f"the input {path}" for path in inputs if path}
    for path in filter(None, outputs):
        place = Location(str(path))
        if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a name that is too long)
            raise error("file-write", "cannot write this file: it is a folder", place)
        if not os.path.isdir(path.parent):  # noqa: PTH112
            raise error("file-write", f"cannot write this file: no folder {path.parent}", place)
        if other := taken.get(_identity(path)):
            raise error("usage", f"writing this would destroy {other}; choose another name", place)
        if str(path) != os.devnull:
            taken[_identity(path)] = "another output"


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write_report(
    path: Path,
    program: Program,
    records: Sequence[PassRecord] = (),
    accuracy: Sequence[Mapping[str, Any]] | None = None,
    verification: Mapping[str, Any] | None = None,
) -> None:
    from irc.report.html import render

    write_text(path, render(program, records, accuracy, verification))


class Given(NamedTuple):
    # This is None for a picture or a video, which is read later, when the input's type is known.
    array: Array | None
    file: Path


def read_inputs(items: Iterable[str], names: Collection[str]) -> dict[str, Given]:
    """Load the --input arguments.

    Each is `NAME=FILE`, a file of named arrays, or a single array for a model with one input.
    """
    given: dict[str, Given] = {}
    for item in items:
        name, file = _split(item, names)
        arrays: Mapping[str, Array | None] = {"": None} if is_media(file) else read_arrays(file)
        if name is not None:
            only = len(arrays) == 1
            arrays = {name: next(iter(arrays.values())) if only else read_array(file, name)}
        elif list(arrays) == [""]:
            if len(names) != 1:
                raise usage(
                    f"say which input {file} is, as NAME=FILE; there are {listing(names, 'and')}"
                )
            arrays = dict.fromkeys(names, arrays[""])
        elif not arrays:
            raise usage(f"{file} holds no array")
        for key in (key for key in arrays if key not in names):
            hint = suggestion(key, names) or f"; the inputs are {listing(names, 'and')}"
            raise error("input-name", f"there is no input named {key}{hint}", Location(str(file)))
        if twice := given.keys() & arrays.keys():
            raise usage(f"--input is given twice for {listing(twice, 'and')}")
        given |= {key: Given(array, file) for key, array in arrays.items()}
    return given


def read_media(program: Program, name: str, file: Path) -> Pixels:
    """Read a picture or a video for an input. A program with a step takes all of the frames."""
    shape = list(program.inputs[name].shape)
    if program.stepping and (track := program.stepping.tracks.get(name)):
        shape[track.axis] = -1
    type = program.inputs[name].with_shape(tuple(shape))
    return read_pixels(file, name, type, name in program.bgr_inputs)


def _split(item: str, names: Collection[str]) -> tuple[str | None, Path]:
    """Split `NAME=FILE` into its parts, although a name or a path may itself contain `=`.

    A `~` is expanded here, since shells do not expand it after `NAME=`.
    """
    name = max((name for name in names if item.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in item and not os.path.lexists(item):
        name = item.partition("=")[0]
    file = item if name is None else item[len(name) + 1 :]
    return name, Path(os.path.expanduser(file))  # noqa: PTH111 (pathlib's raises on a bad user)


def check_output_form(path: Path, names: Collection[str]) -> None:
    if path.suffix.lower() == ".npy" and len(names) > 1:
        raise usage(f"a .npy file holds one array, and there are {len(names)} outputs; use .npz")
    if path.suffix.lower() != ".npy" and (cut := [name for name in names if "\0" in name]):
        raise usage(f"a name in a .npz file ends at its first NUL; rename the output {cut[0]}")


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    with atomic_write(path) as stream:
        if path.suffix.lower() == ".npy":
            # np.save gets only a `write` method: given a real file it uses C's stdio, and can miss
            # that the disk is full.
            np.save(SimpleNamespace(write=stream.write), next(iter(arrays.values())))
            return
        # np.savez is avoided because it cannot save an array that is named "file".
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
