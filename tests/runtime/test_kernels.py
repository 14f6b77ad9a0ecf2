"""The host's kernels, against numpy's casts and the references in float64."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from irc import ops
from irc.ops import npu
from irc.program.steps import Compute
from irc.program.strided_copy import StridedCopy
from irc.runtime import blocks, casts, kernels
from irc.tensor import DType, Format, Tensor, TensorType

F16, F32, F64 = DType.FLOAT16, DType.FLOAT32, DType.FLOAT64
EVERY_FLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def test_every_float16_widens_as_in_numpy():
    found, is_number = casts.widened(EVERY_FLOAT16, F16), ~np.isnan(EVERY_FLOAT16)
    assert found[is_number].tobytes() == EVERY_FLOAT16[is_number].astype("f4").tobytes()
    assert np.isnan(found[~is_number]).all()


def test_narrowing_rounds_as_numpy_does_around_every_tie():
    exact = EVERY_FLOAT16[:0x7C00].astype(np.float32)
    points = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, np.float32([1e-30, 65519])])
    values = np.concatenate(
        [np.nextafter(points, to) for to in (np.float32(0), points, 2 * points)]
    )
    for x in (values, -values, np.float32([1, np.nan, -np.inf])):
        assert casts.narrowed(x, F16).tobytes() == x.astype(np.float16).tobytes()
    with pytest.raises(casts.Float16Overflow):
        casts.narrowed(np.float32([np.nan, 65520]), F16)


@pytest.mark.parametrize("source", [DType.INT8, DType.UINT8])
@pytest.mark.parametrize("size", [9, 4099])
def test_a_table_gives_its_own_entries_whether_or_not_it_is_a_line(source, size):
    dice, every_byte = np.random.default_rng(0), np.arange(256, dtype=np.uint8)
    pixels = dice.integers(0, 256, (1, 15 * size), np.uint8)
    line = (every_byte.view(source.numpy) - np.float32(7)) * np.float32(0.37)
    shifted = (every_byte + 128).view(np.int8)
    tables = [line, line + np.float32(1e-3), shifted, shifted // 2, np.zeros(256, np.float32)]
    for table in [*tables, *(dice.normal(size=(256, n)).astype(np.float16) for n in (1, 3, 5))]:
        plain = StridedCopy.plain(TensorType(source, pixels.shape))
        copy = replace(plain, dtype=DType.of(table), table=table.tobytes())
        casts.converter(copy)(
            pixels.view(source.numpy), found := np.empty_like(pixels, table.dtype)
        )
        expected = copy.entries[pixels, np.arange(pixels.size) % copy.columns]
        assert_array_equal(found, expected, strict=True)


def tensor(values, dtype, format=Format.ND):
    return Tensor(TensorType(dtype, np.shape(values), format), dtype.narrow(values))


def run(op, *operands):
    names = tuple(x and str(n) for n, x in enumerate(operands))
    step = Compute("y", op, names, tuple(x and x.type for x in operands), 0)
    return kernels.run(step, {name: x and x.array for name, x in zip(names, operands, strict=True)})


def in_float64(op, *operands):
    return op.evaluate([x and tensor(x.values, F64, x.type.format) for x in operands]).array


SHAPE = (2, 6, 5, 6)
CASES = [
    *((op(axis=axis), []) for op in (ops.Softmax, ops.LogSoftmax) for axis in (0, 1, -1)),
    (ops.LayerNorm(), []),
    (ops.LayerNorm(axis=2), [(5, 6), (6,)]),
    (ops.LayerNorm(axis=0), [None, (2, 1, 1, 1)]),
    (ops.InstanceNorm(), [(6,), (6,)]),
    (ops.GroupNorm(groups=2), [(6,)]),
    (npu.NormScale(groups=3, epsilon=1e-5), []),
    (ops.Mul(), [(6, 1, 1)]),
    (ops.Greater(), [()]),
    (ops.ReduceMean(axes=[1]), []),
    *((op(), []) for op in (ops.Erf, ops.Gelu, ops.Sigmoid, ops.SiLU, ops.HardSwish)),
]


@pytest.mark.parametrize(("op", "shapes"), CASES, ids=str)
@pytest.mark.parametrize(("dtype", "error"), [(F32, 4e-6), (F16, 5e-4)])
def test_kernels_match_float64(op, shapes, dtype, error, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 25)
    monkeypatch.setattr(kernels, "_LEAST_ROWS", 8)
    dice = np.random.default_rng(0)
    others = [None if shape is None else tensor(dice.normal(size=shape), dtype) for shape in shapes]
    for format in (Format.NCHW, Format.NHWC):
        for mean, deviation in [(0, 1), (0, 50), (1000, 1)]:
            x = tensor(dice.normal(mean, deviation, SHAPE), dtype, format)
            got = run(op, x, *others)
            assert got.dtype == (bool if isinstance(op, ops.Greater) else dtype.numpy)
            assert_allclose(got, in_float64(op, x, *others), rtol=error, atol=error)


def test_erf_is_within_a_few_units_in_the_last_place():
    x = np.concatenate([np.linspace(-9, 9, 20_001), 10.0 ** np.arange(-30, 39), [-np.inf, np.nan]])
    x = tensor(x, F32)
    assert_allclose(run(ops.Erf(), x), [math.erf(value) for value in x.array], rtol=4e-7)


@pytest.mark.parametrize(
    "op", [ops.Softmax(), ops.LogSoftmax(), ops.Gelu(), ops.Sigmoid()], ids=str
)
def test_infinities_come_out_as_from_the_reference(op):
    x = tensor([[0, -np.inf, 1], [-np.inf] * 3, [np.inf, 0, 0], [np.nan, -3e38, 3e38]], F32)
    assert_allclose(run(op, x), op.evaluate([x]).array, rtol=1e-6)


def test_a_constant_row_normalizes_to_zero():
    assert_allclose(run(ops.LayerNorm(), tensor(np.full((3, 1999), 1000.1), F32)), 0, atol=1e-6)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16, DType.INT32])
def test_quantizing_is_exactly_the_reference(dtype):
    op = ops.Quantize(scale=[0.1], zero_point=[7], dtype=dtype)
    for values in (np.arange(-999, 999) * 0.05, [np.nan, np.inf, -np.inf, 1e30, 2e6], 0.25):
        x = tensor(values, F32)
        assert_array_equal(run(op, x), op.evaluate([x]).array, strict=True)
