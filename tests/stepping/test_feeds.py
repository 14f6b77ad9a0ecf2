"""Feeds on the drivers, their failures, the proof of their state, and `irc run --step`."""

import errno
import gc
import runpy
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import irc
from irc.data.arrays import relative_error
from irc.ops import npu
from irc.program.dataflow import prove_dataflow
from irc.program.steps import Batch
from irc.testing import refused
from tests.commands import ROOT, command, model
from tests.program.files import opened, rewrite
from tests.runtime.programs import affine
from tests.stepping.sequences import Network, pushed
from tests.stepping.test_states import GRU, MEAN

TEXT = """graph g(x: float32[1, 8, -1, 2, 2] NCDHW) {
  w = Const(seed=1) : float32[8, 8, 3, 1, 1] NCDHW
  c = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[1, 0, 0], data_format="NCDHW")
  y = Add(c, x)
  return y
}"""
GRAPH = irc.parse(TEXT)


def video(frames, seed=0):
    return np.random.default_rng(seed).standard_normal((1, 8, frames, 2, 2), np.float32)


def assert_is_the_result_of(x, parts):
    got = np.concatenate([part["y"] for part in parts], 2)
    np.testing.assert_allclose(got, irc.evaluate(GRAPH, {"x": x})["y"], atol=0.01, strict=True)


@pytest.mark.parametrize("frames", [40, pytest.param(5000, marks=pytest.mark.slow)])
def test_three_feeds_at_once_give_their_own_results_in_flat_memory(board, frames):
    videos = [video(frames, seed) for seed in range(3)]
    results = [np.empty_like(x) for x in videos]

    def push(index, times):
        for t in times:
            y = feeds[index].push({"x": videos[index][:, :, t : t + 1]})["y"]
            results[index][:, :, t - y.shape[2] : t] = y

    def memory_after(times):
        list(threads.map(push, range(3), [times] * 3))
        for log in (board.jobs, getattr(board, "submits", [])):
            log.clear()
        gc.collect()
        sys._clear_type_cache()  # it holds up to 4,096 names of attributes
        return board.held, len(board.mappings), tracemalloc.get_traced_memory()[0]

    program = irc.compile(GRAPH, step=1, target=board.name, cores=3)
    if board.name == "rknpu":  # Find the third core now, as the search for it takes buffers.
        irc.Session(affine(cores=3), "auto").close()
    with irc.Session(program, board.name, check=False) as session, ThreadPoolExecutor(3) as threads:
        feeds = [session.feed() for _ in videos]
        memory_after(range(frames - 30))
        device = board.held, len(board.mappings)
        tracemalloc.start()
        try:
            early, late = (
                memory_after(range(frames - 30, frames - 25)),
                memory_after(range(frames - 25, frames)),
            )
        finally:
            tracemalloc.stop()
        assert device == early[:2] == late[:2]
        if sys.version_info >= (3, 11):  # 3.10 itself gains 40 KiB in the first 75 traced frames
            assert late[2] - early[2] < 4 << 10
        for feed, x, y in zip(feeds, videos, results, strict=True):
            assert_is_the_result_of(x, [{"y": y[:, :, :-1]}, feed.finish()])


def test_feeds_share_the_weights_and_reuse_each_other_s_memory(rknpu):
    text = TEXT.replace("[8, 8, 3", "[1024, 1024, 3").replace("[1, 8,", "[1, 1024,")
    program = irc.compile(irc.parse(text), step=1)
    with irc.Session(program, "rknpu") as session:
        first, alone = session.feed(), rknpu.held
        with session.feed():
            both = rknpu.held
        assert alone < both < alone + program.summary()["weight_bytes"] / 4
        for _ in range(3):
            session.feed()
        assert rknpu.held == both
    with refused("session-closed"):
        first.reset()


