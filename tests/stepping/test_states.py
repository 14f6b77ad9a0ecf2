"""Models that carry their own state, against a loop that feeds the reference its own outputs."""

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs, relative_error

PLANAR = 'strides=[1, 1, 1, 1], pads=[1], data_format="NCHW"'
CONV_LSTM = f"""graph lstm(
  x: float32[1, 8, 6, 6] NCHW, h: float32[1, 16, 6, 6] NCHW, c: float32[1, 16, 6, 6] NCHW
) {{
  both = Concat(h, x, axis=1)
  wi = Const(seed=1) : float32[16, 24, 3, 3] NCHW
  wg = Const(seed=2) : float32[16, 24, 3, 3] NCHW
  zi = Conv2D(both, wi, {PLANAR})
  zg = Conv2D(both, wg, {PLANAR})
  i = Sigmoid(zi)
  g = Tanh(zg)
  change = Sub(g, c)
  taken = Mul(i, change)
  c_next = Add(c, taken)
  h_next = Tanh(c_next)
  y = Relu(h_next)
  return y, h_next, c_next
}}"""
GRU = """graph gru(x: float32[2, 20], h: float32[2, 20]) {
  w = Const(seed=1) : float32[20, 20]
  u = Const(seed=2) : float32[20, 20]
  xw = MatMul(x, w)
  hu = MatMul(h, u)
  sum = Add(xw, hu)
  z = Sigmoid(sum)
  n = Tanh(xw)
  change = Sub(h, n)
  kept = Mul(z, change)
  h_next = Add(n, kept)
  y = MatMul(h_next, w)
  return y, h_next
}"""
BUFFERED = """graph buffered(
  x: float32[1, 32, 1, 12, 12] NCDHW, past: float32[1, 32, 2, 12, 12] NCDHW
) {
  v = Const(seed=1) : float32[32, 32, 1, 3, 3] NCDHW
  w = Const(seed=2) : float32[32, 32, 3, 3, 3] NCDHW
  a = Conv3D(x, v, strides=[1, 1, 1, 1, 1], pads=[0, 1, 1], data_format="NCDHW")
  window = Concat(past, a, axis=2)
  past_next = Slice(window, starts=[1], ends=[3], axes=[2])
  y = Conv3D(window, w, strides=[1, 1, 1, 1, 1], pads=[0, 1, 1], data_format="NCDHW")
  return y, past_next
}"""
SWAPPED = """graph swapped(x: float32[5], a: float32[5], b: float32[5]) {
  y = Sub(x, b)
  a_next = Identity(x)
  b_next = Identity(a)
  return y, a_next, b_next
}"""
MEAN = """graph mean(x: float32[1, 4], count: float32[1], sum: float32[1, 4]) {
  one = Const(value=1) : float32[1]
  count_next = Add(count, one)
  sum_next = Add(sum, x)
  y = Div(sum_next, count_next)
  return y, count_next, sum_next
}"""

COUNTED_IN_INTEGERS = (
    MEAN.replace("float32[1]", "int32[1]")
    .replace("  y =", '  frames = Cast(count_next, dtype="float32")\n  y =')
    .replace("(sum_next, count_next)", "(sum_next, frames)")
)
WELFORD = """graph welford(x: float32[1, 4], count: float32[], mean: float32[1, 4]) {
  one = Const(value=1) : float32[]
  count_next = Add(one, count)
  change = Sub(x, mean)
  share = Div(change, count_next)
  mean_next = Add(mean, share)
  y = Add(mean_next, mean_next)
  return y, count_next, mean_next
}"""
TWO_AT_ONCE = """graph two(x: float32[1, 4, 2], count: float32[1], sum: float32[1, 4, 1]) {
  steps = Const(value=[1, 2]) : float32[2]
  counts = Add(count, steps)
  count_next = Slice(counts, starts=[1], ends=[2], axes=[0])
  sums = Add(x, sum)
  sum_next = Slice(sums, starts=[1], ends=[2], axes=[2])
  divisors = Reshape(counts, shape=[1, 1, 2])
  means = Div(sums, divisors)
  y = Relu(means)
  return y, count_next, sum_next
}"""
TOKENS = """graph tokens(x: float32[1, 2, 16], past: float32[1, 3, 16]) {
  window = Concat(past, x, axis=1)
  past_next = Slice(window, starts=[2], ends=[5], axes=[1])
  y = ReduceMean(window, axes=[1])
  return y, past_next
}"""
SAMPLES = """graph samples(x: float32[2, 4], past: float32[2, 6]) {
  window = Concat(past, x, axis=1)
  past_next = Slice(window, starts=[4], ends=[10], axes=[1])
  y = Relu(window)
  return y, past_next
}"""


