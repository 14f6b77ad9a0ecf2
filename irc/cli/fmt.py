"""The `irc fmt` command, which reformats .ir files in place."""

from json import detect_encoding
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from irc.cli.flags import Json, usage
from irc.cli.terminal import diagnostic_row, show, show_errors, show_json
from irc.data.files import atomic_write
from irc.diagnostics import Diagnostic, IrcError, Location, error
from irc.frontend.text.formatter import formatted
from irc.frontend.text.source import Source, source_bytes, source_text
from irc.report.text import plain


def command(
    files: Annotated[list[Path], Argument(metavar="FILE...", help=".ir files.", readable=False)],
    check: Annotated[
        bool, Option("--check", help="Write nothing, and fail if a file would change.")
    ] = False,
    json: Json = False,
) -> None:
    """Rewrite .ir files in the printer's style, keeping comments, names and types."""
    for file in files:
        if file.suffix.lower() in (".onnx", ".npu", ".pt2"):
            raise usage(f"{file} is not text; `irc fmt` takes .ir files")
    changed: list[str] = []
    found: list[Diagnostic] = []
    for file in files:
        try:
            if _format(file, write=not check):
                changed.append(str(file))
                if not json:
                    show(plain(f"{'would reformat' if check else 'reformatted'} {file}"))
        except IrcError as refusal:
            found += refusal.diagnostics
    if found:
        show_errors(IrcError(*found))
    if json:
        show_json({"changed": changed, "errors": list(map(diagnostic_row, found))})
    if found or (check and changed):
        raise Exit(1)


def _format(file: Path, write: bool) -> bool:
    """Reformat `file` if `write` is set, and return whether its formatting differs.

    The file keeps its encoding and any Windows line endings.
    """
    data = source_bytes(file)
    old = source_text(data, file)
    new = formatted(Source(old, file))
    if old.partition("\n")[0].endswith("\r"):
        new = new.replace("\n", "\r\n")
    if new != old and write:
        if not file.is_file():
            raise error("file-write", "only a regular file can be rewritten", Location(str(file)))
        encoding = detect_encoding(data)
        try:
            data.decode(encoding, "surrogateescape")
        except UnicodeError as failure:
            message = f"it is damaged, and rewriting it would lose bytes: {failure}"
            raise error("encoding", message, Location(str(file))) from None
        with atomic_write(file) as stream:
            stream.write(new.encode(encoding, "surrogateescape"))
    return new != old