def test_a_refused_push_loses_nothing_and_a_failed_step_needs_a_reset(rknpu):
    x = video(9)
    with irc.Session(irc.compile(GRAPH, step=2), "rknpu") as session:
        feed = session.feed()
        parts = [feed.push({"x": x[:, :, :3]})]
        with refused("input-shape"):
            feed.push({"x": x[0]})
        with refused("input-name"):
            feed.push({"z": x})
        assert_is_the_result_of(x, [*parts, feed.push({"x": x[:, :, 3:]}), feed.finish()])
        assert feed.finish()["y"].shape == (1, 8, 0, 2, 2)
        rknpu.fail("submit", errno.ENOMEM, after=2)
        with pytest.raises(irc.IrcError):
            feed.push({"x": x})
        with refused("feed-failed"):
            feed.push({"x": x})
        feed.reset()
        assert_is_the_result_of(x, [feed.push({"x": x}), feed.finish()])
        with refused("needs-feed"):
            session.run({"x": x[:, :, :2]})
        feed.close()
        with refused("feed-closed"):
            feed.finish()


@pytest.mark.parametrize(("mode", "plane"), [("edge", (3, 4)), ("reflect", ())])
def test_the_npu_copies_the_frames_of_a_border(mode, plane, board, tmp_path, monkeypatch):
    net = Network(plane=plane, batch=2)
    y = net.conv(net.pad(net.conv("x", 40, taps=1), 2, 3, mode), taps=4)
    program = irc.compile(net.graph(tmp_path, [y]), step=2, target=board.name, cores=3)
    with irc.Session(program, board.name) as session:
        feed = session.feed()
        monkeypatch.delattr(npu.Ring, "pad")  # which is how the host would do it
        held = []
        for x in map(net.frames, (7, 10, 7)):
            assert relative_error(pushed(feed, x, net.rng)[y], net.expected([y], x)[y]) < 1e-3
            held.append(board.held)
    assert held[1] == held[2]
    copies, *others = (step for step in program.steps if isinstance(step, Batch))
    for broken, rule in [((), "unwritten"), (copies.tasks + others[0].tasks, "state-lost")]:
        batch = replace(copies, tasks=tuple(replace(task, core=0) for task in broken))
        with refused(rule):
            steps = (batch if step is copies else step for step in program.steps)
            prove_dataflow(replace(program, steps=tuple(steps)))


def test_a_feed_keeps_no_array_of_its_caller():
    x, frame = video(5), np.empty((1, 8, 1, 2, 2), np.float32)
    with irc.Session(irc.compile(GRAPH, step=3)) as session:
        feed, parts = session.feed(), []
        for t in range(5):
            frame[:] = x[:, :, t : t + 1]
            parts.append(feed.push({"x": frame}))
        assert_is_the_result_of(x, [*parts, feed.finish()])


def test_without_a_step_one_push_is_one_run():
    x = video(4)
    with irc.Session(irc.compile(GRAPH, shapes={"x": x.shape})) as session:
        assert_is_the_result_of(x, [session.feed().push({"x": x})])


def test_the_proof_covers_state():
    program = irc.compile(GRAPH, step=1)
    steps = list(program.steps)
    rewind, work = (n for n, step in enumerate(steps) if isinstance(step, Batch))
    (ring,) = program.rings

    def changed(position, batch):
        return replace(program, steps=(*steps[:position], batch, *steps[position + 1 :]))

    for broken, rule in [
        (changed(rewind, Batch(())), "unwritten"),
        (changed(rewind, replace(steps[rewind], every=2)), "state-lost"),
        (changed(work, Batch(steps[work].tasks[1:])), "unwritten"),
        (
            changed(work, Batch(steps[work].tasks + tuple(map(replace, steps[rewind].tasks)))),
            "unwritten",
        ),
        (replace(program, rings=(replace(ring, op=replace(ring.op, keep=3)),)), "unwritten"),
    ]:
        with refused(rule):
            prove_dataflow(broken)


