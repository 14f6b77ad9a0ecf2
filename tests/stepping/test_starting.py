"""Feeds that start from a given state, and inputs that are fixed."""

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs, relative_error
from irc.runtime import kernels
from tests.refusals import rules
from tests.stepping.test_states import BUFFERED, GRU, MEAN

SAMPLES = """graph samples(x: float32[1, 2, 8], past: float32[1, 3, 8]) {
  window = Concat(past, x, axis=1)
  past_next = Slice(window, starts=[2], ends=[5], axes=[1])
  y = ReduceSum(window, axes=[1])
  return y, past_next
}"""
COUNTER = """graph counter(x: int64[2], n: int64[2]) {
  n_next = Add(n, x)
  y = Neg(n_next)
  return y, n_next
}"""
CROSS = irc.parse("""graph cross(x: float32[1, 32], keys: float32[40, 32], h: float32[1, 40]) {
  soft = Sin(keys)
  scores = MatMul(x, soft, transpose_x2=true)
  sum = Add(scores, h)
  h_next = Tanh(sum)
  y = MatMul(h_next, keys)
  return y, soft, h_next
}""")


def compiled(text, **options):
    graph = irc.parse(text)
    states = {name: f"{name}_next" for name in graph.inputs if name != "x"}
    if options.get("precision") == "int8":
        options["calibration"] = [random_inputs(graph.inputs, seed) for seed in range(3)]
    return graph, irc.compile(graph, states=states, **options)


@pytest.mark.parametrize(
    ("text", "precision"),
    [
        *((text, "float16") for text in (GRU, BUFFERED, SAMPLES, MEAN, COUNTER)),
        (GRU, "tf32"),
        (BUFFERED, "int8"),
    ],
    ids=lambda value: value.split("(")[0],
)
@pytest.mark.usefixtures("int8_at_any_speed")
def test_a_saved_state_restores_a_feed_exactly(text, precision):
    _, program = compiled(text, precision=precision)
    pushes = [random_inputs(program.inputs, seed) for seed in range(9)]
    with irc.Session(program) as session:
        first, used = session.feed(), session.feed()
        for inputs in pushes[:5]:
            first.push(inputs)
            used.push(pushes[-1])
        saved = first.state()
        used.reset(state=saved)
        feeds = [session.feed(state=saved), used]
        for inputs in pushes[5:]:
            expected = first.push(inputs)
            np.testing.assert_equal([feed.push(inputs) for feed in feeds], [expected] * 2)
        np.testing.assert_equal([feed.state() for feed in feeds], [first.state()] * 2)


@pytest.mark.parametrize("text", [GRU, BUFFERED, SAMPLES], ids=["gru", "buffered", "samples"])
def test_a_feed_starts_from_any_state(text):
    graph, program = compiled(text)
    inputs = random_inputs(graph.inputs)
    with irc.Session(program) as session:
        feed = session.feed(state={k: x for k, x in inputs.items() if k != "x"})
        y = feed.push({"x": inputs["x"]})["y"]
    assert relative_error(y, irc.evaluate(graph, inputs)["y"]) < 2e-3


def test_a_pair_starts_past_float16_and_other_states_at_zero():
    with irc.Session(compiled(MEAN)[1]) as session:
        feed = session.feed(state={"count": [1_000_003]})
        feed.push({"x": np.full((1, 4), 5000)})
        np.testing.assert_equal(feed.state(), {"count": [1_000_004], "sum": np.full((1, 4), 5000)})


@pytest.mark.parametrize(
    ("state", "rule"),
    [
        ({"g": np.zeros((2, 20))}, "input-name"),
        ([np.zeros((2, 20))], "input-name"),
        ({"h": np.zeros(20)}, "input-shape"),
        ({"h": np.full((2, 20), 1e6)}, "float16-overflow"),
    ],
)
def test_a_bad_state_is_refused_and_the_feed_keeps_its_own(state, rule):
    with irc.Session(compiled(GRU)[1]) as session:
        feed = session.feed(state={"h": np.full((2, 20), 0.5)})
        assert rules(feed.reset, state=state) == rules(session.feed, state=state) == [rule]
        assert (feed.state()["h"] == 0.5).all()


def test_a_fixed_input_is_packed_once(board, monkeypatch):
    program = irc.compile(CROSS, states={"h": "h_next"}, target=board.name)
    keys, computed = random_inputs(program.inputs)["keys"], []
    assert program.summary(fixed=["keys"])["estimated_us"] < program.summary()["estimated_us"] - 30
    with irc.Session(program, board.name) as session:
        plain, feed = session.feed(), session.feed(fixed={"keys": (refilled := keys.copy())})
        refilled[:] = 0
        for _ in range(2):
            pushes = [{"x": random_inputs(program.inputs, seed)["x"]} for seed in range(3)]
            expected = [plain.push(inputs | {"keys": keys}) for inputs in pushes]
            with monkeypatch.context() as patch:
                original = kernels.operands
                patch.setattr(
                    kernels, "operands", lambda s, v, f=original: computed.append(s) or f(s, v)
                )
                np.testing.assert_equal([feed.push(inputs) for inputs in pushes], expected)
            plain.reset()
            feed.reset()
        assert not [step for step in computed if "keys" in step.inputs]
        assert rules(feed.push, {"x": pushes[0]["x"], "keys": keys}) == ["input-name"]


def test_only_an_input_without_time_can_be_fixed():
    graph = irc.parse("graph g(x: float32[4, 8], g: float32[8]) { y = Mul(x, g) return y }")
    with irc.Session(irc.compile(graph, step=1, time_axis={"x": 0})) as session:
        for fixed in ({"x": np.ones((1, 8))}, {"y": np.ones(8)}, ["g"]):
            assert rules(session.feed, fixed=fixed) == ["input-name"]
        y = session.feed(fixed={"g": np.full(8, 2)}).push({"x": np.ones((3, 8))})["y"]
    np.testing.assert_array_equal(y, np.full((3, 8), 2))
