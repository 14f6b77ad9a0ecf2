import numpy as np
import pytest

import irc
from tests.commands import STEM, command, model
from tests.faults import CHAIN, break_pass, negating
from tests.runtime.test_guard import network, spoil

SUM = "graph g(a: float16[2, -1], `b=c`: float16[2, 1]) { file = Add(a, `b=c`) return file }"
A, B = np.arange(6.0).reshape(2, 3), np.array([[10], [20]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model(tmp_path, SUM, "sum.ir")
    np.save("a.npy", np.asfortranarray(A, ">f8"))
    np.save("b=1.npy", B)
    np.savez("both.npz", **{"a": A, "b=c": B})


@pytest.mark.parametrize(
    "inputs", [["a=a.npy", "b=c=b=1.npy"], ["both.npz"], ["a=both.npz", "b=c=both.npz"]]
)
def test_inputs_give_the_shapes_and_outputs_keep_their_names(inputs):
    command("run", "sum.ir", *(f"--input={item}" for item in inputs), "--output", "y.npz")
    with np.load("y.npz") as saved:
        np.testing.assert_array_equal(saved["file"], (A + B).astype(np.float16), strict=True)


def test_inputs_that_are_left_out_are_seeded_and_said_to_be():
    results = []
    for seed in (1, 1, 2):
        out = command("run", "sum.ir", "-i", "a=a.npy", "--seed", seed, "-o", "y.npy").out
        assert f"b=c: random, seed {seed}" in out and "a: a.npy" in out
        results.append(np.load("y.npy").tolist())
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize(
    ("flags", "status", "says"),
    [
        ([], 1, "--shape a=2,N"),
        (["-i", "a.npy"], 2, "say which input"),
        (["-i", "a=absent.npy"], 1, "absent.npy"),
        (["-i", "a=sum.ir"], 1, "not a .npy"),
        (["-i", "a=a.npy", "-i", "aa=a.npy"], 1, "no input named aa"),
        (["-i", "aa=a.npy"], 1, "no input named aa"),
        (["-i", "a=a.npy", "-i", "b=c=a.npy"], 1, "expected float16[2, 1]"),
        (["-i", "a=a.npy", "-i", "both.npz"], 2, "twice"),
        (["-i", "both.npz", "-o", "both.npz"], 2, "destroy"),
        (["-i", "both.npz", "--tolerance", "nan"], 2, "tolerance"),
        (["-i", "both.npz", "--tolerance", "-1"], 2, "tolerance"),
        (["--device", "rockt"], 2, "did you mean rocket"),
        (["--repeat", "0"], 2, "repeat"),
    ],
)
def test_mistakes(flags, status, says):
    assert says in command("run", "sum.ir", *flags, status=status).err


def test_the_device_is_always_named(device):
    flags = ["--target", "rocket", "--device", device, "--verify"]
    assert f"ran on     {device}" in command("run", STEM, *flags).out
    result = command("run", STEM, *flags, "--json", "--repeat", 2, "--profile").json
    assert (result["device"], result["latency"]["runs"]) == (device, 2)
    assert result["verification"]["outputs"]["y"]["error"] < 1e-3
    (conv,) = (row for row in result["profile"] if row["tasks"])
    assert conv["measured_compute_us"] > 0 and conv["compute_us"] > 0


def test_a_failed_verification_names_the_layer_and_keeps_the_outputs(tmp_path, monkeypatch):
    path = model(tmp_path, CHAIN)
    break_pass(monkeypatch, "infer-groups", negating("c"))
    out = command("run", path, "--verify", "-o", "y.npz", status=1).out
    assert (
        "FAILED y" in out and f"departs from the reference is c (Sigmoid at {path.name}:5:" in out
    )
    assert (tmp_path / "y.npz").exists()
    assert not command("run", path, "--verify", "--json", status=1).json["verification"]["passed"]
    command("run", path, "--verify", "--tolerance", 5)


def test_a_program_is_verified_by_its_source():
    command("compile", "sum.ir", "--shape", "a=2,3", "-o", "sum.bin")
    assert "--source" in command("run", "sum.bin", "--verify", status=2).err
    assert "ok file" in command("run", "sum.bin", "--verify", "--source", "sum.ir").out
    assert "wrong-source" in command("run", "sum.bin", "--verify", "--source", STEM, status=1).err
    assert "already compiled" in command("run", "sum.bin", "--cores", 2, status=2).err


def test_camera_frames(tmp_path):
    path = model(tmp_path, "graph g(x: float32[1, 3, 2, 4] NCHW) { y = Relu(x) return y }")
    pixels = np.arange(24, dtype=np.uint8).reshape(1, 2, 4, 3)
    np.save("frame.npy", pixels)
    image = ["--image", "x=1,2,3/2,4,8"]
    command("compile", path, *image, "-o", "g.npu")
    command("run", "g.npu", "-i", "frame.npy", "-o", "y.npy", "--verify", "--source", path, *image)
    expected = np.maximum((pixels - [1, 2, 3]) / [2, 4, 8], 0).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(np.load("y.npy"), expected)


def test_values_that_are_not_finite_give_valid_json(tmp_path):
    path = model(tmp_path, "graph g(x: float32[40]) { y = Log(x) return y }")
    result = command("run", path, "--verify", "--json").json
    assert result["outputs"]["y"]["not_finite"] > 0
    assert "NaN or infinite in both" in result["verification"]["outputs"]["y"]["detail"]


def test_int8_is_verified_with_a_table_by_layer(tmp_path):
    path = model(tmp_path, STEM.read_text().replace("float16", "float32"))
    np.save("samples.npy", np.random.default_rng(0).uniform(-1, 1, (4, 8, 32, 32, 3)))
    flags = ["--precision", "int8", "--calibration", "samples.npy", "--verify"]
    out = command("run", path, *flags, "--ranges", "mse", "--report", "r.html").out
    assert "quantized to int8" in out and "error alone" in out
    quantized = command("run", path, *flags, "--json").json["verification"]
    effects = [row["effect"] for row in quantized["accuracy"]]
    assert len(effects) > 1 and effects == sorted(effects, reverse=True)
    kept = command("run", path, *flags, "--keep-float", "*", "--json").json["verification"]
    assert kept["outputs"]["y"]["error"] < 1e-3 < quantized["outputs"]["y"]["error"] < 0.03
    command("opt", path, *flags[:-1], "--verify-each")
    command("run", path, *flags, "-o", "samples.npy", status=2)


def test_no_check_skips_the_comparison_of_a_boards_first_run(rknpu, tmp_path):
    irc.compile(network()).save(path := tmp_path / "net.npu")
    spoil(rknpu)
    assert "device-mismatch" in command("run", path, "--device", "rknpu", status=1).err
    command("run", path, "--device", "rknpu", "--no-check")