@pytest.mark.parametrize(
    "damage",
    [
        lambda manifest: manifest.pop("stepping"),
        lambda manifest: manifest.pop("rings"),
        lambda manifest: manifest["rings"][0].update(period=16),
        lambda manifest: manifest["rings"][0]["attributes"].update(axis=1),
        lambda manifest: manifest["stepping"]["tracks"].pop("y"),
        lambda manifest: manifest["stepping"]["tracks"]["y"].update(axis=7),
        lambda manifest: manifest["stepping"]["tracks"]["y"].update(delay=1 << 40),
        lambda manifest: manifest["stepping"]["states"].update(h=["float32", [2], "ND"]),
        lambda manifest: next(s for s in manifest["steps"] if "every" in s).pop("every"),
    ],
)
def test_a_file_whose_state_does_not_hold_together_is_refused(damage, tmp_path):
    irc.compile(GRAPH, step=1).save(path := tmp_path / "step.npu")
    manifest, arrays = opened(path)
    damage(manifest)
    rewrite(path, manifest, arrays)
    with refused("invalid-program"):
        irc.Program.load(path)


@pytest.mark.parametrize("length", ["-1", "6"])
def test_irc_run_pushes_a_sequence_and_compares_it_with_the_whole(length, tmp_path):
    source, program = model(tmp_path, TEXT.replace("-1", length)), tmp_path / "step.npu"
    shown = command("run", source, "--step", 2, "--verify", "--profile", "--repeat", 1).out
    assert "ok y" in shown
    assert "a frame, with a delay of 1 frame" in shown
    assert "numpy" not in shown
    np.save(tmp_path / "x.npy", x := video(11))
    command("compile", source, "--step", 2, "-o", program, "--report", tmp_path / "page.html")
    command("inspect", program)
    files = ["-i", tmp_path / "x.npy", "-o", tmp_path / "y.npy"]
    for subject in ([program, "--source", source], [source, "--step", 2, "--verify"]):
        found = command("run", *subject, *files, "--json").json
        assert found["verification"]["outputs"]["y"]["detail"] == ""
        assert_is_the_result_of(x, [{"y": np.load(tmp_path / "y.npy")}])
    summary = found["summary"]
    assert (summary["step"], summary["delay_frames"]) == (2, 1)
    assert summary["estimated_us_per_frame"] == pytest.approx(summary["estimated_us"] / 2, abs=0.1)
    assert summary["state_bytes"] == sum(ring.nbytes for ring in irc.Program.load(program).rings)


def test_irc_run_says_when_there_is_no_clip_to_compare_with(tmp_path):
    head = TEXT.replace("-1", "6").replace("Add(c, x)", "ReduceMean(c, axes=[2, 3, 4])")
    for text, flags in (head, ["--step", 1, "--sliding"]), (GRU, ["--state", "h=h_next"]):
        shown = " ".join(command("run", model(tmp_path, text), *flags, "--verify").out.split())
        assert "ok y" in shown
        assert "compared with the step in numpy" in shown
        command("opt", model(tmp_path, text), *flags, "--passes", "all", "--verify-each")
    sums = model(
        tmp_path, MEAN.replace("(sum, x)", "(sum, v)").replace("  one", "  v = Tanh(x)\n  one")
    )
    states = ["--state", "count=count_next", "--state", "sum=sum_next"]
    command("opt", sums, *states, "--passes", "all", "--verify-each")


@pytest.mark.slow
def test_the_long_volume_goes_by_slices_or_by_patches(capsys):
    pytest.importorskip("monai", reason="the example needs MONAI and PyTorch")
    runpy.run_path(str(ROOT / "examples/long_volume.py"))["main"]()
    slices, why, patches = capsys.readouterr().out.splitlines()[-3:]
    assert "72 slices by slices" in slices
    assert "all of time" in why
    assert "72 slices by patches" in patches
    assert all(float(line.split()[-1].rstrip("%")) < 0.3 for line in (slices, patches))
