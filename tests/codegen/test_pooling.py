import numpy as np
import pytest

import irc
from tests.compiling import matching_program, run, uses_ppu
from tests.tiers import seeds

TARGETS = ["rknpu", "rocket"]


def pool(op, shape, attributes="", dtype="float16"):
    format = {4: "NCHW", 5: "NCDHW"}.get(len(shape), "ND")
    return irc.parse(f"graph g(x: {dtype}{shape} {format}) {{ y = {op}(x{attributes}) return y }}")


def on_the_npu(graph, target, tolerance, **options):
    program = matching_program(graph, tolerance, target=target, **options)
    assert program.summary()["host_ops"] == []
    assert not (target == "rocket" and uses_ppu(program))
    return program


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", seeds(60, quick=16))
def test_pools_of_any_window(seed, target):
    rng = np.random.default_rng(seed)
    axes = 2 + seed % 2
    taps = rng.choice([1, 2, 3, 3, 5, 8, 9, 12, 13, 17], axes)
    taps[:-2] = np.minimum(taps[:-2], 4)
    strides, dilations = rng.choice([1, 1, 2, 3, 4, 9, 12], axes), rng.choice([1, 1, 1, 1, 2], axes)
    sizes = (taps - 1) * dilations + 1 + rng.integers(0, 14, axes)
    pads = rng.integers(0, taps.repeat(2) // 2 + 1)
    attributes = f", ksize={taps.tolist()}, strides={strides.tolist()}, pads={pads.tolist()}"
    attributes += f", dilations={dilations.tolist()}, ceil_mode={str(seed % 5 < 2).lower()}"
    shape, suffix = [2, int(rng.choice([3, 40])), *sizes.tolist()], "3D" * (axes == 3)
    if seed % 4 < 2:
        dtype = "int8" if seed % 3 == 0 else "float16"
        on_the_npu(
            pool(f"MaxPool{suffix}", shape, attributes, dtype), target, 0, cores=1 + seed % 3
        )
    else:
        attributes += f", count_include_pad={str(seed % 3 == 0).lower()}"
        on_the_npu(pool(f"AvgPool{suffix}", shape, attributes), target, 3e-3, cores=1 + seed % 3)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
@pytest.mark.parametrize(
    "shape",
    [
        [2, 20, 7, 7],
        [1, 3, 5, 23, 40],
        [1, 2, 530, 601],
        [1, 9, 1, 19],
        [1, 4, 70, 1, 1],
        [2, 5, 100],
    ],
)
def test_global_pools(op, shape, target):
    graph = pool(op, shape)
    inputs = {"x": np.random.default_rng(0).normal(1, 1, shape).astype(np.float16)}
    on_the_npu(graph, target, 2e-3 * (op == "GlobalAveragePool"), inputs=inputs)


@pytest.mark.parametrize(
    "attributes",
    [
        ", ksize=[3], strides=[2], pads=[1]",
        ", ksize=[2], strides=[2]",
        ", ksize=[13], strides=[1], pads=[6]",
    ],
)
def test_wide_maps_and_windows_stay_on_the_ppu(attributes):
    assert uses_ppu(on_the_npu(pool("MaxPool", [1, 16, 20, 300], attributes), "rknpu", 0))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        (", ksize=[1, 3, 3], strides=[2, 1, 2]", (1, 1, 4, 4, 3)),
        (", ksize=[2], strides=[2]", (1, 1, 4, 3, 3)),
    ],
)
def test_max_pools_with_a_window_for_each_axis(attributes, shape, target):
    program = on_the_npu(pool("MaxPool3D", [1, 1, 8, 6, 7], attributes), target, 0)
    assert program.outputs["y"].shape == shape


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_padding_never_wins_a_maximum(dtype, target):
    graph = pool("MaxPool3D", [1, 1, 4, 4, 4], ", ksize=[3], strides=[2], pads=[1]", dtype)
    outputs = run(graph, {"x": np.full((1, 1, 4, 4, 4), -1, dtype)}, target=target)[1]
    np.testing.assert_array_equal(outputs["y"], np.full((1, 1, 2, 2, 2), -1))


