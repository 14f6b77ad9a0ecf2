import os
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import irc
from irc.program.steps import Batch
from irc.tensor import DType, TensorType
from tests.program.files import opened, rewrite
from tests.reference_data import ROOT
from tests.refusals import rules
from tests.runtime.programs import affine, every_step, program, refused

LOOPS = {"digits": [[288, 1]]}
HALVES = {"source": ["float16", [288], "ND"], "dtype": "float16", "loops": LOOPS}
WIDE = {"shape": [288], "pads": [[0, 1 << 30]], "value": 0, "loops": LOOPS}


def constants_only():
    constants = {
        "odd": np.arange(3, dtype=np.int8),
        "naïve `name`": np.arange(6).astype(DType.BFLOAT16.numpy).reshape(2, 3).T,
        "scalar": np.array(7.0),
        "empty": np.empty((0, 2), bool),
    }
    types = {name: TensorType(DType.of(array), array.shape) for name, array in constants.items()}
    return program({}, types, host_constants=constants)


def plain(program):
    def listed(task):
        return task.core, task.op, task.words.tolist(), task.relocations, task.layer

    return {field.name: getattr(program, field.name) for field in fields(program)} | {
        "steps": [list(map(listed, s.tasks)) if isinstance(s, Batch) else s for s in program.steps],
        "constants": program.constants.tolist(),
        "host_constants": {
            k: (v.dtype, v.shape, v.tolist()) for k, v in program.host_constants.items()
        },
    }


@pytest.fixture
def path(tmp_path):
    affine().save(tmp_path / "a.npu")
    return tmp_path / "a.npu"


@pytest.mark.parametrize("make", [lambda: affine(cores=3), every_step, constants_only])
def test_a_program_comes_back_whole_and_saves_to_the_same_bytes(make, tmp_path):
    make().save(tmp_path / "a.npu")
    loaded = irc.Program.load(tmp_path / "a.npu")
    assert plain(loaded) == plain(make())
    loaded.save(tmp_path / "b.npu")
    assert (tmp_path / "a.npu").read_bytes() == (tmp_path / "b.npu").read_bytes()


def test_a_task_that_differs_only_in_addresses_takes_few_bytes(tmp_path):
    affine(frames=1000).save(tmp_path / "a.npu")
    assert (tmp_path / "a.npu").stat().st_size < 2000 * 32


