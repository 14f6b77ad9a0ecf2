"""What the compiler makes gives the simulator's bytes through a file and through both drivers."""

import runpy

import pytest
from numpy.testing import assert_array_equal

import irc
from irc.data.arrays import random_inputs
from tests.reference_data import ROOT, SHARED, needs_shared

EXAMPLES = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * ("r3d" in path.name))
    for path in sorted(ROOT.glob("examples/*.ir"))
]


def assert_same_bytes(graph, board, tmp_path, **options):
    program = irc.compile(graph, target=board.name, **options)
    inputs = random_inputs(program.inputs)
    with irc.Session(program) as session:
        expected = session.run(inputs)
    program.save(tmp_path / "a.npu")
    with irc.Session(irc.Program.load(tmp_path / "a.npu"), "auto") as session:
        for outputs in (session.run(inputs), session.profile(inputs).outputs):
            assert outputs.keys() == expected.keys()
            assert all(outputs[name].tobytes() == expected[name].tobytes() for name in expected)


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("path", EXAMPLES)
def test_examples(path, cores, board, tmp_path):
    graph = irc.load(path)
    shapes = {name: [8 if dim < 0 else dim for dim in x.shape] for name, x in graph.inputs.items()}
    assert_same_bytes(graph, board, tmp_path, cores=cores, shapes=shapes)


@needs_shared
@pytest.mark.slow
def test_r3d_18(board, tmp_path):
    fill = runpy.run_path(str(SHARED / "zoo/fill.py"))["fill"]
    model = fill(SHARED / "zoo/r3d_18.skeleton.onnx")
    (tmp_path / "r3d_18.onnx").write_bytes(model.SerializeToString())
    assert_same_bytes(irc.load(tmp_path / "r3d_18.onnx"), board, tmp_path, cores=3)


def test_a_program_that_passes_through_a_window(board, tmp_path):
    graph = irc.parse("""graph g(x: float16[1, 32, 8, 64, 64] NCDHW) {
        w = Const(seed=1) : float16[32, 32, 3, 1, 1] NCDHW
        y = Conv3D(x, w, strides=[1, 1, 1, 1, 1], padding="SAME", data_format="NCDHW")
        return y
    }""")
    assert_same_bytes(graph, board, tmp_path, address_window=2 << 20)
    assert board.calls["submit"] > 2


def test_a_folded_stem_takes_and_gives_native_buffers(device):
    program = irc.compile(irc.load(ROOT / "examples/stem.ir"), target="rocket")
    inputs = random_inputs(program.inputs)
    with irc.Session(program, device) as session:
        frames = [{"x": session.convert("x", inputs["x"])}]
        (outputs,) = session.stream(frames, native=["x", "y"])
        assert outputs["y"].shape == (1, 8, 4, 16, 16, 8)
        assert_array_equal(
            session.convert("y", outputs["y"]), session.run(inputs)["y"], strict=True
        )


def test_sliding_clips_follow_the_square(device, capsys):
    runpy.run_path(str(ROOT / "examples/sliding_clips.py"))["main"](device)
    header, *lines = capsys.readouterr().out.splitlines()
    assert header == f"device: {device}"
    assert [line.split()[-1] for line in lines[2::8]] == ["right", "down", "left", "up"]
