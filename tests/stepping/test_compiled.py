"""Compiled steps, fed in uneven pushes, against onnxruntime on the whole sequence."""

import numpy as np
import pytest

import irc
from irc.data.arrays import relative_error
from tests.frontend.onnx.models import needs_new_onnxruntime
from tests.stepping.sequences import END, Network, pushed, random_network, windows_of


@pytest.mark.parametrize("seed", range(100, 116))
def test_random_networks_match_as_closely_as_a_clip(seed, tmp_path):
    net, outputs = random_network(seed)
    options = {"target": net.pick("rknpu", "rocket"), "cores": net.pick(1, 3)}
    step = net.stride * net.pick(1, 1, 2, 3)
    graph = net.graph(tmp_path, outputs)
    irc.compile(graph, step=step, time_axis={"x": 2}, **options).save(tmp_path / "step.npu")
    with irc.Session(irc.Program.load(tmp_path / "step.npu")) as session:
        feed = session.feed()
        for extra in (0, net.pick(1, 2, 3)):
            x = net.frames(12 * net.stride + 10 + extra)
            got = pushed(feed, x, net.rng)
            for name, expected in net.expected(outputs, x).items():
                assert got[name].shape == expected.shape
                assert relative_error(got[name], expected) < 2e-3
                assert np.abs(got[name] - expected).max() < 1e-2 * np.abs(expected).max()


def through_a_feed(program, x, device="simulator", **axes):
    with irc.Session(program, device) as session:
        return pushed(session.feed(), x, np.random.default_rng(0), **axes)


@needs_new_onnxruntime
@pytest.mark.parametrize("seed", range(6))
def test_integer_networks_are_exact(seed, tmp_path):
    net, x = Network(seed, dtype=np.int8), "x"
    for _ in range(2):
        x = net.pick(net.any_shift, net.any_slice, net.any_pad)(x)
    x = net.add("MaxPool", x, **net.window(3, pads=(1, 1)))
    window = net.window(**net.any_window(lambda taps, _: taps - 1))
    w = net.rng.integers(-128, 128, (8, net.channels[x], *window["kernel_shape"]), np.int8)
    y = net.add("ConvInteger", x, w, np.int8(net.pick(0, 5)), **window)
    program = irc.compile(net.graph(tmp_path, [y]), step=net.stride, cores=net.pick(1, 3))
    assert {str(ring.frames.dtype) for ring in program.rings} == {"int8"}
    x = net.frames(12 * net.stride + 5)
    np.testing.assert_array_equal(
        through_a_feed(program, x)[y], net.expected([y], x)[y], strict=True
    )


def residual_block(net):
    a = net.add("Relu", net.conv("x", 32, taps=3, pads=(1, 1), in_space=3))
    b = net.add("Relu", net.conv(a, taps=3, pads=(1, 1), in_space=3))
    return net.add("Add", a, net.conv(b, taps=3, pads=(1, 1), in_space=3))


@pytest.mark.parametrize("precision", ["float16", "int8"])
@pytest.mark.usefixtures("int8_at_any_speed")
def test_rings_stay_on_the_npu_of_either_driver_with_three_cores(precision, board, tmp_path):
    net = Network(plane=(12, 12))
    y, x = net.conv(residual_block(net), 4, taps=1), net.frames(11)
    np.save(samples := tmp_path / "samples.npy", np.stack([net.frames(8) for _ in range(2)]))
    options = {"target": board.name, "cores": 3, "precision": precision, "calibration": samples}
    program = irc.compile(net.graph(tmp_path, [y], 8), step=1, **options)
    assert [str(ring.frames.dtype) for ring in program.rings] == [precision] * 3
    assert not program.summary()["host_ops"]
    assert (list(program.inputs), list(program.outputs)) == (["x"], [y])
    copied = [layer for layer in program.layers if layer.route.startswith("copied")]
    assert len(copied) == 1  # the input's new frame
    error = relative_error(through_a_feed(program, x, board.name)[y], net.expected([y], x)[y])
    assert error < {"float16": 1e-3, "int8": 4e-2}[precision]


def test_a_quantized_model_gives_the_bits_of_its_clip(tmp_path):
    net = Network(plane=(12, 12), channels=32)

    def rounded(x, scale, zero):
        encoding = np.float32(scale), np.int8(zero)
        return net.add("DequantizeLinear", net.add("QuantizeLinear", x, *encoding), *encoding)

    y = rounded("x", 0.03, 7)
    for zero in (-20, 11):
        w = net.rng.integers(-127, 128, (32, 32, 3, 3, 3), np.int8)
        w = net.add("DequantizeLinear", w, np.float32(4e-4), channels=32)
        y = rounded(net.add("Conv", y, w, pads=[1] * 6), 0.03, zero)
    graph, x = net.graph(tmp_path, [y], 11), net.frames(11)
    program = irc.compile(graph, step=2)
    assert {str(ring.frames.dtype) for ring in program.rings} == {"int8"}
    with irc.Session(irc.compile(graph)) as clip:
        np.testing.assert_array_equal(through_a_feed(program, x)[y], clip.run({"x": x})[y])


