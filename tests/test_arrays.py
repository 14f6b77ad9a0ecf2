import io
import random
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from irc.data.array_files import read_array, read_arrays
from irc.data.arrays import conform, random_inputs
from irc.diagnostics import IrcError
from irc.tensor import DType, TensorType
from tests.refusals import refusal, rules

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def x_of(dtype, *shape):
    return {"x": TensorType(DType(dtype), shape)}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    "given",
    [
        np.asfortranarray(VALUES),
        VALUES.astype(">f4"),
        np.asfortranarray(VALUES, np.float64),
        VALUES.astype(ml_dtypes.bfloat16),
        VALUES.astype(int).tolist(),
    ],
)
def test_arrays_are_made_to_fit(given, dtype):
    got = conform({"x": given}, x_of(dtype, -1, 3))["x"]
    assert_array_equal(got, VALUES.astype(DType(dtype).numpy), strict=True)
    assert got.flags.c_contiguous


def test_a_fitting_array_is_not_copied():
    assert conform({"x": VALUES}, x_of("float32", -2))["x"] is VALUES


def test_hifloat8_takes_codes_or_floats():
    for given in (np.uint8([0x6E, 0]), [32768.0, 0.0]):
        assert conform({"x": given}, x_of("hifloat8", 2))["x"].tolist() == [0x6E, 0]


@pytest.mark.parametrize(
    ("inputs", "dtype", "rule", "words"),
    [
        ({"x": [1, 2, 3]}, "int8", "input-shape", "expected int8[2]"),
        ({"x": [1, [2]]}, "int8", "input-shape", "rectangular"),
        ({"X": [1, 2]}, "int8", "input-name", "did you mean x?"),
        ([1, 2], "int8", "input-name", "dict"),
        ({}, "int8", "input-missing", "expected int8[2]"),
        ({"x": [1.0, 2.0]}, "int8", "input-dtype", "int8[2]"),
        ({"x": [1j, 2]}, "float32", "input-dtype", "complex"),
        ({"x": [1, 2]}, "hifloat8", "input-dtype", "uint8 codes"),
        ({"x": np.uint8([1, 200])}, "int8", "input-range", "200; int8 is -128 to 127"),
        ({"x": [np.inf, 70000.0]}, "float16", "input-range", "70000"),
        ({"x": [0, 1e39]}, "bfloat16", "input-range", "1e+39"),
        ({"x": [0, 5e4]}, "hifloat8", "input-range", "50000"),
    ],
)
def test_refusals_say_what_was_expected(inputs, dtype, rule, words):
    [diagnostic] = refusal(conform, inputs, x_of(dtype, 2))
    assert diagnostic.rule == rule
    assert words in diagnostic.message


@pytest.mark.parametrize("dtype", DType)
def test_random_inputs_fit_and_follow_the_seed(dtype):
    types = x_of(dtype, 4, 16)
    first, again, other = (random_inputs(types, seed)["x"] for seed in (1, 1, 2))
    assert conform({"x": first}, types)["x"] is first
    assert first.tobytes() == again.tobytes() != other.tobytes()


def test_random_inputs_need_a_shape_of_a_sane_size():
    assert rules(random_inputs, x_of("int8", -1)) == ["unbound-shape"]
    assert rules(random_inputs, x_of("int8", 1 << 40)) == ["tensor-too-large"]


def saved(write, *arrays, **named):
    stream = io.BytesIO()
    write(stream, *arrays, **named)
    return stream.getvalue()


BRAIN = VALUES.astype(ml_dtypes.bfloat16)
FILES = {
    "npy": saved(np.save, np.asfortranarray(VALUES.astype(">f8"))),
    "npy of bfloat16": saved(np.save, BRAIN),
    "npz": saved(np.savez, w=VALUES),
    "compressed npz": saved(np.savez_compressed, w=VALUES),
    "safetensors": safetensors.numpy.save({"w": BRAIN}),
}


@pytest.mark.parametrize("kind", FILES)
def test_reading(kind, tmp_path):
    (tmp_path / "w").write_bytes(FILES[kind])
    assert read_array(tmp_path / "w").tolist() == VALUES.tolist()
    assert list(read_arrays(tmp_path / "w")) == ["" if kind.startswith("npy") else "w"]


@pytest.mark.parametrize("kind", FILES)
def test_damaged_files_give_an_array_or_an_error(kind, tmp_path):
    rng, path, content = random.Random(0), tmp_path / "w", FILES[kind]
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        assert rules(read_array, path) == ["file-read"]
    for _ in range(200):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            assert read_array(path).nbytes < len(content)
        except IrcError as failure:
            assert failure.diagnostics[0].rule in ("file-read", "file-key")


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "w.npy", np.array([{}]))
    assert "pickled" in refusal(read_array, tmp_path / "w.npy")[0].message


def test_a_header_that_promises_too_much_takes_no_memory(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 31,)}
    content = saved(np.lib.format.write_array_header_1_0, header)
    (tmp_path / "w.npy").write_bytes(content)
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("w.npy", content)
    for name in ("w.npy", "w.npz"):
        assert "too short" in refusal(read_array, tmp_path / name)[0].message
