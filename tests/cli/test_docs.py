"""The pages on the commands and on the Python API are true."""

import inspect
import re
import shlex

import pytest

import irc
from irc.cli import COMMANDS
from tests.commands import ROOT, command

COMMANDS_PAGE = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
PYTHON_PAGE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))


def test_the_commands_run():
    for line in blocks(COMMANDS_PAGE, "sh").splitlines():
        command(*shlex.split(line)[1:])


def test_every_flag_is_described_and_no_other():
    def flags(text):
        return set(re.findall(r"--[a-z]+(?:-[a-z]+)*", text)) - {"--help"}

    assert flags(COMMANDS_PAGE) == flags("".join(command(name, "-h").out for name in COMMANDS))


def test_the_snippets_run():
    names = {}
    exec(blocks(PYTHON_PAGE, "python"), names)
    names["test_a_strided_convolution"]()
    names["test_four_cores_are_too_many"]()


def test_every_public_name_and_option_is_described():
    for name in [*dir(irc), *inspect.signature(irc.compile).parameters]:
        assert re.search(rf"\b{name}\b", PYTHON_PAGE), name
