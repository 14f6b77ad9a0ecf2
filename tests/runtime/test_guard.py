"""A board gives the right answer or an error. The stand-in kernels play a board with faults."""

import os
import pickle
import platform
import tracemalloc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from irc.npu.footprint import accesses
from irc.runtime import lockstep
from irc.runtime.simulator import simulator
from tests.runtime.programs import affine, refused, whole_numbers

PLANAR = 'strides=[1, 1, 1, 1], pads=[0], data_format="NCHW"'
IN_TIME = 'strides=[1, 1, 1, 1, 1], pads=[1, 1, 0, 0, 0, 0], data_format="NCDHW"'


def network():
    """Three layers, of which only `gated` uses the lookup table."""
    return irc.parse(f"""graph net(x: float32[1, 16, 8, 8] NCHW) {{
      first_w = Const(seed=1) : float32[16, 16, 3, 3] NCHW
      sums = Conv2D(x, first_w, {PLANAR})
      first = Relu(sums)
      gated_w = Const(seed=1) : float32[16, 16, 1, 1] NCHW
      gated_sums = Conv2D(first, gated_w, {PLANAR})
      gated = Sigmoid(gated_sums)
      y_w = Const(seed=1) : float32[32, 16, 1, 1] NCHW
      y = Conv2D(gated, y_w, {PLANAR})
      return y
    }}""")


def compiled(board, graph=None, **options):
    return irc.compile(graph or network(), target=board.name, **options)


def spoil(board, is_faulty=lambda words: len(words) > 1000):
    """Make the board zero one atom of some tasks' results: by default, those that load a table."""

    def run_task(core, words):
        core.execute(words)
        if is_faulty(words):
            start = accesses(words)[-1].start
            base = max(address for address in core._memory.sizes if address <= start)
            core._memory._buffers[base][start - base :][:16] = 0

    board.run_task = run_task


@pytest.fixture
def simulated(monkeypatch):
    """The submissions that sessions have simulated."""
    calls, over = [], lockstep.Simulator.over

    class Counting:
        @staticmethod
        def over(*arguments, **named):
            calls.append(1)
            return over(*arguments, **named)

    monkeypatch.setattr(lockstep, "Simulator", Counting)
    return calls


def run_once(program, inputs=None, **options):
    with irc.Session(program, "auto", **options) as session:
        return session.run(inputs or random_inputs(program.inputs))


