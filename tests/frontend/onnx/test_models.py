"""Whole models, of the kinds that exporters, converters and quantizers write."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import irc
from irc.frontend.onnx import from_model, load_onnx
from irc.ir.shapes import bind_shapes
from irc.ops.deferred import Deferred
from tests.frontend.onnx.models import (
    assert_matches_onnxruntime,
    model_of,
    node,
    onnxruntime_results,
    operators,
    random,
)

X = random(2, 4, 6, 8)


def network(dtype=np.float32, **options):
    nodes = [
        node("Conv", ["input:0", "w", "b"], ["/a/out"], name="/a/Conv", pads=[1] * 4),
        node("Relu", ["/a/out"], ["r"]),
        node("MaxPool", ["r"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", ["p"], ["f"]),
        node("Gemm", ["f", "m", "c"], ["y"], transB=1),
    ]
    shapes = {"w": (5, 4, 3, 3), "b": (5,), "m": (7, 60), "c": (7,)}
    constants = {name: random(*shape, dtype=dtype) / 4 for name, shape in shapes.items()}
    inputs = {"input:0": X.astype(dtype)}
    return model_of(nodes, inputs, constants, outputs=("y", "r"), **options), inputs


def refusal_of(function, *arguments):
    with pytest.raises(irc.IrcError) as refusal:
        function(*arguments)
    return refusal.value


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 17, 22])
def test_names_and_origins_are_kept(opset):
    graph = assert_matches_onnxruntime(*network(opset=opset))
    assert operators(graph) == ["Conv2D", "Relu", "MaxPool", "Reshape", "MatMul"]
    assert str(graph.inputs["input:0"]) == "float32[2, 4, 6, 8] NCHW"
    assert graph["/a/out"].origin == "/a/Conv"


def test_float16():
    assert_matches_onnxruntime(*network(np.float16), tolerance=1e-2)


def test_initializers_listed_as_inputs_and_nodes_out_of_order():
    model, inputs = network()
    model.graph.input.append(helper.make_tensor_value_info("b", TensorProto.FLOAT, [5]))
    model.graph.node.reverse()
    assert list(assert_matches_onnxruntime(model, inputs).inputs) == ["input:0"]


def test_outputs_that_repeat_a_value():
    nodes = [node("Identity", ["x"], ["y"]), node("Dropout", ["y"], ["z"])]
    model = model_of(nodes, {"x": X}, {"k": random(2)}, outputs=("z", "y", "k"))
    assert_matches_onnxruntime(model, {"x": X})


def test_a_tensorflow_export_is_tagged_only_where_it_is_channels_first():
    nodes = [
        node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]),
        node("Conv", ["a", "w"], ["b"], auto_pad="SAME_UPPER", strides=[2, 2]),
        node("Transpose", ["b"], ["y"], perm=[0, 2, 3, 1]),
    ]
    model = model_of(nodes, {"x": X}, {"w": random(3, 8, 3, 3)})
    graph = assert_matches_onnxruntime(model, {"x": X})
    assert [str(n.type.format) for n in graph] == ["ND", "NCHW", "NCHW", "NCHW", "ND"]


def test_a_vector_slope_goes_along_the_last_axis():
    x = random(1, 3, 2, 3)
    model = model_of([node("PRelu", ["x", "s"], ["y"])], {"x": x}, {"s": random(3)})
    assert_matches_onnxruntime(model, {"x": x})


SCALES = np.float32([1, 1, 1.5, 2.5])


@pytest.mark.parametrize(
    ("opset", "single", "constants"),
    [
        (7, node("Upsample", ["x"], ["y"], scales=SCALES.tolist()), {}),
        (9, node("Upsample", ["x", "s"], ["y"], mode="linear"), {"s": SCALES}),
        (9, node("Upsample", ["x", "s"], ["y"]), {"s": SCALES}),
        (10, node("Resize", ["x", "s"], ["y"]), {"s": SCALES}),
        (10, node("Resize", ["x", "s"], ["y"]), {"s": np.float32([1, 1, 0.6, 0.7])}),
        (10, node("Resize", ["x", "s"], ["y"], mode="linear"), {"s": SCALES}),
        (
            11,
            node(
                "Resize",
                ["x", "e", "s"],
                ["y"],
                coordinate_transformation_mode="tf_half_pixel_for_nn",
                nearest_mode="floor",
            ),
            {"e": np.float32([]), "s": SCALES},
        ),
        (11, node("Softmax", ["x"], ["y"], axis=1), {}),
        (9, node("Slice", ["x"], ["y"], starts=[1], ends=[3], axes=[2]), {}),
        (9, node("Pad", ["x"], ["y"], pads=[0, 0, 1, 2, 0, 0, 3, 0], value=2.0), {}),
        (9, node("Clip", ["x"], ["y"], min=0.0, max=0.5), {}),
        (11, node("Split", ["x"], ["y", "z"], axis=1, split=[1, 3]), {}),
        (11, node("Unsqueeze", ["x"], ["y"], axes=[1]), {}),
        (18, node("GroupNormalization", ["x", "g", "g"], ["y"], num_groups=2), {"g": random(2)}),
        (
            13,
            node("Slice", ["x", "s", "e", "a", "a"], ["y"]),
            {"s": [-20], "e": [2**63 - 1], "a": [-1]},
        ),
        (19, node("Pad", ["x", "p"], ["y"], mode="reflect"), {"p": [0, 0, -1, 2, 0, 0, 3, -2]}),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_single_nodes(opset, single, constants):
    assert_matches_onnxruntime(model_of([single], {"x": X}, constants, opset=opset), {"x": X})


def shape_arithmetic():
    """A channel shuffle, a half, an upsampling and a position code, all in terms of x's shape."""
    text = """
    <ir_version: 10, opset_import: ["": 18]>
    arithmetic (float[N, 4, H, W] x) => (float[A, B] y)
    <int64[1] zero = {0}, int64[1] two = {2}, int64[1] one = {1}, int64[3] groups = {0, 2, -1},
     int64 start = {0}, int64 step = {1}, int64[4] doubling = {1, 1, 2, 2}> {
        dims = Shape(x)
        grouped = Reshape(x, groups)
        mixed = Transpose<perm = [0, 2, 1]>(grouped)
        shuffled = Reshape(mixed, dims)
        pooled = MaxPool<kernel_shape = [1, 2]>(shuffled)
        sizes = Mul(dims, doubling)
        large = Resize<mode = "linear">(pooled, , , sizes)
        height = Gather(dims, two)
        top = Slice(large, zero, height, two)
        pads = Concat<axis = 0>(zero, height)
        tall = Pad(top, pads, , two)
        left, right = Split<axis = 3, num_outputs = 2>(tall)
        halves = Concat<axis = 0>(height, height)
        upper, lower = Split<axis = 2>(right, halves)
        width = Gather(dims, last)
        columns = Range(start, width, step)
        code = Cast<to = 1>(columns)
        spread = Expand(code, dims)
        coded = Sum(upper, lower, spread)
        y = Flatten<axis = 2>(coded)
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(np.array(3), "last"))
    return model


@pytest.mark.parametrize("shape", [(1, 4, 3, 5), (2, 4, 6, 2)])
def test_shape_arithmetic_waits_for_the_shapes(shape):
    graph = assert_matches_onnxruntime(shape_arithmetic(), {"x": random(*shape)})
    assert graph.inputs["x"].shape == (-1, 4, -1, -1)
    assert any(isinstance(n.op, Deferred) for n in graph)
    assert irc.parse(str(graph)) == graph
    bound = bind_shapes(graph, {"x": shape})
    assert all(n.type.is_static and not isinstance(n.op, Deferred) for n in bound)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_branch_on_a_known_dim(channels):
    model = onnx.parser.parse_model(f"""
    <ir_version: 10, opset_import: ["": 17]>
    branch (float[N, {channels}, 3] x) => (float[N, 3] y) <int64[1] one = {{1}}> {{
        rectified = Relu(x)
        dims = Shape(x)
        dim = Gather(dims, one)
        single = Equal(dim, one)
        y = If <
            then_branch = y () => (float[N, 3] a) {{ a = ReduceSum<keepdims = 0>(rectified, one) }},
            else_branch = n () => (float[N, 3] b) {{ b = ReduceSum<keepdims = 0>(x, one) }}
        > (single)
    }}""")
    assert_matches_onnxruntime(model, {"x": random(2, channels, 3)})


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "activations", [quantization.QuantType.QInt8, quantization.QuantType.QUInt8]
)
def test_qdq(tmp_path, activations, per_channel):
    model, inputs = network()
    samples = iter([inputs])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    onnx.save(model, tmp_path / "float.onnx")
    options = {"activation_type": activations, "per_channel": per_channel}
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "qdq.onnx", Reader(), **options
    )
    graph = assert_matches_onnxruntime(onnx.load(tmp_path / "qdq.onnx"), inputs)
    assert operators(graph).count("Reshape") == 1


def saved_with_external_data(folder, **options):
    model, inputs = network(**options)
    expected = onnxruntime_results(model, inputs)["y"]
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path, inputs, expected


@pytest.mark.parametrize("opset", [11, 19])
def test_external_data(tmp_path, opset):
    path, inputs, expected = saved_with_external_data(tmp_path / "model", opset=opset)
    np.testing.assert_allclose(irc.evaluate(load_onnx(path), inputs)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("fault", ["missing", "cut short", "outside"])
def test_bad_external_data(tmp_path, fault):
    path, _, _ = saved_with_external_data(tmp_path / "model")
    weights = path.with_name("weights")
    moved = weights.rename(tmp_path / "weights")
    if fault == "cut short":
        weights.write_bytes(moved.read_bytes()[:-1])
    elif fault == "outside":
        weights.symlink_to(moved)
    [diagnostic] = refusal_of(load_onnx, path).diagnostics
    assert diagnostic.rule == "onnx-external-data"
    assert fault in diagnostic.message


def test_a_hugging_face_cache_holds_both_files_as_links(tmp_path):
    path, inputs, expected = saved_with_external_data(tmp_path / "snapshot")
    (tmp_path / "blobs").mkdir()
    for link, blob in ((path, "5f1c"), (path.with_name("weights"), "a09e")):
        link.rename(tmp_path / "blobs" / blob)
        link.symlink_to(f"../blobs/{blob}")
    np.testing.assert_allclose(irc.evaluate(irc.load(path), inputs)["y"], expected, atol=1e-5)
    (tmp_path / "blobs" / "a09e").rename(tmp_path / "elsewhere")
    (tmp_path / "blobs" / "a09e").symlink_to("../elsewhere")
    assert "outside the model's folder" in str(refusal_of(load_onnx, path))


def test_a_link_to_a_model_finds_the_data_beside_the_model(tmp_path):
    path, inputs, expected = saved_with_external_data(tmp_path / "model")
    (link := tmp_path / "latest.onnx").symlink_to(path)
    np.testing.assert_allclose(irc.evaluate(irc.load(link), inputs)["y"], expected, atol=1e-5)


def test_a_file_of_2_gib_is_told_why(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as sparse:
        sparse.truncate(1 << 31)
    message = str(refusal_of(irc.load, tmp_path / "model.onnx"))
    assert "cannot read 2 GiB or more" in message and "external data" in message


def test_truncated_and_foreign_files_get_one_line(tmp_path):
    whole, path = network()[0].SerializeToString(), tmp_path / "model.onnx"
    for content in [b"graph g() {}", b"PK\3\4", *(whole[:n] for n in range(0, len(whole), 37))]:
        path.write_bytes(content)
        message = str(refusal_of(load_onnx, path))
        assert message.startswith(f"{path}: error[onnx-file]")
        assert "\n" not in message


def test_damaged_files_load_or_are_refused(tmp_path):
    path, rng = tmp_path / "model.onnx", np.random.default_rng(0)
    whole = np.frombuffer(shape_arithmetic().SerializeToString(), np.uint8)
    rules = set()
    for _ in range(300):
        damaged = whole.copy()
        damaged[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(damaged.tobytes())
        try:
            load_onnx(path)
        except irc.IrcError as refusal:
            rules.update(d.rule for d in refusal.diagnostics)
    assert {"onnx-file", "onnx-invalid", "unknown-operator"} <= rules


def test_every_unknown_operator_is_listed():
    nodes = [
        node("Det", ["x"], ["a"], name="first"),
        node("Relu", ["a"], ["y"], name="second", domain="com.example"),
        node("Det", ["x"], ["unused"]),
    ]
    refusal = refusal_of(from_model, model_of(nodes, {"x": X}))
    assert [d.message for d in refusal.diagnostics] == [
        "Det node 'first': irc does not know the operator Det",
        "Relu node 'second': irc does not know the operator com.example.Relu; "
        "irc.InferenceSession runs such a model, with these nodes on onnxruntime",
    ]


def test_independent_faults_are_listed_together():
    nodes = [
        node("Reshape", ["x", "shape"], ["a"]),
        node("Softmax", ["x"], ["b"], axis=7),
        node("Add", ["a", "b"], ["y"]),
    ]
    refusal = refusal_of(from_model, model_of(nodes, {"x": X, "shape": np.int64([-1])}))
    assert [d.rule for d in refusal.diagnostics] == ["onnx-not-constant", "axis-range"]
