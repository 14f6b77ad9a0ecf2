"""Turns a crash in irc itself into a short error and a file for the bug report."""

from __future__ import annotations

import platform
import re
import shlex
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from irc.data.files import atomic_write
from irc.diagnostics import IrcError, error, listing, printable
from irc.version import __version__

if TYPE_CHECKING:
    from irc.ir.graph import Graph

REPRODUCER = "reproducer.ir"
# Users send the file to others, so its traceback gives only the last folder of each path.
_OUTER_FOLDERS = re.compile(r'(?<=File ").*/(?=[^/]+/[^/]+", line)')


def internal_error(
    what: str, fault: BaseException, graph: Graph | None = None, command: Sequence[str | Path] = ()
) -> IrcError:
    """Write the traceback of `fault` to a temporary file, and return an error that names the file.

    With a `graph` the file is a reproducer: .ir text whose first line is the failing `command`.
    That line gives a path's last part only. Samples may be private, so they are not copied.
    """
    cause = f"{type(fault).__name__}: {fault}".splitlines()[0]
    words = [word.resolve().name if isinstance(word, Path) else word for word in command]
    lines = [f"RUN: irc {shlex.join(words)}"] if command else []
    lines += [f"irc {__version__}, Python {platform.python_version()}"]
    lines += _OUTER_FOLDERS.sub("", "".join(traceback.format_exception(fault))).splitlines()
    try:
        path = Path(
            tempfile.mkdtemp(prefix="irc-fault-"), "fault.txt" if graph is None else REPRODUCER
        )
        body = b"" if graph is None else _saved(graph, path)
        with atomic_write(path) as stream:
            stream.write("".join(f"// {printable(line)}\n" for line in lines).encode() + body)
        advice = f"please report it with {path}"
        if needed := [str(word) for word in command if isinstance(word, Path)]:
            advice += f", which also needs {listing(needed, 'and')} beside it"
    except (OSError, IrcError, MemoryError):
        advice = "no file about it could be written"
    return error("internal", f"{what} failed ({cause}). This is a fault in irc; {advice}")


def _saved(graph: Graph, path: Path) -> bytes:
    from irc.ir.save import save

    save(graph, path)
    return path.read_bytes()