def assert_windows_stay_in_their_rings(program):
    """Nothing on the host is of a window's size, and nothing on the NPU copies one."""
    windows = {layer.type.size for layer in program.layers if layer.operator == "npu.Ring"}
    for layer in program.layers:
        is_ring = layer.operator == "npu.Ring"
        assert layer.type.size not in windows or is_ring or layer.route == "view"
        assert not is_ring or layer.place == "npu"
    buffers = [allocation.name for allocation in program.allocations]
    assert not {layer.name for layer in program.layers if layer.operator == "npu.Ring"} & {*buffers}


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 2e-3), ("bfloat16", 1e-2)])
def test_rings_stay_on_the_npu_in_the_wide_precisions(precision, tolerance, tmp_path):
    net = Network()
    y, x = residual_block(net), net.frames(11)
    irc.compile(net.graph(tmp_path, [y]), precision, step=1).save(tmp_path / "step.npu")
    program = irc.Program.load(tmp_path / "step.npu")
    assert_windows_stay_in_their_rings(program)
    assert relative_error(through_a_feed(program, x)[y], net.expected([y], x)[y]) < tolerance


@pytest.mark.parametrize(
    ("batch", "last", "precision", "tolerance"),
    [(2, False, "float16", 1e-3), (2, True, "float16", 1e-3), (3, False, "int8", 4e-2)],
    ids=["batch", "width", "int8"],
)
def test_windows_with_gaps_are_read_in_place(batch, last, precision, tolerance, tmp_path):
    net = Network(batch=batch, plane=(5,) if last else (3, 4), channels=32)
    x = net.add("Transpose", "x", perm=[0, 1, 3, 2]) if last else "x"
    kernel = [3] * (len(net.plane) + 1)
    a = net.add("Conv", x, net.weights(32, 32, *kernel), pads=[1] * 2 * len(kernel))
    b = net.add("Conv", a, net.weights(32, 32, *kernel), pads=[1] * 2 * len(kernel))
    y = net.add("MaxPool", net.add("Add", a, b), kernel_shape=kernel, pads=[1] * 2 * len(kernel))
    options = {"calibration": [{"x": net.frames(8)}], "time_axis": {"x": 2}, "cores": 3}
    program = irc.compile(net.graph(tmp_path, [y]), precision, step=3, **options)
    assert {str(ring.frames.dtype) for ring in program.rings} == {precision}
    assert_windows_stay_in_their_rings(program)
    got = through_a_feed(program, x := net.frames(14), out_axis=3 if last else 2)[y]
    assert relative_error(got, net.expected([y], x)[y]) < tolerance


def test_an_input_with_two_int8_readers_is_rounded_on_its_way_in(tmp_path):
    net = Network(channels=32)
    y, x = net.add("Add", "x", net.conv("x", taps=3, pads=(1, 1), in_space=3)), net.frames(7)
    program = irc.compile(net.graph(tmp_path, [y]), "int8", step=1, calibration=[{"x": x}])
    assert {str(ring.frames.dtype) for ring in program.rings} == {"int8"}
    assert not program.summary()["host_ops"]
    assert relative_error(through_a_feed(program, x)[y], net.expected([y], x)[y]) < 4e-2


def test_a_ring_that_is_longer_than_its_period(tmp_path):
    net = Network(plane=(), channels=8)
    y, x = net.conv("x", taps=2, dilation=75, pads=(75, 0)), net.frames(170)
    program = irc.compile(net.graph(tmp_path, [y]), step=1)
    assert relative_error(through_a_feed(program, x)[y], net.expected([y], x)[y]) < 1e-3


def test_channels_last_camera_frames():
    graph = irc.parse("""graph g(x: float32[1, 6, 8, 8, 3] NDHWC) {
      w = Const(seed=1) : float32[3, 3, 3, 3, 3] DHWCN
      c = Conv3D(x, w, strides=[1, 1, 1, 1, 1], padding="SAME")
      y = Add(c, x)
      return y
    }""")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 8, 8, 3), np.uint8)
    program = irc.compile(graph, step=1, images={"x": irc.ImageInput(128, 64)})
    expected = irc.evaluate(graph, {"x": (pixels - 128.0) / 64})["y"]
    assert relative_error(through_a_feed(program, pixels, axis=1, out_axis=1)["y"], expected) < 1e-3


