import json

import numpy as np
import pytest

import irc
from irc.compiler import compile_with
from irc.data.arrays import random_inputs
from irc.npu.modes import modes_of
from irc.options import Options
from tests.compiling import matching_program, run
from tests.npu.test_board_profile import PROFILE

RESIDUAL = """graph g(x: float16[1, 32, 3, 9, 9] NCDHW) {
    w = Const(seed=1) : float16[32, 32, 3, 3, 3] NCDHW
    b = Const(seed=2) : float16[32]
    c = Conv3D(x, w, b, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
    s = Add(c, x)
    y = Relu(s)
    return y
}"""


def test_a_residual_is_fused_by_default_and_the_summary_names_the_mode():
    summary = matching_program(RESIDUAL).summary()
    assert summary["tasks"] == 3
    assert summary["unproven_modes"]["conv-operand-combined"]["evidence"] == "composed"


def test_proven_only_takes_another_route_and_says_why():
    program = matching_program(RESIDUAL, proven_only=True)
    assert program.summary()["unproven_modes"] == {}
    assert any("conv-operand-combined" in layer.reason for layer in program.layers)


def test_proven_only_leaves_to_the_host_what_has_no_proven_route_and_says_why():
    source = RESIDUAL.replace("float16", "bfloat16")
    steps = matching_program(source, 2e-2, proven_only=True).summary()["host_steps"]
    assert any("needs a mode that no source reports" in step["reason"] for step in steps)


@pytest.mark.parametrize("passed", [False, True])
def test_a_board_s_self_test_overrides_the_table(passed):
    options = Options(proven_only=passed, board_modes={"conv-operand-combined": passed})
    modes = compile_with(irc.parse(RESIDUAL), options).summary()["unproven_modes"]
    assert ("conv-operand-combined" in modes) == passed


def test_a_failed_mode_that_a_program_does_not_use_changes_nothing(tmp_path):
    graph = irc.parse("""graph g(x: float16[1, 32, 4, 40, 40] NCDHW) {
        w = Const(seed=1) : float16[32, 32, 3, 3, 3] NCDHW
        c = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
        n = InstanceNorm(c)  r = LeakyRelu(n, negative_slope=0.1)
        t = Transpose(r, perm=[0, 1, 2, 4, 3], format="NCDHW")
        y = Conv3D(t, w, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
        return y
    }""")
    (profile := tmp_path / "board.json").write_text(
        json.dumps(PROFILE | {"modes": {"conv-int8": False}})
    )
    plain, restricted = irc.compile(graph), irc.compile(graph, board=profile)
    assert [t.words.tobytes() for t in plain.tasks] == [t.words.tobytes() for t in restricted.tasks]


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(
    ("taps", "strides", "pad"), [(2, "2, 2", 0), (3, "2, 2", 1), (4, "4, 2", 0), (3, "2, 1", 1)]
)
def test_a_transposed_frame_that_fits_the_cbuf_has_a_reported_route(taps, strides, pad, dtype):
    source = f"""graph g(x: {dtype}[1, 32, 16, 12] NCHW) {{
        w = Const(seed=1) : {dtype}[32, 32, {taps}, {taps}] NCHW
        y = Conv2DTranspose(x, w, strides=[1, 1, {strides}], pads=[{pad}])
        return y
    }}"""
    summary = matching_program(source, proven_only=True).summary()
    assert summary["tasks"] <= 2  # for the frame, or for each phase of its rows
    assert summary["unproven_modes"] == {}


def modes(program):
    return {mode.name for task in program.tasks for mode in modes_of(task.words)}


def test_a_direct_convolution_s_pass_does_not_vouch_for_a_depthwise_one():
    graph = irc.parse(RESIDUAL.replace("32, 32, 3", "32, 1, 3").replace("32", "256"))
    assert "depthwise-operand" in irc.compile(graph).summary()["unproven_modes"]
    passed = {"conv-operand": True, "conv-operand-combined": True}
    for options in (
        Options(proven_only=True, board_modes=passed),
        Options(board_modes=passed | {"depthwise-operand": False}),
    ):
        assert "depthwise-operand" not in modes(compile_with(graph, options))


@pytest.mark.filterwarnings("ignore:.*calibrat:irc.IrcWarning")
@pytest.mark.parametrize("proven_only", [False, True])
@pytest.mark.parametrize("target", ["rknpu", "rocket"])
@pytest.mark.parametrize("then", ["Identity", "Relu"])
@pytest.mark.parametrize("shape", [[1, 24, 3, 5], [1, 256, 56, 56], [1, 2048, 7, 7]])
def test_a_lone_int8_add_is_one_reported_pass_from_memory(shape, then, target, proven_only):
    graph = irc.parse(f"""graph g(a: int8{shape} NCHW, b: int8{shape} NCHW) {{
        u = Dequantize(a, scale=[0.02], zero_point=[-7])
        v = Dequantize(b, scale=[0.11], zero_point=[20])
        s = Add(u, v)
        r = {then}(s)
        y = Quantize(r, scale=[0.13], zero_point=[3], dtype=int8)
        return y
    }}""")
    inputs = random_inputs(graph.inputs)
    program, outputs = run(graph, inputs, target=target, proven_only=proven_only)
    assert modes(program) == {
        "memory-int8",
        "memory-integer-stages",
        "memory-elementwise",
        "ew-gain",
    }
    assert program.summary()["unproven_modes"] == {}
    assert np.abs(outputs["y"] - irc.evaluate(graph, inputs)["y"].astype(int)).max() <= 1
