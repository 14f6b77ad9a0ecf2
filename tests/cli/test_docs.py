"""The pages on the commands and on the Python API are complete."""

import inspect
import re

import irc
from irc.cli import COMMANDS
from tests.commands import ROOT, command

COMMANDS_PAGE = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8")
PYTHON_PAGE = (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")


def test_every_flag_is_described_and_no_other():
    def flags(text):
        return set(re.findall(r"--[a-z]+(?:-[a-z]+)*", text)) - {"--help"}

    assert flags(COMMANDS_PAGE) == flags("".join(command(name, "-h").out for name in COMMANDS))


def test_every_public_name_and_option_is_described():
    for name in [*dir(irc), *inspect.signature(irc.compile).parameters]:
        assert re.search(rf"\b{name}\b", PYTHON_PAGE), name