@pytest.mark.parametrize("axes", [[1], [2], [3], [1, 2, 3], [-1, -2]])
@pytest.mark.parametrize("keep", ["true", "false"])
def test_means_along_any_axes_but_the_batch(axes, keep):
    graph = pool("ReduceMean", [2, 6, 5, 9], f", axes={axes}, keep_dims={keep}")
    matching_program(graph, inputs={"x": np.random.default_rng(0).normal(1, 1, (2, 6, 5, 9))})


@pytest.mark.parametrize("target", TARGETS)
def test_a_convolution_and_its_pool_stay_in_the_npu_s_memory(target):
    graph = irc.parse("""graph g(x: float32[1, 6, 12, 10, 5] NDHWC) {
        w = Const(seed=1) : float32[3, 3, 3, 5, 8] DHWCN
        b = Const(seed=2) : float32[8]
        c = Conv3D(x, w, b, strides=[1, 1, 1, 1, 1], padding="SAME")
        y = MaxPool3D(c, ksize=[1, 2, 2, 2, 1], strides=[1, 2, 2, 2, 1], padding="VALID")
        return y
    }""")
    assert on_the_npu(graph, target, 3e-3).summary()["batches"] == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("op", "reduction"), [("MaxPool3D", np.max), ("AvgPool3D", np.mean)])
@pytest.mark.parametrize("stride", [1, 10**9])
def test_taps_that_meet_only_padding_cost_nothing(op, reduction, stride, target):
    graph = pool(op, [1, 1, 2, 3, 4], f', ksize=[{10**9}], strides=[{stride}], padding="SAME"')
    x = np.arange(24.0).reshape(1, 1, 2, 3, 4)
    program, outputs = run(graph, {"x": x}, target=target)
    assert len(program.tasks) < 100
    for y in (outputs["y"], irc.evaluate(graph, {"x": x})["y"]):
        np.testing.assert_allclose(y, reduction(x), rtol=2e-3)


@pytest.mark.parametrize("op", ["MaxPool", "AvgPool"])
def test_a_pool_may_be_spelled_like_conv2d(op):
    assert pool(f"{op}2D", [1, 1, 4, 4], ", ksize=2") == pool(op, [1, 1, 4, 4], ", ksize=2")


@pytest.mark.parametrize("target", TARGETS)
def test_pads_count_in_an_average_of_one_pixel(target):
    graph = pool("AvgPool", [1, 2, 1, 1], ", ksize=3, pads=1, count_include_pad=true")
    y = run(graph, {"x": [[[[9.0]], [[-18.0]]]]}, target=target)[1]["y"]
    np.testing.assert_allclose(y.ravel(), [1, -2], rtol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_the_maximum_of_a_window_that_misses_the_input(target):
    graph = pool("MaxPool", [1, 1, 2, 1], ", ksize=2, dilations=[1, 2], pads=[0, 0, 1, 2]")
    y = run(graph, {"x": [[[[3.0], [5.0]]]]}, target=target)[1]["y"]
    assert y.ravel().tolist() == [-np.inf, 5]


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ([1, 16, 1568, 1], [2]),
        ([1, 16, 1571], [2]),
        ([1, 16, 1024, 3], [2]),
        ([1, 16, 2, 4096], [3]),
    ],
)
def test_a_long_mean_takes_few_tasks(shape, axes):
    graph = f"""graph g(x: float16{shape}) {{
        a = Relu(x) m = ReduceMean(a, axes={axes}, keep_dims=true) y = Relu(m) return y
    }}"""
    assert len(on_the_npu(irc.parse(graph), "rknpu", 3e-3).tasks) <= 12


@pytest.mark.parametrize(
    ("op", "dtype"), [("AvgPool2D", "float16"), ("MaxPool2D", "float16"), ("MaxPool2D", "int8")]
)
def test_a_pool_off_the_ppu_takes_many_frames_in_a_task(op, dtype):
    graph = pool(op, [96, 12, 6, 6], ", ksize=[2, 2], strides=[2, 2]", dtype)
    assert len(on_the_npu(graph, "rocket", 1e-3).tasks) <= 16