CALLS = {
    "run": lambda session, inputs: session.run(inputs),
    "stream": lambda session, inputs: next(session.stream([inputs] * 4)),
    "profile": lambda session, inputs: session.profile(inputs),
    "feed": lambda session, inputs: session.feed().push(inputs),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_spoiled_task_is_an_error_that_names_its_layer_and_modes(board, call):
    spoil(board)
    program = compiled(board)
    with irc.Session(program, "auto") as session, pytest.raises(irc.DeviceMismatch) as caught:
        CALLS[call](session, random_inputs(program.inputs))
    mismatch = pickle.loads(pickle.dumps(caught.value))
    assert mismatch.layer.startswith("gated") and mismatch.layer in str(mismatch)
    assert mismatch.suspects and all("lut" in mode for mode in mismatch.suspects)
    assert {*mismatch.suspects} < {*mismatch.modes}
    assert all(mode in str(mismatch) for mode in mismatch.modes) and "irc compile" in str(mismatch)


def test_check_false_and_jit(board, simulated):
    spoil(board)
    inputs = random_inputs(network().inputs)
    with irc.jit(network(), device="auto", target=board.name, check=False) as function:
        function(inputs)
    assert not simulated
    avoids = pytest.warns(irc.IrcWarning, match="compiling it again without .*lut")
    with irc.jit(network(), device="auto", target=board.name) as function, avoids:
        y = function(inputs)["y"]
    np.testing.assert_allclose(y, irc.evaluate(network(), inputs)["y"], atol=0.01)


def test_a_fault_that_shows_only_in_a_whole_run_is_an_error(board):
    spoil(board, lambda words: len(words) > 1000 and len(board.jobs[-1]) > 2)
    with refused("device-mismatch", "one by one.*chain=False"):
        run_once(compiled(board))


def test_a_pass_is_remembered_by_program_driver_and_kernel(board, simulated, monkeypatch, tmp_path):
    def is_compared(program):
        simulated.clear()
        run_once(program)
        return bool(simulated)

    program = compiled(board)
    program.save(tmp_path / "net.npu")
    assert is_compared(program) and not is_compared(irc.Program.load(tmp_path / "net.npu"))
    assert is_compared(affine()) and is_compared(affine(step=3))
    # These two differ only in their command words.
    for slope in (0.25, 0.5):
        text = f"graph g(x: float16[1, 16]) {{ y = LeakyRelu(x, negative_slope={slope}) return y }}"
        assert is_compared(compiled(board, irc.parse(text)))
    board.version = (1, 2, 3)
    assert is_compared(program)
    monkeypatch.setattr(platform, "release", lambda: "7.0")
    assert is_compared(program) and not is_compared(program)


@pytest.mark.parametrize("value", [0, 1])
def test_a_plain_input_earns_no_pass(board, value, simulated):
    program, plain = compiled(board), {"x": np.full((1, 16, 8, 8), value, np.float32)}
    with irc.Session(program, "auto") as session:
        session.run(plain)
        simulated.clear()
        session.run(plain)
        assert not simulated
        spoil(board)
        with refused("device-mismatch"):
            session.run(random_inputs(program.inputs))


def test_an_interrupted_comparison_earns_no_pass(board):
    program = compiled(board)
    board.fail("submit", KeyboardInterrupt(), after=2)
    with pytest.raises(KeyboardInterrupt):
        run_once(program)
    spoil(board)
    with refused("device-mismatch"):
        run_once(program)


def test_an_unwritable_cache_only_means_comparing_again(board, cache_folder, simulated):
    (cache_folder / "irc").write_text("a file, where the folder should be")
    for sessions in (1, 2):
        with irc.Session(affine(), "auto") as session:
            for seed in range(2):
                session.run(whole_numbers(affine(), seed))
        assert len(simulated) == 2 * sessions  # one run of two layers


def test_sums_in_another_order_are_no_mismatch(board, monkeypatch):
    """The comparison flips near ties, and the layers after it then differ by far more."""
    accumulate = simulator.accumulate

    def reordered(*arguments):
        sums = accumulate(*arguments)
        return sums * (1 + 1e-3 * np.sin(sums * 1e4))

    def run_task(core, words):
        with monkeypatch.context() as patch:
            patch.setattr(simulator, "accumulate", reordered)
            core.execute(words)

    graph = irc.parse(f"""graph ties(x: float32[1, 16, 48, 48] NCHW) {{
      mask_w = Const(seed=1) : float32[16, 16, 3, 3] NCHW
      sums = Conv2D(x, mask_w, {PLANAR})
      least = Const(value=0.3)
      mask = Greater(sums, least)
      ones = Cast(mask, dtype=float32)
      y_w = Const(seed=1) : float32[16, 16, 1, 1] NCHW
      y = Conv2D(ones, y_w, {PLANAR})
      return y
    }}""")
    program, inputs = compiled(board, graph), random_inputs(graph.inputs)
    board.run_task = run_task
    with irc.Session(program) as session:
        assert np.abs(run_once(program, inputs)["y"] - session.run(inputs)["y"]).max() > 0.1


def temporal(channels=16, size=4):
    return irc.parse(f"""graph temporal(x: float32[1, {channels}, 8, {size}, {size}] NCDHW) {{
      y_w = Const(seed=1) : float32[{channels}, {channels}, 3, 1, 1] NCDHW
      y = Conv3D(x, y_w, {IN_TIME})
      return y
    }}""")


def frames(count, seed=0):
    return {"x": np.random.default_rng(seed).normal(size=(1, 16, count, 4, 4)).astype(np.float32)}


def test_the_simulators_memory_is_freed_after_the_comparison(board, monkeypatch):
    copies, mirror = [], lockstep._Mirror

    def watched(*arguments):
        made = mirror(*arguments)
        copies.extend(weakref.ref(x) for x in made.simulated.values() if x.flags.owndata)
        return made

    monkeypatch.setattr(lockstep, "_Mirror", watched)
    with irc.Session(program := compiled(board), "auto") as session:
        session.run(random_inputs(program.inputs))
        assert copies and not any(copy() is not None for copy in copies)


def test_a_feeds_first_steps_are_compared_once(board, simulated):
    program = compiled(board, temporal(), step=1)
    with irc.Session(program) as session:
        expected = session.feed().push(frames(12))["y"]
    for is_first in (True, False):
        simulated.clear()
        with irc.Session(program, "auto") as session, session.feed() as feed:
            np.testing.assert_array_equal(feed.push(frames(12))["y"], expected)
        assert bool(simulated) == is_first


def test_a_spoiled_rewind_is_an_error(board):
    program = compiled(board, temporal(), step=1)
    with irc.Session(program, "auto") as session, session.feed() as feed:
        feed.push(frames(program.rings[0].period))
        is_copy = lambda words: not words[-1] >> 16 & 1  # noqa: E731
        spoil(board, lambda words: is_copy(words) and words is board.jobs[-1][0])
        with refused("device-mismatch"):
            feed.push(frames(1))


@contextmanager
def past_its_first_run(board, graph, **options):
    board.strict = False  # the chip overflows in silence
    program = compiled(board, graph, **options)
    with irc.Session(program, "auto") as session:
        if not program.stepping:
            session.run(random_inputs(program.inputs))
        yield session


def test_an_overflow_before_a_host_operator_is_an_error(board):
    graph = irc.parse(f"""graph labels(x: float16[1, 16, 4, 4] NCHW) {{
      big_w = Const(value=2) : float16[16, 16, 1, 1] NCHW
      big = Conv2D(x, big_w, {PLANAR})
      y = ArgMax(big, axis=1)
      return y
    }}""")
    with past_its_first_run(board, graph) as session, refused("float16-overflow", "big"):
        session.run({"x": np.full((1, 16, 4, 4), 3e4)})


@pytest.mark.parametrize("rest", ["Cast(big, dtype=uint8)", "Quantize(big, scale=[0.5])"])
def test_an_overflow_is_an_error_though_unpacking_converts_it_to_integers(board, rest):
    graph = irc.parse(f"""graph g(x: float16[1, 16, 4, 4] NCHW) {{
      big_w = Const(value=2) : float16[16, 16, 1, 1] NCHW
      big = Conv2D(x, big_w, {PLANAR})
      y = {rest}
      return y
    }}""")
    x = np.ones((1, 16, 4, 4))
    x[..., -1, -1] = 3e4
    with past_its_first_run(board, graph) as session, refused("float16-overflow", "big"):
        session.run({"x": x})


def test_an_infinity_that_is_asked_for_does_not_excuse_an_overflow(board, simulated):
    text = """graph g(x: float16[1, 16, 2, 2]) {
      mask = Const(value=-inf) : float16[1]
      y = Add(x, mask)
      z = Add(x, x)
      return y, z
    }"""
    with past_its_first_run(board, irc.parse(text)) as session:
        simulated.clear()
        assert np.isneginf(session.run({"x": np.ones((1, 16, 2, 2))})["y"]).all() and not simulated
        with refused("float16-overflow"):
            session.run({"x": np.full((1, 16, 2, 2), 4e4)})


def test_a_feed_whose_state_overflows_fails(board):
    text = """graph g(x: float16[1, 16], h: float16[1, 16]) {
      square = Mul(h, h)
      grown = Add(square, x)
      y = Sigmoid(h)
      return y, grown
    }"""
    with past_its_first_run(board, irc.parse(text), states={"h": "grown"}) as session:
        feed, inputs = session.feed(), np.random.default_rng(0).uniform(0, 0.1, (8, 1, 16))
        for x in inputs:
            feed.push({"x": x})
        feed.push({"x": np.full((1, 16), 300)})
        with refused("float16-overflow", "square"):
            feed.push({"x": inputs[0]})
        with refused("feed-failed"):
            feed.push({"x": inputs[0]})
        feed.reset()
        assert (feed.push({"x": inputs[0]})["y"] == 0.5).all()


def test_a_state_that_no_output_shows_fails_in_the_step_that_overflows(board):
    text = f"""graph g(x: float16[1, 16, 32, 32] NCHW, h: float16[1, 16, 32, 32] NCHW) {{
      w = Const(value=2) : float16[16, 16, 1, 1] NCHW
      grown = Conv2D(x, w, {PLANAR})
      sums = Conv2D(h, w, {PLANAR})
      y = Relu6(sums)
      return y, grown
    }}"""
    board.strict = False
    program = compiled(board, irc.parse(text), states={"h": "grown"})
    assert "npu.CheckFinite" not in [layer.operator for layer in program.layers]
    with irc.Session(program, "auto", check=False) as session, refused("float16-overflow", "grown"):
        session.feed().push({"x": np.full((1, 16, 32, 32), 5000)})


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_runs_a_session_nor_frees_it(board):
    with irc.Session(affine(), "auto") as session:
        inputs, feed = whole_numbers(affine()), session.feed()
        calls, files = board.calls.copy(), set(board.files)
        if not (child := os.fork()):
            is_right = False
            try:
                for call in (*CALLS.values(), lambda session, inputs: feed.push(inputs)):
                    with refused("forked-session"):
                        call(session, inputs)
                session.close()
                is_right = board.calls == calls and set(board.files) == files
            finally:
                os._exit(not is_right)
        assert os.waitpid(child, 0)[1] == 0
        session.run(inputs)


def test_a_simulated_feed_keeps_one_copy_of_the_weights():
    program = irc.compile(temporal(channels=512, size=1), step=1)
    frame = {"x": np.ones((1, 512, 1, 1, 1), np.float32)}
    with irc.Session(program) as session, session.feed() as feed:
        feed.push(frame)
        tracemalloc.start()
        for _ in range(10):
            feed.push(frame)
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert grown < len(program.constants) / 2
