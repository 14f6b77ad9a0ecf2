import gc
import itertools
import threading
import time
import tracemalloc

import numpy as np
import pytest

import irc
from irc.options import Driver
from tests.runtime.programs import affine, refused


def numbered(program, count=None):
    """One array, refilled for each frame as a camera's buffer is."""
    x = np.empty(program.inputs["x"].shape, np.float32)
    for number in itertools.islice(itertools.count(), count):
        x[:] = number % 1000
        yield {"x": x}


def number_of(result):
    (value,) = np.unique(result["y"])
    return value / 2 - 2


def test_results_come_in_order_and_alias_nothing(device):
    with irc.Session(affine(cores=3, target=Driver.ROCKET), device) as session:
        results = list(session.stream(numbered(session.program, 40)))
    assert [number_of(result) for result in results] == list(range(40))


@pytest.mark.slow
def test_2000_frames_take_flat_memory(device, request):
    board = None if device == "simulator" else request.getfixturevalue(device)
    with irc.Session(affine(frames=1), device) as session:
        for number, result in enumerate(session.stream(numbered(session.program, 2000))):
            assert number_of(result) == number % 1000
            if number == 200:
                made = board and board.calls["create"]
                gc.collect()
                objects = len(gc.get_objects())
            if number == 1800:
                tracemalloc.start()
            for log in ("jobs", "submits"):
                getattr(board, log, []).clear()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert number == 1999 and made == (board and board.calls["create"])
        assert len(gc.get_objects()) < objects + 500 and held < 200 * result["y"].nbytes


def test_an_endless_source_is_drawn_only_as_there_is_room(device):
    drawn = []
    with irc.Session(affine(), device) as session:
        results = session.stream(drawn.append(0) or f for f in numbered(session.program))
        assert [number_of(result) for result in itertools.islice(results, 3)] == [0, 1, 2]
        assert len(drawn) <= 3 + 4
        assert number_of(session.run(next(numbered(session.program)))) == 0


@pytest.mark.parametrize("fault", ["input-shape", "float16-overflow", "source"])
def test_an_error_comes_after_the_results_before_it(device, fault):
    def frames():
        yield from numbered(session.program, 5)
        if fault == "source":
            raise irc.diagnostics.error("source", "the camera is gone")
        yield {"x": np.full((1, 16, 3, 2, 3) if fault == "float16-overflow" else 1, 1e6)}
        yield from numbered(session.program, 5)

    seen = []
    with irc.Session(affine(), device) as session, refused(fault):
        seen.extend(map(number_of, session.stream(frames())))
    assert seen == [0, 1, 2, 3, 4]


def test_three_clips_are_on_the_npu_at_once(board):
    meeting, descriptors = threading.Barrier(3, timeout=20), set()
    if board.name == "rknpu":
        irc.Session(affine(cores=3), "auto").close()  # which finds the third core
    board.before_job = lambda descriptor: (descriptors.add(descriptor), meeting.wait())
    with irc.Session(affine(cores=3, target=Driver.ROCKET), "auto", check=False) as session:
        assert [*map(number_of, session.stream(numbered(session.program, 3)))] == [0, 1, 2]
    assert len(descriptors) == (3 if board.name == "rocket" else 1)


def test_the_next_clip_is_packed_while_a_split_one_runs(rknpu):
    def wait_until_both_are_packed(descriptor):
        deadline = time.monotonic() + 20
        while rknpu.calls["sync"] < syncs + 8:  # two each: two inputs, new commands and their table
            assert time.monotonic() < deadline
            time.sleep(0.001)

    with irc.Session(affine(cores=3), "auto", check=False) as session:
        syncs, rknpu.before_job = rknpu.calls["sync"], wait_until_both_are_packed
        assert [*map(number_of, session.stream(numbered(session.program, 2)))] == [0, 1]


def test_the_ring_is_as_large_as_memory_allows(board):
    with irc.Session(affine(), "auto", check=False) as session:
        (file,) = board.files.values()
        held = dict(file.buffers)
        board.memory_limit = sum(memory.size for memory in held.values()) * 3 // 2
        assert [*map(number_of, session.stream(numbered(session.program, 6)))] == list(range(6))
        assert file.buffers == held