def test_a_temporal_shift_between_2d_layers(tmp_path):
    """As in TSM: the frames are a batch, and some channels take those of a neighbouring frame."""
    net = Network(channels=16, plane=(4, 4))
    zeros = np.zeros((1, 1, 4, 4, 4), np.float32)

    def part(start, end, first, last):
        return net.add("Slice", clips, [start, first], [end, last], [1, 2])

    frames = net.add("Reshape", net.add("Transpose", "x", perm=[0, 2, 1, 3, 4]), [-1, 16, 4, 4])
    frames = net.add("Conv", frames, net.weights(16, 16, 3, 3), pads=[1] * 4)
    clips = net.add("Reshape", frames, [1, -1, 16, 4, 4])
    left = net.add("Concat", part(1, END, 0, 4), zeros, axis=1)
    right = net.add("Concat", zeros, part(0, -1, 4, 8), axis=1)
    shifted = net.add("Concat", left, right, part(0, END, 8, 16), axis=2)
    y = net.add("Conv", net.add("Reshape", shifted, [-1, 16, 4, 4]), net.weights(16, 16, 1, 1))
    y, x = net.add("Add", y, frames), net.frames(13)
    program = irc.compile(net.graph(tmp_path, [y], 8), step=1, time_axis={"x": 2})
    assert (program.summary()["delay_frames"], program.summary()["host_ops"]) == (1, [])
    assert {ring.frames.shape[3:] for ring in program.rings} == {(4, 4)}
    assert {ring.frames.shape[1] for ring in program.rings} <= {4, 8, 12, 16}  # the channels
    got = through_a_feed(program, x, out_axis=0)[y]
    assert relative_error(got, net.expected([y], x)[y]) < 1e-3


def test_a_second_input_has_time_where_it_meets_the_first():
    graph = irc.parse("""graph g(
      x: float32[1, 4, 6, 2, 2] NCDHW, mask: float32[6, 1, 1], gain: float32[4, 1, 1, 1]
    ) {
      w = Const(seed=1) : float32[4, 4, 3, 1, 1] NCDHW
      c = Conv3D(x, w, strides=[1, 1, 1, 1, 1], padding="SAME", data_format="NCDHW")
      m = Mul(c, mask)
      y = Mul(m, gain)
      return y
    }""")
    inputs = irc.data.arrays.random_inputs(graph.inputs, 0)
    with irc.Session(irc.compile(graph, step=4)) as session:
        feed = session.feed()
        with irc.testing.refused("input-shape"):
            feed.push(inputs | {"mask": inputs["mask"][:2]})
        got = np.concatenate([feed.push(inputs)["y"], feed.finish()["y"]], 2)
    assert relative_error(got, irc.evaluate(graph, inputs)["y"]) < 1e-3


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize(("op", "reduce"), [("ReduceMean", np.mean), ("ReduceMax", np.max)])
def test_squeeze_and_excitation_and_a_head_slide(op, reduce, step, tmp_path):
    net = Network(channels=8)
    a = net.conv("x", taps=3, pads=(1, 1))
    pooled = net.add(op, a, [2, 3, 4])
    gate_w, head_w = net.weights(8, 8), net.weights(8, 5)
    gate = net.add("Sigmoid", net.add("Conv", pooled, gate_w.reshape(8, 8, 1, 1, 1)))
    scaled = net.add("Mul", a, gate)
    features = net.add("Flatten", net.add("GlobalAveragePool", scaled))
    scores = net.add("Softmax", net.add("Reshape", net.add("MatMul", features, head_w), [5]))
    program = irc.compile(net.graph(tmp_path, [gate, scores], 5), step=step, sliding=True)
    assert list(program.summary()["sliding"].values()) == [5, 5]
    x = net.frames(14)
    frames = net.expected([a], x)[a]
    gates = 1 / (1 + np.exp(-np.einsum("oc,nct->not", gate_w, windows_of(frames, 5, reduce))))
    gates = gates[..., None, None]
    powers = np.exp(windows_of(frames * gates, 5, np.mean)[0].T @ head_w)
    with irc.Session(program) as session:
        feed = session.feed()
        parts = [feed.push({"x": x}), feed.finish()]
    for name, axis, expected in (gate, 2, gates), (scores, 0, powers / powers.sum(1)[:, None]):
        got = np.concatenate([part[name] for part in parts], axis)
        np.testing.assert_allclose(got, expected, atol=2e-3, strict=True)
