"""Models that come quantized, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantType

import irc
from irc.passes.quantization.layer_errors import layer_errors
from tests.passes.quantization.quantized import compiled


def float_model(path, rank):
    rng, nodes, constants = np.random.default_rng(0), [], []

    def const(array):
        constants.append(numpy_helper.from_array(array.astype(np.float32), f"k{len(constants)}"))
        return constants[-1].name

    def add(op, *inputs, **attributes):
        name = f"{op}{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def conv(x, shape, op="Conv", **attributes):
        weights = rng.normal(0.01, 1, shape) / np.sqrt(np.prod(shape[1:]))
        return add(op, x, const(weights), const(rng.normal(0, 0.2, shape[0])), **attributes)

    cube, same, twos = (3,) * rank, [1] * 2 * rank, [2] * rank
    a = add("Relu", conv("x", (24, 4, *cube), pads=same))
    b = add("Relu", add("Add", conv(a, (24, 24, *cube), pads=same), a))
    p = add("MaxPool", b, kernel_shape=twos, strides=twos)
    d = conv(p, (24, 1, *cube), pads=same, group=24)
    d = add("PRelu", d, const(rng.uniform(-0.3, 1.5, (24, *[1] * rank))))
    u = conv(d, (24, 24, *twos), "ConvTranspose", strides=twos)
    features = conv(add("Concat", u, b, axis=1), (16, 48, *[1] * rank))
    flat = add("Flatten", add("GlobalAveragePool", features))
    hidden = add(
        "Add", add("MatMul", flat, const(rng.normal(0, 0.3, (16, 20)))), const(rng.normal(size=20))
    )
    scores = add(
        "Gemm", hidden, const(rng.normal(0, 0.3, (10, 20))), const(rng.normal(size=10)), transB=1
    )
    shape = [1, 4, *[4] * (rank - 2), 8, 8]
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [
            helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None)
            for y in (features, scores)
        ],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return [{"x": rng.normal(0.5, 1, shape).astype(np.float32)} for _ in range(8)]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def quantized_model(folder, rank, **options):
    data = float_model(folder / "float.onnx", rank)
    quantization.quantize_static(
        folder / "float.onnx", folder / "qdq.onnx", Reader(data), **options
    )
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    expected = onnxruntime.InferenceSession(folder / "qdq.onnx", settings).run(None, data[0])
    return irc.load(folder / "qdq.onnx"), data[0], expected


def steps_off(result, inputs, expected):
    outputs = result.run(inputs).items()
    return [
        np.rint(np.abs(y - wanted) / result.source[name].op.scale[0])
        for (name, y), wanted in zip(outputs, expected, strict=True)
    ]


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("activations", "weights"),
    [
        (QuantType.QInt8, QuantType.QInt8),
        (QuantType.QUInt8, QuantType.QInt8),
        (QuantType.QUInt8, QuantType.QUInt8),
    ],
)
def test_what_onnxruntime_s_quantizer_writes(tmp_path, rank, per_channel, activations, weights):
    options = {"per_channel": per_channel, "activation_type": activations, "weight_type": weights}
    graph, inputs, expected = quantized_model(tmp_path, rank, **options)
    result = compiled(graph)
    floats = {name for name, dtype in result.convolutions.items() if dtype != "int8"}
    assert floats <= {"ConvTranspose8"}
    assert (result.host_ops, result.program.precision) == ([], "int8")
    # A value near a half may round the other way, and later layers spread that one step.
    features, scores = steps_off(result, inputs, expected)
    assert max(features.max(), scores.max()) <= 2
    assert features.mean() < 0.1


def test_an_imported_layer_can_be_kept_in_float16_and_has_its_table(tmp_path):
    graph, inputs, expected = quantized_model(tmp_path, 2, per_channel=True)
    result = compiled(graph, precision="int8", keep_float=["Conv2"])
    assert (result.convolutions["Conv0"], result.convolutions["Conv2"]) == ("int8", "float16")
    assert steps_off(result, inputs, expected)[0].max() <= 2
    rows = layer_errors(result.records, inputs)
    assert {"Conv0", "Conv2", "PRelu7"} <= {row.name for row in rows}
    assert all(row.alone < 0.05 and row.clipped < 0.01 for row in rows)


@pytest.mark.parametrize("target", ["rknpu", "rocket"])
def test_padding_never_wins_a_maximum_under_a_zero_point(target):
    result = compiled(
        """graph g(x: float32[1, 1, 4, 4, 4] NCDHW) {
        q = Quantize(x, scale=[0.125], zero_point=[10])
        d = Dequantize(q, scale=[0.125], zero_point=[10])
        p = MaxPool3D(d, ksize=[1, 1, 3, 3, 3], strides=[1, 1, 2, 2, 2], pads=[1])
        y = Quantize(p, scale=[0.125], zero_point=[10])
        return y }""",
        target=target,
    )
    outputs = result.run({"x": np.full((1, 1, 4, 4, 4), -1.0)})
    np.testing.assert_array_equal(outputs["y"], np.full((1, 1, 2, 2, 2), 10 - 8))
    assert result.host_ops == []


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("slopes", [[0.25, 2], [0.25, -0.5]])
def test_prelu_is_within_a_step_on_both_signs(dtype, slopes):
    zero = 128 * (dtype == "uint8")
    result = compiled(f"""graph g(x: {dtype}[1, 2, 1, 1, 4] NCDHW) {{
        slope = Const(value={slopes}) : float32[2]
        d = Dequantize(x, scale=[0.0625], zero_point=[{zero}])
        p = PRelu(d, slope)
        y = Quantize(p, scale=[0.125], zero_point=[{zero}], dtype={dtype})
        return y }}""")
    x = np.tile([-4, -1, 1, 4], (1, 2, 1, 1, 1))
    expected = np.where(x < 0, x * np.reshape(slopes, (2, 1, 1, 1)), x) * 8 + zero
    np.testing.assert_array_equal(result.run({"x": x * 16 + zero})["y"], expected)
    assert result.host_ops == []
    with pytest.raises(irc.IrcError, match="expected the integers"):
        result.run({"x": x.astype(np.float32)})


@pytest.mark.parametrize(("channels", "side", "sums_on_host"), [(1024, 8, True), (640, 12, False)])
def test_a_window_too_wide_for_one_task_goes_the_faster_way(channels, side, sums_on_host):
    result = compiled(
        f"""graph g(x: int8[1, {channels}, 3, {side}, {side}] NCDHW) {{
        w = Const(seed=1) : int8[128, {channels if sums_on_host else 1}, 3, 3, 3] NCDHW
        filter = Dequantize(w, scale=[0.001])
        d = Dequantize(x, scale=[0.01], zero_point=[-9])
        c = Conv3D(d, filter, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
        y = Quantize(c, scale=[{0.2 if sums_on_host else 0.01}], zero_point=[4])
        return y }}""".replace("[128,", "[128," if sums_on_host else f"[{channels},")
    )
    inputs = irc.data.arrays.random_inputs(result.source.inputs)
    difference = result.run(inputs)["y"].astype(int) - irc.evaluate(result.source, inputs)["y"]
    assert np.abs(difference).max() <= 1
    assert result.host_ops == ["npu.Requantize"] * sums_on_host


def qdq(name, x, scale, zero_point):
    marks = f"scale=[{scale}], zero_point=[{zero_point}]"
    return f"{name}_q = Quantize({x}, {marks}, dtype=uint8) {name} = Dequantize({name}_q, {marks})"


def test_a_marked_flatten_before_a_product_moves_no_data():
    result = compiled(f"""graph g(x: float32[1, 8, 5, 5] NCHW) {{
        {qdq("a", "x", 0.01, 120)}  r = Relu(a)
        {qdq("b", "r", 0.00437, 0)}  t = Transpose(b, perm=[0, 3, 2, 1])
        {qdq("c", "t", 0.00437, 0)}  f = Reshape(c, shape=[1, 200])
        {qdq("d", "f", 0.00391, 0)}
        k = Const(seed=1) : int8[200, 10]
        w = Dequantize(k, scale=[0.002])  m = MatMul(d, w)
        {qdq("y", "m", 0.03, 128)}
        return y }}""")
    assert result.host_ops == []
    assert result.error(irc.data.arrays.random_inputs(result.source.inputs)) < 0.01


def test_one_layer_differs_from_exact_arithmetic_seldom_and_by_one_step():
    scales = np.geomspace(0.0002, 0.002, 32).tolist()
    result = compiled(f"""graph g(x: int8[1, 32, 40, 40] NCHW) {{
        k = Const(seed=1) : int8[32, 32, 3, 3] NCHW
        b = Const(seed=2) : float32[32]
        w = Dequantize(k, scale={scales}, axis=0)
        d = Dequantize(x, scale=[0.0173], zero_point=[-21])
        c = Conv2D(d, w, b, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW")
        y = Quantize(c, scale=[0.091], zero_point=[7])
        return y }}""")
    inputs = irc.data.arrays.random_inputs(result.source.inputs)
    steps = result.run(inputs)["y"].astype(int) - irc.evaluate(result.source, inputs)["y"]
    assert np.abs(steps).max() <= 1
    assert np.abs(steps).mean() < 0.005


def test_a_marked_border_with_channels_last_folds_into_the_convolution():
    result = compiled(f"""graph g(x: float32[1, 9, 9, 8] NHWC) {{
        {qdq("a", "x", 0.0101, 120)}
        p = Pad(a, pads=[0, 0, 0, 1, 0, 1, 0, 0])
        {qdq("b", "p", 0.0101, 120)}
        k = Const(seed=1) : int8[3, 3, 8, 4] HWCN
        w = Dequantize(k, scale=[0.001, 0.002, 0.003, 0.004], axis=3)
        c = Conv2D(b, w, strides=[1, 2, 2, 1], pads=[0])
        {qdq("y", "c", 0.0317, 128)}
        return y }}""")
    assert (result.convolutions, result.host_ops) == ({"c": "int8"}, [])
    assert len(result.program.tasks) == 1
    assert result.error(irc.data.arrays.random_inputs(result.source.inputs)) < 0.01
