"""The `irc lsp` command, which starts the language server."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from irc.diagnostics import error


def command(
    # The flag does nothing, but some editors always pass it.
    stdio: Annotated[bool, Option("--stdio", hidden=True)] = True,
) -> None:
    """Serve an editor, by the Language Server Protocol on standard input and output."""
    if not find_spec("pygls"):
        raise error("missing-package", "`irc lsp` needs pygls: pip install 'pygls>=2'")
    from irc.lsp.server import server

    server.start_io()
