import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import irc
from irc.npu.layout import Layout
from irc.ops import Cast, Identity
from irc.program.steps import Address, Compute, Pack, Region, RegionKind, Unpack
from irc.tensor import TensorType
from tests.refusals import rules
from tests.runtime.programs import (
    F16,
    F32,
    affine,
    every_step,
    every_step_reference,
    program,
    refused,
    whole_numbers,
)


def test_tasks_run_between_the_conversions(device):
    with irc.Session(affine(), device) as session:
        assert session.device == device
        for seed in range(3):
            inputs = whole_numbers(session.program, seed)
            assert_array_equal(session.run(inputs)["y"], (inputs["x"] + 2) * 2, strict=True)


def test_every_kind_of_step(device):
    with irc.Session(every_step(), device) as session:
        for seed in range(2):
            inputs = whole_numbers(session.program, seed)
            assert_array_equal(session.run(inputs)["y"], every_step_reference(inputs))


def test_outputs_that_are_inputs_or_constants_are_copies(device):
    type, constant = TensorType(F32, (2,)), np.ones(2, np.float32)
    steps = [Compute("same", Identity(), ("x",), (type,), 0)]
    outputs = dict.fromkeys(["x", "same", "c"], type)
    x = np.zeros(2, np.float32)
    with irc.Session(
        program({"x": type}, outputs, steps, host_constants={"c": constant}), device
    ) as s:
        for array in s.run({"x": x}).values():
            array += 5
        assert {k: v.tolist() for k, v in s.run({"x": x}).items()} == {
            "x": [0, 0],
            "same": [0, 0],
            "c": [1, 1],
        }


def test_empty_tensors_need_no_region(device):
    layout, type = Layout(F16, (0, 3, 2)), TensorType(F16, (0, 3, 2))
    steps = [Pack("x", layout, Address(0, 0), 0), Unpack("y", layout, Address(0, 0), 0)]
    with irc.Session(program({"x": type}, {"y": type}, steps), device) as session:
        assert session.run({"x": np.empty(type.shape, np.float16)})["y"].shape == type.shape


def test_unwritten_memory_reads_as_nan_on_the_simulator():
    steps = [Unpack("y", Layout(F16, (16,)), Address(0, 0), 0)]
    faulty = program(
        {}, {"y": TensorType(F16, (16,))}, steps, regions=(Region(RegionKind.SCRATCH, 32),)
    )
    assert np.isnan(irc.Session(faulty).run({})["y"]).all()


