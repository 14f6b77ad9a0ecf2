"""What a command loads, seen in a process of its own."""

import subprocess
import sys

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.commands import ROOT, STEM, command, model

_SCRIPT = (
    "import sys; from irc.cli import main; print(main(sys.argv[1:]), 'ml_dtypes' in sys.modules)"
)


def status_and_loaded(*arguments):
    line = [sys.executable, "-c", _SCRIPT, *map(str, arguments)]
    return subprocess.check_output(line, cwd=ROOT, text=True).splitlines()[-1]


def test_ml_dtypes_is_not_loaded_without_bfloat16():
    assert status_and_loaded("run", STEM, "--verify") == "0 False"


def test_bfloat16_is_read_by_a_process_that_has_not_met_it(tmp_path):
    save_file({"x": np.ones(4, ml_dtypes.bfloat16)}, tmp_path / "x.safetensors")
    relu = model(tmp_path, "graph g(x: float32[4]) { y = Relu(x) return y }")
    assert status_and_loaded("run", relu, "-i", tmp_path / "x.safetensors") == "0 True"


def test_a_bfloat16_program_runs_in_a_process_that_has_not_met_it(tmp_path):
    text = "graph g(x: bfloat16[4]) { w = Const(seed=1) : bfloat16[4] y = Pow(x, w) return y }"
    command("compile", model(tmp_path, text), "-o", tmp_path / "a.npu")
    assert status_and_loaded("run", tmp_path / "a.npu") == "0 True"
