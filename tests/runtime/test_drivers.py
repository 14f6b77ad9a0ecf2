import ctypes
import errno
import gc
import os
import re
import termios
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import irc
from irc.npu.cubes import Grid
from irc.npu.pipeline import Combine, Lookup, Pipeline
from irc.npu.registers import BY_NAME
from irc.npu.tasks import ConvSpec, ElementwiseSpec, Pooling, PoolSpec, Port, WindowSpec
from irc.options import Driver
from irc.program.steps import Address, Batch, Pack, PackWeights, Region, RegionKind, Unpack
from irc.runtime import drm, kernel, rknpu, rocket
from tests.reference_data import SHARED, needs_shared
from tests.runtime import programs
from tests.runtime.programs import affine, every_step, every_step_reference, refused, whole_numbers
from tests.runtime.stand_ins import mac_cycles

REQUESTS = {
    "CREATE_BO": (rocket.CreateBo, 0xC0186440),
    "PREP_BO": (rocket.PrepBo, 0x40106442),
    "FINI_BO": (rocket.FiniBo, 0x40086443),
    "GEM_CLOSE": (rocket.GemClose, 0x40086409),
    "rocket SUBMIT": (rocket.Submit, 0x40186441),
    "rknpu SUBMIT": (rknpu.Submit, 0xC0686441),
    "MEM_CREATE": (rknpu.MemCreate, 0xC0286442),
    "MEM_MAP": (rknpu.MemMap, 0xC0106443),
    "MEM_DESTROY": (rknpu.MemDestroy, 0xC0106444),
    "MEM_SYNC": (rknpu.MemSync, 0xC0206445),
}


def runs_right(session):
    inputs = whole_numbers(session.program)
    assert_array_equal(session.run(inputs)["y"], (inputs["x"] + 2) * 2)


def with_tasks(program, change):
    steps = [Batch(tuple(change(s.tasks))) if isinstance(s, Batch) else s for s in program.steps]
    return replace(program, steps=tuple(steps))


def pooling():
    grid = Grid.dense(programs.F16, 2, 2, 3)
    spec = PoolSpec(
        grid, Grid.dense(programs.F16, 2, 1, 2), WindowSpec(2), WindowSpec(2), Pooling.MAXIMUM
    )
    places = {Port.INPUT: Address(programs.INPUTS, 0), Port.OUTPUT: Address(programs.SCRATCH, 0)}
    return with_tasks(affine(), lambda tasks: [*tasks, programs.task(spec, places, op="pool")])


def test_numbers_and_sizes():
    assert all(request.number() == number for request, number in REQUESTS.values())
    assert (ctypes.sizeof(rocket.JobRecord), rknpu.TASK.itemsize) == (48, 40)


@needs_shared
@pytest.mark.parametrize("name", REQUESTS)
def test_numbers_and_sizes_are_the_documented_ones(name):
    request, _ = REQUESTS[name]
    rows = re.findall(
        rf"^\| `{name.split()[-1]}` .*", (SHARED / "rk3588/jobs.md").read_text(), re.M
    )
    (row,) = [row for row in rows if f"0x{request.number():08X}" in row]
    assert f" {ctypes.sizeof(request)} B" in row


def test_the_seam_makes_real_system_calls(tmp_path):
    class Pending(ctypes.Structure):
        _fields_ = drm.fields(count=ctypes.c_int)

    (tmp_path / "node").write_bytes(b"x" * 10)
    system, pending = kernel.Kernel(), Pending()
    descriptor = system.open(str(tmp_path / "node"))
    system.ioctl(descriptor, termios.FIONREAD, pending)
    with system.mmap(descriptor, 10, 0) as mapping:
        mapping[:2] = b"ok"
    assert not os.get_inheritable(descriptor)
    system.close(descriptor)
    assert pending.count == 10 and (tmp_path / "node").read_bytes().startswith(b"ok")


def test_auto_finds_the_node_by_its_driver(board):
    with irc.Session(affine(), "auto", check=False) as session:
        assert session.device == board.name
        runs_right(session)
    assert board.calls["submit"] == 1


@pytest.mark.parametrize("wanted", ["auto", "rocket", "rknpu"])
def test_no_npu(board, wanted):
    del board.drivers[board.path]
    with refused("no-device", r"found /dev/dri/renderD128 \(panthor\), and need .*simulator"):
        irc.Session(affine(), wanted)


def test_the_other_driver(rocket):
    with refused("no-device", "has the driver rocket, not rknpu; use the device rocket"):
        irc.Session(affine(), "rknpu")


def test_no_permission(board):
    board.denied.add(board.path)
    with refused("device-permission", f"{board.path}.*usermod -aG render.*udev"):
        irc.Session(affine(), "auto")


def test_another_chip(board):
    board.compatible = ["pine64,quartz64-a", "rockchip,rk3566"]
    with refused("wrong-chip", "rk3566"):
        irc.Session(affine(), "auto")


