"""Compares irc's and onnxruntime's int8 quantization of a trained ResNet-18 with float32.

    python -m benchmarks.int8_accuracy

Both quantizers calibrate on the same crops of some photographs, and are tested on crops of
others. The float32 logits are onnxruntime's. irc's programs run on the simulator.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization
from skimage import data

import irc
from examples import resnet18 as example
from irc.options import RangeMethod

TEST_PHOTOGRAPHS = (
    *(data.chelsea, data.coffee, lambda: data.stereo_motorcycle()[0], data.hubble_deep_field),
    *(data.retina, data.coins, data.clock, data.brick, data.grass, data.gravel),
)


def normalized(pixels):
    values = (pixels - np.array(example.IMAGE.mean)) / example.IMAGE.std
    return {"image": values.transpose(0, 3, 1, 2).astype(np.float32)}


def as_onnx(weights):
    """Build the same network in ONNX as PyTorch would export it, with its batch norms folded."""
    nodes, constants = [], {name: weights[name] for name in ("fc.weight", "fc.bias")}

    def add(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{op}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x, name, norm, stride=1):
        factor = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        constants[name] = weights[f"{name}.weight"] * factor[:, None, None, None]
        constants[norm] = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * factor
        pads = [constants[name].shape[-1] // 2] * 4
        return add("Conv", x, name, norm, strides=[stride] * 2, pads=pads)

    x = add("Relu", conv("image", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        y = add("Relu", conv(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = conv(y, f"{name}.conv2", f"{name}.bn2")
        x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride > 1 else x
        x = add("Relu", add("Add", y, x))
    x = add("Gemm", add("Flatten", add("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 224, 224])],
        [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, 1000])],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, frames):
        self.samples = map(normalized, frames)

    def get_next(self):
        return next(self.samples, None)


def by_onnxruntime(path, frames):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # This keeps onnxruntime's int8 products from saturating on x86-64.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([session.run(None, normalized(pixels))[0] for pixels in frames])


def by_irc(graph, frames, **options):
    with irc.Session(irc.compile(graph, images={"image": example.IMAGE}, **options)) as session:
        results = session.stream({"image": pixels} for pixels in frames)
        return np.concatenate([logits for result in results for logits in result.values()])


def scores(logits, truth):
    """Return the mean cosine similarity to `truth`, and the share of frames whose top class
    agrees.
    """
    lengths = np.linalg.norm(logits, axis=1) * np.linalg.norm(truth, axis=1)
    cosine = ((logits * truth).sum(1) / lengths).mean()
    return cosine, (logits.argmax(1) == truth.argmax(1)).mean()


def measure(methods=tuple(RangeMethod), each=40):
    """Yield each quantizer's name and scores."""
    weights = example.load_weights()
    calibration = list(example.crops(example.CALIBRATION_PHOTOGRAPHS, each=16, seed=0))
    frames = list(example.crops(TEST_PHOTOGRAPHS, each, seed=1))
    with tempfile.TemporaryDirectory() as folder:
        floats, integers = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(as_onnx(weights), floats)
        truth = by_onnxruntime(floats, frames)
        quantization.quantize_static(floats, integers, Reader(calibration), per_channel=True)
        yield "onnxruntime", scores(by_onnxruntime(integers, frames), truth)
        yield "onnxruntime's model in irc", scores(by_irc(irc.load(integers), frames), truth)
    graph, samples = example.resnet18(weights), [{"image": pixels} for pixels in calibration]
    for method in methods:
        logits = by_irc(graph, frames, precision="int8", calibration=samples, ranges=method)
        yield f"irc, {method}", scores(logits, truth)


if __name__ == "__main__":
    print("| Quantizer | Mean logit cosine | Top-1 agreement |\n|---|--:|--:|")
    for name, (cosine, agreement) in measure():
        print(f"| {name} | {cosine:.5f} | {agreement:.2%} |", flush=True)
