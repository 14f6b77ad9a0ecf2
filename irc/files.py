"""Writing files so that a failure leaves the old one whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from irc.diagnostics import Location, error

PathLike: TypeAlias = str | os.PathLike[str]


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
