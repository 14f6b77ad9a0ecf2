import random

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from irc.frontend.onnx import from_model
from irc.npu.modes import Evidence, modes_of
from tests.compiling import assert_within_board_limits, relative_error, routes, run


def block(shape, taps, after="Relu", residual=False, **geometry):
    """A depthwise layer between two pointwise ones, its input and onnxruntime's result."""
    rng, channels = np.random.default_rng(0), shape[1]
    sizes = {
        "u": (channels, channels, 1, 1, 1),
        "w": (channels, 1, *taps),
        "v": (8, channels, 1, 1, 1),
    }
    weights = {n: rng.standard_normal(s) / np.sqrt(np.prod(s[1:])) for n, s in sizes.items()}
    weights["b"] = rng.standard_normal(channels) / 4
    nodes = [
        helper.make_node("Conv", ["x", "u"], ["p"]),
        helper.make_node("Relu", ["p"], ["a"]),
        helper.make_node("Conv", ["a", "w", "b"], ["d"], group=channels, **geometry),
        helper.make_node("Add", ["d", "a"], ["s"]) if residual else None,
        helper.make_node(after, ["s" if residual else "d"], ["t"]),
        helper.make_node("Conv", ["t", "v"], ["y"]),
    ]
    graph = helper.make_graph(
        filter(None, nodes),
        "block",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    inputs = {"x": rng.standard_normal(shape).astype(np.float32)}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return from_model(model), inputs, session.run(None, inputs)[0]


def checked(case, **options):
    graph, inputs, expected = case
    program, outputs = run(graph, inputs, **options)
    assert relative_error(outputs["y"], expected) < 2e-3
    assert np.abs(outputs["y"] - expected).max() < 0.01 * np.abs(expected).max()
    assert_within_board_limits(program)
    return program


def random_case(seed, channels, sizes):
    rng = random.Random(seed)
    taps, dilation = rng.choice([2, 3, 3, 3, 5, 7]), rng.choice([1, 1, 2])
    stride, span = rng.choice([1, 2]), (taps - 1) * dilation
    before = rng.choice([taps // 2, taps // 2, taps - 1, 0]) * dilation
    return block(
        (rng.choice([1, 1, 2]), rng.choice(channels), rng.randint(7, 16), *sizes),
        (taps, 3, 3),
        after=rng.choice(["Relu", "Identity", "LeakyRelu", "HardSwish"]),
        residual=stride == 1 and rng.random() < 0.4,
        strides=[1, stride, stride],
        dilations=[dilation, 1, 1],
        pads=[before, 1, 1, span - before, 1, 1],
    )


@pytest.mark.parametrize("seed", range(7))
def test_small_clips_stay_in_the_cbuf_for_all_their_taps(seed):
    program = checked(random_case(seed, [108, 136], (6, 5)), cores=[1, 3][seed % 2])
    assert "clips as channels" in routes(program)


def test_a_large_kernel_takes_fewer_clips_a_task():
    case = block((1, 64, 16, 7, 7), (3, 7, 7), pads=[1, 3, 3] * 2)
    assert "clips as channels" in routes(checked(case))


def test_a_layer_with_no_taps_in_depth_takes_any_run_of_planes():
    program = checked(block((2, 72, 13, 6, 5), (1, 3, 3), residual=True, pads=[0, 1, 1] * 2))
    assert "clips as channels" in routes(program) and len(program.tasks) == 4


def test_each_frame_of_a_small_clip_is_fetched_once():
    program = checked(block((1, 108, 13, 10, 10), (3, 3, 3), pads=[1] * 6))
    modes = [{mode.name for mode in modes_of(task.words)} for task in program.tasks]
    taps = ["depthwise-data-reuse" in used for used in modes if "depthwise-float16" in used]
    assert taps == [False, True, True] * 2


@pytest.mark.parametrize(
    ("shape", "taps", "geometry", "options"),
    [
        ((1, 20, 7, 48, 50), 3, {"pads": [1] * 6, "after": "LeakyRelu"}, {"cores": 3}),
        ((2, 8, 9, 40, 44), 3, {"pads": [1] * 6, "residual": True}, {}),
        ((1, 16, 11, 60, 64), 5, {"pads": [2, 1, 1] * 2, "strides": [2, 2, 2]}, {}),
        (
            (1, 24, 8, 40, 44),
            2,
            {"pads": [0, 1, 1] * 2, "dilations": [2, 1, 1]},
            {"target": "rocket"},
        ),
    ],
)
def test_large_frames_are_summed_in_bands_with_no_partial_sums(shape, taps, geometry, options):
    assert "bands of" in routes(checked(block(shape, (taps, 3, 3), **geometry), **options))


def test_proven_only_has_a_route_too():
    program = checked(block((1, 64, 8, 6, 5), (3, 3, 3), pads=[1] * 6), proven_only=True)
    used = {mode for task in program.tasks for mode in modes_of(task.words)}
    assert {mode.evidence for mode in used} == {Evidence.REPORTED}
