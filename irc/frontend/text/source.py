"""Reads the text of a .ir file in any Unicode encoding, and maps offsets to lines and columns."""

import bisect
import functools
import itertools
import os
from pathlib import Path

from irc.data.files import PathLike, decode_text, read_bytes
from irc.data.limits import MAX_SOURCE_BYTES
from irc.diagnostics import IrcError, Location, error
from irc.frontend.text.tree import Value


class Source:
    def __init__(self, text: str, path: PathLike | None = None) -> None:
        self.file = None if path is None else os.fspath(path)
        if len(text) > MAX_SOURCE_BYTES:
            raise _too_large(self.file)
        self.text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")

    @property
    def folder(self) -> Path:
        """The folder that `file=` paths in the text are relative to."""
        return Path(os.path.realpath(self.file)).parent if self.file else Path.cwd()

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *itertools.accumulate(len(line) + 1 for line in self.lines[:-1])]

    def at(self, line: int, column: int) -> Location:
        return Location(self.file, line, column, self.lines[line - 1])

    def of(self, value: Value) -> Location:
        return self.at(value.line, value.column)

    def at_offset(self, offset: int) -> Location:
        line = bisect.bisect_right(self._line_starts, offset)
        return self.at(line, offset - self._line_starts[line - 1] + 1)

    def offset_of(self, line: int, column: int) -> int:
        return self._line_starts[line - 1] + column - 1


def read_text(path: PathLike) -> str:
    return source_text(source_bytes(path), path)


def source_bytes(path: PathLike) -> bytes:
    if (data := read_bytes(path, MAX_SOURCE_BYTES)) is None:
        raise _too_large(os.fspath(path))
    return data


def source_text(data: bytes, path: PathLike) -> str:
    text = decode_text(data)
    # A NUL anywhere, or a control character at the start, marks a binary file.
    if "\0" in text or "" < text[:1] < "\t":
        message = "this is not a text file; a graph is .ir text, or ONNX in a file named .onnx"
        raise error("encoding", message, Location(os.fspath(path)))
    return text


def _too_large(file: str | None) -> IrcError:
    message = (
        f"a graph's text may be {MAX_SOURCE_BYTES >> 20} MiB; keep weights out of it with file="
    )
    return error("file-too-large", message, Location(file))
