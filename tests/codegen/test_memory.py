"""What is stored once, what is reused, and what passes through a small address window."""

import pytest

import irc
from irc.program.checks import check
from tests.codegen.test_cores import GRAPHS, conv, unary
from tests.compiling import matching_program


def layers(count, seed=lambda layer: layer):
    statements = [
        f"w{n} = Const(seed={seed(n)}) : float16[64, 64] h{n + 1} = MatMul(h{n}, w{n})"
        for n in range(count)
    ]
    source = unary([256, 64], "h0 = Relu(x)", *statements, f"y = Neg(h{count})")
    return matching_program(source).summary()


def test_equal_weights_are_stored_once():
    assert layers(4, seed=lambda layer: 1)["weight_bytes"] == 64 * 64 * 2
    assert layers(4)["weight_bytes"] == 4 * 64 * 64 * 2


def test_a_chain_of_any_length_needs_scratch_for_two_tensors():
    assert layers(3)["scratch_bytes"] == layers(9)["scratch_bytes"] == 2 * 256 * 64 * 2


LARGE = {
    **GRAPHS,
    "big matmul": unary([300, 2048], "w = Const(seed=1) : float16[2048, 520]", "y = MatMul(x, w)"),
    "volume": conv([1, 16, 4, 96, 96], [32, 16, 3, 3, 3]),
    "long rows": conv([1, 32, 1, 3, 1500], [32, 32, 1, 3, 3]),
    "borders of padding": conv([1, 16, 1, 64, 64], [16, 16, 1, 1, 1], "pads=[0, 1, 1]"),
    "wide borders": conv([1, 16, 1, 50, 60], [16, 16, 1, 2, 3], "pads=[0, 0, 9, 4, 3, 12]"),
    "frames as rows": conv([1, 32, 24, 20, 20], [32, 32, 3, 1, 1]),
}


@pytest.mark.parametrize(("window", "cores"), [(1 << 16, 1), (1 << 20, 3)])
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.slow
def test_a_window_smaller_than_a_frame_or_a_filter_gives_the_right_values(name, window, cores):
    program = matching_program(LARGE[name], address_window=window, cores=cores)
    assert sum(region.size for region in program.regions if region.on_device) <= window


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        unary([1, 16, 20000, 20000], "y = Relu(x)"),
        unary([1, 16, 18000, 18000], "a = Const(seed=2) : float16[16, 1, 1]", "y = Add(x, a)"),
        conv([1, 32, 300, 512, 512], [32, 32, 3, 1, 1]),
        conv([1, 16, 1, 68000, 2000], [16, 16, 1, 1, 1]),
    ],
    ids=["relu", "by channel", "volume", "frame"],
)
def test_tensors_past_the_address_space_overflow_no_register(source):
    check(irc.compile(irc.parse(source)))
