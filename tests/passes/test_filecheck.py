"""Each `// RUN:` line of the files in filecheck/ is a test. Values are compared as well."""

import shlex
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

import irc
from tests.commands import command

RUNS = [
    pytest.param(path, line.removeprefix("// RUN: irc "), id=f"{path.stem}:{number}")
    for path in sorted(Path(__file__).with_name("filecheck").glob("*.ir"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if line.startswith("// RUN:")
]


@pytest.mark.parametrize(("path", "line"), RUNS)
def test_file(path, line, tmp_path):
    run, _, check = line.replace("%s", shlex.quote(str(path))).partition(" | ")
    printed = command(*shlex.split(run)).out
    output = tmp_path / "output.ir"
    output.write_text(printed)
    checker = shlex.split(check) or ["filecheck", str(path)]
    assert Matcher.from_opts(parse_argv_options([*checker, "--input-file", str(output)])).run() == 0
    if all(type.is_static for type in irc.parse(printed).inputs.values()):
        command(*shlex.split(run), "--verify-each")
