"""Caches compiled programs on disk, so that a restart compiles nothing.

An entry is named by a digest of everything that went into it, and is never changed. It is written
under another name and then renamed, and it holds a checksum. So processes need no lock: the worst
that a race or a damaged file can cause is one more compilation.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import platformdirs

from irc.data.files import PathLike, atomic_write, check_path, open_regular, reading
from irc.data.pictures import media_files
from irc.diagnostics import IrcError, error, warn
from irc.program import Program

T = TypeVar("T")

DISK_BYTES = 4 << 30
_ENTRY = re.compile(r"[0-9a-f]{64}\.(npu|note)")
_DRAFT = re.compile(r"\.irc-[0-9a-f]+\.tmp")  # the temporary files of `atomic_write`
_DRAFT_SECONDS = 3600  # An older temporary file was left by a process that died.
_BLOCK_BYTES = 4096  # the least disk space that a file takes


def digest(*things: object) -> str:
    """Hash these values, identically in every process. A `Path` is hashed by its contents."""
    hashed = hashlib.sha256()
    for piece in _pieces(things):
        hashed.update(b"%d:" % len(piece))
        hashed.update(piece)
    return hashed.hexdigest()


def _pieces(thing: object) -> Iterator[bytes]:
    yield type(thing).__name__.encode()
    match thing:
        case bytes():
            yield thing
        case Path() if thing.is_dir():
            files = media_files(thing) or filter(Path.is_file, thing.iterdir())
            yield from _pieces({str(file.relative_to(thing)): file for file in files})
        case Path():
            with reading(thing), open_regular(thing) as stream:
                yield from iter(lambda: stream.read(1 << 22), b"")
        case Mapping():
            yield from _pieces([(key, thing[key]) for key in sorted(thing, key=str)])
        case list() | tuple() | frozenset():
            yield b"%d" % len(thing)
            for item in sorted(thing) if isinstance(thing, frozenset) else thing:
                yield from _pieces(item)
        case _ if hasattr(thing, "__array__"):  # the repr of an array leaves out elements
            array = np.asarray(thing)
            yield from _pieces((str(array.dtype), array.shape, array.tobytes()))
        case _ if dataclasses.is_dataclass(thing):
            yield from _pieces([getattr(thing, field.name) for field in dataclasses.fields(thing)])
        case _ if not callable(thing):
            yield repr(thing).encode()


@cache
def _compiler_digest() -> str:
    """Hash irc's source files, since its version number does not change when a clone is edited."""
    package = Path(__file__).parent.parent
    sources = sorted(file for file in package.rglob("*") if file.suffix in (".py", ".txt"))
    return digest(sources, version("numpy"), version("onnx"))


class DiskCache:
    """A folder of cached results. Past `limit` bytes, the least recently used are deleted."""

    def __init__(self, folder: PathLike | None, limit: int = DISK_BYTES) -> None:
        folder = platformdirs.user_cache_path("irc") if folder is None else folder
        check_path(folder, "option-value")
        if not (isinstance(limit, int | float) and limit >= 0):
            raise error("option-value", f"cache_bytes must be a number of bytes, not {limit!r}")
        self._folder, self._limit = Path(folder).absolute() / "programs", limit
        self._has_warned = False

    def program(self, key: object, make: Callable[[], Program]) -> Program:
        return self._entry(key, "npu", make, Program.load, Program.save)

    def note(self, key: object, kind: type[T], make: Callable[[], T]) -> T:
        """Return the small cached record for `key`, or `make` it. msgspec must support `kind`."""

        def load(path: Path) -> T:
            checksum, _, text = path.read_bytes().partition(b"\n")
            return msgspec.json.decode(
                text if checksum == digest(text).encode() else b"", type=kind
            )

        def save(note: T, path: Path) -> None:
            text = msgspec.json.encode(note)
            with atomic_write(path) as stream:
                stream.write(digest(text).encode() + b"\n" + text)

        return self._entry(key, "note", make, load, save)

    def _entry(
        self,
        key: object,
        suffix: str,
        make: Callable[[], T],
        load: Callable[[Path], T],
        save: Callable[[T, Path], None],
    ) -> T:
        path = self._folder / f"{digest(_compiler_digest(), key)}.{suffix}"
        # This fails in a read-only cache, which is still usable.
        with contextlib.suppress(OSError):
            os.utime(path)
        # The entry is missing or damaged.
        with contextlib.suppress(IrcError, OSError, msgspec.DecodeError):
            return load(path)
        made = make()
        try:
            # private, as programs contain weights
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            save(made, path)
            self._trim(path)
        except (IrcError, OSError) as failure:
            if not self._has_warned:
                self._has_warned = True
                warn(f"the next start will compile again, as the cache failed: {failure}")
        return made

    def _trim(self, newest: Path) -> None:
        entries = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process has deleted it
                status = path.stat()
                if _ENTRY.fullmatch(path.name):
                    entries.append((path == newest, status.st_mtime_ns, status.st_size, path))
                elif _DRAFT.fullmatch(path.name) and time.time() - status.st_mtime > _DRAFT_SECONDS:
                    path.unlink()
        total = 0
        for is_newest, _, size, path in sorted(entries, reverse=True):
            total += max(size, _BLOCK_BYTES)
            if total > self._limit and not is_newest:
                path.unlink(missing_ok=True)
