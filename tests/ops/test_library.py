"""What ONNX's own tests cannot see: formats, unknown dims, integers, and which rule refuses."""

import numpy as np
import pytest

import irc
from irc import IrcError, ops
from irc.tensor import DType, Format, Tensor, TensorType
from irc.testing import refused


def typed(*shape, format="ND", dtype="float32"):
    return TensorType(DType(dtype), shape, Format(format))


def tensor(array, format="ND"):
    return Tensor(TensorType(DType.of(array), array.shape, Format(format)), array)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


VOLUME = typed(1, 3, 4, 5, 6, format="NCDHW")
UNRANKED = typed(-2)


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        (ops.Add(), [typed(3, 1, 1, 1), VOLUME], VOLUME),
        (ops.Add(), [typed(-1, 1, -1), typed(4, -1, 1)], typed(4, -1, -1)),
        (ops.Add(), [typed(2, 1, 1, 1, 1, 1), VOLUME], typed(2, 1, 3, 4, 5, 6)),
        (ops.Greater(), [UNRANKED, typed(3)], typed(-2, dtype="bool")),
        (ops.MatMul(transpose_x2=True), [typed(-1, 2, 3), typed(5, -1)], typed(-1, 2, 5)),
        (
            ops.MatMul(),
            [typed(3, dtype="int8"), typed(3, 4, dtype="int8")],
            typed(4, dtype="int32"),
        ),
        (ops.Concat(axis=-1), [typed(-1, 2), typed(3, 4)], typed(3, 6)),
        (ops.Concat(axis=0), [UNRANKED, typed(3, 4)], typed(-1, 4)),
        (ops.Slice(starts=[1, -2], ends=[9, 9]), [typed(-1, 5)], typed(-1, 2)),
        (ops.Pad(pads=[1, 0, 2, 3]), [typed(-1, 5)], typed(-1, 10)),
        (ops.Resize(scales=[1]), [typed(2**24 + 1)], typed(2**24 + 1)),
        (
            ops.Pad(pads=[1, 1], mode="edge", value=1.5),
            [typed(2, dtype="int8")],
            typed(4, dtype="int8"),
        ),
        (ops.DynamicPad(axes=[-1]), [typed(2, 3), typed(2, dtype="int64")], typed(2, -1)),
        (ops.DynamicSlice(axes=[0]), [typed(2, 3), typed(2, dtype="int64")], typed(-1, 3)),
        (ops.PRelu(), [VOLUME, typed(3, 1, 1, 1, format="NCHW")], VOLUME),
        (ops.ReduceSum(axes=[1]), [VOLUME], typed(1, 4, 5, 6)),
        (ops.ReduceSum(axes=[1]), [UNRANKED], UNRANKED),
        (
            ops.Resize(scales=[2, 3]),
            [typed(1, -1, 4, 3, format="NHWC")],
            typed(1, -1, 12, 3, format="NHWC"),
        ),
        (
            ops.MaxPool3D(ksize=[1, 3, 3], strides=[2, 1, 2]),
            [typed(1, 1, 8, 6, 7, format="NCDHW")],
            typed(1, 1, 4, 4, 3, format="NCDHW"),
        ),
        (
            ops.AvgPool3D(ksize=[1, 2, 2, 2, 1], strides=[2], ceil_mode=True),
            [typed(-1, 8, -1, 7, 3, format="NDHWC")],
            typed(-1, 4, -1, 4, 3, format="NDHWC"),
        ),
        (
            ops.Conv3DTranspose(strides=[1, 1, 1, 2, 2], padding="SAME"),
            [typed(1, 1, 5, 8, 8, format="NCDHW"), typed(1, 4, 1, 4, 4)],
            typed(1, 4, 5, 16, 16, format="NCDHW"),
        ),
        (
            ops.Conv3DTranspose(strides=[2], pads=[1], output_padding=[0, 1, 1]),
            [typed(1, 3, 2, 4, 4, format="NCDHW"), typed(3, 6, 3, 3, 3)],
            typed(1, 6, 3, 8, 8, format="NCDHW"),
        ),
    ],
)
def test_inference(op, inputs, expected):
    assert op.result_type(inputs) == expected


