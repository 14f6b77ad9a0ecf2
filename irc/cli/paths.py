"""Checks and writes the files that the commands are given."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from irc.data.files import atomic_write, is_safetensors, open_regular
from irc.diagnostics import Location, error

if TYPE_CHECKING:
    from irc.ir.record import PassRecord
    from irc.program import Program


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
