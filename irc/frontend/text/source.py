"""The text of a .ir file, however it was saved, and places in it."""

import os
from pathlib import Path

from irc.diagnostics import IrcError, Location, error
from irc.files import PathLike, decode_text, read_bytes
from irc.limits import MAX_SOURCE_BYTES


class Source:
    def __init__(self, text: str, path: PathLike | None = None) -> None:
        self.file = None if path is None else os.fspath(path)
        if len(text) > MAX_SOURCE_BYTES:
            raise _too_large(self.file)
        self.text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
        self._lines: list[str] = []

    @property
    def folder(self) -> Path:
        """What `file=` is relative to."""
        return Path(os.path.realpath(self.file)).parent if self.file else Path.cwd()

    def at(self, line: int, column: int) -> Location:
        self._lines = self._lines or self.text.split("\n")
        return Location(self.file, line, column, self._lines[line - 1])

    def at_offset(self, offset: int) -> Location:
        line_start = self.text.rfind("\n", 0, offset) + 1
        return self.at(self.text.count("\n", 0, offset) + 1, offset - line_start + 1)


def read_text(path: PathLike) -> str:
    file = os.fspath(path)
    if (data := read_bytes(path, MAX_SOURCE_BYTES)) is None:
        raise _too_large(file)
    text = decode_text(data)
    if "\0" in text:
        message = "this is not a text file; a graph is .ir text, or ONNX in a file named .onnx"
        raise error("encoding", message, Location(file))
    return text


def _too_large(file: str | None) -> IrcError:
    message = (
        f"a graph's text may be {MAX_SOURCE_BYTES >> 20} MiB; keep weights out of it with file="
    )
    return error("file-too-large", message, Location(file))
