"""Prints for the commands. Results go to stdout; progress and diagnostics go to stderr."""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from rich.console import Console, RenderableType
from rich.text import Text

from irc.diagnostics import Diagnostic, IrcError, error, printable

_UNWRAPPED = 100_000  # The line width for pipes and files, where wrapping would split records.
_BROKEN_PIPE = 141  # The exit status that shells use for a closed pipe (128 + SIGPIPE).


def show(*views: RenderableType) -> None:
    write(_rendered(views, sys.stdout))


def show_lines(lines: Iterable[Text]) -> None:
    """Print many lines without wrapping. Off a terminal, rich is bypassed for speed."""
    if sys.stdout.isatty():
        write(_rendered([Text("\n").join(lines)], sys.stdout, wrap=False))
    else:
        write("".join(f"{line.plain.rstrip()}\n" for line in lines))


def show_json(value: Any) -> None:
    write(json.dumps(value, indent=2, allow_nan=False) + "\n")


def write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as failure:
        # Python flushes stdout at exit, which would fail again, so it is pointed at /dev/null.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(failure, BrokenPipeError):
            sys.exit(_BROKEN_PIPE)
        raise error("file-write", f"cannot write to standard output: {failure.strerror}") from None


def note(*views: RenderableType) -> None:
    sys.stderr.write(_rendered(views, sys.stderr))


def show_errors(failure: IrcError, as_json: bool = False) -> None:
    text = Text(str(failure))
    text.highlight_regex(r"error\[[\w-]+\]|(?m:^ +\^$)", "bold red")
    sys.stderr.write(_rendered([text], sys.stderr, wrap=False))
    if as_json:
        show_json({"errors": list(map(diagnostic_row, failure.diagnostics))})


def show_warning(message: Warning | str, *origin: Any, **named: Any) -> None:
    line = Text(
        str(message) if diagnostics_in([message]) else f"warning: {printable(str(message))}"
    )
    line.highlight_regex(r"^warning|warning\[[\w-]+\]|(?m:^ +\^$)", "bold yellow")
    sys.stderr.write(_rendered([line], sys.stderr, wrap=False))


def diagnostics_in(warnings: Iterable[Warning | str]) -> list[Diagnostic]:
    """Return the `Diagnostic` of each warning that carries one."""
    arguments = (argument for warning in warnings for argument in getattr(warning, "args", ()))
    return [argument for argument in arguments if isinstance(argument, Diagnostic)]


def diagnostic_row(diagnostic: Diagnostic) -> dict[str, Any]:
    place = {"file": diagnostic.location.file, "line": diagnostic.line, "column": diagnostic.column}
    return {"rule": diagnostic.rule, "message": diagnostic.message, **place}


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """Show a progress bar if stderr is a terminal, and yield an `advance(done, total)` function."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn(printable(description), markup=False), BarColumn(), TimeElapsedColumn()
    console = _console(sys.stderr)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _console(stream: TextIO) -> Console:
    return Console(
        file=stream,
        force_terminal=stream.isatty(),
        width=None if stream.isatty() else _UNWRAPPED,
        markup=False,
        emoji=False,
        highlight=False,
    )


def _rendered(views: Iterable[RenderableType], stream: TextIO, wrap: bool = True) -> str:
    console = _console(stream)
    # Rendering goes to a buffer, so that only `write` has to handle a full disk or a closed pipe.
    console.file = buffer = io.StringIO()
    for view in views:
        console.print(view, soft_wrap=not wrap)
    return "".join(f"{line.rstrip()}\n" for line in buffer.getvalue().splitlines())
