"""Calibration data: its forms, its memory, and the errors that name its files."""

import tracemalloc

import numpy as np
import pytest

import irc
from irc.compiler import compile_with
from irc.options import checked_options
from irc.passes.precision.samples import Samples
from tests.passes.quantization.quantized import CHAIN, conv, network

GRAPH = irc.parse(CHAIN)
STACK = np.random.default_rng(0).normal(size=(5, 1, 8, 12, 12)).astype(np.float32)


def read(path, graph=GRAPH):
    return [sample.inputs for sample in Samples(path, graph.inputs)]


def in_files(folder, arrays):
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", array)
    (folder / "notes.txt").write_text("not a sample")
    return folder


def in_one_file(folder, array, save=np.save, name="all.npy"):
    save(folder / name, array)
    return str(folder / name)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: in_files(folder, STACK),
        lambda folder: in_files(folder, STACK[:, 0]),
        lambda folder: in_files(folder, [STACK[:2], STACK[2:, 0]]),
        lambda folder: in_one_file(folder, STACK),
        lambda folder: in_one_file(folder, STACK[:, 0].astype(">f8")),
        lambda folder: in_one_file(folder, np.asfortranarray(STACK)),
        lambda folder: in_one_file(folder, STACK, np.savez_compressed, "all.npz"),
    ],
)
def test_folders_and_stacks_give_the_same_samples(tmp_path, write):
    np.testing.assert_array_equal([inputs["x"] for inputs in read(write(tmp_path))], STACK)


def test_several_inputs_go_by_name(tmp_path):
    graph = irc.parse("graph g(a: float32[2, 3], b: float32[1, 3]) { y = Add(a, b) return y }")
    a, b = np.arange(24).reshape(8, 3), np.arange(12).reshape(4, 3)
    np.savez(tmp_path / "both.npz", b=b, a=a, labels=np.zeros(4))
    assert [(x["a"][1, 0], x["b"][0, 0]) for x in read(tmp_path, graph)][-1] == (21, 9)
    np.savez(tmp_path / "both.npz", a=a, b=b[:3])
    with pytest.raises(irc.IrcError, match=r"both\.npz: its arrays hold 3 and 4 samples"):
        read(tmp_path, graph)
    np.savez(tmp_path / "both.npz", a=a)
    with pytest.raises(irc.IrcError, match=r"both\.npz holds a; expected .* a and b"):
        read(tmp_path, graph)


def with_value(value):
    array = STACK.copy()
    array[3, 0, 1, 2, 3] = value
    return array


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (STACK[:0], "holds no samples"),
        (STACK[..., :5], "has the shape"),
        (STACK[0].transpose(0, 2, 3, 1), "has the shape"),
        (np.float32(1), "has the shape"),
        (with_value(np.nan), "sample 3: the input x holds a NaN"),
        (with_value(-np.inf), "sample 3: the input x holds a NaN or an infinity"),
        (STACK * np.float64(1e300), "overflows float32"),
        (np.full_like(STACK, 3e38), " holds a NaN or an infinity"),
        (np.array(["text"]), "not real numbers"),
    ],
)
def test_bad_data_names_its_file(tmp_path, array, words):
    np.save(tmp_path / "fine.npy", STACK[0])
    np.save(tmp_path / "poor.npy", array)
    with pytest.raises(irc.IrcError, match=rf"poor\.npy.*{words}"):
        irc.compile(GRAPH, "int8", calibration=tmp_path)


@pytest.mark.parametrize("length", [0, 40, -100])
def test_a_file_that_is_cut_short(tmp_path, length):
    path = tmp_path / "cut.npy"
    np.save(path, STACK)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(irc.IrcError, match=r"cannot read .*cut\.npy"):
        irc.compile(GRAPH, "int8", calibration=tmp_path)


def test_missing_and_empty_places(tmp_path):
    for path in (tmp_path, tmp_path / "nowhere"):
        with pytest.raises(irc.IrcError) as refusal:
            irc.compile(GRAPH, "int8", calibration=path)
        assert str(path) in str(refusal.value)


@pytest.mark.parametrize(
    ("calibration", "words"),
    [
        ([], "no samples"),
        ({"x": STACK[0]}, "not dict"),
        (STACK, "not ndarray"),
        (7, "not int"),
        ([STACK[0]], "sample 0: inputs go in a dict"),
        ([{"x": STACK[0]}, {"z": STACK[0]}], "sample 1: there is no input named z"),
    ],
)
def test_bad_iterables(calibration, words):
    with pytest.raises(irc.IrcError, match=words):
        irc.compile(GRAPH, "int8", calibration=calibration)


def test_a_one_shot_iterator_is_enough_and_progress_is_reported(tmp_path):
    seen, programs = [], []
    for calibration in (({"x": x} for x in STACK), in_one_file(tmp_path, STACK)):
        options = checked_options(
            precision="int8", calibration=calibration, progress=lambda *step: seen.append(step)
        )
        programs.append(compile_with(GRAPH, options))
    assert {(done, total) for total in (None, 5) for done in range(1, 6)} <= set(seen)
    np.testing.assert_array_equal(programs[0].constants, programs[1].constants)


def test_an_iterable_is_read_only_once():
    class Camera:
        frames = iter(STACK)

        def __iter__(self):
            return ({"x": x} for x in self.frames)

    assert irc.compile(GRAPH, calibration=Camera()).summary()["measured_on"]["samples"] == 5


@pytest.mark.parametrize("ranges", ["minmax", "percentile"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_data(tmp_path, ranges):
    graph = irc.parse(network((1, 8, 64, 64), conv("y", "x", 8, 8, (1, 1))))
    stack = np.random.default_rng(0).random((200, 8, 64, 64), np.float32)
    path = in_one_file(tmp_path, stack)
    tracemalloc.start()
    try:
        irc.compile(graph, "int8", calibration=path, ranges=ranges)
        assert tracemalloc.get_traced_memory()[1] < stack.nbytes / 8
    finally:
        tracemalloc.stop()
