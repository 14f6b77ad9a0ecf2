"""The CNA and the CORE against the definition of a convolution, on data whose sums are exact."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from irc.diagnostics import IrcError
from irc.runtime.simulator import core
from tests.streams import INPUT, OUTPUT, WEIGHTS, Board, conv


def draw(shape, seed=0, bound=4):
    return np.random.default_rng(seed).integers(-bound, bound, shape)


def correlate(x, w, strides=(1, 1), pads=(0, 0), dilations=(1, 1), spreads=(1, 1), pad=0):
    """`x` is (channel, row, column) and `w` (kernel, channel, row, column)."""
    sizes = [(n - 1) * s + 1 + 2 * p for n, s, p in zip(x.shape[1:], spreads, pads, strict=True)]
    canvas = np.full((len(x), *sizes), pad, x.dtype)
    rows, columns = (
        p + s * np.arange(n) for n, s, p in zip(x.shape[1:], spreads, pads, strict=True)
    )
    canvas[:, rows[:, None], columns] = x
    reach = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=True)]
    seen = np.lib.stride_tricks.sliding_window_view(canvas, reach, axis=(1, 2))
    seen = seen[:, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    return np.einsum("cyxij,ncij->nyx", seen, w, optimize=True)


def loaded(x, w, dtype="float16", depthwise=False, strict=True):
    return Board(strict).put_cube(INPUT, x, dtype).put_weights(w, dtype, depthwise)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


GEOMETRY = st.one_of(
    st.fixed_dictionaries({"strides": pairs(1, 3), "pads": pairs(0, 3), "dilations": pairs(1, 2)}),
    st.fixed_dictionaries(
        {"spreads": st.tuples(*[st.sampled_from([1, 2, 4])] * 2), "pads": pairs(0, 3)}
    ),
)
TYPES = [
    ("float16", "float16"),
    ("float16", "float32"),
    ("bfloat16", "float32"),
    ("tf32", "float32"),
    ("int8", "int32"),
    ("int8", "float32"),
    ("int16", "int32"),
]


def fits(size, kernel, geometry):
    dilations = geometry.get("dilations", (1, 1))
    return all(n > (k - 1) * d for n, k, d in zip(size, kernel, dilations, strict=True))


@pytest.mark.parametrize(("dtype", "output"), TYPES)
@settings(max_examples=25)
@given(st.integers(1, 10), st.integers(1, 70), pairs(1, 9), pairs(1, 4), GEOMETRY)
def test_direct(dtype, output, sixteens, kernels, size, kernel, geometry):
    assume(fits(size, kernel, geometry))
    kernels = -(-kernels // 32) * 32 if dtype == "int8" else kernels
    x, w = draw((16 * sixteens, *size)), draw((kernels, 16 * sixteens, *kernel), seed=1)
    expected = correlate(x, w, **geometry)
    board = loaded(x, w, dtype).run(conv(dtype, output, x.shape, kernels, kernel, **geometry))
    np.testing.assert_array_equal(board.cube(expected.shape, output), expected.astype(output))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@settings(max_examples=25)
@given(st.sampled_from([64, 128]), pairs(1, 20), pairs(1, 3), GEOMETRY)
def test_depthwise(dtype, channels, size, kernel, geometry):
    assume(fits(size, kernel, geometry))
    x, w = draw((channels, *size), bound=3), draw((1, channels, *kernel), seed=1, bound=3)
    expected = np.concatenate([correlate(x[[c]], w[:, [c]], **geometry) for c in range(channels)])
    task = conv(dtype, shape=x.shape, kernel=kernel, depthwise=True, **geometry)
    board = loaded(x, w, dtype, depthwise=True).run(task)
    np.testing.assert_array_equal(board.cube(expected.shape, dtype), expected)


def test_bands_of_rows_join(monkeypatch):
    monkeypatch.setattr(core, "_MOST_UNFOLDED", 4000)
    x, w = draw((32, 13, 6)), draw((16, 32, 3, 3), seed=1)
    expected = correlate(x, w, strides=(2, 1), pads=(1, 1))
    board = loaded(x, w).run(conv("float16", None, x.shape, 16, (3, 3), (2, 1), (1, 1)))
    np.testing.assert_array_equal(board.cube(expected.shape, "float16"), expected)


def test_int8_sums_are_exact_past_float32():
    x, w = 127 - abs(draw((1024, 3, 4))), 127 - abs(draw((32, 1024, 3, 3), seed=1))
    expected = correlate(x, w)
    assert expected.min() > 2**27
    board = loaded(x, w, "int8").run(conv("int8", "int32", x.shape, 32, (3, 3)))
    np.testing.assert_array_equal(board.cube(expected.shape, "int32"), expected)


def test_int16_sums_saturate():
    x, w = draw((32, 5, 6), bound=32768), draw((32, 32, 1, 1), seed=1, bound=32768)
    expected = correlate(x, w).clip(-(2**31), 2**31 - 1)
    board = loaded(x, w, "int16").run(conv("int16", "int32"))
    np.testing.assert_array_equal(board.cube(expected.shape, "int32"), expected)


def test_int4_has_two_channels_in_a_byte():
    x, w = draw((64, 4, 1), bound=8), draw((64, 64, 1, 1), seed=1, bound=8)
    stream = w.reshape(64, 2, 32).transpose(1, 0, 2).ravel()
    task = conv("int8", "int16", (32, 4, 1), 64).set("CORE", PROC_PRECISION=6)
    task.cna(IN_PRECISION=6, PROC_PRECISION=6, DATAIN_CHANNEL=64, DMA_CHANNEL=64)
    task.dpu(IN_PRECISION=6, PROC_PRECISION=6, BS_OW_CFG=0x7FE, SURF_ADD=8 * 4)
    board = Board().put_cube(INPUT, x[0::2] & 15 | x[1::2] << 4, "int8")
    board.put(WEIGHTS, stream[0::2] & 15 | stream[1::2] << 4, "int8").run(task)
    np.testing.assert_array_equal(board.cube((64, 4, 1), "int16"), correlate(x, w))


def test_tf32_keeps_ten_bits_and_drops_the_rest():
    x = np.full((16, 1, 1), 1 + 2.0**-10 + 2.0**-11 + 2.0**-12)
    board = loaded(x, np.eye(16).reshape(16, 16, 1, 1), "tf32")
    board.run(conv("tf32", "float32", x.shape, 16))
    assert (board.cube(x.shape, "float32") == 1 + 2.0**-10).all()


def test_int8_pads_with_its_zero_point_and_adds_the_weights():
    x, w = draw((32, 5, 6), bound=128), draw((32, 32, 3, 3), seed=1, bound=128)
    task = conv("int8", "int8", kernel=(3, 3), pads=(1, 2)).cna(PAD_VALUE=0xF9F9F9F9)
    task.dpu(OD_BYPASS=0, OW_OP=-5, OUT_CVT_SHIFT=12)
    expected = np.rint(correlate(x, w - 5, pads=(1, 2), pad=-7) / 4096).clip(-128, 127)
    board = loaded(x, w, "int8").run(task)
    np.testing.assert_array_equal(board.cube(expected.shape, "int8"), expected)


def test_a_column_tile_reads_and_writes_in_place():
    x, w = draw((32, 6, 11)), draw((32, 32, 3, 3), seed=1)
    task = conv(shape=(32, 6, 5), kernel=(3, 3))
    task.cna(GROUP_LINE_OFF=1, LINE_STRIDE=11, SURF_STRIDE=66 - 5, FEATURE_DATA_ADDR=INPUT + 4 * 16)
    task.dpu(NOTCH_ADDR_0=6, NOTCH_ADDR_1=6, DST_SURF_STRIDE=16 * 36, SURF_ADD=72)
    got = loaded(x, w).run(task.dpu(DST_BASE_ADDR=OUTPUT + 4 * 16)).cube((32, 4, 9), "float16")
    np.testing.assert_array_equal(got[..., 4:7], correlate(x, w)[..., 4:7])
    assert np.isnan(np.delete(got, [4, 5, 6], axis=2)).all()


def test_groups_of_surfaces_follow_surf_add():
    x, w = draw((32, 5, 6)), draw((32, 32, 1, 1), seed=1)
    board = loaded(x, w, strict=False).run(conv().dpu(SURF_ADD=100))
    groups = [board.cube((16, 5, 6), "float16", OUTPUT + 1600 * group) for group in range(2)]
    np.testing.assert_array_equal(np.concatenate(groups), correlate(x, w))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("converted", [False, True])
def test_packed_8_bit_pixels(channels, converted):
    x, w = draw((channels, 5, 6), bound=128), draw((32, 16, 3, 3), seed=1)
    image = np.zeros((5, 16, channels), int)
    image[:, :6] = x.transpose(1, 2, 0) + 128 * converted
    task = conv("int8", "int32", (16, 5, 6), kernel=(3, 3), pads=(1, 1))
    task.cna(NONALIGN_DMA=1, GROUP_LINE_OFF=1, ARGB_IN=7 + channels, LINE_STRIDE=16)
    for lane in range(4 * converted):
        task.cna(CVT_BYPASS=0, DATA_SIGN=0, CVT_TYPE=0, DATAIN_WIDTH=16)
        task.cna(**{f"CVT_CON{lane + 1}": 16384 << 16 | 0xFF80, f"CVT_TRUNCATE_{lane}": 14})
    board = Board().put(INPUT, image, "int8").put_weights(w, "int8").run(task)
    expected = correlate(x, w[:, :channels], pads=(1, 1))
    np.testing.assert_array_equal(board.cube(expected.shape, "int32"), expected)


@pytest.mark.parametrize("bit", ["DATA_REUSE", "WEIGHT_REUSE"])
def test_a_reuse_bit_takes_what_the_cbuf_holds(bit):
    old_x, old_w, x, w = (draw(s, seed) for seed, s in enumerate([(32, 5, 6), (32, 32, 1, 1)] * 2))
    board = loaded(old_x, old_w).run(conv())
    board.put_cube(INPUT, x, "float16").put_weights(w, "float16").run(conv().cna(**{bit: 1}))
    expected = correlate(old_x, w) if bit == "DATA_REUSE" else correlate(x, old_w)
    np.testing.assert_array_equal(board.cube(expected.shape, "float16"), expected)


def test_packed_pixels_are_reused_only_with_as_many_channels():
    def packed(channels):
        task = conv("int8", "int32", (16, 5, 6))
        return task.cna(NONALIGN_DMA=1, GROUP_LINE_OFF=1, ARGB_IN=7 + channels, LINE_STRIDE=16)

    board = Board().run(packed(3)).run(packed(3).cna(DATA_REUSE=1))
    with pytest.raises(IrcError, match=r"reuse-not-resident.*another shape"):
        board.run(packed(4).cna(DATA_REUSE=1))


def test_changed_weights_are_read_again():
    x, w = draw((32, 5, 6)), draw((32, 32, 1, 1), seed=1)
    board = loaded(x, w).run(conv())
    w[-1, -1] += 1
    board.put_weights(w, "float16").run(conv())
    np.testing.assert_array_equal(board.cube((32, 5, 6), "float16"), correlate(x, w))


def test_a_shallow_float_layer_has_the_same_bits_however_it_is_cut():
    random = np.random.default_rng(0)
    x, w = random.normal(size=(96, 16, 16)), random.normal(size=(32, 96, 3, 3))
    whole = loaded(x, w).run(conv("float16", "float32", x.shape, 32, (3, 3)))
    part = loaded(x[:, 5:8], w[16:]).run(conv("float16", "float32", (96, 3, 16), 16, (3, 3)))
    expected = whole.cube((32, 14, 14), "float32")[16:, 5:6]
    np.testing.assert_array_equal(part.cube(expected.shape, "float32"), expected)
