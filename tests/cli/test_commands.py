"""check, compile and selftest, and what all the commands share."""

import os
import pty
import shlex
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import irc
from irc import compiler
from irc.cli import COMMANDS
from irc.selftest.probes import PROBES
from tests.commands import ROOT, STEM, command, model
from tests.faults import break_pass

MIXED = """graph mixed(x: float32[1, 32, -1, 16, 16] NCDHW) {
  w = Const(seed=1) : float32[32, 32, 3, 3, 3] NCDHW
  c = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
  y = LogSoftmax(c, axis=1)
  return y
}"""


def process(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT} | options
    return subprocess.Popen([sys.executable, "-m", "irc", *map(str, arguments)], **options)


def test_check_prints_every_error_over_its_line(tmp_path):
    text = "graph g(x: float16[2]) {\n  a = Rleu(x)\n  b = Relu(z)\n  return a, b\n}"
    path = model(tmp_path, text)
    result = command("check", path, status=1)
    assert result.out == ""
    assert result.err.startswith(f"{path}:2:7: error[unknown-operator]: ")
    assert f"\n    a = Rleu(x)\n        ^\n{path}:3:" in result.err
    errors = command("check", path, "--json", status=1).json["errors"]
    assert [error["line"] for error in errors] == [2, 3]


def test_check_infers_with_and_without_shapes(tmp_path):
    path = model(tmp_path, MIXED)
    assert "y: float32[1, 32, -1, 16, 16]" in command("check", path).out
    for dims in ("1,32,5,16,16", "[1, 32, 5, 16, 16]", "1x32x5x16x16"):
        found = command("check", path, "--shape", f"x={dims}", "--json").json
        assert found["outputs"] == {"y": "float32[1, 32, 5, 16, 16] NCDHW"}


def test_compile_writes_what_the_library_would(tmp_path):
    path, out = model(tmp_path, MIXED), tmp_path / "out.npu"
    flags = ["--shape", "x=1,32,6,16,16", "--cores", 3, "--address-window", "64MiB"]
    expected = irc.compile(irc.load(path), cores=3, shapes={"x": [1, 32, 6, 16, 16]}).summary()
    assert command("compile", path, "-o", out, *flags, "--json").json == expected
    assert irc.Program.load(out).summary() == expected
    result = command("compile", path, "-o", out, *flags, "--report", tmp_path / "r.html")
    for says in ("float32 computes in float16", "LogSoftmax in y: ", "core 2: ", "an estimated"):
        assert says in result.out
    assert result.err == ""
    assert "decompose-conv3d" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_unproven_modes_are_named_or_avoided(tmp_path):
    arguments = ["compile", ROOT / "examples" / "composed_prelu.ir", "-o", tmp_path / "p.npu"]
    assert "prelu-table (composed" in command(*arguments).out
    assert "prelu-table" not in command(*arguments, "--proven-only").out


@pytest.mark.parametrize(
    "flags",
    [
        *(["--cores", n] for n in ("0", "4", "two")),
        *(["--shape", shape] for shape in ("1,2", "x=1,a", "x=1,,2", "=1")),
        *(["--image", image] for image in ("x", "x=1", "x=1/0", "x=/", "x=nan/1")),
        ["--channel-axis", "x=1"],
        ["--image", "x=1/2", "--channel-axis", "x=last"],
        ["--shape", "x=1", "--shape", "x=2", "--step", "1"],
        ["--precision", "float8"],
        ["--precision", ""],
        ["--target", "gpu"],
        ["--address-window", "lots"],
        ["--frobnicate"],
    ],
    ids=" ".join,
)
def test_bad_usage(flags, tmp_path):
    result = command("compile", STEM, "-o", tmp_path / "out.npu", *flags, status=2)
    assert result.err and not result.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["compile"], ["compile", STEM], ["run"], ["inspect"]])
def test_required_arguments_are_required(arguments):
    assert "Missing" in command(*arguments, status=2).err


def test_help_and_version():
    assert all(name in command("--help").out for name in COMMANDS)
    assert all("--json" in command(name, "-h").out for name in COMMANDS if name != "lsp")
    assert command("--version").out == f"irc {irc.__version__}\n"
    command("frobnicate", status=2)


@pytest.mark.parametrize("name", ["check", "opt", "run", "inspect"])
def test_files_that_cannot_be_read(name, tmp_path):
    (tmp_path / "junk.bin").write_bytes(bytes(range(256)))
    for path in (tmp_path / "absent", tmp_path, tmp_path / "junk.bin", tmp_path / ("n" * 300)):
        err = command(name, path, status=1).err
        assert err.count("\n") == 1 and "internal" not in err


