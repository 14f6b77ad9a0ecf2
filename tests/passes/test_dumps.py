"""Every dump is valid input that means what its source means."""

import itertools

import numpy as np
import onnx
import pytest

import irc
from irc.data.arrays import random_inputs
from irc.passes.manager import passes_of
from irc.passes.pipeline import PIPELINE
from tests.commands import ROOT, command
from tests.compiling import relative_error
from tests.frontend.onnx.models import model_of, node, random

EXAMPLES = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * ("r3d" in path.name))
    for path in sorted((ROOT / "examples").glob("*.ir"))
]


def assert_dumps_match(graph, folder):
    irc.compile(graph, dump_dir=folder / "made")
    moved = (folder / "made").rename(folder / "moved")
    dumps = sorted(moved.glob("*.ir"))
    names = ["input", *(step.name for step in passes_of(PIPELINE))]
    assert [path.name for path in dumps] == [f"{n:02}-{name}.ir" for n, name in enumerate(names)]
    inputs = random_inputs(graph.inputs)
    expected = irc.evaluate(graph, inputs)
    for path in {path.read_text(): path for path in dumps}.values():
        dump = irc.load(path)
        assert (dump.inputs, dump.outputs) == (graph.inputs, graph.outputs)
        for name, got in irc.evaluate(dump, inputs).items():
            assert relative_error(got, expected[name]) < 3e-3, path.name
    return moved


@pytest.mark.parametrize("path", EXAMPLES)
def test_dumps_of_an_example(path, tmp_path):
    assert_dumps_match(irc.load(path), tmp_path)


def test_the_index_says_which_passes_changed_what_and_a_flag_writes_only_those(tmp_path):
    stem = ROOT / "examples" / "stem.ir"
    irc.compile(irc.load(stem), dump_dir=tmp_path / "all")
    command("opt", stem, "--dump-dir", tmp_path / "few", "--dump-changed")
    texts = {path.name: path.read_text() for path in sorted((tmp_path / "all").glob("*.ir"))}
    changed = [b for a, b in itertools.pairwise([None, *texts]) if texts.get(a) != texts[b]]
    assert 2 < len(changed) < len(texts)
    assert sorted(path.name for path in (tmp_path / "few").glob("*.ir")) == changed
    for folder in ("all", "few"):
        _, *lines = (tmp_path / folder / "index.txt").read_text().splitlines()
        assert len(lines) == len(texts)
        assert [line.split()[0] for line in lines if "no change" not in line] == changed
        assert any("fuse-epilogues" in line and "removed" in line for line in lines)


def test_dumps_of_an_onnx_model_store_each_weight_once(tmp_path):
    weights = {"w": random(16, 32, 3, 2, 3) / 20, "m": random(16, 40) / 4}
    nodes = [
        node("Conv", ["in:0", "w"], ["conv/1"], pads=[1, 0, 1, 1, 0, 1]),
        node("Relu", ["conv/1"], ["r"]),
        node("GlobalAveragePool", ["r"], ["p"]),
        node("Flatten", ["p"], ["f"]),
        node("MatMul", ["f", "m"], ["y"]),
    ]
    onnx.save(model_of(nodes, {"in:0": random(1, 32, 4, 5, 6)}, weights), tmp_path / "m.onnx")
    folder = assert_dumps_match(irc.load(tmp_path / "m.onnx"), tmp_path)
    sizes = [path.stat().st_size for path in (folder / "weights").iterdir()]
    np.testing.assert_allclose(sorted(sizes), sorted(w.nbytes for w in weights.values()), atol=200)
    assert max(path.stat().st_size for path in folder.glob("*.ir")) < 4000