@pytest.mark.parametrize(("make", "why"), [(pooling, "PPU"), (lambda: affine(cores=2), "2 cores")])
def test_rocket_refuses_what_it_cannot_run(rocket, make, why):
    with refused("wrong-target", f"{why}.*--target rocket"):
        irc.Session(make(), "rocket")
    assert not rocket.calls["create"]


def test_rknpu_waits_for_the_ppu_when_it_comes_last(rknpu):
    with irc.Session(pooling(), "rknpu") as session:
        runs_right(session)


@pytest.mark.parametrize(("cores", "mask"), [(1, 0), (2, 3), (3, 7)])
def test_rknpu_starts_the_cores_together(rknpu, cores, mask):
    with irc.Session(affine(frames=7, cores=cores), "rknpu", check=False) as session:
        runs_right(session)
    assert rknpu.submits[-1] == (5, mask) and len(rknpu.submits) == 1 + (cores == 3)


def test_rknpu_is_never_given_a_mask_with_a_gap(rknpu):
    program = with_tasks(affine(cores=3), lambda ts: [replace(t, core=t.core // 2 * 2) for t in ts])
    with irc.Session(program, "rknpu", check=False) as session:
        runs_right(session)
    assert rknpu.submits == [(5, 3)]


def test_rknpu_chains_at_most_4095_tasks(rknpu):
    rknpu.run_task = lambda core, words: len(rknpu.jobs) == 1 or core.execute(words)
    with irc.Session(
        with_tasks(affine(), lambda tasks: tasks * 700), "rknpu", check=False
    ) as session:
        runs_right(session)
    assert [len(job) for job in rknpu.jobs] == [4095, 105]


def heavy(count, kernels):
    """Tasks of 1024 pixels, 121 taps and 32 channels, which overwrite one output."""
    source, sums = (
        Grid.dense(programs.F16, 4, 32, 32),
        Grid.dense(programs.F16, kernels // 8, 32, 32),
    )
    spec = ConvSpec(
        source, sums, WindowSpec(11, before=5), WindowSpec(11, before=5), weight_banks=10
    )
    zeros = np.zeros(spec.weight_bytes, np.uint8)
    places = {Port.INPUT: Address(0, 0), Port.WEIGHTS: Address(0, 0), Port.OUTPUT: Address(1, 0)}
    regions = Region(RegionKind.CONSTANTS, zeros.size), Region(RegionKind.SCRATCH, sums.nbytes)
    steps = [Batch((programs.task(spec, places),) * count)]
    return programs.program({}, {}, steps, regions=regions, layers=affine().layers, constants=zeros)


def test_rocket_jobs_take_about_a_fifth_of_the_time_out(rocket):
    rocket.run_task = lambda core, words: words[-1] >> 16 & 1 or core.execute(words)  # no MACs
    with irc.Session(heavy(count=100, kernels=256), "rocket", check=False) as session:
        session.run({})
    seconds = [sum(map(mac_cycles, job)) / 198e6 for job in rocket.jobs]
    assert sum(seconds) == pytest.approx(100 * 1024 * 121 * 16 / 198e6)
    assert all(0.05 < time <= 0.1 for time in seconds[:-1])


def test_rknpu_turns_ping_pong_off_for_a_chain_that_loads_a_lookup_table(rknpu):
    grid, flat = Grid.dense(programs.F16, 2, 2, 3), (1,) * 513
    spec = ElementwiseSpec(grid, grid, Pipeline(ew=Combine(lookup=Lookup(flat, flat))))
    places = {Port.INPUT: Address(programs.INPUTS, 0), Port.OUTPUT: Address(programs.SCRATCH, 0)}
    program = with_tasks(affine(), lambda tasks: [*tasks, programs.task(spec, places)])
    with irc.Session(program, "rknpu", check=False) as session:
        runs_right(session)
    assert rknpu.submits == [(1, 0)]


def test_unchained_tasks_do_not_reuse_the_cbuf(rknpu):
    inputs = whole_numbers(every_step())
    for chain in (True, False):
        with irc.Session(every_step(), "rknpu", chain=chain, check=False) as session:
            assert_array_equal(session.run(inputs)["y"], every_step_reference(inputs))
    assert [len(job) for job in rknpu.jobs] == [2, 1, 1]


def test_a_hazard_never_reaches_the_kernel(board):
    def hanging(task):
        words = np.insert(task.words, -4, [BY_NAME["CNA.S_POINTER"].word(0xE)] * 2)
        return replace(task, words=words)

    with pytest.raises(irc.IrcError, match="S_POINTER"):
        irc.Session(with_tasks(affine(), lambda tasks: map(hanging, tasks)), "auto")
    assert not board.calls["submit"]


def test_after_a_hang_nothing_more_is_submitted(board):
    with irc.Session(affine(), "auto", check=False) as session:
        runs_right(session)  # so that the output looks right, and only the driver can tell
        board.hang_at = 1
        for _ in range(2):
            with refused("npu-hang", "sum to y.*dmesg"):
                runs_right(session)
    assert board.calls["submit"] == 2


def test_rocket_notices_a_dropped_job(rocket):
    rocket.drop_at = 0
    with irc.Session(affine(), "rocket") as session, refused("npu-hang", "dropped"):
        runs_right(session)


def test_rocket_gives_up_at_its_deadline_and_waits_again_before_closing(rocket):
    with irc.Session(affine(), "rocket") as session, refused("npu-hang", "power-cycle"):
        rocket.fail("prep", errno.ETIMEDOUT, after=2)  # the input, the receipt, then the wait
        runs_right(session)
    assert len(rocket.jobs) == 1


def calls_of_a_session(board):
    with irc.Session(affine(), "auto", check=False) as session:
        runs_right(session)
        calls = dict(board.calls)
    return [(call, number) for call, count in calls.items() for number in range(count)]


def test_any_call_may_be_interrupted_by_a_signal(board):
    never = {"open", "mmap"}  # which Python itself retries, or which never are
    never |= {"submit"} if board.name == "rknpu" else set()  # which blocks signals
    for call, number in calls_of_a_session(board):
        if call not in never:
            board.fail(call, errno.EINTR, after=number)
            calls_of_a_session(board)


@pytest.mark.parametrize("code", [errno.ENOMEM, errno.EINVAL])
def test_any_call_may_fail_and_nothing_leaks(board, code):
    del board.drivers["/dev/dri/renderD128"]
    board.calls.clear()
    rules = set()
    for call, number in calls_of_a_session(board):
        board.fail(call, code, after=number)
        with pytest.raises(irc.IrcError) as caught:
            calls_of_a_session(board)
        rules.add(caught.value.diagnostics[0].rule)
        assert not board.leaks
    assert ("out-of-memory" in rules) == (code == errno.ENOMEM)


def test_ctrl_c_may_come_at_any_call(board):
    for call, number in calls_of_a_session(board):
        board.fail(call, KeyboardInterrupt(), after=number)
        with pytest.raises(KeyboardInterrupt):
            calls_of_a_session(board)
        assert not board.leaks


def test_a_session_runs_on_after_ctrl_c_in_a_wait(rocket):
    with irc.Session(affine(), "rocket") as session:
        rocket.fail("prep", KeyboardInterrupt(), after=2)
        with pytest.raises(KeyboardInterrupt):
            session.run(whole_numbers(session.program, seed=1))
        runs_right(session)


def test_rknpu_syncs_only_the_bytes_that_a_step_touches(rknpu):
    graph = irc.parse("""graph g(x: float16[1, 64, 32, 32], w: float16[16, 64]) {
      big = Relu(x)
      indices = ArgMax(big, axis=1)
      ones = Const(value=1) : float16[64, 16]
      small = MatMul(w, ones)
      sines = Sin(small)
      y = MatMul(sines, w)
      return indices, y
    }""")
    program, sync, sizes = irc.compile(graph), rknpu.sync, []
    with irc.Session(program, "rknpu", check=False) as session:
        rknpu.sync = lambda file, raw: sizes.append(raw.cast("Q")[-1]) or sync(file, raw)
        session.run(whole_numbers(program))
    transfers = [step for step in program.steps if isinstance(step, Pack | Unpack | PackWeights)]
    touched = sum((getattr(step, "layout", None) or step.block).nbytes for step in transfers)
    assert sum(sizes) <= 2 * touched  # once for the CPU, and once for the NPU


def test_a_forgotten_session_is_released(board):
    runs_right(irc.Session(affine(cores=3, target=Driver.ROCKET), "auto"))
    gc.collect()
    assert not board.leaks


def test_an_address_past_32_bits_is_refused(rknpu):
    rknpu.top = 1 << 33
    with refused("driver-failure", "32-bit"):
        irc.Session(affine(), "rknpu")


def test_an_overflow_on_a_board_is_traced_to_its_operator(board):
    board.strict = False  # the chip overflows in silence
    with irc.Session(affine(), "auto") as session, refused("float16-overflow", r"\by\b"):
        session.run({"x": np.full((1, 16, 3, 2, 3), 4e4, np.float32)})


def test_garbage_from_a_board_is_not_passed_on(rknpu):
    rknpu.run_task = lambda core, words: None
    with irc.Session(affine(), "auto") as session, refused("device-mismatch", "irc selftest"):
        runs_right(session)


def test_an_infinity_that_the_graph_asks_for_is_no_overflow(board):
    with irc.Session(affine(step=np.inf), "auto") as session:
        assert np.isposinf(session.run(whole_numbers(session.program))["y"]).all()