def test_a_newer_version_is_named_even_if_the_file_is_cut(path):
    rewrite(path, *opened(path), version="4")
    for size in (path.stat().st_size, path.stat().st_size // 2):
        os.truncate(path, size)
        with refused("format-version", "a.npu.*has format version 4.*reads up to 3; upgrade"):
            irc.Program.load(path)


def test_a_file_for_another_chip(path):
    manifest, arrays = opened(path)
    rewrite(path, manifest | {"chip": "rk3576"}, arrays)
    with refused("wrong-chip", "for the chip 'rk3576'"):
        irc.Program.load(path)


def test_a_file_cut_in_half(path):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    with refused("damaged-file", f"has {size // 2} bytes and needs at least {size}; copy or"):
        irc.Program.load(path)


def test_a_compiled_file_on_a_machine_with_no_npu(path, rocket):
    irc.compile(irc.parse("graph g(x: float16[1, 8, 2, 2]) { y = Relu(x) return y }")).save(path)
    rocket.drivers.clear()
    with refused("no-device", "found no device node, and need the driver .*; run on .*simulator"):
        irc.Session(irc.Program.load(path), "auto")


def test_a_flipped_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with refused("damaged-file", "checksum"):
        irc.Program.load(path)


@pytest.mark.parametrize("data", [b"", b"graph g() {}", safetensors.numpy.save({"w": np.ones(1)})])
def test_other_files(path, data):
    path.write_bytes(data)
    with refused("not-a-program", "irc compile"):
        irc.Program.load(path)


@pytest.mark.parametrize("name", ["absent.npu", "."])
def test_no_file(tmp_path, name):
    with refused("file-read"):
        irc.Program.load(tmp_path / name)


@pytest.mark.parametrize("path", [None, 3, b"a.npu", "a\0.npu"])
def test_no_path(path):
    with refused("file-read", "expected a path"):
        irc.Program.load(path)
    with refused("file-write", "expected a path"):
        affine().save(path)


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(path, monkeypatch, fault):
    def fail(descriptor):
        raise fault

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((irc.IrcError, KeyboardInterrupt)):
        every_step().save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("place", "value", "fault"),
    [
        (("regions", 3, "size"), 575, "task 5 .* reaches bytes 384 to 576 of .* outputs region"),
        (("regions", 2, "size"), 1 << 31, "uses 576"),
        (("regions", 2, "on_device"), False, "not on the device"),
        (("regions", 0, "size"), 1024, "192 bytes of constants"),
        (("templates", 0, 1), [], "not relocated"),
        (("templates", 0, 1, 0, 1), 0, "writes to constants"),
        (("templates", 0, 1, 0, 1), 9, "region 9"),
        (("templates", 0, 1, 0, 0), 0, "relocat"),
        (("steps", 1, "address"), [1, 16], "step 1 reaches bytes 16 to 592"),
        (("steps", 1, "value"), "x", r"needs float16\[.*\], not float32"),
        (("steps", 4, "inputs", 0, 0), "nothing", "nothing before it makes"),
        (("outputs", "y", 1), [7], r"needs float32\[7\]"),
        (("steps", 0, "kernel"), "sample", "must name the kernel map"),
        (("steps", 0, "result", 0), "int8", "and give float16"),
        (("steps", 1, "copy"), HALVES | {"loops": {"digits": [[288, 2]]}}, "0 to 574 of 288"),
        (("steps", 1, "copy"), HALVES | {"loops": {"digits": [[9, 1]]}}, r"not float16\[9\]"),
        (("steps", 1, "copy"), HALVES | {"table": "AAAA"}, "a table that does not suit"),
        (("steps", 1, "copy"), HALVES | {"dtype": "int8"}, "casts float16 to int8"),
        (("steps", 1, "copy"), HALVES | {"border": WIDE}, "a border that does not suit"),
        (("cores",), 4, "4 of 3 cores"),
    ],
)
def test_a_right_checksum_does_not_excuse_a_wrong_program(path, place, value, fault):
    manifest, arrays = opened(path)
    parent = manifest
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    if value == []:
        arrays["offsets"] = arrays["offsets"][9:]
    rewrite(path, manifest, arrays)
    with refused("invalid-program", fault):
        irc.Program.load(path)


def test_a_linked_trailer_is_refused(path):
    linked = affine()
    linked.tasks[0].words[-4] = 0x0101_0000_1000_0010
    linked.save(path)
    with refused("invalid-program", "trailer"):
        irc.Program.load(path)


def test_a_location_need_not_be_utf8(path):
    layers = [replace(layer, location=os.fsdecode(b"\xff.ir")) for layer in affine().layers]
    replace(affine(), layers=tuple(layers)).save(path)
    assert irc.Program.load(path).layers[0].location == "?.ir"


def test_running_a_file_imports_none_of_the_compiler(path):
    script = (
        "import sys, numpy, irc\n"
        "session = irc.Session(irc.Program.load(sys.argv[1]))\n"
        "numpy.save(sys.argv[2], session.run({'x': numpy.ones((1, 16, 3, 2, 3))})['y'])\n"
        "assert not {'lark', 'networkx', 'onnx'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script, path, path.with_name("y")], cwd=ROOT, check=True)
    assert_array_equal(np.load(path.with_name("y.npy")), 6)


@pytest.mark.parametrize(
    "fault", [{"last_layer": 99}, {"first_layer": -1}, {"region": 99, "size": 0}], ids=str
)
def test_an_allocation_names_only_what_is_there(fault, tmp_path):
    program = irc.compile(irc.parse("graph g(x: float16[4]) { y = Relu(x) return y }"))
    allocations = (replace(program.allocations[0], **fault),)
    replace(program, allocations=allocations).save(tmp_path / "a.npu")
    assert rules(irc.Program.load, tmp_path / "a.npu") == ["invalid-program"]


def test_a_program_prints_as_one_line():
    program = irc.compile(irc.parse("graph g(x: float16[4]) {\n  y = Relu(x)\n  return y\n}"))
    assert repr(program) == "<Program g(x: float16[4]) -> (y: float16[4]) for rknpu>"
