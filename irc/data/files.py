"""Reads files with clear errors, and writes them atomically so that a failure loses nothing."""

import json
import os
import reprlib
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, TypeAlias

from irc.diagnostics import IrcError, Location, error

PathLike: TypeAlias = str | os.PathLike[str]

_FILE_WRITE = "file-write"


def check_path(path: object, rule: str) -> None:
    """Raise the error `rule` unless `path` is a non-empty string or path that the OS can accept."""
    with suppress(UnicodeError):
        if isinstance(path, str | os.PathLike):
            name = os.fspath(path)
            if isinstance(name, str) and name and b"\0" not in os.fsencode(name):
                return
    raise error(rule, f"expected a path, not {reprlib.repr(path)}")


@contextmanager
def _os_errors_as(path: PathLike, rule: str, action: str) -> Iterator[None]:
    check_path(path, rule)
    try:
        yield
    except OSError as failure:
        message = f"cannot {action}: {failure.strerror or failure}"
        raise error(rule, message, Location(os.fspath(path))) from None


def reading(path: PathLike) -> AbstractContextManager[None]:
    """Return a context that turns an `OSError` into a `file-read` error located at `path`."""
    return _os_errors_as(path, "file-read", "read this file")


def open_regular(path: PathLike) -> BinaryIO:
    """Open a regular file for reading, and raise `OSError` for anything else.

    Binary formats need a size and seeking, and opening a pipe could block for ever.
    """
    if not stat.S_ISREG(Path(path).stat().st_mode):
        raise OSError("it is not a regular file")
    return Path(path).open("rb")


def is_safetensors(start: bytes) -> bool:
    """Whether a file's first 9 bytes look like safetensors: a 64-bit length, then a JSON `{`."""
    return start[4:9] == b"\0\0\0\0{"


def read_bytes(path: PathLike, limit: int) -> bytes | None:
    """Return the file's contents, or None if it holds more than `limit` bytes."""
    with reading(path), Path(path).open("rb") as stream:
        if os.fstat(stream.fileno()).st_size > limit:
            return None
        data = stream.read(limit + 1)
    return data if len(data) <= limit else None


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, detecting which.

    Invalid UTF-8 bytes become surrogates instead of errors, so they are harmless in a comment.
    """
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace")


def make_folder(path: PathLike) -> None:
    with _os_errors_as(path, _FILE_WRITE, "make this folder"):
        Path(path).mkdir(parents=True, exist_ok=True)


# The finished temporary files of the open `written_together`, each with its destination.
_drafts: ContextVar[dict[Path, PathLike] | None] = ContextVar("drafts", default=None)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a stream whose bytes replace `path` only if the block raises nothing.

    An existing file keeps its permissions.
    """
    with written_together() as drafts, _writing(path):
        # A device or a pipe cannot be replaced, so it is written directly.
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as stream:
                yield stream
            return
        draft = _temporary_beside(path)
        try:
            with draft.open("xb") as stream:
                # This fails if there is no old file, or if the file system has no permissions.
                with suppress(OSError):
                    shutil.copymode(path, draft)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        drafts[draft] = path


@contextmanager
def written_together() -> Iterator[dict[Path, PathLike]]:
    """Return a context whose `atomic_write`s all take effect at its end, or else none does."""
    if (drafts := _drafts.get()) is not None:
        yield drafts
        return
    token = _drafts.set(drafts := {})
    try:
        yield drafts
        # The last rename commits them all. If anything stops us before it, even Ctrl-C, the files
        # that were already replaced are restored.
        last = next(reversed(drafts), Path())
        with ExitStack() as undoing:
            for draft, path in drafts.items():
                if draft is not last:
                    undoing.enter_context(_backed_up(path, lambda _: last.exists()))
                with _writing(path):
                    draft.replace(os.path.realpath(path))
    finally:
        _drafts.reset(token)
        for draft in drafts:
            draft.unlink(missing_ok=True)


def restored_if_writing_fails(path: PathLike) -> AbstractContextManager[None]:
    """Return a context that restores the old contents of `path` if a write inside it fails."""
    return _backed_up(
        path, lambda e: isinstance(e, IrcError) and e.diagnostics[0].rule == _FILE_WRITE
    )


@contextmanager
def _backed_up(path: PathLike, must_restore: Callable[[BaseException], bool]) -> Iterator[None]:
    """Restore `path` if the block raises an exception for which `must_restore` is true."""
    with _writing(path):
        target, backup = Path(os.path.realpath(path)), _temporary_beside(path)
        was_absent, was_file = not Path(path).exists(), Path(path).is_file()
    failed = False
    try:
        if was_file:
            with _writing(path):
                try:
                    backup.hardlink_to(target)
                except OSError:  # FAT, for example, has no hard links.
                    target.rename(backup)
        yield
    except BaseException as exception:
        failed = must_restore(exception)
        raise
    finally:
        with _writing(path):
            if backup.exists():
                if failed or not target.exists():
                    backup.replace(target)
                backup.unlink(missing_ok=True)
            elif was_absent and failed:
                target.unlink(missing_ok=True)


def _writing(path: PathLike) -> AbstractContextManager[None]:
    return _os_errors_as(path, _FILE_WRITE, "write this file")


def _temporary_beside(path: PathLike) -> Path:
    return Path(os.path.realpath(path)).parent / f".irc-{secrets.token_hex(6)}.tmp"