@pytest.mark.parametrize(
    ("op", "inputs", "rule"),
    [
        (ops.Add(), [typed(2), typed(3)], "broadcast"),
        (ops.Add(), [typed(2), typed(2, dtype="int8")], "operand-dtypes"),
        (ops.Add(), [VOLUME, typed(1, 3, 4, 5, 6, format="NDHWC")], "operand-formats"),
        (ops.Sigmoid(), [typed(2, dtype="int8")], "x-dtype"),
        (ops.Gelu(approximate="fast"), [VOLUME], "gelu-approximate"),
        (ops.PRelu(), [VOLUME, typed(4)], "prelu-slope"),
        (ops.PRelu(), [VOLUME, typed(6)], "prelu-slope"),
        (ops.Select(), [VOLUME, VOLUME, VOLUME], "condition-dtype"),
        (ops.MatMul(), [typed(2, 3), typed(2, 3)], "matmul-inner"),
        (ops.MatMul(), [typed(2, 3), typed(3, 4), typed(2)], "matmul-bias"),
        (ops.MatMul(transpose_x1=True), [typed(3), typed(3, 4)], "matmul-rank"),
        (ops.Concat(axis=0), [typed(2, 3), typed(2, 4)], "concat-shapes"),
        (ops.Concat(axis=2), [typed(2, 3)], "axis-range"),
        (ops.Slice(starts=[0], ends=[1], steps=[0]), [VOLUME], "slice-steps"),
        (ops.Pad(pads=[1, 1]), [VOLUME], "pads-length"),
        (ops.Resize(), [VOLUME], "resize-target"),
        (ops.Resize(scales=[2, 2]), [VOLUME], "resize-target"),
        (ops.ReduceMean(axes=[1, -4]), [VOLUME], "axis-range"),
        (ops.MaxPool(ksize=[2]), [VOLUME], "x-format"),
        (ops.MaxPool3D(ksize=[2], data_format="NDHWC"), [VOLUME], "data-format-matches-x"),
        (ops.MaxPool3D(ksize=[1, 2, 2, 2, 1]), [VOLUME], "window-lists"),
        (ops.MaxPool3D(ksize=[2], strides=[0]), [VOLUME], "window-lists"),
        (ops.MaxPool3D(ksize=[2], pads=[2]), [VOLUME], "pool-pads"),
        (ops.AvgPool3D(ksize=[5]), [VOLUME], "input-covers-kernel"),
        (ops.Conv3DTranspose(), [VOLUME, typed(4, 3, 1, 1, 1)], "channels-match"),
        (ops.Conv3DTranspose(pads=[2]), [VOLUME, typed(3, 3, 1, 1, 1)], "output-size"),
        (ops.GroupNorm(groups=2), [VOLUME], "norm-groups"),
        (ops.InstanceNorm(), [VOLUME, typed(4)], "norm-parameters"),
        (ops.DepthToSpace(block_size=2), [typed(1, 6, 2, 2)], "block-divides"),
        (ops.MaxPool3D(ksize=[2], strides=[1, 2, 2, 2, 1]), [VOLUME], "window-lists"),
        (ops.MaxPool3D(ksize=[2**40], padding="SAME"), [VOLUME], "window-lists"),
        (ops.MaxPool3D(ksize=[2**30], strides=[2**29], pads=[2**30 - 1]), [VOLUME], "pool-taps"),
        (ops.MaxPool3D(ksize=[2], pads=[-1]), [VOLUME], "pads-nonnegative"),
        (
            ops.Conv3DTranspose(output_size=[8, 8, 8]),
            [VOLUME, typed(3, 3, 1, 1, 1)],
            "output-size-value",
        ),
        (ops.InstanceNorm(), [typed(2, 2, 2, 2, format="HWCN")], "x-format"),
        (ops.InstanceNorm(epsilon=-1), [VOLUME], "norm-epsilon"),
        (ops.PRelu(), [VOLUME, typed(1, 1, 1, 1, 1, format="NDHWC")], "operand-formats"),
        (ops.Clip(min=200), [typed(2, dtype="int8")], "clip-bounds"),
        (ops.Clip(max=0.5), [typed(2, dtype="int8")], "clip-bounds"),
        (ops.Clip(min="nan"), [VOLUME], "clip-bounds"),
        (ops.Pad(pads=[1, 1], value=200), [typed(2, dtype="int8")], "pad-value"),
        (ops.DynamicPad(mode="mirror"), [typed(2), typed(2, dtype="int64")], "pad-mode"),
        (ops.ReduceMean(), [typed(2, dtype="bool")], "x-dtype"),
        (ops.Resize(scales=[1e38]), [typed(4)], "int64-overflow"),
        (ops.Resize(scales=[1e39]), [typed(0)], "resize-target"),
        (ops.Dequantize(scale=[1e39]), [typed(2, dtype="int8")], "quantization-scale"),
        (ops.Quantize(scale=[0.0]), [VOLUME], "quantization-scale"),
        (ops.Quantize(scale=[1.0], zero_point=[128]), [VOLUME], "quantization-zero-point"),
        (ops.Quantize(scale=[1.0, 2.0], axis=1), [VOLUME], "quantization-axis"),
    ],
)
def test_refusals(op, inputs, rule):
    with pytest.raises(IrcError) as refusal:
        op.result_type(inputs)
    assert [d.rule for d in refusal.value.diagnostics] == [rule]


