"""Reading text however it was saved, and writing so that a failure leaves the old file whole."""

import codecs
import os
import reprlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from irc.diagnostics import Location, error

PathLike: TypeAlias = str | os.PathLike[str]


_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def check_path(path: object, rule: str) -> None:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or "\0" in name:
        raise error(rule, f"expected a path, not {reprlib.repr(path)}")


def read_bytes(path: PathLike, limit: int) -> bytes | None:
    """None if the file holds more than `limit` bytes."""
    try:
        with Path(path).open("rb") as stream:
            if os.fstat(stream.fileno()).st_size > limit:
                return None
            data = stream.read(limit + 1)
    except (OSError, ValueError) as failure:
        message = f"cannot read this file: {getattr(failure, 'strerror', None) or failure}"
        raise error("file-read", message, Location(os.fspath(path))) from None
    return data if len(data) <= limit else None


def decode_text(data: bytes) -> str:
    """Bytes that are not UTF-8 become surrogates, so that they do no harm in a comment."""
    encoding = _encoding(data)
    return data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "replace")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKED_ENCODINGS:
        if data.startswith(mark):
            return encoding
    start = data[:4096]  # unmarked UTF-16 shows in the zero half of each ASCII character
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A stream whose bytes replace `path` only if the block ends well."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".irc-{secrets.token_hex(6)}.tmp"
    try:
        if target.exists() and not target.is_file():  # a device or a pipe must not be replaced
            with target.open("wb") as stream:
                yield stream
            return
        try:
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as failure:
        message = f"cannot write this file: {failure.strerror or failure}"
        raise error("file-write", message, Location(os.fspath(path))) from None
