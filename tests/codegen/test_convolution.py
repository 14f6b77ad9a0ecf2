import math

import numpy as np
import pytest

import irc
from irc.npu import tiler
from irc.npu.measure import work_of
from irc.tensor import DType
from tests.codegen.convolution_cases import Case, extreme_case, ordinary_case
from tests.compiling import matching_program, relative_error, routes, run
from tests.tiers import seeds

# float16's is the product's promise; the others are the half-step of their one last rounding.
TOLERANCES = {"float16": 3e-3, "float32": 3e-3, "bfloat16": 2**-8}


def checked(case, tolerance=None, **options):
    graph, inputs = case.build()
    program, outputs = run(graph, inputs, **options)
    y, expected = outputs["y"].transpose(case.to_first), case.expected()
    assert y.shape == expected.shape
    assert set(program.summary()["host_ops"]) <= {"Cast"}
    if case.dtype == "int8":
        np.testing.assert_array_equal(y, expected)
    elif case.dtype == "hifloat8":  # rounded once, so only a sum next to a tie can differ
        lowest, highest = (DType.HIFLOAT8.narrow(expected + nudge) for nudge in (-1e-5, 1e-5))
        lowest, got, highest = map(DType.HIFLOAT8.widen, (lowest, y, highest))
        assert ((lowest <= got) & (got <= highest)).all()
    else:
        assert relative_error(y, expected) <= (tolerance or TOLERANCES[case.dtype])
    return program


@pytest.mark.parametrize("seed", range(48))
def test_ordinary_convolutions_agree_with_independent_references(seed):
    checked(ordinary_case(seed))


@pytest.mark.parametrize("seed", seeds(90, quick=45))
def test_the_whole_attribute_space_in_all_nine_rows(seed):
    checked(extreme_case(seed), cores=1 + seed % 3)


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 1e-3), ("bfloat16", 2**-7)])
@pytest.mark.parametrize("seed", [4, 5, 13, 14, 22, 23])
def test_float32_in_the_precisions_that_keep_its_range(seed, precision, tolerance):
    program = checked(extreme_case(seed), tolerance, precision=precision)
    assert program.summary()["precision"] == precision


@pytest.mark.parametrize("dtype", ["float16", "int8", "bfloat16"])
@pytest.mark.parametrize(
    ("x", "filter", "route"),
    [
        ((1, 640, 3, 4, 5), (40, 640, 3, 3, 3), "partial sums"),
        ((1, 64, 3, 120, 70), (16, 64, 3, 3, 1), "tiles"),
        ((1, 256, 1, 4, 600), (8, 256, 1, 3, 3), "tiles"),
        ((1, 20000, 1, 1, 2), (3, 20000, 1, 1, 1), "partial sums"),
        ((1, 40, 1, 1, 2), (9000, 40, 1, 1, 1), "kernel blocks"),
        ((1, 33, 1, 40, 40), (2, 33, 1, 35, 36), "partial sums"),
        ((1, 33, 1, 2100, 1), (2, 33, 1, 3, 1), "tiles"),
    ],
)
def test_layers_that_outgrow_the_cbuf_or_a_register(x, filter, route, dtype):
    assert route in routes(checked(Case(x, filter, pads=(1,) * 6, dtype=dtype, relu=True)))


def test_integer_sums_are_exact_past_the_reach_of_float32():
    case = Case((1, 2048, 3, 3, 3), (2, 2048, 3, 3, 3), dtype="int8", bias=False)
    case.x[:], case.filter[:] = 127, -127
    graph, inputs = case.build()
    assert run(graph, inputs)[1]["y"].ravel().tolist() == [-127 * 127 * 2048 * 27] * 2


@pytest.mark.parametrize(
    ("x", "filter", "strides", "pad", "shape"),
    [
        ((1, 3, 5, 8, 8), (8, 3, 3, 3, 3), (1, 1, 1), 1, (1, 8, 5, 8, 8)),
        ((1, 3, 2, 9, 12), (64, 3, 2, 3, 3), (1, 2, 2), 0, (1, 64, 1, 4, 5)),
        ((1, 3, 4, 28, 28), (16, 3, 2, 14, 14), (2, 14, 14), 0, (1, 16, 2, 2, 2)),
        ((1, 1, 1, 200), (8, 1, 1, 50), (1, 50), 0, (1, 8, 1, 4)),
        ((1, 1, 1, 200), (8, 1, 1, 50), (1, 7), 0, (1, 8, 1, 22)),
        ((1, 1, 1, 200), (8, 1, 1, 50), (1, 8), 0, (1, 8, 1, 19)),
    ],
)
@pytest.mark.parametrize("interior", [False, True])
def test_shapes_and_strides_that_other_compilers_refuse(x, filter, strides, pad, shape, interior):
    ones = (1,) * len(strides)
    case = Case(x, filter, strides, ones, (pad, pad) * len(ones), relu=True, interior=interior)
    assert checked(case).outputs["y"].shape == shape


