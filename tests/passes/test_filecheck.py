"""Each `// RUN:` line of the files in filecheck/ is a test. Values are compared as well.

In such a line, `%s` is the file itself, and `%samples` is a file of random inputs for it.
"""

import shlex
from pathlib import Path

import numpy as np
import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

import irc
from irc.data.arrays import random_inputs
from irc.passes.pipeline import PIPELINE
from tests.commands import command

RUNS = [
    pytest.param(path, line.removeprefix("// RUN: irc "), id=f"{path.stem}:{number}")
    for path in sorted(Path(__file__).with_name("filecheck").glob("*.ir"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if line.startswith("// RUN:")
]


@pytest.mark.parametrize(("path", "line"), RUNS)
def test_file(path, line, tmp_path):
    if "%samples" in line:
        np.savez(samples := tmp_path / "samples.npz", **random_inputs(irc.load(path).inputs, 0))
        line = line.replace("%samples", shlex.quote(str(samples)))
    run, _, check = line.replace("%s", shlex.quote(str(path))).partition(" | ")
    printed = command(*shlex.split(run)).out
    output = tmp_path / "output.ir"
    output.write_text(printed)
    checker = shlex.split(check) or ["filecheck", str(path)]
    assert Matcher.from_opts(parse_argv_options([*checker, "--input-file", str(output)])).run() == 0
    if all(type.is_static for type in irc.parse(printed).inputs.values()):
        command(*shlex.split(run), "--verify-each")


def test_every_pass_has_an_example():
    examples = {run.values[0].stem for run in RUNS}
    assert {each.name for stage in PIPELINE for each in stage.passes} <= examples
