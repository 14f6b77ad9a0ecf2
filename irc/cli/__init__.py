"""The entry point of the `irc` command.

The exit status is 0 for success, 1 for a bad model or a failed check, and 2 for bad usage.
"""

import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer

from irc.cli.faults import internal_error
from irc.cli.terminal import show_errors, show_warning
from irc.diagnostics import IrcError, IrcWarning, error
from irc.version import __version__

COMMANDS = ("check", "opt", "compile", "run", "inspect", "selftest", "fmt", "lsp")
_BAD_USAGE = {"usage", "option-value", "unknown-pass", "unknown-device"}
_INTERRUPTED = 130  # The exit status that shells use for Ctrl-C (128 + SIGINT).
# typer does not export click's UsageError, so it is reached through a subclass.
_UsageError: Any = typer.BadParameter.__base__


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        failure = _attempt(given)
        if isinstance(failure, int):
            return failure
        show_errors(failure, as_json="--json" in given)
        return 2 if failure.diagnostics[0].rule in _BAD_USAGE else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except SystemExit as exit:
        return int(exit.code or 0)


def _attempt(arguments: list[str]) -> int | IrcError:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", IrcWarning)
            warnings.showwarning = show_warning
            # In standalone mode typer prints usage errors itself and exits. With --json we catch
            # them instead, to print them as JSON.
            standalone = "--json" not in arguments
            return _app(arguments)(arguments, prog_name="irc", standalone_mode=standalone) or 0
    except _UsageError as mistake:
        return error("usage", mistake.format_message())
    except IrcError as refusal:
        return refusal
    except MemoryError:
        return error("out-of-memory", "there is not enough memory; try smaller shapes")
    except Exception as fault:
        return internal_error("irc", fault)


def _app(arguments: list[str]) -> typer.Typer:
    """Build the typer app. Only the requested command's module is imported, for a fast start."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_irc)
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        app.command(name)(import_module(f"irc.cli.{name}").command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"irc {__version__}")
        raise typer.Exit


def _irc(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """An open graph compiler for the RK3588's NPU."""