def test_no_output_destroys_an_input_or_another_output(tmp_path):
    text = "graph g(x: float16[300]) { w = Const(file='g.weights.safetensors') return w }"
    weights = tmp_path / "g.weights.safetensors"
    save_file({"w": np.ones(300, np.float16)}, weights)
    path = model(tmp_path, text, "00-input.ir")
    (tmp_path / "link").symlink_to(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for name, *flags in (
        ("compile", "-o", path),
        ("compile", "-o", tmp_path / "link"),
        ("compile", "-o", weights),
        ("compile", "-o", tmp_path / "a", "--report", tmp_path / "a"),
        ("compile", "-o", tmp_path / "a", "--dump-dir", tmp_path),
        ("opt", "-o", tmp_path / "g.ir"),
        ("run", "--output", path),
    ):
        command(name, path, *flags, status=2)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_outputs_that_cannot_be_written(tmp_path):
    for output in (tmp_path, tmp_path / "absent" / "a.npu", tmp_path / ("n" * 300)):
        assert "error[file-write]" in command("compile", STEM, "-o", output, status=1).err


def raising(fault):
    def run(*arguments):
        raise fault

    return run


@pytest.mark.parametrize("place", ["pass", "codegen"])
def test_a_fault_leaves_a_reproducer_that_reproduces_it(place, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    if place == "pass":
        break_pass(monkeypatch, "lower-pools", raising(KeyError("lost")))
    else:
        monkeypatch.setattr(compiler, "generate", raising(KeyError("lost")))
    flags = ["--shape", "x=1,32,2,16,16", "--target", "rocket", "-o", tmp_path / "out.npu"]
    err = command("compile", model(tmp_path, MIXED), *flags, status=1).err
    (reproducer,) = tmp_path.glob("*/reproducer.ir")
    assert err.count("\n") == 1 and str(reproducer) in err and "KeyError: 'lost'" in err
    again = shlex.split(reproducer.read_text().splitlines()[0].removeprefix("// RUN: irc "))
    assert "rocket" in again
    monkeypatch.chdir(reproducer.parent)
    assert "KeyError: 'lost'" in command(*again, status=1).err


@pytest.mark.parametrize(
    ("fault", "status", "says"), [(MemoryError, 1, "out-of-memory"), (KeyboardInterrupt, 130, "")]
)
def test_interruptions_leave_the_old_file(fault, status, says, tmp_path, monkeypatch):
    out = model(tmp_path, "old", "out.npu")
    break_pass(monkeypatch, "lower-pools", raising(fault))
    assert says in command("compile", STEM, "-o", out, status=status).err
    assert out.read_text() == "old"


def test_names_stay_text(tmp_path):
    name = "[red]:smile:<script>\\u{1b}[2J{min}"
    text = f"graph `{name}`(`{name}`: float32[2, 8]) {{ `{name}y` = Softmax(`{name}`)"
    text += f" return `{name}y` }}"
    path, out = model(tmp_path, text), tmp_path / "out.npu"
    for arguments in (
        ["check", path],
        ["opt", path, "--diff", "--print-after", "all"],
        ["compile", path, "-o", out],
        ["run", path, "--verify", "--profile"],
        ["inspect", out],
    ):
        printed = command(*arguments).out
        assert name in printed and "\x1b" not in printed


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with process("opt", STEM, stdout=writer) as child:
        os.close(writer)
        assert (child.stderr.read(), child.wait()) == (b"", 128 + signal.SIGPIPE)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_one_line():
    with Path("/dev/full").open("w") as full, process("check", STEM, stdout=full) as child:
        assert child.stderr.read().startswith(b"error[file-write]: cannot write to standard output")
        assert child.wait() == 1


def test_a_terminal_gets_colour_and_progress():
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "PYTHONIOENCODING": "ascii"}
    with process(
        "opt", STEM, "--diff", "--timing", stdout=theirs, stderr=theirs, env=environment
    ) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert child.returncode == 0
    assert b"\x1b[32m+ " in shown and b"running passes" in shown


def test_programs_run_and_are_inspected_without_the_compiler(tmp_path):
    command("compile", STEM, "-o", tmp_path / "a.npu")
    script = (
        "import sys; from irc.cli import main\n"
        "assert main(['run', sys.argv[1], '--profile']) == main(['inspect', sys.argv[1]]) == 0\n"
        "assert not {'lark', 'networkx', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.npu"], cwd=ROOT, check=True)


def test_selftest_writes_a_profile_that_compile_reads(rocket, tmp_path, monkeypatch):
    monkeypatch.setattr("irc.selftest.runner.PROBES", PROBES[:3])
    monkeypatch.chdir(tmp_path)
    out = command("selftest").out
    assert "rocket" in out and "3 passed" in out and PROBES[0].name in out
    command("compile", STEM, "-o", "a.npu", "--board", "irc-selftest.json")
    assert command("selftest", "--device", "simulator", "--json").json["device"] == "simulator"
    command("compile", STEM, "-o", "a.npu", "--board", STEM, status=1)


def test_warnings_are_plain_lines_on_stderr(monkeypatch):
    def warning(graph, options):
        warnings.warn("mind [red]y\x1b", irc.IrcWarning, stacklevel=1)
        return graph

    break_pass(monkeypatch, "lower-pools", warning)
    assert command("opt", STEM).err == "warning: mind [red]y\\u{1b}\n"
