import json

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from irc.npu.board_profile import read_board_modes
from irc.npu.decode import decode
from irc.npu.footprint import accesses
from irc.npu.modes import MODES, SHAPES, Evidence, modes_of, shapes_of
from irc.selftest import selftest
from irc.selftest.probes import BEHAVIOURS, LINKED_TASKS, PROBES, THREE_CORES
from tests.reference_data import ROOT
from tests.runtime.programs import refused

NAMES = [probe.name for probe in PROBES]


@pytest.fixture(scope="module")
def simulated():
    return selftest("simulator")


def outcomes(profile):
    return {probe.name: probe.outcome for probe in profile.probes}


def uses(words, mode):
    return MODES[mode] in modes_of(words)


def test_each_probe_exercises_its_mode(simulated):
    assert outcomes(simulated) == dict.fromkeys(NAMES, "passed")
    assert all(probe.name in probe.modes for probe in simulated.probes)
    assert all(probe.measured_us > 0 < probe.estimated_us for probe in simulated.probes)
    assert set(NAMES) - set(MODES) == {LINKED_TASKS, THREE_CORES, *SHAPES, *BEHAVIOURS}


def test_each_safe_form_has_a_probe():
    assert {"tf32-truncation", "one-pixel-second-task", "lut-moved"} <= set(NAMES)


def test_the_safest_come_first(simulated):
    evidence = {name: mode.evidence for name, mode in MODES.items()}
    unproven = [
        Evidence.COMPOSED
        if probe.name in SHAPES
        else max(evidence[name] for name in probe.modes if name in evidence)
        for probe in simulated.probes[:-2]  # the last two are sequences that hung a board
    ]
    assert unproven == sorted(unproven) and unproven[0] is Evidence.REPORTED


@pytest.mark.parametrize("probe", PROBES, ids=NAMES)
def test_a_probe_s_result_is_varied_enough_to_show_a_fault(probe):
    graph = irc.parse(probe.text)
    values = irc.evaluate(graph, random_inputs(graph.inputs))["y"]
    counts = np.unique(values, return_counts=True)[1]
    assert len(counts) >= 16 and counts.max() < 0.7 * values.size


@pytest.mark.parametrize(
    ("name", "depthwise", "operations"),
    [
        ("conv-operand-not-added", False, {"MAX"}),
        ("conv-operand-int8", False, {"MAX"}),
        ("conv-ew-gain", False, {"ADD", "MIN", "SUB"}),
        ("depthwise-operand", True, {"ADD", "MAX"}),
        ("depthwise-operand-int8", True, {"ADD", "MAX"}),
    ],
)
def test_direct_and_depthwise_operands_are_probed_apart(name, depthwise, operations):
    program = irc.compile(irc.parse(PROBES[NAMES.index(name)].text), target="rocket")
    bodies = [decode(task.words).body for task in program.tasks]
    found = {(b.conv.filter.depthwise, b.dpu.ew.step.op.name) for b in bodies if b.dpu.ew.operand}
    assert found == {(depthwise, operation) for operation in operations}


def test_the_examples_use_only_modes_that_have_a_probe():
    for path in ROOT.glob("examples/*.ir"):
        graph = irc.load(path)
        if all(type.is_static for type in graph.inputs.values()) and "r3d" not in path.name:
            tasks = irc.compile(graph).tasks
            assert {mode.name for task in tasks for mode in modes_of(task.words)} <= set(NAMES)


@pytest.mark.slow
def test_a_sound_board_passes(board, tmp_path):
    seen = []
    profile = selftest(path=tmp_path / "board.json", observe=seen.append)
    assert profile.passed and profile.device == board.name and tuple(seen) == profile.probes
    skipped = {name for name, outcome in outcomes(profile).items() if outcome == "skipped"}
    needs_rknpu = {name for name in NAMES if "pool" in name}
    needs_rknpu |= {LINKED_TASKS, THREE_CORES}
    assert skipped == (needs_rknpu if board.name == "rocket" else set())
    assert read_board_modes(tmp_path / "board.json") == dict.fromkeys(
        set(NAMES) - skipped - {LINKED_TASKS, THREE_CORES, *BEHAVIOURS}, True
    )


@pytest.mark.slow
def test_a_two_core_chip_skips_one_probe_and_goes_on(rknpu, tmp_path):
    rknpu.cores, rknpu.version = 2, (0, 9, 6)
    profile = selftest(path=tmp_path / "board.json")
    assert outcomes(profile) == dict.fromkeys(NAMES, "passed") | {THREE_CORES: "skipped"}
    assert "this chip has 2" in profile.probes[NAMES.index(THREE_CORES)].detail
    assert json.loads((tmp_path / "board.json").read_text())["driver_version"] == "0.9.6"