def test_host_arrays_are_freed_after_their_last_use():
    single, double = TensorType(F32, (1 << 18,)), TensorType(irc.tensor.DType.FLOAT64, (1 << 18,))
    types = [single, double] * 10
    steps = [
        Compute(f"v{n + 1}", Cast(dtype=after.dtype), (f"v{n}",), (before,), 0)
        for n, (before, after) in enumerate(pairwise(types))
    ]
    session = irc.Session(program({"v0": single}, {"v19": double}, steps))
    inputs = whole_numbers(session.program)
    tracemalloc.start()
    session.run(inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * double.nbytes


@pytest.mark.parametrize(("value", "layer"), [(1e5, "x"), (4e4, "y")])
def test_overflow_names_the_operator(value, layer):
    session = irc.Session(affine())
    with refused("float16-overflow", rf"\b{layer}\b"):
        session.run({"x": np.full((1, 16, 3, 2, 3), value, np.float32)})
    assert (session.run({"x": np.zeros((1, 16, 3, 2, 3), np.float32)})["y"] == 4).all()


@pytest.mark.filterwarnings("ignore::irc.IrcWarning")
def test_an_infinite_input_is_no_overflow(device):
    with irc.Session(affine(), device) as session:
        assert np.isposinf(session.run({"x": np.full((1, 16, 3, 2, 3), np.inf)})["y"]).all()


def test_bad_calls_are_refused():
    with refused("unknown-device", "did you mean rocket"):
        irc.Session(affine(), "rockett")
    with refused("not-a-program", "Program.load"):
        irc.Session("model.npu")
    with irc.Session(affine()) as session:
        with refused("input-shape", r"\[1, 16, 3, 2, 3\]"):
            session.run({"x": np.zeros((1, 16, 4, 2, 3), np.float32)})
        with refused("input-type", "iterable"):
            session.stream(whole_numbers(session.program))
    with refused("session-closed"):
        session.run(whole_numbers(session.program))


def test_threads_get_their_own_results(device):
    with irc.Session(affine(), device) as session, ThreadPoolExecutor(6) as pool:
        frames = [whole_numbers(session.program, seed) for seed in range(30)]
        for inputs, outputs in zip(frames, pool.map(session.run, frames), strict=True):
            assert_array_equal(outputs["y"], (inputs["x"] + 2) * 2)


def test_closing_waits_for_a_run_in_another_thread(board):
    session = irc.Session(affine(), "auto")
    running, closing = threading.Event(), threading.Thread(target=session.close)

    def hold(descriptor):
        closing.start()
        closing.join(0.05)
        assert closing.is_alive() and board.files
        running.set()

    board.before_job = hold
    with refused("session-closed"):
        session.run(whole_numbers(session.program))
    closing.join()
    assert running.is_set()


def test_closing_from_a_callback_ends_the_run(device):
    session = irc.Session(affine(), device)
    with refused("session-closed"):
        session.run(whole_numbers(session.program), progress=lambda done, total: session.close())


def test_progress_counts_tasks(device):
    seen = []
    with irc.Session(affine(), device) as session:
        session.run(whole_numbers(session.program), progress=lambda *count: seen.append(count))
    assert seen == sorted(seen) and (seen[0], seen[-1]) == ((0, 6), (6, 6))


def test_a_profile_shows_packing_apart_from_compute(device):
    with irc.Session(affine(), device) as session:
        inputs = whole_numbers(session.program)
        profile = session.profile(inputs)
    assert profile.device == device
    assert_array_equal(profile.outputs["y"], (inputs["x"] + 2) * 2)
    assert [entry.layer.name for entry in profile.layers if entry.npu_us] == ["sum", "product"]
    assert all(entry.total_us == entry.packing_us > 0 for entry in profile.layers[::3])


def test_native_buffers_pass_unconverted(device):
    with irc.Session(affine(), device) as session:
        native = TensorType(F16, (1, 3, 2, 2, 3, 8))
        assert session.native_types == {"x": native, "y": native}
        x = whole_numbers(session.program)["x"]
        buffer = x.reshape(1, 2, 8, 3, 2, 3).transpose(0, 3, 1, 4, 5, 2).astype(np.float16)
        assert_array_equal(session.convert("x", x), buffer, strict=True)
        y = session.run({"x": buffer}, native=["x", "y"])["y"]
        assert_array_equal(session.run({"x": buffer}, native=["x"])["y"], (x + 2) * 2)
        session.run({"x": -x})
        assert_array_equal(y, (buffer + 2) * 2, strict=True)
        assert_array_equal(session.convert("y", y), (x + 2) * 2, strict=True)
        with refused("input-shape"):
            session.run({"x": x}, native=["x"])


def test_only_what_passes_straight_through_is_native():
    session = irc.Session(every_step())
    assert list(session.native_types) == ["x"]
    with refused("native-buffer", "those are: x"):
        session.run(whole_numbers(session.program), native=["y"])
    with refused("native-buffer", "takes the names"):
        session.run(whole_numbers(session.program), native=True)


def test_runs_nested_in_their_own_progress_end_in_an_error():
    graph = irc.parse("graph g(x: float16[4]) { y = Relu(x) return y }")
    with irc.Session(irc.compile(graph)) as session:

        def run(*progress):
            return session.run({"x": [-1, 0, 1, 2]}, progress=run)

        assert rules(run) == ["nested-run"]
        assert session.run({"x": [-1, 0, 1, 2]})["y"].tolist() == [0, 0, 1, 2]


def test_an_input_that_is_not_finite_is_warned_of_once():
    program = irc.compile(irc.parse("graph g(x: float16[2]) { y = Sigmoid(x) return y }"))
    with irc.Session(program) as session, pytest.warns(irc.IrcWarning, match="NaN") as caught:
        for _ in range(2):
            session.run({"x": np.array([0, np.nan])})
    assert len(caught) == 1
