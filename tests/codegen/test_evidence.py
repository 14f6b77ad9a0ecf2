import pytest

import irc
from irc.compiler import compile_with
from irc.options import Options
from tests.compiling import matching_program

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


def test_proven_only_says_which_mode_it_cannot_avoid():
    with pytest.raises(irc.IrcError, match=r"unproven-mode.*conv-window-other-type") as refusal:
        irc.compile(irc.parse(RESIDUAL.replace("float16", "bfloat16")), proven_only=True)
    assert refusal.value.diagnostics[0].line == 4


@pytest.mark.parametrize("passed", [False, True])
def test_a_board_s_self_test_overrides_the_table(passed):
    options = Options(proven_only=passed, board_modes={"conv-operand-combined": passed})
    modes = compile_with(irc.parse(RESIDUAL), options).summary()["unproven_modes"]
    assert ("conv-operand-combined" in modes) == passed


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
    assert (summary["tasks"], summary["unproven_modes"]) == (1, {})
