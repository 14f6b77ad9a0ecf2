"""The programs that a session keeps, on disk and loaded."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import irc
from irc.apps import programs
from irc.apps.disk_cache import digest
from irc.options import ImageInput, checked_options
from tests.apps.clients import LAYER, assert_runs_as_onnxruntime, model_from, session_of
from tests.commands import ROOT
from tests.frontend.onnx.models import random

FEED = {"x": random(3, 8)}


def test_a_restart_compiles_nothing_unless_something_changed(compilations, tmp_path):
    def compiles(model=LAYER, feed=FEED, **options):
        before = len(compilations)
        assert_runs_as_onnxruntime(model, feed, tolerance=0.05, cache_dir=tmp_path, **options)
        return len(compilations) > before

    changes = [
        {},
        {"feed": {"x": random(4, 8)}},
        {"model": model_from(LAYER, w=random(8, 8) * 2)},
        {"cores": 2},
        {"precision": "int8", "calibration": [FEED]},
        {"precision": "int8", "calibration": [{"x": FEED["x"] * 1.5}]},
    ]
    assert all(compiles(**change) for change in changes)
    assert not any(compiles(**change) for change in changes)


def test_new_external_weights_are_noticed(tmp_path):
    onnx.save(
        model_from(LAYER),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="w",
        size_threshold=0,
    )
    [before] = irc.InferenceSession(tmp_path / "m.onnx", device="simulator").run(None, FEED)
    (np.fromfile(tmp_path / "w", np.float32) * 2).tofile(tmp_path / "w")
    [after] = irc.InferenceSession(tmp_path / "m.onnx", device="simulator").run(None, FEED)
    np.testing.assert_allclose(after, before * 2, atol=1e-3)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b'"y"', b'"p"')]
)
def test_a_damaged_entry_is_made_again(damage, compilations, tmp_path):
    assert_runs_as_onnxruntime(LAYER, FEED, cache_dir=tmp_path)
    for path in tmp_path.glob("programs/*"):
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert_runs_as_onnxruntime(LAYER, FEED, cache_dir=tmp_path)
    assert len(compilations) == 2


def test_the_disk_is_bounded_and_only_entries_are_deleted(tmp_path):
    (folder := tmp_path / "programs").mkdir()
    (folder / "mine.npu").write_bytes(bytes(50_000))
    (folder / ".irc-0123.tmp").touch()
    os.utime(folder / ".irc-0123.tmp", (0, 0))
    feeds = [{"x": random(rows, 8)} for rows in range(1, 7)]
    assert_runs_as_onnxruntime(LAYER, *feeds, cache_dir=tmp_path, cache_bytes=16_000)
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    assert sizes.pop("mine.npu") and ".irc-0123.tmp" not in sizes
    assert 0 < sum(sizes.values()) <= 16_000


def test_a_cache_that_cannot_be_written_is_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(irc.IrcWarning, match="compile again") as caught:
        assert_runs_as_onnxruntime(LAYER, FEED, {"x": random(1, 8)}, cache_dir=tmp_path / "file")
    assert len(caught) == 1


def test_memory_bounds_the_loaded_programs_but_two_stay(monkeypatch):
    monkeypatch.setattr(programs, "LOADED_BYTES", 1)
    opened = []
    monkeypatch.setattr(programs, "Session", lambda p, *a, **k: opened.append(p) or irc.Session(p))
    session = session_of(LAYER)
    for rows in (1, 2, 1, 2, 3, 1):
        session.run(None, {"x": random(rows, 8)})
    assert [program.inputs["x"].shape[0] for program in opened] == [1, 2, 3, 1]


def test_a_digest_tells_apart_what_repr_does_not():
    large = np.zeros(10_000)
    options = [{}, {"keep_float": ["a"]}, {"keep_float32": ["a"]}, {"images": {"x": ImageInput()}}]
    things = [large, np.where(np.arange(10_000) == 5000, 1.0, large), ("ab", "c"), ("a", "bc")]
    things += [checked_options(**given) for given in options]
    assert len(set(map(digest, things))) == len(things)


@pytest.mark.slow
def test_processes_share_a_cache(compilations, tmp_path):
    script = f"""from tests.apps.clients import *
feeds = [dict(x=random(rows, 8)) for rows in range(1, 9)]
assert_runs_as_onnxruntime(LAYER, *feeds, cache_dir={str(tmp_path)!r}, keep_float=["p", "y"])"""
    line = [sys.executable, "-W", "error::UserWarning", "-c", script]
    children = [subprocess.Popen(line, cwd=ROOT) for _ in range(3)]
    assert [child.wait() for child in children] == [0, 0, 0]
    exec(script, {})
    assert not compilations
