"""Long strides, transposed convolutions and long pools take tasks in step with their bytes."""

import numpy as np
import pytest

from irc.frontend.onnx import from_model
from irc.program.program import Place
from tests.compiling import relative_error, run
from tests.frontend.onnx.models import model_of, node, onnxruntime_results, random
from tests.tiers import slow

TARGETS = ("rknpu", "rocket")


def between_layers(op, shape, filter=None, then="Relu", head=False, **attributes):
    """A model in which the NPU computes the operator's input, and goes on from its result."""
    channels, ones = shape[1], [1] * (len(shape) - 2)
    constants = {"first": random(channels, channels, *ones) / np.float32(channels**0.5)}
    if filter:
        kernels = filter[0] if op == "Conv" else filter[1] * attributes.get("group", 1)
        constants["w"] = random(*filter) / np.float32(np.prod(filter[1:]) ** 0.5)
        constants["b"] = random(kernels)
    nodes = [
        node("Conv", ["x", "first"], ["inner"]),
        node(op, ["inner", *list(constants)[1:]], ["result"], **attributes),
    ]
    if then == "Add":
        nodes += [node(op, ["x", "w"], ["other"], **attributes)]
        nodes += [node("Add", ["result", "other"], ["sum"]), node("Relu", ["sum"], ["last"])]
    else:
        nodes += [node(then, ["result"], ["last"])]
    if head:  # a last layer stays in float16 if its channels differ widely
        constants["head"] = random(1, kernels, *ones)
    nodes += [node("Conv", ["last", "head"], ["y"]) if head else node("Add", ["last"] * 2, ["y"])]
    inputs = {"x": random(*shape)}
    return model_of(nodes, inputs, constants), inputs


def checked(model, inputs, tolerance=5e-3, **options):
    program, outputs = run(from_model(model), inputs, **options)
    assert relative_error(outputs["y"], onnxruntime_results(model, inputs)["y"]) < tolerance
    assert all(layer.place is Place.NPU for layer in program.layers if "result" in layer.name)
    return program


LONG_POOL = {"kernel_shape": [200], "strides": [10], "dilations": [10], "pads": [100, 100]}
NETWORKS = {
    "stride of 8": (150, "Conv", (1, 64, 256, 256), (64, 64, 8, 8), {"strides": [8, 8]}),
    "Fourier transform": (100, "Conv", (1, 1, 48000), (402, 1, 400), {"strides": [160]}),
    "patches": (60, "Conv", (1, 3, 224, 224), (96, 3, 16, 16), {"strides": [16, 16]}),
    "tubelets": (100, "Conv", (1, 3, 4, 160, 160), (32, 3, 2, 16, 16), {"strides": [2, 16, 16]}),
    "factor of 3": (
        *(60, "ConvTranspose", (1, 16, 90, 160), (16, 3, 9, 9)),
        {"strides": [3, 3], "pads": [3] * 4},
    ),
    "FCN-32s": (150, "ConvTranspose", (1, 21, 16, 16), (21, 21, 64, 64), {"strides": [32, 32]}),
    "bilinear": (
        *(400, "ConvTranspose", (1, 21, 20, 20), (21, 1, 32, 32)),
        {"strides": [16, 16], "group": 21},
    ),
    "overlap-add": (100, "ConvTranspose", (1, 66, 200), (66, 1, 640), {"strides": [160]}),
    "dilated maximum": (500, "MaxPool", (1, 1, 220_000), None, LONG_POOL),
    "dilated average": (300, "AveragePool", (1, 1, 220_000), None, LONG_POOL),
    "prime stride": (  # A task for each output is five times as fast as splitting the phases.
        *(500, "AveragePool", (1, 16, 242, 242), None),
        {"kernel_shape": [11, 11], "strides": [11, 11]},
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_layers_of_real_networks(name):
    most_tasks, op, shape, filter, attributes = NETWORKS[name]
    assert len(checked(*between_layers(op, shape, filter, **attributes)).tasks) <= most_tasks


def drawn(op, rng):
    """The arguments of `between_layers`, with some hundreds of windows."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank = pick(1, 2, 2, 3)
    axes = []
    for axis in range(rank):
        is_depth = rank == 3 and axis == 0
        stride = pick(1, 2) if is_depth else pick(2, 3, 4, 5, 8, 9, 11, 12, 16)
        stride = (
            pick(8, 9, 10, 13, 16, 33) if op != "ConvTranspose" and axis == rank - 1 else stride
        )
        taps = int(rng.integers(1, 3 if is_depth else 2 * stride + 2))
        dilation = pick(1, 1, 1, 2, 3)
        windows = (
            2 if is_depth else int(rng.integers(300, 400) if rank == 1 else rng.integers(12, 20))
        )
        size = windows * stride + (taps - 1) * dilation + int(rng.integers(stride))
        pads = rng.integers(taps // 2 + 1, size=2).tolist()
        axes.append((windows if op == "ConvTranspose" else size, taps, stride, dilation, *pads))
    sizes, taps, strides, dilations, before, after = zip(*axes, strict=True)
    attributes = {"strides": strides, "dilations": dilations, "pads": before + after}
    groups, channels, kernels = pick((1, 3, 5), (1, 16, 16), (1, 8, 20), (2, 4, 8), (16, 1, 1))
    shape = (pick(1, 1, 2), groups * channels, *sizes)
    if op.endswith("Pool"):
        return op, shape, None, {**attributes, "kernel_shape": taps, "then": "Neg"}
    filter = (groups * kernels, channels) if op == "Conv" else (groups * channels, kernels)
    return op, shape, (*filter, *taps), {**attributes, "group": groups, "then": pick("Relu", "Add")}


@pytest.mark.parametrize("seed", [1, 2, 3, *slow(0, *range(4, 14))])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_windows(op, seed):
    op, shape, filter, attributes = drawn(op, np.random.default_rng(seed))
    program = checked(*between_layers(op, shape, filter, **attributes), target=TARGETS[seed % 2])
    maps = (shape, program.outputs["y"].shape)
    nbytes = sum(2 * n * max(channels, 16) * np.prod(sizes) for n, channels, *sizes in maps)
    assert len(program.tasks) <= 50 + nbytes / 4096


@pytest.mark.parametrize(
    "name", ["patches", "overlap-add", *slow("Fourier transform", "factor of 3", "bilinear")]
)
@pytest.mark.usefixtures("int8_at_any_speed")
def test_int8(name):
    most_tasks, op, shape, filter, attributes = NETWORKS[name]
    model, inputs = between_layers(op, shape, filter, head=True, **attributes)
    program = checked(model, inputs, 0.1, precision="int8", calibration=[inputs])
    assert len(program.tasks) <= most_tasks
    convolutions = [layer for layer in program.layers if layer.operator == "npu.Conv2D"]
    assert {layer.type.dtype for layer in convolutions if layer.origin != "y"} == {"int8"}
