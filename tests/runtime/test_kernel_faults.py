"""What the kernels' source shows can go wrong, and what the drivers do about it."""

import errno
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
from numpy.testing import assert_array_equal

import irc
from irc.codegen import paging
from irc.program.steps import Address, Batch, Unpack
from irc.runtime.drm import Node
from irc.runtime.rknpu import Rknpu
from irc.runtime.rocket import Rocket
from tests.runtime import programs
from tests.runtime.programs import affine, refused, whole_numbers
from tests.runtime.test_drivers import runs_right


def overwriting_its_input():
    """`affine` with its result where its input was, so that running a job twice shows."""

    def moved(task):
        places = (
            place._replace(region=programs.INPUTS) if place.region == programs.OUTPUTS else place
            for place in task.relocations
        )
        return replace(task, relocations=tuple(places))

    def changed(step):
        if isinstance(step, Unpack):
            return replace(step, address=Address(programs.INPUTS, 0))
        return Batch(tuple(map(moved, step.tasks))) if isinstance(step, Batch) else step

    program = affine()
    return replace(program, steps=tuple(map(changed, program.steps)), regions=program.regions[:-1])


@pytest.fixture
def handled():
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: seen.append(number))
    yield seen
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("version", [(0, 7, 2), (0, 9, 8)])
def test_a_signal_waits_for_the_job_which_runs_once(rknpu, handled, version):
    rknpu.version, rknpu.signal_in_job = version, signal.SIGUSR1
    with irc.Session(overwriting_its_input(), "rknpu", check=False) as session:
        runs_right(session)
    assert len(rknpu.jobs) == 1 and handled == [signal.SIGUSR1]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_ctrl_c_comes_after_the_job_and_the_session_runs_on(rknpu):
    rknpu.version, rknpu.signal_in_job = (0, 7, 2), signal.SIGINT
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with irc.Session(overwriting_its_input(), "rknpu", check=False) as session:
        with pytest.raises(KeyboardInterrupt):
            runs_right(session)
        runs_right(session)
    signal.signal(signal.SIGINT, before)
    assert len(rknpu.jobs) == 2


@pytest.mark.parametrize("cause", ["interrupted", "another job"])
def test_a_submit_that_is_cut_short_is_a_hang_and_is_never_made_again(rknpu, cause):
    if cause == "interrupted":
        rknpu.fail("submit", errno.EINTR)
    else:
        rknpu.reset_at = 0
    with irc.Session(affine(), "rknpu") as session:
        for _ in range(2):
            with refused("npu-hang", cause):
                runs_right(session)
    assert rknpu.calls["submit"] == 1


def crowd(rknpu):
    """Hold each job until the cores are full and a little longer, so that any excess shows."""
    changed, waiting, most = threading.Condition(), set(), [0]

    def before_job(descriptor):
        if rknpu.submits[-1][1] == 4:  # the search for a third core
            return
        with changed:
            waiting.add(threading.get_ident())
            most[0] = max(most[0], len(waiting))
            changed.notify_all()
            changed.wait_for(lambda: most[0] >= rknpu.cores, timeout=1)
            changed.wait_for(lambda: most[0] > rknpu.cores, timeout=0.02)
            waiting.remove(threading.get_ident())

    rknpu.before_job = before_job
    return most


@pytest.mark.parametrize("cores", [2, 3])
def test_a_stream_fills_the_cores_and_queues_nothing(rknpu, cores):
    rknpu.cores, most = cores, crowd(rknpu)
    frames = [whole_numbers(affine(), seed) for seed in range(8)]
    with irc.Session(affine(), "rknpu") as session:
        for frame, outputs in zip(frames, session.stream(frames), strict=True):
            assert_array_equal(outputs["y"], (frame["x"] + 2) * 2)
    assert most == [cores]


def test_the_sessions_of_a_process_share_the_cores(rknpu):
    rknpu.before_job = lambda descriptor: threading.Event().wait(0.005)
    with ExitStack() as stack, ThreadPoolExecutor(6) as threads:
        splits = (1, 1, 1, 1, 2, 3)
        sessions = [stack.enter_context(irc.Session(affine(cores=n), "rknpu")) for n in splits]
        list(threads.map(runs_right, sessions * 3))
    assert sorted({mask for _, mask in rknpu.submits}) == [0, 3, 4, 7]


def test_runs_that_wait_for_the_cores_are_not_submitted_after_a_hang(rknpu):
    rknpu.before_job = lambda descriptor: threading.Event().wait(0.05)
    program = affine(cores=2)
    with irc.Session(program, "rknpu") as session:
        rknpu.cores, rknpu.hang_at = 2, 0
        with refused("npu-hang"):
            list(session.stream([whole_numbers(program)] * 4))
    assert len(rknpu.submits) == 1


def test_a_two_core_chip_runs_two_and_refuses_three(rknpu):
    rknpu.cores = 2
    with irc.Session(affine(cores=2), "rknpu") as session:
        runs_right(session)
    with refused("too-few-cores", "3 cores, and this chip has 2.*--cores 2"):
        irc.Session(affine(cores=3), "rknpu")


def test_a_reset_is_not_taken_for_a_missing_core(rknpu):
    rknpu.reset_at = 0
    with irc.Session(affine(cores=3), "rknpu") as session:
        runs_right(session)


def test_a_full_address_space_is_out_of_memory(rknpu):
    with irc.Session(affine(), "rknpu", check=False) as session:
        rknpu.address_space = rknpu.held
        with refused("out-of-memory", "close other"):
            irc.Session(affine(), "rknpu")
        frames = [whole_numbers(session.program)] * 3  # and a stream makes do with one slot
        assert len(list(session.stream(frames))) == 3


@pytest.mark.parametrize("size", [(1 << 31) - 4096, 1 << 31, 3 << 30])
def test_no_kernel_is_asked_for_2_gib(board, size):
    with ExitStack() as owner, refused("buffer-too-large", "compile it again"):
        node = Node(board.path, owner)
        device = Rocket(node) if board.name == "rocket" else Rknpu(node, 1, True)
        device.allocate(size, owner)
    assert not board.calls["create"]


def test_a_region_too_large_for_a_buffer_passes_through_a_window(monkeypatch):
    graph = irc.parse("graph g(x: float16[1, 32, 64, 64]) { y = Relu(x) return y }")
    monkeypatch.setattr(paging, "MAX_REGION_BYTES", 1 << 17)
    program = irc.compile(graph)
    assert 0 < max(region.size for region in program.regions if region.on_device) <= 1 << 17
    inputs = whole_numbers(program)
    with irc.Session(program) as session:
        assert_array_equal(session.run(inputs)["y"], inputs["x"].clip(0))


def test_a_compiled_program_has_no_region_near_2_gib():
    graph = irc.parse("graph g(x: float16[1, 64, 4200, 4096]) { y = Relu(x) return y }")
    assert max(r.size for r in irc.compile(graph).regions if r.on_device) <= 3 << 29
