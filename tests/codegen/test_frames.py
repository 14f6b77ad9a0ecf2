import math
import random

import pytest

import irc
from irc.npu.measure import work_of
from tests.compiling import matching_program, routes


def network(x, filter, attributes, after="y = Relu(c)"):
    return f"""graph g(x: float16{list(x)} NCDHW) {{
        a = Neg(x)
        w = Const(seed=1) : float16{list(filter)} NCDHW
        b = Const(seed=2) : float16[{filter[0]}]
        c = Conv3D(a, w, b, {attributes}, data_format="NCDHW")
        {after}
        return y
    }}"""


@pytest.mark.parametrize("seed", range(16))
def test_depthwise_frames_share_tasks(seed):
    rng = random.Random(seed)
    channels, depth, taps = (
        rng.choice([24, 40, 54, 108]),
        rng.randint(12, 20),
        rng.choice([1, 3, 5]),
    )
    dilation, stride, batch = rng.choice([1, 1, 2]), rng.choice([1, 2]), rng.choice([1, 2])
    pad = taps // 2 * dilation
    attributes = f"strides=[1, 1, 1, {stride}, {stride}], dilations=[1, 1, {dilation}, 1, 1]"
    attributes += f", pads=[{pad}, {pad}, 1, 1, 1, 1]"
    after = "s = Add(c, a) y = Relu(s)" if stride == 1 and seed % 2 else "y = Relu(c)"
    source = network((batch, channels, depth, 6, 5), (channels, 1, taps, 3, 3), attributes, after)
    program = matching_program(source, cores=rng.choice([1, 3]))
    assert "frames as channels" in routes(program) or "bands" in routes(program)


def test_a_temporal_layer_on_large_frames_reads_each_frame_once():
    attributes = "strides=[1, 1, 1, 1, 1], pads=[1, 1, 0, 0, 0, 0]"
    source = network((1, 64, 8, 40, 40), (64, 64, 3, 1, 1), attributes, "y = Mul(c, c)")
    program = matching_program(source)
    assert "frames as rows" in routes(program)
    assert program.summary()["traffic_bytes"] < 7.5 * 64 * 8 * 40 * 40 * 2


@pytest.mark.parametrize("seed", range(8))
def test_a_narrow_layer_makes_several_frames_at_once(seed):
    rng = random.Random(seed)
    kernels, stride, taps = rng.choice([8, 12, 16]), rng.choice([1, 2]), rng.choice([2, 3])
    attributes = f"strides=[1, 1, {stride}, 1, 1], pads=[1, {taps - 2}, 1, 1, 1, 1]"
    after = "s = Add(c, a) y = Relu(s)" if stride == 1 else "y = LeakyRelu(c)"
    shape = (rng.choice([1, 2]), kernels, 8, 6, 5)
    program = matching_program(network(shape, (kernels, kernels, taps, 3, 3), attributes, after))
    assert "frames at once" in routes(program)


@pytest.mark.parametrize("operation", ["Mul", "Sub", "Maximum"])
@pytest.mark.parametrize(("batch", "cores"), [(1, 1), (2, 3)])
def test_a_run_time_value_for_each_channel_takes_no_task_a_frame(operation, batch, cores):
    source = f"""graph g(x: float16[{batch}, 24, 20, 5, 6], s: float16[{batch}, 24, 1, 1, 1]) {{
        y = {operation}(x, s)
        return y
    }}"""
    assert len(matching_program(source, cores=cores).tasks) <= batch + cores


@pytest.mark.parametrize(
    ("x", "taps", "attributes", "after", "cores"),
    [
        ((1, 200, 4, 4, 3), (3, 3, 3), "strides=[1, 1, 1, 1, 1], pads=[1]", "y = Add(c, a)", 1),
        ((2, 200, 5, 7, 4), (3, 3, 3), "strides=[1, 1, 2, 2, 1], pads=[1]", "y = SiLU(c)", 3),
        (
            (1, 256, 6, 5, 4),
            (1, 3, 3),
            "strides=[1, 1, 1, 1, 1], dilations=[1, 1, 1, 2, 1], pads=[0, 0, 1, 4, 1, 1]",
            "y = Relu(c)",
            1,
        ),
    ],
)
def test_large_weights_stream_once_over_small_frames(x, taps, attributes, after, cores):
    source = network(x, (x[1], x[1], *taps), attributes, after)
    program = matching_program(source, cores=cores)
    assert "a mosaic" in routes(program)
    assert program.summary()["traffic_bytes"] < 2 * program.summary()["weight_bytes"] * cores


def test_pointwise_layers_and_their_sweeps_take_all_the_frames_as_one():
    program = matching_program("""graph g(x: float16[1, 24, 12, 10, 6] NCDHW) {
        w = Const(seed=1) : float16[24, 24, 1, 1, 1] NCDHW
        k = Const(seed=2) : float16[24, 1, 1, 1]
        a = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
        p = PRelu(a, k)
        b = Conv3D(p, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
        s = Add(b, a)
        c = Conv3D(s, w, strides=[1, 1, 1, 2, 2], pads=[0], data_format="NCDHW")
        y = Conv3D(c, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
        return y
    }""")
    assert len(program.tasks) == 5
    assert work_of(program.tasks[3].words).input_bytes == 32 * 12 * 5 * 6 * 2  # every other row


def test_readers_of_a_concatenated_value_share_one_copy_without_gaps():
    program = matching_program("""graph g(x: float16[1, 16, 8, 24, 24] NCDHW) {
        u = Const(seed=1) : float16[16, 16, 3, 3, 3] NCDHW
        v = Const(seed=2) : float16[16, 16, 3, 3, 3] NCDHW
        a = Neg(x)
        b = Conv3D(a, u, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
        c = Conv3D(a, v, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
        y = Concat(a, b, c, axis=1)
        return y
    }""")
    assert routes(program).count("frames copied together") == 2
    assert sum("without gaps" in each.name for each in program.allocations) == 1


def test_each_phase_of_a_transposed_layer_fetches_its_weights_once():
    program = matching_program("""graph g(x: float16[4, 64, 24, 24] NCHW) {
        w = Const(seed=1) : float16[64, 64, 3, 3] NCHW
        y = Conv2DTranspose(x, w, strides=[1, 1, 2, 2], pads=[1])
        return y
    }""")
    fetched = sum(work_of(task.words).weight_bytes for task in program.tasks)
    assert len(program.tasks) >= 8 and fetched == 64 * 64 * 9 * 2


def test_a_run_time_value_reaches_millions_of_frames_in_few_tasks():
    source = "graph g(x: float16[3000000, 1, 2, 3], b: float16[1]) { y = Add(x, b) return y }"
    assert len(irc.compile(irc.parse(source), max_error=math.inf).tasks) < 10_000