def test_a_faulty_mode_is_blamed_alone_and_then_avoided(rknpu, tmp_path):
    def run_task(core, words):
        core.execute(words)
        if uses(words, "prelu-table"):
            start = accesses(words)[-1].start
            (file,) = rknpu.files.values()
            (memory,) = (m for m in file.buffers.values() if 0 <= start - m.address < m.size)
            memory.device[start - memory.address :].view(np.float16)[0] += 0.1

    rknpu.run_task = run_task
    profile = selftest(path=tmp_path / "board.json")
    assert not profile.passed
    assert [mode for mode, passed in profile.modes.items() if not passed] == ["prelu-table"]
    assert profile.probes[NAMES.index("prelu-table")].detail.startswith("1 of 2048 values differ")
    graph = irc.parse(PROBES[NAMES.index("prelu-table")].text)
    for board_file, used in ((None, True), (tmp_path / "board.json", False)):
        tasks = irc.compile(graph, board=board_file).tasks
        assert any(uses(task.words, "prelu-table") for task in tasks) == used


@pytest.mark.slow
def test_a_window_that_the_board_fails_is_blamed_alone_and_then_avoided(rknpu, tmp_path):
    rknpu.run_task = lambda core, words: "long-stride" in shapes_of(words) or core.execute(words)
    profile = selftest(path=tmp_path / "board.json")
    assert [mode for mode, passed in profile.modes.items() if not passed] == ["long-stride"]
    graphs = {probe.name: irc.parse(probe.text) for probe in PROBES if probe.name in SHAPES}
    assert irc.compile(graphs["large-kernel"], board=tmp_path / "board.json").tasks
    summary = irc.compile(graphs["long-stride"], board=tmp_path / "board.json").summary()
    assert "failed in its self-test: long-stride" in summary["host_steps"][-1]["reason"]


@pytest.mark.slow
def test_tasks_stay_unlinked_if_linking_fails(rknpu):
    rknpu.run_task = lambda core, words: len(rknpu.jobs[-1]) > 1 or core.execute(words)
    profile = selftest()
    assert [mode for mode, passed in profile.modes.items() if not passed] == [LINKED_TASKS]
    assert outcomes(profile)["weight-reuse"] == "skipped"
    assert outcomes(profile)["conv-arithmetic"] == "passed"


def test_a_board_that_rounds_to_tf32_fails_that_probe_alone(rknpu, monkeypatch):
    def run_task(core, words):
        (file,) = rknpu.files.values()
        start, size = accesses(words)[0].start, accesses(words)[0].size
        (memory,) = (m for m in file.buffers.values() if 0 <= start - m.address < m.size)
        bits = memory.device[start - memory.address :][:size].view(np.uint32)
        bits[:] = (bits + 0x1000) & 0xFFFFE000
        core.execute(words)

    rknpu.run_task = run_task
    probes = [probe for probe in PROBES if probe.name in ("conv-tf32", "tf32-truncation")]
    monkeypatch.setattr("irc.selftest.runner.PROBES", probes)
    assert outcomes(selftest()) == {"conv-tf32": "passed", "tf32-truncation": "wrong"}


@pytest.mark.parametrize(
    ("name", "jobs"), [("alternating-jobs", [2, 1] * 3), ("lut-after-product", [1, 1])]
)
def test_a_sequence_is_probed_in_the_jobs_that_hung_a_board(name, jobs, rknpu, monkeypatch):
    probes = [PROBES[NAMES.index(each)] for each in (LINKED_TASKS, name)]
    monkeypatch.setattr("irc.selftest.runner.PROBES", probes)
    runs = []
    profile = selftest(observe=lambda _: runs.append([len(job) for job in rknpu.jobs]))
    assert profile.passed and runs[1][len(runs[0]) :][: len(jobs)] == jobs
    assert ("lut-other" in profile.modes) == (name == "lut-after-product")


def test_it_stops_at_the_first_hang(board, tmp_path):
    on_disk = []
    board.before_job = lambda _: on_disk.append(json.loads((tmp_path / "b.json").read_text()))
    board.hang_at = 2
    profile = selftest(path=tmp_path / "b.json")
    assert list(outcomes(profile).values()) == ["passed", "hung"] + ["skipped"] * (len(NAMES) - 2)
    assert len(board.jobs) == 3
    assert profile.modes == on_disk[-1]["modes"] == {"conv-float16": True, "conv-bias": False}


def test_ctrl_c_blames_nothing(rocket, tmp_path):
    rocket.fail("submit", KeyboardInterrupt(), after=2)
    with pytest.raises(KeyboardInterrupt):
        selftest(path=tmp_path / "board.json")
    assert read_board_modes(tmp_path / "board.json") == {"conv-float16": True}


def test_with_no_board_an_older_profile_is_kept(rocket, tmp_path):
    rocket.drivers.clear()
    (tmp_path / "board.json").write_text("older")
    with refused("no-device"):
        selftest(path=tmp_path / "board.json")
    assert (tmp_path / "board.json").read_text() == "older"
