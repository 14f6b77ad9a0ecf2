"""ONNX's own node tests, for the operators that irc maps."""

import functools
import re
import warnings
from collections import defaultdict

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from irc.frontend.onnx import from_model
from tests.frontend.onnx.models import OLD_ONNXRUNTIME, onnxruntime_results

# The positions of the shape, axis and pad inputs, which are bound as constants.
COMPILE_TIME_INPUTS = {
    "ConstantOfShape": [0],
    "AffineGrid": [1],
    "CenterCropPad": [1],
    "Col2Im": [1, 2],
    "CumSum": [1],
    "DFT": [1, 2],
    "STFT": [1, 3],
    "Loop": [0, 1],
    "OneHot": [1],
    "QLinearConv": [1, 2, 4, 5, 6, 7],
    "QLinearMatMul": [1, 2, 4, 5, 6, 7],
    "TopK": [1],
    "DequantizeLinear": [1, 2],
    "Dropout": [1, 2],
    "Expand": [1],
    "If": [0],
    "Pad": [1, 2, 3],
    "QuantizeLinear": [1, 2],
    "Range": [0, 1, 2],
    "Reduce": [1],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "Squeeze": [1],
    "Tile": [1],
    "Unsqueeze": [1],
    "Upsample": [1],
}

# The cases that irc refuses: a pattern of their names, the rule that they break, and why.
EXCLUSIONS = [
    (
        r"uint(16|32|64)|int[24](?!\d)|float[468](?!\d)|e4m3|e5m2|e8m0|string",
        "onnx-dtype",
        "irc has no such dtype",
    ),
    (r"(identity|if|loop1[36])_(opt|seq)", "onnx-dtype", "sequences and optionals are not tensors"),
    (r"training_dropout(?!_zero_ratio)|training_mode", "onnx-unsupported", "irc does not train"),
    (r"scan_sum", "onnx-unsupported", "opset 8 had a batch axis, which onnx's converter drops"),
    (r"maxpool_with_argmax", "onnx-unsupported", "a max pool gives no indices"),
    (r"resize_tf_crop", "resize-coordinate-mode", "resampling does not crop"),
]

# Where onnxruntime departs from a case's expected values, irc follows onnxruntime.
AS_ONNXRUNTIME = {
    "test_attention_4d_causal_fp16",  # whose softmax is rounded at every step
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_resize_downsample_scales_cubic_align_corners",  # these two, before onnx 1.24
    "test_resize_downsample_scales_linear_align_corners",
}


@functools.cache
def cases_by_operator():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    cases = defaultdict(list)
    for case in collected:
        if OLD_ONNXRUNTIME and case.name == "test_attention_4d_causal_fp16":
            continue  # its judge would be onnxruntime
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            cases[case.model.graph.node[0].op_type].append(case)
    return cases


def excluding_rule(case):
    matching = (rule for pattern, rule, _ in EXCLUSIONS if re.search(pattern, case.name, re.I))
    return next(matching, None)


def imported(case):
    """The case's graph, its run-time inputs, and the outputs to expect."""
    graph, (given, expected) = case.model.graph, case.data_sets[0]
    inputs = {value.name: _array(data) for value, data in zip(graph.input, given, strict=True)}
    [node] = graph.node
    family = "Reduce" if node.op_type.startswith("Reduce") else node.op_type
    fixed = [name for i, name in enumerate(node.input) if i in COMPILE_TIME_INPUTS.get(family, ())]
    constants = {name: inputs.pop(name) for name in fixed if name}
    outputs = {value.name: _array(data) for value, data in zip(graph.output, expected, strict=True)}
    if case.name in AS_ONNXRUNTIME:
        outputs = onnxruntime_results(case.model, inputs | constants)
    return from_model(case.model, constants), inputs, outputs


def _array(data):
    if isinstance(data, TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data