@pytest.mark.parametrize("width", [2047, 2048, 8192, 8193, 8400])
def test_rows_wider_than_the_registers(width):
    program = matching_program(f"""graph g(x: float16[1, 16, 1, {width}] NCHW) {{
        w = Const(seed=1) : float16[16, 16, 1, 1] NCHW
        c = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[0], data_format="NCHW")
        y = Add(c, x)
        z = Add(y, y)
        return y, z
    }}""")
    assert program.summary()["host_ops"] == []


def layer(x, filter, attributes="strides=[1, 1, 1, 1, 1], pads=[1]"):
    return irc.parse(f"""graph g(x: float16{x} NCDHW) {{
        w = Const(seed=1) : float16{filter} NCDHW
        b = Const(seed=2) : float16[{filter[0]}]
        c = Conv3D(x, w, b, {attributes}, data_format="NCDHW")
        y = Relu(c)
        return y
    }}""")


def test_a_3x3x3_layer_costs_little_more_than_its_macs():
    summary = irc.compile(layer([1, 64, 16, 56, 56], [64, 64, 3, 3, 3])).summary()
    assert summary["vendor_formula_cycles"] <= 11_500_000
    assert summary["batches"] == 1
    assert summary["scratch_bytes"] <= 4 * 64 * 56 * 56 * 2  # partial sums, and no copied window


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize(("taps", "stride", "pad"), [(3, 1, 1), (3, 2, 1), (3, 1, 0), (2, 1, 1)])
def test_each_input_frame_is_fetched_once_for_all_its_taps(taps, stride, pad, cores):
    program = matching_program(
        f"""graph g(x: float16[2, 32, 7, 40, 40] NCDHW) {{
        w = Const(seed=1) : float16[32, 32, {taps}, 3, 3] NCDHW
        b = Const(seed=2) : float16[32]
        c = Conv3D(x, w, b, strides=[1, 1, {stride}, 1, 1], pads=[{pad}, {pad}, 1, 1, 1, 1],
                   data_format="NCDHW")
        y = Relu(c)
        return y
    }}""",
        cores=cores,
    )
    # Cores that share out the 14 frames also fetch the windows that cross their two borders.
    most = 14 if cores == 1 else math.ceil(14 / cores) + 2 * taps - 1
    for core in range(cores):
        fetched = sum(work_of(t.words).input_bytes for t in program.tasks if t.core == core)
        assert fetched <= most * program.inputs["x"].nbytes / 14


def test_weights_do_not_grow_with_depth():
    programs = [irc.compile(layer([1, 64, d, 14, 14], [64, 64, 3, 3, 3])) for d in (16, 160)]
    assert len({program.summary()["weight_bytes"] for program in programs}) == 1


def test_cost_follows_the_taps_that_exist_and_not_the_dilated_span():
    attributes = "strides=[1, 1, 1, 1, 1], dilations=[1, 1, 1000000, 255, 255]"
    attributes += ", pads=[1000000, 255, 255]"
    program = matching_program(layer([1, 32, 2, 4, 4], [16, 32, 3, 3, 3], attributes))
    assert program.summary()["mac_cycles"] == 2 * 4 * 4


def test_bias_and_relu_share_the_convolution_s_task():
    program = matching_program(layer([1, 32, 1, 8, 8], [16, 32, 3, 3, 3]))
    assert [task.op for task in program.tasks] == ["c"]


@pytest.mark.parametrize(("frames", "taps", "dilation"), [(2_000_000, 3, 1), (5000, 2000, 2)])
def test_a_hopeless_task_count_is_refused_before_any_tiling(frames, taps, dilation, monkeypatch):
    monkeypatch.delattr(tiler, "_with_blocks")
    attributes = f"strides=[1, 1, 1, 1, 1], dilations=[1, 1, {dilation}, 1, 1], pads=[1]"
    with pytest.raises(irc.IrcError, match="too-many-tasks"):
        irc.compile(layer([1, 32, frames, 1, 1], [1, 32, taps, 3, 3], attributes))


OVERFLOW = """graph g(x: float16[1, 1, 3, 1, 1] NCDHW) {{
    w = Const(value=[[[[[200]], [[200]], [[{}]]]]]) : float16[1, 1, 3, 1, 1] NCDHW
    big = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
    return big
}}"""


def test_a_running_sum_may_pass_float16_s_range_but_a_result_may_not():
    inputs = {"x": np.full((1, 1, 3, 1, 1), 200, np.float16)}
    assert run(irc.parse(OVERFLOW.format(-200)), inputs)[1]["big"].item() == 40000
    with pytest.raises(irc.IrcError, match=r"float16-overflow.*big"):
        run(irc.parse(OVERFLOW.format(200)), inputs)


def test_a_weight_past_float16_s_range_widens_its_layer():
    program = matching_program(OVERFLOW.format(1e6).replace("float16", "float32"))
    assert program.summary()["host_ops"] == []
    assert program.summary()["wide_layers"] == [
        {"name": "big", "reason": "w holds 1e+06, beyond float16"}
    ]


