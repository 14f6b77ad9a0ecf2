import numpy as np
import onnx

import irc
from irc.passes.manager import passes_of
from irc.passes.pipeline import PIPELINE
from tests.commands import STEM, command, model
from tests.faults import CHAIN, break_pass, negating
from tests.frontend.onnx.models import model_of, node, onnxruntime_results, random

NAMES = [step.name for step in passes_of(PIPELINE)]


def test_by_default_the_whole_pipeline_runs():
    result = command("opt", STEM, "--timing", "--verify-each")
    assert "npu.Conv2D" in [node.op.name for node in irc.parse(result.out)]
    assert all(name in result.err for name in NAMES)
    assert [row["name"] for row in command("opt", STEM, "--json").json["passes"]] == NAMES


def test_no_passes():
    assert irc.parse(command("opt", STEM, "--passes", "none").out) == irc.load(STEM)


def test_the_list_of_passes():
    assert [
        line.split()[0] for line in command("opt", "--list-passes").out.splitlines()[1:]
    ] == NAMES
    assert [row["name"] for row in command("opt", "--list-passes", "--json").json] == NAMES


def test_mistaken_names():
    command("opt", status=2)
    for flag in ("--passes", "--print-after"):
        assert (
            "did you mean resolve-pads" in command("opt", STEM, flag, "resolve_pad", status=2).err
        )
    command("opt", STEM, "--passes", "resolve-pads", "--print-after", "fold-pads", status=2)


def test_print_after():
    out = command("opt", STEM, "--print-after", "resolve-pads").out
    assert irc.parse(out)["c"].op.pads == (1, 1, 0, 1, 0, 1)
    assert command("opt", STEM, "--print-after", "all").out.count("// after ") == len(NAMES)


def test_a_diff_has_only_what_changed():
    lines = command(
        "opt", STEM, "--passes", "resolve-pads, infer-groups", "--diff"
    ).out.splitlines()
    assert [line[:12] for line in lines] == ["@@ resolve-p", "- c = Conv3D", "+ c = Conv3D"]
    assert "SAME" in lines[1] and "pads=[1, 1, 0, 1, 0, 1]" in lines[2]


def test_verify_each_names_the_pass_that_moved_a_value(tmp_path, monkeypatch):
    break_pass(monkeypatch, "fold-pads", negating("c"))
    path = model(tmp_path, CHAIN)
    command("opt", path)
    err = command("opt", path, "--verify-each", status=1).err
    assert 'the pass fold-pads is declared "exact", but moved y: relative L2' in err


def test_unknown_dims_are_left_for_later(tmp_path):
    path = model(tmp_path, STEM.read_text().replace("[1, 8, 32", "[1, -1, 32"))
    command("opt", path, "-o", tmp_path / "later.ir")
    command("run", tmp_path / "later.ir", "--shape", "x=1,2,32,32,3", "--verify")
    assert "--shape" in command("opt", path, "--verify-each", status=1).err


def test_images_change_the_interface():
    out = command("opt", STEM, "--image", "x=1,2,3/4", "--verify-each").out
    assert str(irc.parse(out).inputs["x"]) == "uint8[1, 8, 32, 32, 3] NDHWC"


def test_onnx_becomes_text_with_its_weights_beside_it(tmp_path):
    inputs = {"x": random(1, 8, 5, 6)}
    source = model_of([node("Conv", ["x", "w"], ["y"])], inputs, {"w": random(16, 8, 3, 2)})
    onnx.save(source, tmp_path / "m.onnx")
    for flags in (["--passes", "all"], ["--precision", "tf32"]):
        command("opt", tmp_path / "m.onnx", *flags, "-o", tmp_path / "m.ir")
        assert "npu.Conv2D" in (tmp_path / "m.ir").read_text()
    assert command("opt", tmp_path / "m.onnx", "-o", tmp_path / "m.ir").out == ""
    assert 'file="m.weights.safetensors"' in (tmp_path / "m.ir").read_text()
    piped = irc.parse(command("opt", tmp_path / "m.onnx", "--passes", "none").out)
    assert piped == irc.load(tmp_path / "m.ir")
    expected = onnxruntime_results(source, inputs)["y"]
    np.testing.assert_allclose(irc.evaluate(piped, inputs)["y"], expected, atol=1e-4)


def test_dot_and_dumps(tmp_path):
    out = command("opt", STEM, "--passes", "resolve-pads", "--dot", "--dump-dir", tmp_path).out
    assert out.startswith("digraph") and "Conv3D" in out
    written = sorted(path.name for path in tmp_path.iterdir())
    assert written == ["00-input.ir", "01-resolve-pads.ir", "index.txt"]


def test_arithmetic_on_unknown_dims_stays_exact(tmp_path):
    text = """graph g(x: float32[1, 4, -1]) {
        dims = Shape(x)
        real = Cast(dims, dtype=float32)
        steps = Const(value=[1.0, 1.0, 41.0])
        fewer = Div(real, steps)
        sizes = Cast(fewer, dtype=int64)
        y = DynamicResize(x, sizes)
        return y
    }"""
    graph = irc.parse(command("opt", model(tmp_path, text)).out)
    for size in (1, 2049):
        assert irc.evaluate(graph, {"x": np.ones((1, 4, 41 * size))})["y"].shape == (1, 4, size)


def test_arithmetic_on_fixed_dims_is_settled_first(tmp_path):
    text = "graph g(x: float32[2, 3]) { dims = Shape(x) y = DynamicTile(x, dims) return y }"
    assert "[4, 9]" in command("opt", model(tmp_path, text), "--verify-each").out