def states_of(graph):
    return {name: f"{name}_next" for name in graph.inputs if name != "x"}


def zero_states(graph):
    types = {name: graph.inputs[name] for name in states_of(graph)}
    return {name: np.zeros(type.shape, type.dtype.numpy) for name, type in types.items()}


def assert_follows_the_loop(graph, program, pushes, tolerance, device="simulator"):
    held = zero_states(graph)
    assert (list(program.inputs), list(program.outputs)) == (["x"], ["y"])
    with irc.Session(program, device) as session:
        feed = session.feed()
        for seed in range(pushes):
            for name, state in feed.state().items():
                assert (state.shape, state.dtype) == (held[name].shape, held[name].dtype)
                assert relative_error(state, held[name]) <= tolerance
            inputs = random_inputs(program.inputs, seed)
            expected = irc.evaluate(graph, inputs | held)
            held = {name: expected[f"{name}_next"] for name in held}
            assert relative_error(feed.push(inputs)["y"], expected["y"]) < tolerance
        assert feed.finish() == {}
        assert not any(state.any() for state in feed.state().values())


@pytest.mark.parametrize(
    "text", [CONV_LSTM, GRU, BUFFERED, SWAPPED], ids=lambda t: t.split()[1][:3]
)
def test_state_stays_on_the_npu(text, board, tmp_path):
    graph = irc.parse(text)
    irc.compile(graph, states=states_of(graph), target=board.name, cores=3).save(
        tmp_path / "cell.npu"
    )
    program = irc.Program.load(tmp_path / "cell.npu")
    assert not program.summary()["host_ops"]
    assert {ring.op.holds for ring in program.rings} == states_of(graph).keys()
    assert_follows_the_loop(graph, program, 10, 3e-3, board.name)


@pytest.mark.parametrize("text", [TOKENS, SAMPLES], ids=["tokens", "samples"])
def test_a_buffer_with_its_frames_on_axis_1_is_a_ring_too(text):
    graph = irc.parse(text)
    program = irc.compile(graph, states=states_of(graph))
    (ring,) = program.rings
    assert (ring.op.keep, ring.rate) == (graph.inputs["past"].shape[1], graph.inputs["x"].shape[1])
    assert_follows_the_loop(graph, program, 4, 2e-3)


def test_a_buffer_is_kept_in_bfloat16_for_a_layer_that_reads_it_so():
    graph = irc.parse(BUFFERED)
    program = irc.compile(graph, "bfloat16", states=states_of(graph))
    assert [str(ring.frames.dtype) for ring in program.rings] == ["bfloat16"]
    assert_follows_the_loop(graph, program, 4, 1e-2)


@pytest.mark.usefixtures("int8_at_any_speed")
def test_a_buffer_is_an_int8_ring_that_is_written_in_place():
    graph = irc.parse(BUFFERED)
    samples = [random_inputs(graph.inputs, seed) for seed in range(6)]
    program = irc.compile(graph, "int8", calibration=samples, states=states_of(graph))
    (ring,) = program.rings
    assert (str(ring.frames.dtype), ring.op.keep, ring.rate) == ("int8", 2, 1)
    assert not any(layer.route.startswith("copied") for layer in program.layers)
    assert_follows_the_loop(graph, program, 10, 4e-2)


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 2e-3), ("int8", 6e-2)])
def test_a_cell_in_other_precisions(precision, tolerance):
    graph = irc.parse(CONV_LSTM)
    samples = [random_inputs({"x": graph.inputs["x"]}, seed) for seed in range(8)]
    program = irc.compile(graph, precision, calibration=samples, states=states_of(graph))
    assert_follows_the_loop(graph, program, 6, tolerance)


