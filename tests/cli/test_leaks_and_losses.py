"""What irc writes names no folder of this machine, is never half replaced, and is checked."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import irc
from irc.cli.faults import internal_error
from irc.runtime.feed import Feed
from tests.commands import ROOT, command, model

SCALED = """graph g(x: float32[1, 16, 4, 4] NCHW) {
  w = Const(file="w.npy") : float32[20, 16, 1, 1] NCHW
  c = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
  y = %s(c)
  return y
}"""
ONLY_STATES = """graph g(x: float32[1, 16, 2, 4] NCHW, h: float32[1, 16, 2, 4] NCHW) {
  sum = Add(x, h)
  next = Tanh(sum)
  return next
}"""


def scaled(folder, activation="Relu"):
    np.save(folder / "w.npy", np.random.default_rng(0).normal(size=(20, 16, 1, 1)))
    return model(folder, SCALED % activation)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_programs_reports_and_dumps_name_no_folder(tmp_path):
    source, out = scaled(tmp_path), tmp_path / "out"
    out.mkdir()
    command("compile", source, "-o", out / "m.npu", "--report", out / "m.html", "--dump-dir", out)
    command("run", source, "--tolerance", "0", "--report", out / "failed.html", status=1)
    command("opt", source, "--dot", "-o", out / "m.dot")
    assert "model.ir:3:7" in (out / "failed.html").read_text()
    assert [p.name for p, data in contents(out).items() if tmp_path.name.encode() in data] == []
    assert irc.Program.load(out / "m.npu").layers[-1].location.startswith("model.ir:")


def test_a_program_built_in_python_names_only_the_scripts_file(tmp_path):
    builder = irc.Builder()
    y = builder.add(irc.ops.Relu(), builder.input("x", "float16", [1, 16]))
    irc.compile(builder.build(y)).save(tmp_path / "m.npu")
    data = (tmp_path / "m.npu").read_bytes()
    assert Path(__file__).name.encode() in data and str(Path(__file__).parent).encode() not in data


def test_a_fault_file_names_no_folder_outside_irc(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(irc.IrcError) as caught:
        irc.parse(3)
    internal_error("a test", caught.value)
    [text] = contents(tmp_path).values()
    assert b'File "frontend/__init__.py"' in text and str(ROOT).encode() not in text


@pytest.mark.parametrize("samples", ["x.npy", "samples"])
def test_a_reproducers_command_names_no_folder(tmp_path, monkeypatch, samples):
    def fail(*arguments):
        raise KeyError("lost")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("irc.compiler.generate", fail)
    (tmp_path / "samples").mkdir()
    for path in ("x.npy", "samples/x.npy"):
        np.save(tmp_path / path, np.ones((1, 16, 4, 4), np.float32))
    flags = "--calibration", tmp_path / samples, "-o", tmp_path / "m.npu"
    err = command("compile", scaled(tmp_path), *flags, status=1).err
    (reproducer,) = tmp_path.glob("*/reproducer.ir")
    text = reproducer.read_text()
    assert tmp_path.name not in text and f"also needs {tmp_path / samples}" in err
    (tmp_path / samples).rename(reproducer.parent / samples)
    monkeypatch.chdir(reproducer.parent)
    again = shlex.split(text.splitlines()[0].removeprefix("// RUN: irc "))
    assert "KeyError: 'lost'" in command(*again, status=1).err


def test_nothing_installs_irc_by_its_name():
    """irc is not on PyPI, so anyone may publish a package of that name."""
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True)
    if listed.returncode:
        pytest.skip("this is not a clone")
    by_name = re.compile(rb"irc[-_]npu *\[|install [^\n`]*\birc[-_]npu|pip install ['\"]?irc\b")
    files = [ROOT / name for name in listed.stdout.split("\0") if (ROOT / name).is_file()]
    assert [path for path in files if by_name.search(path.read_bytes())] == []


@pytest.mark.parametrize("has_old_files", [True, False])
@pytest.mark.parametrize("moment", range(4))
def test_ctrl_c_leaves_a_program_and_its_report_both_old_or_both_new(
    tmp_path, monkeypatch, moment, has_old_files
):
    """The moments are just before and just after each of the two renames."""
    out, replace, moments = tmp_path / "out", Path.replace, iter(range(100))
    out.mkdir()
    for name in ("m.npu", "m.html") * has_old_files:
        (out / name).write_text("old")
    before = contents(out)

    def interrupted(path, target):
        if next(moments) == moment:
            raise KeyboardInterrupt
        replace(path, target)
        if next(moments) == moment:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    outputs = "-o", out / "m.npu", "--report", out / "m.html"
    command("compile", scaled(tmp_path), *outputs, status=130)
    if moment < 3:
        assert contents(out) == before
    else:
        assert len(contents(out)) == 2 and b"old" not in contents(out).values()


@pytest.mark.parametrize("steps", [(), ("--step", "2", "--time-axis", "x=2")])
def test_verify_checks_a_model_whose_outputs_are_all_states(tmp_path, monkeypatch, steps):
    run = "run", model(tmp_path, ONLY_STATES), "--state", "h=next", *steps, "--verify", "--json"
    found = command(*run).json["verification"]["outputs"]["next"]
    assert found["passed"] and 0 < found["error"] < 0.01
    state = Feed.state
    monkeypatch.setattr(Feed, "state", lambda feed: {"h": state(feed)["h"] * np.float32(1.1)})
    assert not command(*run, status=1).json["verification"]["passed"]


def test_verify_counts_only_whole_steps_and_refuses_a_run_of_none(tmp_path):
    run = "run", model(tmp_path, ONLY_STATES), "--state", "h=next", "--verify"
    run += "--step", "2", "--time-axis", "x=2", "-i", f"x={tmp_path / 'x.npy'}"
    frames = np.random.default_rng(0).normal(size=(1, 16, 5, 4)).astype(np.float32)
    np.save(tmp_path / "x.npy", frames)
    assert "ok next" in command(*run).out
    np.save(tmp_path / "x.npy", frames[:, :, :1])
    assert "nothing-to-verify" in command(*run, status=1).err


def test_no_output_replaces_a_sample_whose_suffix_is_in_capitals(tmp_path):
    (tmp_path / "samples").mkdir()
    with (sample := tmp_path / "samples/X.NPY").open("wb") as stream:
        np.save(stream, np.ones((1, 16, 4, 4), np.float32))
    flags = "--calibration", sample.parent, "-o", sample
    assert "would destroy" in command("run", scaled(tmp_path), *flags, status=2).err


def test_no_output_replaces_the_weights_of_a_part_that_is_left_out(tmp_path):
    flags = "--start", "c", "-o", tmp_path / "w.npy"
    assert "would destroy" in command("run", scaled(tmp_path), *flags, status=2).err
