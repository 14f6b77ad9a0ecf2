"""One program and one file for several input shapes."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import irc
from irc.data.arrays import random_inputs
from irc.program.runs import as_runs, from_runs
from irc.runtime.simulated import SimulatedDevice
from tests.commands import ROOT, command, model
from tests.program.files import opened, rewrite
from tests.refusals import refusal, rules

NET = """graph net(x: float32[1, 32, -1, -1] NCHW, ids: int32[-1]) {
  w = Const(seed=1) : float32[64, 32, 3, 3] NCHW
  b = Const(seed=2) : float32[64]
  c = Conv2D(x, w, b, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
  r = Sigmoid(c)
  v = Const(seed=3) : float32[256, 64, 3, 3] NCHW
  y = Conv2D(r, v, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
  table = Const(seed=4) : float32[256, 300]
  rows = Gather(table, ids)
  return y, rows
}"""
SHAPES = [{"x": [1, 32, side, 8], "ids": [side]} for side in (4, 12, 7)]


@pytest.fixture(scope="module")
def own():
    """Each shape's own program, inputs for it, and its results."""
    programs = [irc.compile(irc.parse(NET), shapes=shapes) for shapes in SHAPES]
    inputs = [random_inputs(program.inputs) for program in programs]
    return [(p, x, irc.Session(p).run(x)) for p, x in zip(programs, inputs, strict=True)]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "all.npu"
    irc.compile(irc.parse(NET), shapes=[*SHAPES, SHAPES[0]]).save(path)
    return path


def test_each_result_is_that_of_its_own_program(own, file, tmp_path):
    own[0][0].save(tmp_path / "one.npu")
    assert file.stat().st_size < 1.05 * (tmp_path / "one.npu").stat().st_size
    program = irc.Program.load(file)
    program.save(tmp_path / "again.npu")
    assert (tmp_path / "again.npu").read_bytes() == file.read_bytes()
    assert len(program.summary()["variants"]) == 2
    with irc.Session(program) as session:
        for _, inputs, expected in own[::-1]:
            np.testing.assert_equal(session.run(inputs), expected)
        np.testing.assert_equal(list(session.stream(x for _, x, _ in own)), [y for _, _, y in own])
        np.testing.assert_equal(session.profile(own[1][1]).outputs, own[1][2])


def test_the_shapes_share_their_buffers(own, file, monkeypatch):
    sizes, allocate = [], SimulatedDevice.allocate
    monkeypatch.setattr(
        SimulatedDevice, "allocate", lambda d, n, o: sizes.append(n) or allocate(d, n, o)
    )
    session = irc.Session(irc.Program.load(file))
    for _, inputs, _ in own:
        session.run(inputs)
    assert sum(sizes) == sum(region.size for region in own[1][0].regions)


def test_on_a_board(board, own):
    with irc.Session(
        irc.compile(irc.parse(NET), shapes=SHAPES, target=board.name), "auto"
    ) as session:
        for _, inputs, expected in own:
            np.testing.assert_allclose(session.run(inputs)["y"], expected["y"], atol=0.01)


def test_another_shape_is_told_which_there_are(own, file):
    [found] = refusal(
        irc.Session(irc.Program.load(file)).run, own[0][1] | {"ids": own[1][1]["ids"]}
    )
    assert found.message == (
        "no program takes x [1, 32, 4, 8] with ids [12]; the shapes are x [1, 32, 4, 8] with "
        "ids [4], x [1, 32, 12, 8] with ids [12] or x [1, 32, 7, 8] with ids [7]"
    )
    assert rules(irc.compile, irc.parse(NET), shapes=SHAPES, step=1) == ["option-value"]


def test_the_command_line(own, tmp_path):
    source, out, x = model(tmp_path, NET), tmp_path / "a.npu", tmp_path / "x.npy"
    flags = ["--shape", "x=1,32,4,8", "--shape", "ids=3", "--shape", "x=1,32,12,8"]
    assert (
        "also takes x: float32[1, 32, 12, 8]" in command("compile", source, "-o", out, *flags).out
    )
    np.save(x, own[1][1]["x"])
    for arguments in ([out, "--source", source], [source, *flags, "--verify"]):
        result = json.loads(command("run", *arguments, "-i", f"x={x}", "--json").out)
        assert (
            result["verification"]["passed"] and "[1, 256, 12, 8]" in result["outputs"]["y"]["type"]
        )
    uneven = [*flags, "--shape", "ids=4", "--shape", "ids=5"]
    assert "2 times for x" in command("compile", source, "-o", out, *uneven, status=2).err


def test_rows_are_stored_once_in_whatever_order_they_come():
    rows = np.random.default_rng(0).integers(0, 256, (4, 64), np.uint8)
    stored, runs = as_runs(constants := rows[[0, 1, 2, 3, 0, 2, 1, 3]].ravel(), 2)
    assert runs.tolist() == [[0, 4], [0, 1], [2, 1], [1, 1], [3, 1]]
    assert_array_equal(stored, rows.ravel())
    for each in (constants, np.zeros(64_000, np.uint8), np.zeros(0, np.uint8)):
        assert_array_equal(from_runs(*as_runs(each, 2), 2), each)


DAMAGE = {
    "no runs": lambda manifest, arrays: arrays.pop("runs"),
    "a run outside": lambda manifest, arrays: arrays.update(runs=arrays["runs"] + 9),
    "too many runs": lambda manifest, arrays: arrays.update(runs=arrays["runs"].repeat(99, 0)),
    "a shape too many": lambda manifest, arrays: manifest.update(variants=3),
    "an array too few": lambda manifest, arrays: arrays.pop("tasks.2"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file(name, file, tmp_path):
    manifest, arrays = opened(file)
    DAMAGE[name](manifest, arrays)
    rewrite(tmp_path / "a.npu", manifest, arrays, version="3")
    assert rules(irc.Program.load, tmp_path / "a.npu") == ["damaged-file"]


def test_the_stored_sample():
    path = ROOT / "tests/program/stored/version3_shapes.npu"
    program = irc.Program.load(path)
    assert program.bgr_inputs == ("x",)
    with np.load(path.with_suffix(".npz")) as arrays, irc.Session(program) as session:
        for n in "01":
            outputs = session.run({"x": arrays[f"x{n}"], "ids": arrays["ids"]})
            for name, array in outputs.items():
                np.testing.assert_allclose(array, arrays[name + n], atol=0.01)


def test_each_shape_is_calibrated_on_its_own_samples(tmp_path):
    graph = irc.parse("graph g(x: float32[1, 8, -1, 2] NCHW) { y = Relu(x) return y }")
    shapes = [{"x": (1, 8, rows, 2)} for rows in (2, 3)]
    samples = [{"x": np.full(each["x"], 9e4 * n + 1, np.float32)} for n, each in enumerate(shapes)]
    for n, sample in enumerate(samples):
        np.save(tmp_path / f"{n}.npy", sample["x"])
    for calibration in (iter(samples), tmp_path):
        session = irc.Session(irc.compile(graph, shapes=shapes, calibration=calibration))
        for sample in samples:  # the second is past float16's range, which only its sample shows
            np.testing.assert_allclose(session.run(sample)["y"], sample["x"], rtol=0.01)
    assert rules(irc.compile, graph, shapes=shapes, calibration=samples[:1]) == [
        "calibration-empty"
    ]