def between_layers(text):
    """The graph, with a layer before it and one after, so that its work is worth the NPU's time."""
    layers = "w = Const(seed=1) : float32[4, 4]\n  v = MatMul(x, w)"
    text = (
        text.replace("{\n", "{\n  " + layers + "\n", 1)
        .replace("x)", "v)")
        .replace("(x, m", "(v, m")
    )
    return irc.parse(
        text.replace("  y =", "  z =").replace("  return", "  y = MatMul(z, w)\n  return")
    )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (MEAN, {"proven_only": True}),
        (MEAN, {"precision": "int8", "target": "rocket"}),
        (WELFORD, {"cores": 3}),
        (COUNTED_IN_INTEGERS, {}),
    ],
    ids=["proven", "int8", "welford", "int32"],
)
@pytest.mark.usefixtures("int8_at_any_speed")
def test_sums_and_their_quotients_stay_on_the_npu(text, options):
    graph = between_layers(text)
    samples = [random_inputs({"x": graph.inputs["x"]}, seed) for seed in range(8)]
    program = irc.compile(graph, states=states_of(graph), calibration=samples, **options)
    assert not program.summary()["host_ops"]
    assert [str(ring.frames.dtype) for ring in program.rings] == ["float16"] * 4
    assert_follows_the_loop(graph, program, 6, 4e-2 if "precision" in options else 3e-3)


def test_a_sum_may_be_moved_and_broadcast_on_its_way():
    graph = irc.parse(TWO_AT_ONCE)
    program = irc.compile(graph, states=states_of(graph))
    assert len(program.rings) == 4
    assert_follows_the_loop(graph, program, 4, 3e-3)


@pytest.mark.parametrize(
    ("text", "pushes", "ones"),
    [(MEAN, 12, 1000), (WELFORD, 12, 1000), pytest.param(MEAN, 2200, 1, marks=pytest.mark.slow)],
    ids=["mean", "welford", "long"],
)
def test_sums_go_past_the_digits_and_the_range_of_float16(text, pushes, ones):
    graph = irc.parse(text.replace("value=1)", f"value={ones + ones // 1000})"))
    held = zero_states(graph)
    sizes = np.float32([[0.01, 0.3, 20, -50]]) * ones
    with irc.Session(irc.compile(graph, states=states_of(graph))) as session:
        feed = session.feed()
        for x in sizes * np.random.default_rng(0).uniform(0.5, 1, (pushes, 1, 4)).astype("f"):
            expected = irc.evaluate(graph, {"x": x} | held)
            held = {name: expected[f"{name}_next"] for name in held}
            np.testing.assert_allclose(feed.push({"x": x})["y"], expected["y"], rtol=3e-3)
        assert feed.state()["count"] == held["count"] > 2048
        for name, state in feed.state().items():
            np.testing.assert_allclose(state, held[name], rtol=1e-3)


@pytest.mark.parametrize(
    ("addend", "dtype"), [(0.1, "float32"), (1001, "int32"), (1001, "float32")]
)
def test_a_count_that_is_read_out_is_exact(addend, dtype):
    graph = irc.parse(f"""graph g(x: {dtype}[1], count: {dtype}[1]) {{
      addend = Const(value={addend}) : {dtype}[1]
      count_next = Add(count, addend)
      y = Sub(count_next, x)
      return y, count_next
    }}""")
    with irc.Session(irc.compile(graph, states=states_of(graph))) as session:
        feed = session.feed()
        got = [feed.push({"x": np.zeros(1, dtype)})["y"][0] for _ in range(70)]
    np.testing.assert_array_equal(got, np.full(70, addend, dtype).cumsum(dtype=dtype))


@pytest.mark.parametrize(("text", "axis"), [(BUFFERED, 2), (CONV_LSTM, 0)], ids=["ring", "cell"])
def test_with_a_step_a_push_takes_any_number_of_frames(text, axis):
    graph = irc.parse(text)
    frames = [random_inputs({"x": graph.inputs["x"]}, seed)["x"] for seed in range(5)]
    with irc.Session(irc.compile(graph, states=states_of(graph))) as session:
        feed = session.feed()
        expected = np.concatenate([feed.push({"x": frame})["y"] for frame in frames], axis)
    program = irc.compile(graph, states=states_of(graph), step=1, time_axis={"x": axis})
    with irc.Session(program) as session:
        got = session.feed().push({"x": np.concatenate(frames, axis)})["y"]
    np.testing.assert_array_equal(got, expected, strict=True)
    with irc.testing.refused("step-stride"):
        irc.compile(graph, states=states_of(graph), step=2, time_axis={"x": axis})


