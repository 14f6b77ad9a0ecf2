"""Several cores give the bits of one, and wait for each other only where they must."""

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from irc.npu.cost import TIMINGS, Timing
from irc.options import Driver
from tests.compiling import matching_program, run


def conv(x, w, attributes='padding="SAME"', dtype="float16"):
    return f"""graph g(x: {dtype}{x} NCDHW) {{
      w = Const(seed=1) : {dtype}{w} NCDHW
      y = Conv3D(x, w, strides=[1, 1, 1, 1, 1], data_format="NCDHW", {attributes})
      return y
    }}"""


def unary(shape, *statements):
    return f"graph g(x: float16{shape}) {{ {' '.join(statements)} return y }}"


def of_integers(x, w):
    return unary(
        f"{x} NCDHW",
        f"whole = Const(seed=1) : int8{w} NCDHW",
        'w = Cast(whole, dtype="float16")',
        'y = Conv3D(x, w, strides=[1, 1, 1, 1, 1], data_format="NCDHW", padding="SAME")',
    )


GRAPHS = {
    "conv3d": of_integers([1, 32, 6, 16, 16], [32, 32, 3, 3, 3]),
    "one frame": conv([1, 64, 1, 30, 23], [16, 64, 1, 3, 3]),
    "one row": conv([1, 256, 1, 1, 9], [208, 256, 1, 1, 3]),
    "partial sums": of_integers([1, 512, 2, 7, 7], [80, 512, 3, 3, 3]),
    "depthwise": conv([1, 96, 2, 20, 20], [96, 1, 3, 3, 3], 'padding="SAME", groups=96'),
    "dilated": conv([1, 32, 1, 40, 40], [32, 32, 1, 3, 3], "pads=[2], dilations=[1, 1, 1, 3, 2]"),
    "padded": conv([1, 64, 1, 30, 23], [16, 64, 1, 3, 3], "pads=[0, 0, 4, 5, 1, 1]"),
    "int8": conv([1, 64, 4, 14, 14], [96, 64, 3, 3, 3], dtype="int8"),
    "int8 partial sums": conv([1, 1024, 2, 7, 7], [96, 1024, 3, 3, 3], dtype="int8"),
    "matmul": unary([64, 128], "w = Const(seed=1) : float16[128, 256]", "y = MatMul(x, w)"),
    "element-wise": unary([1, 48, 50, 50], "s = Sigmoid(x)", "y = Mul(x, s)"),
    "by channel": unary([1, 80, 40, 40], "a = Const(seed=2) : float16[80, 1, 1]", "y = Add(x, a)"),
    "pool": unary(
        "[1, 48, 2, 41, 150] NCDHW",
        'y = MaxPool3D(x, ksize=[1, 1, 1, 3, 3], strides=[1, 1, 1, 2, 2], padding="SAME",',
        'data_format="NCDHW")',
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_any_number_of_cores_gives_the_same_bits_from_the_same_weights(name, monkeypatch):
    # These layers are too small to pay for a real barrier.
    monkeypatch.setitem(TIMINGS, Driver.RKNPU, Timing(barrier_us=Timing.submit_us))
    graph = irc.parse(GRAPHS[name])
    inputs = random_inputs(graph.inputs, 1)
    if name in ("conv3d", "partial sums"):
        # BLAS orders so deep a sum by the tile's size, so it must be exact in float32.
        # The parts pass 2048, where float16 rounds them, so another cut would still show.
        inputs["x"] = np.rint(inputs["x"])
    alone, expected = run(graph, inputs)
    for cores in (2, 3):
        program, outputs = run(graph, inputs, cores=cores)
        assert outputs["y"].tobytes() == expected["y"].tobytes()
        np.testing.assert_array_equal(program.constants, alone.constants)
        working = sum(core["tasks"] > 0 for core in program.summary()["per_core"])
        is_bound_by_dram = name in ("depthwise", "one row", "matmul") or "partial" in name
        assert working >= (2 if is_bound_by_dram else cores)
        assert program.summary()["estimated_us"] < alone.summary()["estimated_us"]


def test_a_layer_that_cannot_pay_for_a_barrier_stays_on_one_core():
    program = irc.compile(irc.parse(GRAPHS["matmul"]), cores=3)
    assert {task.core for task in program.tasks} == {0}


def test_frames_that_do_not_divide_among_the_cores_are_still_shared_evenly():
    program = irc.compile(irc.parse(conv([1, 64, 4, 28, 28], [64, 64, 3, 3, 3])), cores=3)
    times = [core["estimated_us"] for core in program.summary()["per_core"]]
    assert max(times) < 1.1 * np.mean(times)


@pytest.mark.parametrize(("taps", "batches"), [(1, 1), (3, 2)])
def test_a_barrier_stands_only_where_a_core_reads_the_frames_of_another(taps, batches):
    conv = 'strides=[1, 1, 1, 1, 1], padding="SAME", data_format="NCDHW"'
    source = f"""graph g(x: float16[1, 32, 6, 40, 40] NCDHW) {{
      w = Const(seed=1) : float16[32, 32, {taps}, 3, 3] NCDHW
      a = Conv3D(x, w, {conv})
      y = Conv3D(a, w, {conv})
      return y
    }}"""
    assert matching_program(source, cores=3).summary()["batches"] == batches


def test_layers_too_small_to_pay_for_barriers_stay_on_one_core():
    layers = [f"h{n + 1} = MatMul(h{n}, w)" for n in range(6)]
    weights = "w = Const(seed=1) : float16[64, 64] h0 = Relu(x)"
    program = matching_program(unary([1, 64], weights, *layers, "y = Relu(h6)"), cores=3)
    assert program.summary()["batches"] == 1


def test_a_bottleneck_block_needs_one_barrier_however_its_layers_are_tiled():
    """Only the 3 x 3 layer reads rows of another core, if no buffer is reused too early."""
    statements = ["w = Const(seed=1) : float16[256, 64, 1, 1] NCHW h0 = Identity(x)"]
    statements += ["v = Const(seed=2) : float16[64, 256, 1, 1] NCHW"]
    statements += ["u = Const(seed=3) : float16[64, 64, 3, 3] NCHW"]
    same = 'strides=[1, 1, 1, 1], padding="SAME", data_format="NCHW"'
    for n in range(3):
        statements += [f"a{n} = Conv2D(h{n}, u, {same}) b{n} = Conv2D(a{n}, w, {same})"]
        statements += [f"r{n} = Relu(b{n}) h{n + 1} = Conv2D(r{n}, v, {same})"]
    source = unary("[1, 64, 40, 40] NCHW", *statements, "y = Relu(h3)")
    assert matching_program(source, cores=3).summary()["batches"] == 3
