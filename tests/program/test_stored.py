"""Files that earlier releases wrote must keep running."""

import re
from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import irc
from irc.program import reader
from irc.program.container import FORMAT_VERSION
from irc.program.steps import Compute, Pack, Step
from tests.compiling import relative_error
from tests.program.files import opened, rewrite
from tests.program.stored.make import FEEDS, HERE, POSITIONS, fed, operator_facts
from tests.refusals import rules


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_file_of_each_version_runs(version):
    program = irc.Program.load(HERE / f"version{version}.npu")
    with np.load(HERE / f"version{version}.npz") as arrays, irc.Session(program) as session:
        outputs = session.run({name: arrays[name] for name in program.inputs})
        assert list(outputs) == ["p", "y", "z"][: version + 1]
        for name, array in outputs.items():
            assert_allclose(array, arrays[name], rtol=0.003, strict=True)


@pytest.mark.parametrize("name", FEEDS)
@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_file_with_state_runs(version, name):
    program = irc.Program.load(HERE / f"version{version}_{name}.npu")
    assert program.rings
    with np.load(HERE / f"version{version}_{name}.npz") as arrays:
        assert_allclose(fed(program, arrays["x"]), arrays["y"], rtol=0.003, atol=1e-4, strict=True)


def test_a_file_with_a_cache_runs():
    program = irc.Program.load(HERE / "version3_cache.npu")
    assert any(isinstance(step, Compute) and step.address for step in program.steps)
    with np.load(HERE / "version3_cache.npz") as arrays, irc.Session(program) as session:
        feed = session.feed()
        for x, at, y in zip(arrays["x"], POSITIONS, arrays["y"], strict=True):
            assert_allclose(feed.push({"x": x, "at": [at]})["y"], y, rtol=0.003, atol=0.01)
        assert_allclose(feed.state()["k"], arrays["k"], atol=0.003, strict=True)


def test_a_file_with_a_recurrent_kernel_runs():
    program = irc.Program.load(HERE / "version3_recurrent.npu")
    assert "LSTM" in program.summary()["host_ops"]
    with np.load(HERE / "version3_recurrent.npz") as arrays, irc.Session(program) as session:
        assert_allclose(session.run({"x": arrays["x"]})["y"], arrays["y"], atol=0.003, strict=True)


def test_a_file_that_shrinks_pixels_and_checks_for_overflow_runs():
    program = irc.Program.load(HERE / "version3_pixels.npu")
    assert {"npu.ResizePixels", "npu.CheckFinite"} <= {layer.operator for layer in program.layers}
    with np.load(HERE / "version3_pixels.npz") as arrays, irc.Session(program) as session:
        assert_allclose(session.run({"x": arrays["x"]})["y"], arrays["y"], atol=0.003, strict=True)


def test_a_file_with_a_border_of_several_colours_runs():
    program = irc.Program.load(HERE / "version3_frame.npu")
    assert len(program.steps[0].copy.border.value) == 3
    with np.load(HERE / "version3_frame.npz") as arrays, irc.Session(program) as session:
        assert relative_error(session.run({"x": arrays["x"]})["y"], arrays["y"]) < 0.015


def test_the_newest_file_holds_every_kind_of_step():
    program = irc.Program.load(HERE / f"version{FORMAT_VERSION}.npu")
    assert set(map(type, program.steps)) == set(get_args(Step))
    assert program.host_constants and program.constants.size
    copies = [step.copy for step in program.steps if isinstance(step, Pack) and step.copy]
    assert any(copy.table and copy.border for copy in copies)


def test_a_file_with_a_measurement_runs():
    program = irc.Program.load(HERE / "version3_measured.npu")
    assert 0 < program.summary()["measured_error"]["y"] < 0.001
    assert program.summary()["remedies"][0]["layers"] == ["centred"]
    with np.load(HERE / "version3_measured.npz") as arrays, irc.Session(program) as session:
        assert_allclose(session.run({"x": arrays["x"]})["y"], arrays["y"], atol=0.003, strict=True)


def test_version_1_is_folded_and_gives_the_same_bits(tmp_path, monkeypatch):
    irc.Program.load(HERE / "version1.npu").save(tmp_path / "a.npu")
    migrated = irc.Program.load(tmp_path / "a.npu")
    monkeypatch.setattr(reader, "folded", lambda program: program)
    stored = irc.Program.load(HERE / "version1.npu")
    computes = [sum(isinstance(s, Compute) for s in p.steps) for p in (migrated, stored)]
    assert computes[0] < computes[1] and migrated.layers == stored.layers
    with np.load(HERE / "version1.npz") as arrays:
        inputs = {name: arrays[name] for name in stored.inputs}
    with irc.Session(migrated) as new, irc.Session(stored) as old:
        assert new.native_types == old.native_types
        assert_array_equal(new.convert("x", inputs["x"]), old.convert("x", inputs["x"]))
        for got, expected in zip(new.run(inputs).values(), old.run(inputs).values(), strict=True):
            assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    "fault",
    [{"steps": 3}, {"layers": []}, {"steps": [{"type": "compute", "operator": "Relu"}]}],
    ids=str,
)
def test_a_damaged_file_of_version_1(fault, tmp_path):
    manifest, arrays = opened(HERE / "version1.npu")
    rewrite(tmp_path / "a.npu", manifest | fault, arrays, version="1")
    assert rules(irc.Program.load, tmp_path / "a.npu") == ["damaged-file"]


MIGRATED = r"^npu.Rectified | (activation|activation_args|residual_first|residual_operation) = "


def test_operators_keep_their_inputs_attributes_and_defaults():
    stored, current = set((HERE / "operators.txt").read_text().splitlines()), set(operator_facts())
    migrated = {line for line in stored if re.search(MIGRATED, line)}  # tests/ops/test_migration.py
    assert not stored - current - migrated, "released files count on these lines of operators.txt"
    names = {line.split()[0] for line in stored}
    added = [line for line in current - stored if line.split()[0] in names]
    assert not [line for line in added if line.endswith(" required")], "older files lack these"
