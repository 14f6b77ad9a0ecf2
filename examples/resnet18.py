"""Classify a photograph with a trained ResNet-18, on the simulator.

    pip install ".[examples]"  # in a clone of irc
    python examples/resnet18.py [PHOTOGRAPH] [--int8]

The network is built from its safetensors file with `irc.Builder`, and takes the photograph as a
camera gives it: uint8, channels last. The weights (47 MB) come from Hugging Face on the first run.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from skimage import data

import irc
from irc import ops

WEIGHTS = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # whose configuration names the same 1000 classes
SIDE = 224
IMAGE = irc.ImageInput(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))
CALIBRATION_PHOTOGRAPHS = (data.astronaut, data.rocket, data.immunohistochemistry, data.camera)


def load_weights():
    return load_file(hf_hub_download(WEIGHTS, "model.safetensors"))


def resnet18(weights):
    b = irc.Builder("resnet18")

    def const(name, format="ND"):
        return b.const(name, weights[name], format)

    def conv_norm(x, conv, norm, stride=1):
        filter = const(f"{conv}.weight", "NCHW")
        pads = [filter.type.shape[-1] // 2]
        op = ops.Conv2D(strides=[1, 1, stride, stride], pads=pads, data_format="NCHW")
        names = ("weight", "bias", "running_mean", "running_var")
        parameters = [const(f"{norm}.{name}") for name in names]
        return b.add(ops.BatchNorm(), b.add(op, x, filter, name=conv), *parameters, name=norm)

    def block(x, name, stride):
        y = b.add(ops.Relu(), conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return b.add(ops.Relu(), b.add(ops.Add(), y, x), name=name)

    x = b.input("image", "float32", [1, 3, SIDE, SIDE], "NCHW")
    x = b.add(ops.Relu(), conv_norm(x, "conv1", "bn1", stride=2))
    x = b.add(ops.MaxPool(ksize=[1, 1, 3, 3], strides=[1, 1, 2, 2], pads=[1]), x, name="maxpool")
    for stage in range(1, 5):
        x = block(x, f"layer{stage}.0", stride=1 if stage == 1 else 2)
        x = block(x, f"layer{stage}.1", stride=1)
    x = b.add(ops.Flatten(), b.add(ops.GlobalAveragePool(), x, name="avgpool"))
    fc = ops.MatMul(transpose_x2=True)
    return b.build(b.add(fc, x, const("fc.weight"), const("fc.bias"), name="logits"))


def frame(photograph, share=0.95, left=0.5, top=0.5):
    """A square of `share` of the shorter side, as uint8 [1, 224, 224, 3]."""
    side = share * min(photograph.size)
    x, y = left * (photograph.width - side), top * (photograph.height - side)
    box = (x, y, x + side, y + side)
    return np.asarray(photograph.convert("RGB").resize((SIDE, SIDE), Image.BICUBIC, box))[None]


def crops(photographs, each, seed):
    """Random frames of each of scikit-image's `photographs`."""
    random = np.random.RandomState(seed)
    for load in photographs:
        photograph = Image.fromarray(load())
        for _ in range(each):
            yield frame(photograph, random.uniform(0.4, 1), random.rand(), random.rand())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", help="by default, scikit-image's cat")
    parser.add_argument("--int8", action="store_true", help="quantize, with other photographs")
    arguments = parser.parse_args()
    try:
        path = arguments.photograph
        pixels = frame(Image.open(path) if path else Image.fromarray(data.chelsea()))
    except OSError as failure:
        parser.error(str(failure))

    options = {}
    if arguments.int8:
        samples = ({"image": crop} for crop in crops(CALIBRATION_PHOTOGRAPHS, each=16, seed=0))
        options = {"precision": "int8", "calibration": samples}
    program = irc.compile(resnet18(load_weights()), images={"image": IMAGE}, **options)
    with irc.Session(program, device="simulator") as session:
        [logits] = session.run({"image": pixels})["logits"]

    labels = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_text())["id2label"]
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-logits)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {labels[str(index)]}")
    summary = program.summary()
    print(f"{summary['tasks']} tasks; an estimated {summary['estimated_us'] / 1000:.1f} ms")


if __name__ == "__main__":
    main()