@pytest.mark.parametrize(
    ("op", "others"),
    [
        (ops.PRelu(), [(4,)]),
        (ops.MaxPool(ksize=[2, 3], strides=[2, 1], pads=[1, 0, 0, 2]), []),
        (ops.AvgPool(ksize=[3, 2], strides=[2], pads=[1], ceil_mode=True), []),
        (ops.GlobalAveragePool(), []),
        (ops.Conv2DTranspose(strides=[2, 3], groups=2), [(4, 3, 2, 3), (6,)]),
        (ops.Resize(scales=[2, 1.5], mode="linear"), []),
        (ops.GroupNorm(groups=2), [(4,), (4,)]),
        (ops.DepthToSpace(block_size=2), []),
        (ops.SpaceToDepth(block_size=2, mode="CRD"), []),
    ],
)
def test_channels_last_gives_the_same_values(op, others):
    x, rest = random(2, 4, 6, 8), [tensor(random(*shape)) for shape in others]
    first = op.evaluate([tensor(x, "NCHW"), *rest])
    last = op.evaluate([tensor(x.transpose(0, 2, 3, 1), "NHWC"), *rest])
    np.testing.assert_allclose(last.array.transpose(0, 3, 1, 2), first.array, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1, 1)])
def test_a_slope_goes_along_the_channels(shape):
    x = tensor(np.full((1, 3, 2, 2, 3), -1, np.float16), "NCDHW")
    slope = tensor(np.array([0.25, -0.5, 2], np.float16).reshape(shape))
    y = ops.PRelu().evaluate([x, slope]).array
    assert [set(channel.flat) for channel in y[0]] == [{-0.25}, {0.5}, {-2}]


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_padding_never_wins_a_max_pool(dtype):
    x = tensor(np.full((1, 1, 4, 4, 4), -1, dtype), "NCDHW")
    y = ops.MaxPool3D(ksize=[3], strides=[2], pads=[1]).evaluate([x]).array
    np.testing.assert_array_equal(y, np.full((1, 1, 2, 2, 2), -1, dtype), strict=True)


def test_integer_averages_round_a_half_to_even():
    x = tensor(np.array([1, 2, 3, -4, 127, 127], np.int8).reshape(1, 1, 1, 6), "NCHW")
    assert ops.AvgPool(ksize=[1, 2]).evaluate([x]).array.ravel().tolist() == [2, 2, 0, 62, 127]


def test_same_upsamples_by_the_stride_even_with_a_shorter_kernel():
    x, filter = tensor(np.ones((1, 1, 1, 2), np.int8), "NCHW"), np.full((1, 1, 1, 2), 5, np.int8)
    y = ops.Conv2DTranspose(strides=[1, 3], padding="SAME").evaluate([x, tensor(filter)])
    assert y.array.ravel().tolist() == [5, 5, 0, 5, 5, 0]


MOST = 2**63 - 1


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        (ops.Clip(min=0), [[MOST, 2**53 + 1, -1]], [MOST, 2**53 + 1, 0]),
        (ops.Clip(min=-1e30, max=2**53 + 1), [[MOST, -MOST]], [2**53 + 1, -MOST]),
        (ops.Pad(pads=[1, 0], value=MOST), [[1]], [MOST, 1]),
        (ops.Pow(), [[2, -1, -1], [-(2**63), -(2**63), -3]], [0, 1, -1]),
        (ops.ReduceMean(), [[MOST, MOST]], MOST),
        (ops.Range(), [0, 2**62 + 1, 2**62], [0, 2**62]),
        (ops.Range(), [5, 0, -2], [5, 3, 1]),
    ],
)
def test_the_ends_of_int64(op, inputs, expected):
    assert op.evaluate([tensor(np.array(x, np.int64)) for x in inputs]).array.tolist() == expected


def test_an_integer_average_does_not_overflow():
    x = tensor(np.full((1, 1, 2, 2), 2**62), "NCHW")
    assert ops.AvgPool(ksize=[2]).evaluate([x]).array.item() == 2**62


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_floats_saturate_when_they_are_made_integers(dtype):
    x, limits = np.float32([-1e30, -0.9, 1.9, np.inf, np.nan]), np.iinfo(dtype)
    y = ops.Cast(dtype=dtype).evaluate([tensor(x)])
    assert y.array.tolist() == [limits.min, 0, 1, limits.max, 0]


def test_floats_wrap_into_bytes_as_in_onnxruntime():
    y = ops.Cast(dtype="uint8").evaluate([tensor(np.float32([-1, 256, 300.5]))])
    assert y.array.tolist() == [255, 0, 44]


def test_a_resize_shrinks_before_it_grows():
    x = tensor(np.arange(300_000, dtype=np.float32)[None])
    assert ops.Resize(sizes=[300_000, 1]).evaluate([x]).array.shape == (300_000, 1)


TILED = """graph g(x: float32[2], times: int64[1]) {
  tiled = DynamicTile(x, times)
  y = ReduceMean(tiled)
  return y
}"""


def test_a_shape_that_depends_on_elements_evaluates_but_does_not_compile():
    graph, x = irc.parse(TILED), np.float32([1, 2])
    assert irc.evaluate(graph, {"x": x, "times": np.int64([2])})["y"] == 1.5
    with refused("tensor-too-large"):
        irc.evaluate(graph, {"x": x, "times": np.int64([2**61])})
    with pytest.raises(IrcError) as refusal:
        irc.compile(graph)
    assert [(d.rule, d.line) for d in refusal.value.diagnostics] == [("run-time-shape", 2)]