@pytest.mark.parametrize(
    "reader",
    [
        'MaxPool3D(c, ksize=[1, 1, 3, 3, 3], strides=[1, 1, 1, 1, 1], padding="VALID", {order})',
        "Slice(c, starts=[0], ends=[32], axes=[1])",
    ],
    ids=["maximum", "slice"],
)
@pytest.mark.usefixtures("int8_at_any_speed")
def test_an_int8_state_is_not_clipped_to_the_range_of_its_reader(reader):
    order = 'data_format="NCDHW"'
    channels = 32 if reader.startswith("Slice") else 64
    graph = irc.parse(f"""graph g(
      x: float32[1, 64, 1, 32, 32] NCDHW, h: float32[1, 64, 2, 32, 32] NCDHW
    ) {{
      w = Const(seed=1) : float32[64, {channels}, 1, 3, 3] NCDHW
      c = Concat(h, x, axis=2)
      read = {reader.format(order=order)}
      y = Conv3D(read, w, strides=[1, 1, 1, 1, 1], pads=[0], {order})
      h_next = Slice(c, starts=[1], ends=[3], axes=[2])
      return y, h_next
    }}""")
    samples = [random_inputs({"x": graph.inputs["x"]}, seed) for seed in range(3)]
    for sample in samples:
        sample["x"][:, 32:] *= 3
    program = irc.compile(graph, "int8", calibration=samples, states={"h": "h_next"})
    with irc.Session(program) as session, session.feed() as feed:
        for sample in samples:
            feed.push(sample)
        expected = np.concatenate([sample["x"] for sample in samples[1:]], 2)
        np.testing.assert_allclose(feed.state()["h"], expected, atol=0.03)


@pytest.mark.parametrize("decay", [None, 0.5])
def test_a_state_that_outgrows_float16_on_the_samples_stays_in_float32(decay):
    kept = "Mul(h, k)" if decay else "Identity(h)"
    graph = irc.parse(f"""graph g(x: float32[1, 16, 8, 8], h: float32[1, 16, 8, 8]) {{
      k = Const(value=0.5) : float32[1]
      kept = {kept}
      h_next = Add(kept, x)
      y = Relu(h_next)
      return y, h_next
    }}""")
    frames = np.random.default_rng(0).uniform(-2e5, 2e5, (4, 1, 16, 8, 8)).astype(np.float32)
    program = irc.compile(graph, states={"h": "h_next"}, calibration=[{"x": x} for x in frames])
    with irc.Session(program) as session:
        feed, h = session.feed(), 0
        for x in frames:
            h = (decay or 1) * h + x
            assert relative_error(feed.push({"x": x})["y"], np.maximum(h, 0)) < 0.002


@pytest.mark.parametrize(("scale", "is_a_pair"), [(1, True), (300, True), (1e-4, False)])
def test_a_slow_average_is_a_pair_if_its_increments_fit_float16(scale, is_a_pair):
    graph = irc.parse("""graph g(x: float32[1, 32, 16, 16], h: float32[1, 32, 16, 16]) {
      a = Const(value=0.995) : float32[]
      b = Const(value=0.005) : float32[]
      kept = Mul(a, h)
      taken = Mul(x, b)
      h_next = Add(taken, kept)
      y = Relu(h_next)
      return y, h_next
    }""")
    x = scale * np.random.default_rng(0).uniform(0.5, 2, (1, 32, 16, 16)).astype(np.float32)
    program = irc.compile(graph, states={"h": "h_next"}, calibration=[{"x": x}] * 4)
    assert (not program.summary()["host_ops"]) is is_a_pair
    with irc.Session(program) as session:
        feed = session.feed()
        for _ in range(800):
            y = feed.push({"x": x})["y"]
        assert relative_error(y, x * (1 - 0.995**800)) < 0.002
