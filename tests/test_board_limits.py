"""Wide, deep and odd layers and pools compile to tasks that no board is known to get wrong."""

import runpy

import numpy as np
import pytest

import irc
from irc.data.arrays import random_inputs
from irc.npu.decode import decode
from tests.compiling import (
    assert_within_board_limits,
    compiled_in,
    matching_program,
    relative_error,
    run,
)
from tests.reference_data import ROOT

TARGETS = ["rknpu", "rocket"]
EXAMPLES = [
    *("composed_prelu.ir", "geir_conv3d.ir", "stem.ir", "sliding_clips.py"),
    pytest.param("r3d_18_trunk.ir", marks=pytest.mark.slow),
]
TOLERANCES = {"float16": 3e-3, "bfloat16": 1e-2, "tf32": 3e-3, "int8": 5e-2}


def convolution(shape, kernels, taps, strides=1, pad=0, groups=1, dilation=1, dtype="float32"):
    spatial = len(shape) - 2
    form = "NCDHW" if spatial == 3 else "NCHW"
    steps, gaps = ([1, 1, *np.broadcast_to(n, spatial).tolist()] for n in (strides, dilation))
    return f"""graph g(x: {dtype}{list(shape)} {form}) {{
        w = Const(seed=1) : {dtype}{[kernels, shape[1] // groups, *taps]} {form}
        y = Conv{spatial}D(
            x, w, strides={steps}, dilations={gaps}, pads=[{pad}], groups={groups},
            data_format="{form}"
        )
        return y
    }}"""


def pool(kind, shape, taps, strides, padding="VALID", dtype="float32"):
    return f"""graph g(x: {dtype}{list(shape)} NCHW) {{
        y = {kind}Pool(x, ksize={[1, 1, *taps]}, strides={[1, 1, *strides]}, padding="{padding}")
        return y
    }}"""


def bodies(program):
    return [decode(task.words).body for task in program.tasks]


@pytest.mark.parametrize(("channels", "widest"), [(96, 1023), (256, 292), (768, 89)])
def test_a_row_is_cut_just_past_the_widest(channels, widest):
    for width in (widest, widest + 1):
        program = matching_program(convolution((1, channels, 1, width), 16, (1, 1)))
        whole = [(b.conv.filter.channels, b.conv.x.size) for b in bodies(program)]
        assert (whole == [(channels, width)]) == (width == widest)
        assert_within_board_limits(program)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("cores", [1, 3])
def test_a_pool_is_given_only_the_rows_and_columns_that_it_reads(dtype, cores):
    program = matching_program(
        pool("Max", (1, 32, 56, 56), (3, 3), (2, 2), dtype=dtype), cores=cores
    )
    windows = [w for body in bodies(program) for w in (body.pool.y, body.pool.x)]
    assert windows and all(window.span == window.size for window in windows)


def drawn_convolution(rng):
    """Channels times width lies around the limit on a row, from half of it to five times."""
    channels = int(rng.choice([72, 96, 130, 256, 384, 515, 768, 1280]))
    width = int(65536 * rng.uniform(0.5, 5) / channels)
    taps = (int(rng.choice([1, 1, 3])), int(rng.choice([1, 1, 2, 3, 5])))
    stride, pad, dilation = (int(rng.choice(n)) for n in ([1, 1, 2, 3], [0, 1], [1, 1, 3]))
    height = int(rng.integers(1, 3)) + (taps[0] - 1) * dilation
    kernels, groups = (channels, channels) if rng.random() < 0.25 else (int(rng.integers(1, 40)), 1)
    if rng.random() < 0.25:  # a kernel along depth alone, which takes whole frames as rows
        shape = (1, channels, 4, 3, width // 3)
        return convolution(shape, kernels, (3, 1, 1), groups=groups)
    return convolution((1, channels, height, width), kernels, taps, stride, pad, groups, dilation)


def drawn_pool(rng):
    taps = rng.integers(1, 10, 2).tolist() if rng.random() < 0.5 else [int(rng.integers(2, 4))] * 2
    strides = rng.integers(1, 5, 2).tolist() if rng.random() < 0.5 else [2, 2]
    shape = (1, int(rng.integers(1, 40)), int(rng.integers(9, 24)), int(rng.integers(9, 300)))
    return pool(rng.choice(["Max", "Avg"]), shape, taps, strides, rng.choice(["VALID", "SAME"]))


def check(text, precision, target, cores=1):
    graph = irc.parse(text)
    inputs = random_inputs(graph.inputs)
    samples = {"calibration": [inputs]} if precision == "int8" else {}
    program, outputs = run(
        graph, inputs, precision=precision, target=target, cores=cores, **samples
    )
    assert_within_board_limits(program)
    assert relative_error(outputs["y"], irc.evaluate(graph, inputs)["y"]) < TOLERANCES[precision]


@pytest.mark.filterwarnings("ignore:.*calibrat:irc.IrcWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", TOLERANCES)
class TestInEachPrecision:
    @pytest.mark.parametrize(
        "text",
        [
            pytest.param(convolution((1, 256, 1, 300), 32, (1, 1)), id="pointwise"),
            pytest.param(convolution((1, 384, 1, 1500), 16, (1, 3), (1, 2)), id="1-D"),
            pytest.param(convolution((1, 64, 4, 28, 40), 16, (3, 1, 1)), id="3x1x1"),
            pytest.param(pool("Max", (1, 16, 12, 260), (3, 3), (2, 2)), id="even height"),
        ],
    )
    def test_the_layers_that_failed(self, text, precision, target):
        check(text, precision, target)

    @pytest.mark.parametrize("draw", [drawn_convolution, drawn_pool])
    @pytest.mark.parametrize("seed", range(4))
    def test_a_sweep(self, draw, seed, precision, target):
        rng = np.random.default_rng([seed, *f"{precision} {target}".encode()])
        check(draw(rng), precision, target, cores=3 if seed % 2 else 1)

    @pytest.mark.parametrize("name", EXAMPLES)
    def test_the_examples(self, name, precision, target):
        path = ROOT / "examples" / name
        graph = (
            irc.load(path) if path.suffix == ".ir" else runpy.run_path(path)["motion_detectors"]()
        )
        assert_within_board_limits(compiled_in(precision, graph, target))
