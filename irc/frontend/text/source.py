"""The text of a .ir file, however it was saved, and places in it."""

import codecs
import os
from pathlib import Path

from irc.diagnostics import IrcError, Location, error
from irc.files import PathLike
from irc.limits import MAX_SOURCE_BYTES

_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    """Bytes that are not UTF-8 become surrogates, so that they do no harm in a comment."""
    file = os.fspath(path)
    try:
        with Path(path).open("rb") as stream:
            too_large = os.fstat(stream.fileno()).st_size > MAX_SOURCE_BYTES
            data = b"" if too_large else stream.read(MAX_SOURCE_BYTES + 1)
    except (OSError, ValueError) as failure:
        reason = getattr(failure, "strerror", None) or failure
        raise error("file-read", f"cannot read this file: {reason}", Location(file)) from None
    if too_large or len(data) > MAX_SOURCE_BYTES:
        raise _too_large(file)
    encoding = _encoding(data)
    text = data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "replace")
    if "\0" in text:
        message = "this is not a text file; a graph is .ir text, or ONNX in a file named .onnx"
        raise error("encoding", message, Location(file))
    return text


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKED_ENCODINGS:
        if data.startswith(mark):
            return encoding
    start = data[:4096]  # unmarked UTF-16 shows in the zero half of each ASCII character
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _too_large(file: str | None) -> IrcError:
    message = (
        f"a graph's text may be {MAX_SOURCE_BYTES >> 20} MiB; keep weights out of it with file="
    )
    return error("file-too-large", message, Location(file))