@pytest.mark.parametrize(
    ("x", "filter", "shape"),
    [
        ([0, 4, 3, 3, 3], [6, 4, 1, 1, 1], (0, 6, 3, 3, 3)),
        ([1, 4, 3, 3, 3], [0, 4, 1, 1, 1], (1, 0, 3, 3, 3)),
    ],
)
def test_zero_tensors_take_no_task(x, filter, shape):
    program = matching_program(layer(x, filter, "strides=[1, 1, 1, 1, 1], pads=[0]"))
    assert (program.outputs["y"].shape, program.tasks) == (shape, [])


def test_the_reserved_offsets_change_nothing():
    text = """graph g(x: int8[1, 3, 4, 5, 6] NDHWC, o: int8[7]) {{
        w = Const(seed=1) : int8[2, 2, 2, 6, 7] DHWCN
        y = Conv3D(x, w{}, strides=[1, 1, 1, 1, 1], pads=[1])
        return y
    }}"""
    inputs = {"x": np.arange(360).reshape(1, 3, 4, 5, 6) % 100, "o": np.full(7, 9)}
    plain, offset = (
        run(irc.parse(text.format(more)), inputs)[1] for more in ("", ", offset_w=o, offset_x=5")
    )
    np.testing.assert_array_equal(plain["y"], offset["y"])


@pytest.mark.parametrize(
    ("x", "filter", "attributes", "shape"),
    [
        (
            [1, 1, 5, 8, 8],
            [1, 4, 1, 4, 4],
            'strides=[1, 1, 1, 2, 2], padding="SAME"',
            (1, 4, 5, 16, 16),
        ),
        (
            [1, 3, 2, 4, 4],
            [3, 6, 3, 3, 3],
            "strides=[2], pads=[1], output_padding=[0, 1, 1]",
            (1, 6, 3, 8, 8),
        ),
    ],
)
def test_transposed_convolutions_with_same_and_with_output_padding(x, filter, attributes, shape):
    program = matching_program(f"""graph g(x: float16{x} NCDHW) {{
        w = Const(seed=1) : float16{filter} NCDHW
        y = Conv3DTranspose(x, w, {attributes})
        return y
    }}""")
    assert program.outputs["y"].shape == shape
    assert "deconvolution" in routes(program)


@pytest.mark.parametrize("seed", seeds(30, quick=8))
def test_transposed_convolutions_of_any_geometry(seed):
    rng = np.random.default_rng(seed)
    groups, dtype = int(rng.choice([1, 1, 2, 20])), ["float16", "float16", "int8"][seed % 3]
    channels, kernels = rng.integers(1, 40 // groups + 1, 2).tolist()
    sizes, taps = rng.integers(3, 8, 3).tolist(), rng.choice([1, 2, 3, 4, 14], 3).tolist()
    strides, dilations = (
        rng.choice([1, 2, 2, 3, 4, 9], 3).tolist(),
        rng.choice([1, 1, 2], 3).tolist(),
    )
    program = matching_program(
        f"""graph g(x: {dtype}{[2, groups * channels, *sizes]} NCDHW) {{
        w = Const(seed=1) : {dtype}{[groups * channels, kernels, min(taps[0], 3), *taps[1:]]} NCDHW
        y = Conv3DTranspose(x, w, strides={[min(strides[0], 3), *strides[1:]]},
                            dilations={dilations},
                            groups={groups}, pads={rng.integers(0, 2, 6).tolist()})
        return y
    }}""",
        cores=1 + seed % 3,
    )
    assert program.summary()["host_ops"] == []


def test_a_transposed_convolution_of_no_channels_is_its_bias():
    matching_program("""graph g(x: float16[1, 0, 3, 3] NCHW) {
        w = Const(value=0) : float16[0, 4, 2, 2] NCHW
        b = Const(seed=1) : float16[4]
        y = Conv2DTranspose(x, w, b)
        return y
    }""")


@pytest.mark.parametrize(
    ("shape", "statements"),
    [
        ([1, 1, 2, 3], "y = Conv2DTranspose(x, w, strides=[1, 2000000])"),
        ([1, 1, 2, 3], "y = Conv2DTranspose(x, w, strides=[2000000, 1])"),
        ([1, 1, 1, 3], "y = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[30000], data_format=NCHW)"),
        ([1100000, 2720, 1, 2], "y = Add(x, b)"),
    ],
)
def test_hopeless_phases_rows_and_frames_are_refused_before_any_is_made(shape, statements):
    inputs = f"x: float16{shape} NCHW, w: float16[1, 1, 1, 3] NCHW, b: float16[1]"
    with pytest.raises(irc.IrcError, match="too-many-tasks"):
        irc.compile(irc.parse(f"graph g({inputs}) {{ {statements} return y }}"))
